"""`dsa-indexer replay`."""
