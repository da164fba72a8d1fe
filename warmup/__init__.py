"""Compiles, before serving, everything that a step can need."""

from dsa_indexer.warmup.run import warm_up

__all__ = ["warm_up"]
