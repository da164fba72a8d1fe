"""Finds the installed vLLM, and which of the options that differ between releases it has."""

import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from dsa_indexer.scripts.launcher.console import Console

FORK_OPTION = "--max-num-prefill-seqs"
CURRENT_OPTIONS = frozenset({"--enable-expert-parallel", "--max-cudagraph-capture-size"})
UNIVERSAL_OPTION = "--max-model-len"
HELP_SECONDS = 180
# Help text mentions options that are gone, so only usage brackets and the heads of entries count.
HELP_ENTRY = re.compile(r"^ {0,8}(-\S+(?: \S+)*)|\[(--[^\]]*)", re.MULTILINE)
OPTION = re.compile(r"--[a-z][a-z0-9-]*")


class Vllm(NamedTuple):
    serve: list[str]
    """The command, up to the model."""
    options: frozenset[str]

    @property
    def is_fork(self) -> bool:
        """Intel's older fork, as opposed to vLLM with the vllm-gaudi plugin."""
        return FORK_OPTION in self.options


def find_vllm(environ: Mapping[str, str], console: Console) -> Vllm:
    if vllm := installed_vllm(environ, console):
        return vllm
    console.obstacle("vLLM is not installed, or `vllm` is not on PATH")
    console.notice("assuming a current vLLM with the vllm-gaudi plugin")
    return Vllm(["vllm", "serve"], CURRENT_OPTIONS)


def installed_vllm(environ: Mapping[str, str], console: Console) -> Vllm | None:
    own_scripts = sysconfig.get_path("scripts")
    program = shutil.which("vllm", path=environ.get("PATH")) or shutil.which("vllm", path=own_scripts)
    package = _package_folder()
    if program:
        server, serve = [program, "serve"], [program, "serve"]
    elif package:
        server = [sys.executable, "-m", "vllm.entrypoints.openai.api_server"]
        serve = [*server, "--model"]
    else:
        return None
    # Importing vLLM takes many seconds, so its source is read where the command is known to run that source.
    same_environment = not program or Path(program).parent.samefile(own_scripts)
    options = _options_in_source(package) if package and same_environment else None
    options = options or _options_in_help(server, environ)
    if not options:
        console.warn("vLLM's --help listed no options; assuming a current vLLM with the vllm-gaudi plugin")
    return Vllm(serve, options or CURRENT_OPTIONS)


def _package_folder() -> Path | None:
    spec = find_spec("vllm")
    return Path(spec.origin).parent if spec and spec.origin else None


def _options_in_source(package: Path) -> frozenset[str] | None:
    try:
        source = (package / "engine" / "arg_utils.py").read_text(encoding="utf-8")
    except OSError:
        return None
    options = frozenset(re.findall(rf"""add_argument\(\s*["']({OPTION.pattern})["']""", source))
    return options if UNIVERSAL_OPTION in options else None


def _options_in_help(server: list[str], environ: Mapping[str, str]) -> frozenset[str] | None:
    # Newer releases list only groups for --help; older ones read --help=all as a search for "all".
    for request in ("--help=all", "--help"):
        try:
            result = subprocess.run(
                [*server, request],
                env={**environ, "VLLM_NO_USAGE_STATS": "1", "NO_COLOR": "1"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=HELP_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
        options = frozenset(OPTION.findall(" ".join(head + usage for head, usage in HELP_ENTRY.findall(result.stdout))))
        if UNIVERSAL_OPTION in options:
            return options
    return None
