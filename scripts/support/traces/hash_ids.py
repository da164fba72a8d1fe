"""Reads the ids of a prompt's blocks, and works out from their counts how many tokens a block has."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from dsa_indexer.intmath import ceil_div, round_up
from dsa_indexer.scripts.support.traces.fields import BadLine, Row, quoted
from dsa_indexer.scripts.support.traces.request import HASH_BLOCK_TOKENS, MAX_HASH_BLOCK_TOKENS

POWERS_OF_TWO = [1 << shift for shift in range(MAX_HASH_BLOCK_TOKENS.bit_length())]
ROUND_STEPS = (16, 10)


def read_hash_ids(row: Row) -> tuple[int, ...]:
    value = row.values[row.columns.hash_ids[0]] if row.columns.hash_ids else None
    if value in (None, ""):
        return ()
    if isinstance(value, str):  # a table's cell
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, list):
        raise BadLine(row.line, f"hash_ids must be a list, got {quoted(value)}")
    return tuple(each if type(each) is int else _number(row.line, each) for each in value)


def _number(line: int, hash_id: Any) -> int:
    if isinstance(hash_id, float) and hash_id.is_integer():
        return int(hash_id)
    if not isinstance(hash_id, str) or not hash_id:
        raise BadLine(line, f"each of hash_ids must be a whole number or a string, got {quoted(hash_id)}")
    return int(hash_id) if hash_id.isdecimal() else int.from_bytes(ascii(hash_id).encode(), "big")


class BlockSizes:
    """The sizes that every request so far allows. An unfinished block may have an id, or go without."""

    def __init__(self, given: int | None) -> None:
        self._least, self._most = (1, MAX_HASH_BLOCK_TOKENS) if given is None else (given, given)
        self._least_if_all_named = self._least
        self._line = 0

    def admit(self, line: int, tokens: int, ids: int) -> None:
        least = max(self._least, tokens // (ids + 1) + 1)
        most = min(self._most, (tokens - 1) // (ids - 1)) if ids > 1 else self._most
        if least > most:
            size = self._least if self._least == self._most else f"{self._least} to {self._most}"
            raise BadLine(
                line, f"hash_ids must have one id for each block of {size} tokens, got {ids} for {tokens} tokens"
            )
        self._least, self._most, self._line = least, most, line
        self._least_if_all_named = max(self._least_if_all_named, ceil_div(tokens, ids))

    def settle(self) -> int | None:
        """Mooncake's size if that fits; else the one power of two, round number or any number that does."""
        if not self._line:
            return None
        sizes, all_named = range(self._least, self._most + 1), range(self._least_if_all_named, self._most + 1)
        if HASH_BLOCK_TOKENS in sizes:
            return HASH_BLOCK_TOKENS
        for size in POWERS_OF_TWO:
            if size in all_named:  # several fit only if no prompt has two ids, and then they are all alike
                return size
        for choices in (_powers(sizes), _round(all_named), all_named, _round(sizes), sizes):
            if len(choices) == 1:
                return choices[0]
            if choices:
                break
        raise BadLine(
            self._line,
            f"the hash_ids up to here fit blocks of any size from {self._least} to {self._most} tokens; "
            "give the size with --hash-block-size",
        )


def _powers(sizes: range) -> Sequence[int]:
    return [size for size in POWERS_OF_TWO if size in sizes]


def _round(sizes: range) -> Sequence[int]:
    return sorted({size for step in ROUND_STEPS for size in range(round_up(sizes.start, step), sizes.stop, step)[:2]})
