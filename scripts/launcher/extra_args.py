"""The text of `-e`: split into words without a shell, and read for the options that the launcher depends on."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

SHORT_NAMES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-sc": "--speculative-config",
    "-q": "--quantization",
}
SHORTEST_ABBREVIATION = len("--max-num-b")
QUOTED_PIECE = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)""", re.DOTALL)
OPTION_WORD = re.compile(r"(--?[A-Za-z][\w-]*)(\.[^=\s]*)?(?:=(.*))?", re.DOTALL)
SWITCH_VALUES = {"true": True, "1": True, "false": False, "0": False}


def split_words(text: str) -> list[str]:
    """Quotes and backslashes work as in a shell, except that bare JSON keeps its own quotes and spaces."""
    words: list[str] = []
    word: str | None = None
    at = 0
    while at < len(text):
        if text.startswith("\\\n", at):
            at += 2
        elif text[at].isspace():
            if word is not None:
                words.append(word)
            word, at = None, at + 1
        else:
            piece, at = _next_piece(text, at, may_be_json=word is None or word.endswith("="))
            word = (word or "") + piece
    return words if word is None else [*words, word]


def _next_piece(text: str, at: int, may_be_json: bool) -> tuple[str, int]:
    if may_be_json and text[at] in "{[":
        try:
            end = json.JSONDecoder().raw_decode(text, at)[1]
            return text[at:end], end
        except (ValueError, RecursionError) as error:
            if re.match(r'\{\s*"', text[at:]):
                raise ValueError(f"-e has broken JSON: {error}") from None
    if text[at] not in "'\"\\":
        return text[at], at + 1
    match = QUOTED_PIECE.match(text, at)
    if not match:
        raise ValueError(f"-e has an unfinished {text[at]} at character {at + 1}")
    single, double, escaped = match.groups()
    piece = single or escaped or re.sub(r'\\([\\"$`])', r"\1", double or "")
    return piece, match.end()


class Option(NamedTuple):
    name: str
    """In its long form, with dashes."""
    key: str
    """What follows a dot, as in `--speculative-config.method`."""
    values: list[str]
    words: list[str]
    """As typed."""


class ExtraArgs:
    """Options are found however vLLM lets them be spelt: with underscores, `=`, a short name or cut short."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._options: list[Option] = []
        for word in (word for text in texts for word in split_words(text)):
            if match := OPTION_WORD.fullmatch(word):
                name, key, value = match.groups()
                name = SHORT_NAMES.get(name, name.replace("_", "-"))
                self._options.append(Option(name, (key or "")[1:], [] if value is None else [value], [word]))
            elif self._options:
                self._options[-1].values.append(word)
                self._options[-1].words.append(word)
            else:
                raise ValueError(f"-e must begin with one of vLLM's options, got {word!r}")

    @property
    def words(self) -> list[str]:
        """What has not been taken, as typed."""
        return [word for option in self._options for word in option.words]

    def find(self, name: str) -> list[Option]:
        found = [option for option in self._options if name.startswith(option.name)]
        for option in found:
            if option.name != name and len(option.name) < SHORTEST_ABBREVIATION:  # only vLLM knows if it is unique
                raise ValueError(f"{option.name} in -e may stand for {name}: spell it out")
        return found

    def spellings(self, name: str) -> list[Option]:
        """The option and its negations, in order."""
        found = [option for spelling in (name, *_negations(name)) for option in self.find(spelling)]
        return [option for option in self._options if option in found]

    def mentions(self, name: str) -> bool:
        return bool(self.spellings(name))

    def value(self, name: str) -> str | None:
        """The last one counts, as in vLLM."""
        options = [option for option in self.find(name) if not option.key]
        if options and len(options[-1].values) != 1:
            raise ValueError(f"{name} in -e takes one value, got {options[-1].values}")
        return options[-1].values[0] if options else None

    def switch(self, name: str) -> bool | None:
        if not self.mentions(name):
            return None
        last = self.spellings(name)[-1]
        text = " ".join(last.values).lower() or "true"
        if text not in SWITCH_VALUES:
            raise ValueError(f"{last.name} in -e takes true, false or nothing, got {text!r}")
        return SWITCH_VALUES[text] == (last in self.find(name))

    def remove(self, name: str) -> None:
        """For an option that the launcher passes itself. A negation left behind would come last, and win."""
        found = self.spellings(name)
        self._options = [option for option in self._options if option not in found]


def _negations(name: str) -> set[str]:
    return {f"--no-{name[2:]}", name.replace("--enable-", "--disable-")} - {name}
