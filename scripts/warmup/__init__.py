"""`dsa-indexer warmup`."""
