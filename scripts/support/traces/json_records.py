"""The rows of a trace in JSON: lines, arrays, columns of lengths, and logs of an OpenAI-style server's responses."""

import json
import re
from collections.abc import Iterator
from typing import Any

from dsa_indexer.scripts.support.traces.fields import BadLine, Row, find_columns, missing_lengths, plain, quoted
from dsa_indexer.scripts.support.traces.request import TraceLayout

JSON_START = re.compile(r"\s*(?:data: *|\[\s*)?\{|\s*\[\s*\]?\s*$|event: ")
# Besides commas: the mark that each of several joined files may begin with, and the framing of server-sent events.
BETWEEN_RECORDS = re.compile(r"(?:[\s,\ufeff]+|data: *\[DONE\]|data:|event: [\w.]+)*")
MAX_DEPTH = 5  # a batch's results have response.body.usage.prompt_tokens_details.cached_tokens
CACHE_COUNTS = ("cache_read_input_tokens", "cache_creation_input_tokens")


def json_rows(text: str, layout: TraceLayout) -> Iterator[Row]:
    streams: dict[str, Row] = {}
    for line, record, is_alone in _records(text):
        stream = _stream_of(record, streams)
        if stream is None:
            yield from _rows(line, record, is_alone, layout)
        elif isinstance(record.get("usage"), dict):  # a server may count in every chunk, and the last count holds
            streams[stream] = next(_rows(line, record, False, layout))
        else:
            streams.setdefault(stream, Row(line))
    yield from streams.values()


def _records(text: str) -> Iterator[tuple[int, Any, bool]]:
    """Each value, or each item of an array, with its line and whether it is the whole file."""
    decoder = json.JSONDecoder()
    line, start, end, opened, is_first = 1, 0, 0, [], True
    while (following := _skip(text, end)) < len(text):
        line += text.count("\n", start, following)
        start, end = following, following + 1
        if text[start] == "[":
            opened.append(line)
        elif text[start] == "]" and opened:
            opened.pop()
        else:
            try:
                record, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                raise BadLine(line, f"not valid JSON, or cut short: {error}") from None
            yield line, record, is_first and _skip(text, end) == len(text)
        is_first = False
    if opened:
        raise BadLine(line, f"the file is cut short: the array that begins on line {opened[-1]} never ends")


def _skip(text: str, start: int) -> int:
    between = BETWEEN_RECORDS.match(text, start)
    return between.end() if between else start


def _stream_of(record: Any, streams: dict[str, Row]) -> str | None:
    """The id of the streamed response that the record is a chunk of."""
    if not isinstance(record, dict):
        return None
    kind, name, choices = record.get("object"), str(record.get("id")), record.get("choices")
    if kind == "text_completion" and isinstance(choices, list):  # which is also what a whole response is called
        unfinished = any(isinstance(each, dict) and each.get("finish_reason", "") is None for each in choices)
        return name if unfinished or name in streams else None
    return name if kind == "chat.completion.chunk" else None


def _rows(line: int, record: Any, is_alone: bool, layout: TraceLayout) -> Iterator[Row]:
    if not isinstance(record, dict):
        raise BadLine(line, f"a request must be a JSON object, got {quoted(record)}")
    fields = dict(_flattened(record))
    names, values = tuple(fields), list(fields.values())
    columns = find_columns(names, layout)
    if columns.prompt and columns.output:
        row = Row(line, names, values, columns)
        if any(isinstance(values[place], (list, dict)) for place in columns.prompt):
            yield from _transposed(row, is_alone, layout)
        else:
            yield _with_cache_counts(row, fields)
    elif str(record.get("type")).startswith("response."):  # of a streamed response's events, the last has its usage
        return
    elif not columns.prompt and _is_uncounted(fields):
        yield Row(line)
    elif len(lists := [each for each in values if _holds_requests(each, layout)]) == 1:
        for item in lists[0]:
            yield from _rows(line, item, False, layout)
    elif columns.prompt and record.get("object") == "list":  # embeddings, which generate nothing
        yield Row(line, (*names, "output"), [*values, 0], columns._replace(output=(len(names),)))
    else:
        raise missing_lengths(line, list(record) if len(names) > 20 else names, layout)


def _flattened(record: dict[str, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    """Values by their dotted paths. An object keyed by row numbers is a column, as pandas writes one."""
    for name, value in record.items():
        if isinstance(value, dict) and depth < MAX_DEPTH and not all(map(str.isdecimal, value)):
            yield from _flattened(value, f"{prefix}{name}.", depth + 1)
        else:
            yield prefix + name, value


def _transposed(row: Row, is_alone: bool, layout: TraceLayout) -> Iterator[Row]:
    """A record with a list for each length, as `vllm bench serve` saves its results."""
    lists = {
        name: list(value.values()) if isinstance(value, dict) else value
        for name, value in zip(row.names, row.values, strict=True)
        if isinstance(value, (list, dict))
    }
    columns = find_columns(tuple(lists), layout)
    if not (columns.prompt and columns.output):
        raise missing_lengths(row.line, list(lists), layout)
    prompts, outputs = (list(lists)[places[0]] for places in (columns.prompt, columns.output))
    if plain(prompts).endswith("tokens") and not is_alone:
        raise BadLine(row.line, f"{prompts} must be a count of tokens, got a list: if it holds their ids, count them")
    if len(lists[prompts]) != len(lists[outputs]):
        counts = f"{len(lists[prompts])} and {len(lists[outputs])}"
        raise BadLine(row.line, f"{prompts} and {outputs} must each have a length for every request, got {counts}")
    read = {name for place, name in enumerate(lists) if any(place in places for places in columns)}
    names = tuple(name for name, items in lists.items() if name in read and len(items) == len(lists[prompts]))
    columns = find_columns(names, layout)
    for values in zip(*(lists[name] for name in names), strict=True):
        yield Row(row.line, names, values, columns)


def _with_cache_counts(row: Row, fields: dict[str, Any]) -> Row:
    """In the Messages API, `input_tokens` leaves out the tokens that were read from the cache or written to it."""
    place = row.columns.prompt[0]
    if row.names[place].rpartition(".")[2] != "input_tokens":
        return row
    names = [row.names[place].removesuffix("input_tokens") + count for count in CACHE_COUNTS]
    read, written = (row.number((row.names.index(name),)) if fields.get(name) else 0 for name in names)
    if not read + written:
        return row
    values = [*row.values[:place], row.prompt_tokens() + read + written, *row.values[place + 1 :]]
    return row._replace(values=values, columns=row.columns._replace(cached=(row.names.index(names[0]),) * (read > 0)))


def _is_uncounted(fields: dict[str, Any]) -> bool:
    """A failed request, or a response without its usage."""
    return fields.get("object") == "error" or any(
        ("error" in name.split(".") and value) or (name.rpartition(".")[2] == "usage" and not value)
        for name, value in fields.items()
    )


def _holds_requests(value: Any, layout: TraceLayout) -> bool:
    if not isinstance(value, list):
        return False
    records = (item for item in value if isinstance(item, dict))
    return any(find_columns(tuple(dict(_flattened(record))), layout).prompt for record in records)
