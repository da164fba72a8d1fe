"""The rows of a trace that is a table."""

import csv
from collections.abc import Iterable, Iterator, Sequence

from dsa_indexer.scripts.support.traces.fields import BadLine, Row, find_columns, missing_lengths, quoted
from dsa_indexer.scripts.support.traces.request import TraceLayout

DELIMITERS = ",;\t|"
MAX_CELL_CHARACTERS = 1 << 26  # a column may hold the prompt itself


def find_header(leading: Sequence[str], layout: TraceLayout) -> tuple[int, str] | None:
    """The header's index among the lines, and its delimiter."""
    for index, line in enumerate(leading):
        for delimiter in DELIMITERS:
            columns = find_columns(_names(line, delimiter), layout)
            if columns.prompt and columns.output:
                return index, delimiter
    return None


def missing_header(leading: Sequence[str], layout: TraceLayout) -> BadLine:
    """Describes the line that looks most like a header: the first that names a length, or else has several cells."""

    def likeness(candidate: tuple[int, tuple[str, ...]]) -> tuple[bool, bool, int, int]:
        index, names = candidate
        columns = find_columns(names, layout)
        return bool(columns.prompt or columns.output), sum(map(bool, names)) > 1, -index, len(names)

    lines = ((index, line) for index, line in enumerate(leading) if line.strip())
    index, names = max(((index, _names(line, each)) for index, line in lines for each in DELIMITERS), key=likeness)
    return missing_lengths(index + 1, names, layout)


def table_rows(lines: Iterable[str], first_line: int, delimiter: str, layout: TraceLayout) -> Iterator[Row]:
    """`lines` begin with the header, and keep their line ends."""
    rows = _cells(lines, first_line, delimiter)
    line, header, _ = next(rows)
    while not header[-1]:
        header.pop()
    width, columns = len(header), find_columns(tuple(header), layout)
    if not (columns.prompt and columns.output):
        raise missing_lengths(line, header, layout)
    least, narrowest = max(*columns.prompt, *columns.output) + 1, width
    for line, cells, is_ended in rows:
        if cells[:width] == header:  # files joined end to end
            continue
        if len(cells) != width:
            if any(cells[width:]):
                raise BadLine(line, f"the header has {width} columns, got {len(cells)}: {quoted(cells)}")
            if len(cells) < (least if is_ended else narrowest):
                raise BadLine(line, f"the row is cut short, at {len(cells)} of {width} columns: {quoted(cells)}")
            narrowest = min(narrowest, len(cells))
            cells = (cells + [""] * width)[:width]
        yield Row(line, header, cells, columns)


def _names(line: str, delimiter: str) -> tuple[str, ...]:
    return tuple(cell.strip('\ufeff" \t\n') for cell in line.split(delimiter))


def _cells(lines: Iterable[str], first_line: int, delimiter: str) -> Iterator[tuple[int, list[str], bool]]:
    """Each row that is not blank: its line number, its cells, and whether a line end follows it."""
    last = ""

    def remembered() -> Iterator[str]:
        nonlocal last
        for last in lines:
            yield last.lstrip("\ufeff")  # each of several joined files may begin with one

    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells, last.endswith("\n")
            line = first_line + reader.line_num
    except csv.Error as error:
        raise BadLine(line, f"not valid CSV, or cut short: {error}") from None
