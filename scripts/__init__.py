"""The `dsa-indexer` command."""
