"""Quantises keys into the cache, and queries into scratch."""
