"""Tells the rows of totals and averages that a spreadsheet adds from the requests around them."""

import re
from collections.abc import Iterable, Iterator

from dsa_indexer.scripts.support.traces.fields import BadLine, Row

_TOTALS = (
    "total",
    "totals",
    "subtotal",
    "sub-total",
    "grand total",
    "sum",
    "summe",
    "gesamt",
    "totale",
    "合计",
    "总计",
)
_STATISTICS = ("average", "avg", "mean", "median", "min", "max", "minimum", "maximum", "count", "std")
TOTALS, STATISTICS = ({word + end for word in words for end in ("", ":")} for words in (_TOTALS, _STATISTICS))
TOTAL_WORD = re.compile(rf"\b(?:{'|'.join(_TOTALS)})\b", re.IGNORECASE)
LEAST_ROWS_BEYOND_CHANCE = 3  # among round numbers, a row is often the sum of two others


class Summaries:
    def __init__(self) -> None:
        self.skipped = 0

    def without(self, rows: Iterable[Row]) -> Iterator[tuple[Row, int, int]]:
        """The other rows, each with its prompt and output tokens."""
        above, suspect = _Sums(), None
        section, previous = _Sums(), None
        for row in self._unlabelled(rows):
            if row is None:
                section = _Sums()
                continue
            prompt = row.prompt_tokens()
            output = row.output_tokens() if prompt else _output_if_any(row)
            suspect = None
            if previous and prompt and (above.are(prompt, output) or section.are(prompt, output)):
                if _stands_out(row, previous):
                    self.skipped += 1
                    section = _Sums()
                    continue
                suspect = row if above.rows >= LEAST_ROWS_BEYOND_CHANCE and above.are(prompt, output) else None
            above.add(prompt, output)
            section.add(prompt, output)
            previous = row if prompt else previous
            yield row, prompt, output
        if suspect:
            raise BadLine(
                suspect.line,
                "this row has no label, but holds the totals of those above it: delete it, or if it is a request, "
                "move it up",
            )

    def _unlabelled(self, rows: Iterable[Row]) -> Iterator[Row | None]:
        """None stands for a row of totals. A word such as "max" may name a tier, so it counts only at the end."""
        waiting: list[tuple[Row, set[str]]] = []
        in_requests: set[str] = set()
        for row in rows:
            words = {value.lower() for value in row.values if isinstance(value, str)}
            if not words.isdisjoint(TOTALS):
                self.skipped += 1
                yield None
            elif labels := (words & STATISTICS) - in_requests:
                waiting.append((row, labels))
            else:
                for request, labels in waiting:
                    in_requests |= labels
                    yield request
                waiting.clear()
                yield row
        if len({label for _, labels in waiting for label in labels}) < len(waiting):  # no statistic is given twice
            yield from (request for request, _ in waiting)
        else:
            self.skipped += len(waiting)


class _Sums:
    def __init__(self) -> None:
        self.rows = self.prompt = self.output = 0

    def add(self, prompt: int, output: int) -> None:
        self.rows += 1
        self.prompt += prompt
        self.output += output

    def are(self, prompt: int, output: int) -> bool:
        return self.rows > 1 and self.prompt == prompt and self.output == output


def _output_if_any(row: Row) -> int:
    return row.output_tokens() if any(row.values[place] for place in row.columns.output) else 0


def _stands_out(row: Row, previous: Row) -> bool:
    """Whether it speaks of a total, has nothing where a request has something, or has a word for its number."""
    lengths = {*row.columns.prompt, *row.columns.output}
    before = dict(zip(previous.names, previous.values, strict=True))
    for place, (name, value) in enumerate(zip(row.names, row.values, strict=True)):
        if place not in lengths and isinstance(value, str):
            earlier = str(before.get(name, ""))
            lost_its_number = re.search("[0-9]", earlier) and not re.search("[0-9]", value)
            if TOTAL_WORD.search(value) or lost_its_number or bool(value) != bool(earlier):
                return True
    return False
