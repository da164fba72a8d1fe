"""`dsa-indexer bench --suite engine`."""
