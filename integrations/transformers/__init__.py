"""Puts the indexer and sparse attention inside a transformers model. docs/transformers.md is the manual."""

from dsa_indexer.integrations.transformers.swap import disable, enable

__all__ = ["disable", "enable"]
