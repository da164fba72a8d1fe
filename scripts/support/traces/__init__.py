"""Reads request traces, as JSON or as a table. Arrival times are not kept."""

from dsa_indexer.scripts.support.traces.reader import read_trace
from dsa_indexer.scripts.support.traces.request import HASH_BLOCK_TOKENS, Request, Trace, TraceLayout

__all__ = ["HASH_BLOCK_TOKENS", "Request", "Trace", "TraceLayout", "read_trace"]
