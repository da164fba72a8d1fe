"""Tells a trace's format from its contents, and turns its rows into requests."""

import itertools
import os
import re
from collections.abc import Iterable
from typing import TextIO

from dsa_indexer.scripts.support.traces import tables
from dsa_indexer.scripts.support.traces.fields import BadLine, Row, quoted
from dsa_indexer.scripts.support.traces.hash_ids import BlockSizes, read_hash_ids
from dsa_indexer.scripts.support.traces.json_records import JSON_START, json_rows
from dsa_indexer.scripts.support.traces.request import HASH_BLOCK_TOKENS, Request, Trace, TraceLayout
from dsa_indexer.scripts.support.traces.summaries import Summaries
from dsa_indexer.warmup.files import open_text

MAX_TRACE_BYTES = 512 << 20
MAX_LEADING_LINES = 50  # titles and notes above a table's header
DIGIT = re.compile("[0-9]")


def read_trace(path: str | os.PathLike[str], layout: TraceLayout | None = None) -> Trace:
    """The requests in file order. A fault is a `ValueError` that names the file, the line and the cause."""
    layout = layout or TraceLayout()
    try:
        trace = _collect(_rows(open_text(path, MAX_TRACE_BYTES, "a trace"), layout), layout)
    except BadLine as error:
        raise ValueError(f"{path}, {error}") from None
    if not trace.requests and trace.no_prompt:
        raise ValueError(
            f"{path} holds no requests but {trace.no_prompt} with no prompt length. A server counts the tokens of a "
            "streamed response only under stream_options.include_usage"
        )
    if not trace.requests:
        raise ValueError(f"{path} holds no requests")
    return trace


def _rows(file: TextIO, layout: TraceLayout) -> Iterable[Row]:
    leading = list(itertools.islice(file, MAX_LEADING_LINES))
    first = next((line for line in leading if line.strip()), None)
    if first is None or JSON_START.match(first):
        return json_rows("".join(leading) + file.read(), layout)
    if "\0" in "".join(leading)[:1024]:
        raise BadLine(1, "this is not text: unpack a gzip or zip file, and export a workbook or Parquet file as CSV")
    if header := tables.find_header(leading, layout):
        index, delimiter = header
        return tables.table_rows(itertools.chain(leading[index:], file), index + 1, delimiter, layout)
    if any(JSON_START.match(line) for line in leading):
        raise BadLine(leading.index(first) + 1, f"not valid JSON: delete the text above it, {quoted(first.strip())}")
    raise tables.missing_header(leading, layout)


def _collect(rows: Iterable[Row], layout: TraceLayout) -> Trace:
    requests, no_prompt = [], 0
    summaries, block_sizes = Summaries(), BlockSizes(layout.hash_block_size)
    for row, prompt, output in summaries.without(rows):
        if not prompt:
            no_prompt += 1
            continue
        _check_time(row)
        if hash_ids := read_hash_ids(row):
            block_sizes.admit(row.line, prompt, len(hash_ids))
        cached = row.cached_tokens() if row.columns.cached else 0
        if cached > prompt:
            raise BadLine(row.line, f"cached_tokens must be at most the prompt's {prompt} tokens, got {cached}")
        requests.append(Request(prompt, output, hash_ids, cached_tokens=cached))
    size = block_sizes.settle()
    if size is not None and size != HASH_BLOCK_TOKENS:
        requests = [request._replace(hash_block_size=size) for request in requests]
    return Trace(requests, no_prompt, summaries.skipped, size)


def _check_time(row: Row) -> None:
    """A row with a word for its time is some other kind of summary."""
    for place in row.columns.time:
        if isinstance(time := row.values[place], str) and not DIGIT.search(time):
            raise BadLine(row.line, f"{row.names[place]} must be a time, got {quoted(time)}")
