"""`dsa-indexer check`."""
