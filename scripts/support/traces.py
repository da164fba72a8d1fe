"""Reads request traces: Mooncake's JSON lines and Azure's CSV. Arrival times are not kept."""

import csv
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dsa_indexer.intmath import ceil_div
from dsa_indexer.warmup.files import decode_text

HASH_BLOCK_TOKENS = 512
MAX_TRACE_BYTES = 64 << 20
MAX_LEADING_LINES = 50  # titles and notes above a table's header

PROMPT_COLUMN, OUTPUT_COLUMN, TIME_COLUMN = "ContextTokens", "GeneratedTokens", "TIMESTAMP"
PROMPT_FIELD, OUTPUT_FIELD, HASH_FIELD = "input_length", "output_length", "hash_ids"
DELIMITERS = ",;\t|"
# Three zeros after a point may be a thousands group, so "1.000" is refused rather than guessed at.
WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,20})(?:[.,]0{1,2})?")
BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")  # so that one JSON array reads like JSON lines
PACKED_FORMATS = {
    b"\x1f\x8b": "a gzip file; unpack it first",
    b"PK\x03\x04": "a zip file or a workbook; unpack it, or save it as CSV",
    b"PAR1": "a Parquet file; export it as CSV or JSON lines",
}


class Request(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    hash_ids: tuple[int, ...] = ()
    """One for each 512 tokens of the prompt. Requests share a prefix as far as these agree."""

    @property
    def length(self) -> int:
        """What counts against a model's length."""
        return self.prompt_tokens + self.output_tokens

    @property
    def fed_tokens(self) -> int:
        """The tokens that pass through the model: the last one sampled never does."""
        return self.prompt_tokens + max(self.output_tokens - 1, 0)


class _BadLine(Exception):
    def __init__(self, number: int, cause: str) -> None:
        super().__init__(f"line {number}: {cause}")


def read_trace(path: str | os.PathLike[str]) -> list[Request]:
    """The requests in file order. The contents tell the format; a fault is a `ValueError` naming file and line."""
    text = _read_text(Path(path).expanduser())
    leading = text.split("\n", MAX_LEADING_LINES)[:MAX_LEADING_LINES]
    try:
        if any(re.match(r"[\s\[]*\{", line) for line in leading):
            requests = list(_json_requests(text))
        else:
            requests = list(_csv_requests(text.split("\n"), *_find_header(leading))) if text.strip() else []
    except _BadLine as error:
        raise ValueError(f"{path}, {error}") from None
    if not requests:
        raise ValueError(f"{path} holds no requests")
    return requests


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_TRACE_BYTES + 1)
    if len(data) > MAX_TRACE_BYTES:
        raise ValueError(f"{path} exceeds a trace's limit of {MAX_TRACE_BYTES >> 20} MiB; keep its first lines (head)")
    for magic, what in PACKED_FORMATS.items():
        if data.startswith(magic):
            raise ValueError(f"{path} is {what}")
    return decode_text(data)


def _json_requests(text: str) -> Iterator[Request]:
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while (between := BETWEEN_RECORDS.match(text, end)) and between.end() < len(text):
        line += text.count("\n", start, between.end())
        start = between.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _BadLine(line, f"not valid JSON: {error}") from None
        yield _json_request(line, record)


def _json_request(line: int, record: Any) -> Request:
    if not isinstance(record, dict):
        raise _BadLine(line, f"a request must be a JSON object, got {_quoted(record)}")
    fields = {_plain(name): value for name, value in record.items()}
    for name in (PROMPT_FIELD, OUTPUT_FIELD):
        if _plain(name) not in fields:
            raise _BadLine(line, f"a request needs {name}, got the fields {_quoted(list(record))}")
    prompt = _whole_number(line, PROMPT_FIELD, fields[_plain(PROMPT_FIELD)], least=1)
    output = _whole_number(line, OUTPUT_FIELD, fields[_plain(OUTPUT_FIELD)], least=0)
    hash_ids = fields.get(_plain(HASH_FIELD))
    if hash_ids is None or hash_ids == []:
        return Request(prompt, output)
    if not isinstance(hash_ids, list):
        raise _BadLine(line, f"{HASH_FIELD} must be a list, got {_quoted(hash_ids)}")
    blocks = ceil_div(prompt, HASH_BLOCK_TOKENS)
    if len(hash_ids) not in (blocks, prompt // HASH_BLOCK_TOKENS):  # an unfinished block may go unnamed
        raise _BadLine(
            line,
            f"{HASH_FIELD} must name each {HASH_BLOCK_TOKENS}-token block of the prompt, "
            f"{blocks} for {prompt} tokens, got {len(hash_ids)}",
        )
    return Request(prompt, output, tuple(_whole_number(line, f"each of {HASH_FIELD}", each, 0) for each in hash_ids))


def _find_header(leading: list[str]) -> tuple[int, str]:
    """The header's index among the lines, and its delimiter."""
    for index, line in enumerate(leading):
        for delimiter in DELIMITERS:
            if {_plain(PROMPT_COLUMN), _plain(OUTPUT_COLUMN)} <= set(map(_plain, line.split(delimiter))):
                return index, delimiter
    index = next((index for index, line in enumerate(leading) if line.strip()), 0)
    raise _BadLine(
        index + 1,
        f"expected a CSV header with {PROMPT_COLUMN} and {OUTPUT_COLUMN} within {MAX_LEADING_LINES} lines, "
        f"or JSON objects with {PROMPT_FIELD} and {OUTPUT_FIELD}, got {_quoted(leading[index])}",
    )


def _csv_requests(lines: list[str], header_index: int, delimiter: str) -> Iterator[Request]:
    rows = _csv_rows(lines, header_index, delimiter)
    line, header = next(rows)
    names = [_plain(cell) for cell in header]
    for name in (PROMPT_COLUMN, OUTPUT_COLUMN):
        if names.count(_plain(name)) != 1:
            raise _BadLine(line, f"the header must name {name} once, got {_quoted(header)}")
    prompt, output = names.index(_plain(PROMPT_COLUMN)), names.index(_plain(OUTPUT_COLUMN))
    time = names.index(_plain(TIME_COLUMN)) if _plain(TIME_COLUMN) in names else None
    for line, cells in rows:
        if cells == header:  # files joined end to end
            continue
        if len(cells) > len(header):
            raise _BadLine(line, f"the header has {len(header)} columns, got {len(cells)}: {_quoted(cells)}")
        cells += [""] * (len(header) - len(cells))
        if time is not None and not re.search("[0-9]", cells[time]):  # a row of totals would pass for a request
            raise _BadLine(line, f"{TIME_COLUMN} must be a time, got {_quoted(cells[time])}")
        yield Request(
            _whole_number(line, PROMPT_COLUMN, cells[prompt], least=1),
            _whole_number(line, OUTPUT_COLUMN, cells[output], least=0),
        )


def _csv_rows(lines: list[str], first: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its line number and without its trailing empty cells."""
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = first + reader.line_num + 1
    except csv.Error as error:
        raise _BadLine(line, f"not valid CSV: {error}") from None


def _whole_number(line: int, name: str, value: Any, least: int) -> int:
    number = value
    if isinstance(value, str) and (match := WHOLE_NUMBER.fullmatch(value.strip())):
        number = int(match[1])
    elif isinstance(value, float) and value.is_integer():
        number = int(value)
    if type(number) is not int or number < least:
        raise _BadLine(line, f"{name} must be a whole number from {least} up, in plain digits, got {_quoted(value)}")
    return number


def _plain(name: str) -> str:
    """A column or field name without its case, spacing and punctuation."""
    return re.sub("[^a-z0-9]", "", name.lower())


def _quoted(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
