"""`dsa-indexer bench`."""
