"""The `buckets` command."""
