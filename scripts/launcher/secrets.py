"""Keeps keys, tokens and passwords out of what the launcher prints."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable

from dsa_indexer.scripts.launcher.extra_args import OPTION_WORD

VARIABLES = {"--api-key": "VLLM_API_KEY", "--hf-token": "HF_TOKEN"}
OTHER_VARIABLE = "SECRET_ARGUMENT"
NAME = r"api.?key|access.?key|secret|passw(?:or)?d|credential|authorization|(?<![a-z])(?:hf|auth|access|session).?token"
SECRET_NAME = re.compile(NAME, re.IGNORECASE)
# As a field of JSON, a parameter of a URL, or the user and password in one.
HOLDS_SECRET = re.compile(rf"""(?:{NAME}|["'?&]token)[\w-]*["']?\s*[:=]|://[^/\s]*@""", re.IGNORECASE)


def shell_text(words: Iterable[str]) -> str:
    """Each secret becomes a variable that the shell requires, so that the text never runs with a made-up key."""
    used: Counter[str] = Counter()

    def quoted(value: str, variable: str | None) -> str:
        variable = variable or (OTHER_VARIABLE if HOLDS_SECRET.search(value) else None)
        if variable is None:
            return shlex.quote(value)
        used[variable] += 1
        number = f"_{used[variable]}" if used[variable] > 1 else ""
        return f'"${{{variable}{number}:?}}"'

    shown, variable = [], None
    for word in words:
        match = OPTION_WORD.fullmatch(word)
        if not match or (variable and not word.startswith("--") and len(word) > len("-abc")):
            shown.append(quoted(word, variable))
            continue
        name = match[1] + (match[2] or "")
        variable = variable_for(name)
        shown.append(shlex.quote(word) if match[3] is None else f"{shlex.quote(name)}={quoted(match[3], variable)}")
    return " ".join(shown)


def variable_for(option: str) -> str | None:
    """What stands for the option's values, if they are secret. vLLM takes an option cut short too."""
    option = option.replace("_", "-")
    known = (variable for name, variable in VARIABLES.items() if len(option) > 2 and name.startswith(option))
    return next(known, OTHER_VARIABLE if SECRET_NAME.search(option) else None)
