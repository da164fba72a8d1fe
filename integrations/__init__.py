"""Adapters that put the indexer inside vLLM and transformers. Importing this package imports neither."""
