"""Finds a request's lengths among named values, by the same rules in every format."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from dsa_indexer.scripts.support.traces.request import TraceLayout

_COUNTED = "(?:num|n|numberof)?(?:{})(?:seq|sequence)?(?:(?:tokens?)?(?:len|length|count)s?|tokens)"
PROMPT_NAME = re.compile(_COUNTED.format("input|prompt|request|context|prefill") + "|isl")
OUTPUT_NAME = re.compile(_COUNTED.format("output|completion|response|generated|generation|decode") + "|osl")
# Mooncake's and Azure's, which win over any other usual name.
PROMPT_FIRST, OUTPUT_FIRST = ("inputlength", "contexttokens"), ("outputlength", "generatedtokens")
TEXT_NAMES = {"prompt", "text", "messages", "conversation", "conversations", "instruction", "input", "question"}
# Three zeros after a point may be a thousands group, so "1.000" is refused rather than guessed at.
WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,20})(?:[.,]0{1,2})?")


class BadLine(Exception):
    def __init__(self, number: int, cause: str) -> None:
        super().__init__(f"line {number}: {cause}")


class Columns(NamedTuple):
    """For each thing that is read, the places of the names that may hold it."""

    prompt: tuple[int, ...]
    output: tuple[int, ...]
    hash_ids: tuple[int, ...]
    cached: tuple[int, ...]
    time: tuple[int, ...]


class Row(NamedTuple):
    """A request as the file has it, or a row of totals. One without a prompt needs no more than its line."""

    line: int
    names: Sequence[str] = ()
    values: Sequence[Any] = ()
    columns: Columns = Columns((), (), (), (), ())

    def number(self, places: tuple[int, ...]) -> int:
        first = places[0]
        return whole_number(self.line, self.names[first], self.values[first])

    def prompt_tokens(self) -> int:
        if all(self.values[place] in (None, "") for place in self.columns.prompt):
            return 0
        return self._agreed(self.columns.prompt, "--prompt-column")

    def output_tokens(self) -> int:
        return self._agreed(self.columns.output, "--output-column")

    def cached_tokens(self) -> int:
        given = tuple(place for place in self.columns.cached if self.values[place] not in (None, ""))
        return self.number(given) if given else 0

    def _agreed(self, places: tuple[int, ...], flag: str) -> int:
        if len(places) == 1:
            return self.number(places)
        numbers = {self.number((place,)) for place in places if self.values[place] not in (None, "")}
        if len(numbers) > 1:
            found = " and ".join(f"{self.names[place]} is {quoted(self.values[place])}" for place in places)
            raise BadLine(self.line, f"{found}; keep one of them, or choose it with {flag}")
        return numbers.pop() if numbers else self.number(places)


@functools.lru_cache(256)
def find_columns(names: tuple[str, ...], layout: TraceLayout) -> Columns:
    """A name may be a dotted path, as `usage.prompt_tokens` is."""
    whole, last = [plain(name) for name in names], [plain(name.rpartition(".")[2]) for name in names]

    def named(wanted: Sequence[str], among: list[str]) -> tuple[int, ...]:
        return tuple(place for place, name in enumerate(among) if name in wanted)

    def length(chosen: str | None, first: Sequence[str], usual: re.Pattern[str]) -> tuple[int, ...]:
        if chosen is not None:
            return named([chosen], list(names)) or named([plain(chosen)], whole) or named([plain(chosen)], last)
        return named(first, whole) or tuple(place for place, name in enumerate(last) if usual.fullmatch(name))

    return Columns(
        length(layout.prompt_column, PROMPT_FIRST, PROMPT_NAME),
        length(layout.output_column, OUTPUT_FIRST, OUTPUT_NAME),
        named(["hashids"], last),
        named(["cachedtokens"], last),
        named(["timestamp"], whole),
    )


def missing_lengths(line: int, names: Sequence[str], layout: TraceLayout) -> BadLine:
    """Says what a record or a header lacks, and how to get it."""
    columns, known = find_columns(tuple(names), layout), {plain(name.rpartition(".")[2]) for name in names}
    lacking = [
        repr(chosen) if chosen is not None else f"the {part}'s length in tokens (such as {usual}, or {flag} NAME)"
        for found, chosen, part, usual, flag in (
            (columns.prompt, layout.prompt_column, "prompt", "input_length", "--prompt-column"),
            (columns.output, layout.output_column, "output", "output_length", "--output-column"),
        )
        if not found
    ]
    cause = f"a trace needs {' and '.join(lacking)}, got {quoted(list(names), 200)}"
    if "totalinputtokens" in known:
        cause += ". These are a benchmark's totals: run vllm bench serve with --save-result --save-detailed"
    elif known & TEXT_NAMES and not columns.prompt:
        cause += ". Text is not read: count each prompt's and each output's tokens with the model's tokenizer"
    return BadLine(line, cause)


def whole_number(line: int, name: str, value: Any) -> int:
    number = value
    if isinstance(value, str) and (match := WHOLE_NUMBER.fullmatch(value.strip())):
        number = int(match[1])
    elif isinstance(value, float) and value.is_integer():
        number = int(value)
    if type(number) is not int or number < 0:
        raise BadLine(line, f"{name} must be a whole number from 0 up, in plain digits, got {quoted(value)}")
    return number


def plain(name: str) -> str:
    """A name without its case, spacing and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def quoted(value: Any, most: int = 80) -> str:
    text = repr(value)
    return text if len(text) <= most else f"{text[: most - 3]}..."
