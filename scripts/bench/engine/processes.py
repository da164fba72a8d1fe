"""Runs engines as child processes: together while they start, and one at a time while they are timed."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dsa_indexer.integrations.vllm import SWITCH
from dsa_indexer.scripts.bench.engine.trials import CACHED_TOKENS
from dsa_indexer.scripts.support.random_model import ENVIRONMENT, RandomModel

CHILD = "dsa_indexer.scripts.bench.engine.child"
LAYER_BYTES = 200 << 20  # of BF16 weights
WORKING_BYTES = 13 << 29  # activations, the indexer's scratch, graphs and a CUDA context, with room to spare
ANNOUNCEMENT = re.compile(r"dsa-indexer \S+ is active.*")
QUOTED_LINES = 60

Report = dict[str, Any]


class Engine(NamedTuple):
    title: str  # of the model
    model: RandomModel
    plugin: bool

    @property
    def name(self) -> str:
        return f"{self.title}, {'with the plugin' if self.plugin else 'stock'}"

    @property
    def gpu_bytes(self) -> int:
        layers = self.model.layers + 2 * bool(self.model.drafts)  # an MTP layer's own projection is as large again
        return layers * LAYER_BYTES + CACHED_TOKENS * self.model.cached_token_bytes + WORKING_BYTES


class EngineFailed(Exception):
    pass


def waves(engines: Sequence[Engine], free_bytes: int) -> list[list[Engine]]:
    """Runs of engines that fit the GPU together. One that seems too large is tried alone."""
    found: list[list[Engine]] = []
    for engine in engines:
        if not found or sum(each.gpu_bytes for each in (*found[-1], engine)) > free_bytes:
            found.append([])
        found[-1].append(engine)
    return found


def run_wave(
    engines: Sequence[Engine], settings: Mapping[str, Any], environment: Mapping[str, str], tell: Callable[[str], None]
) -> Iterator[tuple[Engine, Report | EngineFailed]]:
    """Each engine's report, or why it has none. One's failure does not stop the others."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.ExitStack() as stack:
        tell(f"starting {'; '.join(engine.name for engine in engines)}")
        children = {}
        for number, engine in enumerate(engines):
            children[engine] = _Child(engine, Path(folder, str(number)), settings, environment)
            stack.callback(children[engine].stop)
        checked = {}
        for engine, child in children.items():
            try:
                checked[engine] = child.checked()
            except EngineFailed as failure:
                yield engine, failure
        for engine, report in checked.items():
            tell(f"timing {engine.name}")
            try:
                yield engine, report | children[engine].timed()
            except EngineFailed as failure:
                yield engine, failure


class _Child:
    def __init__(
        self, engine: Engine, folder: Path, settings: Mapping[str, Any], environment: Mapping[str, str]
    ) -> None:
        folder.mkdir()
        self._engine, self._log = engine, folder / "log"
        own = {SWITCH: str(int(engine.plugin)), "VLLM_LOGGING_LEVEL": "INFO", "PYTHONUNBUFFERED": "1"}
        own["TMPDIR"] = str(folder)  # it is killed, and so removes nothing itself
        reading, writing = os.pipe()
        self._reports = os.fdopen(reading)
        with self._log.open("w") as log, os.fdopen(writing, "w"):
            self._process = subprocess.Popen(
                [sys.executable, "-m", CHILD, json.dumps([writing, str(folder / "model"), engine.model, settings])],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=[writing],
                env={**environment, **ENVIRONMENT, **own},
            )

    def checked(self) -> Report:
        report = self._report()
        announced = ANNOUNCEMENT.findall(self._log.read_text(errors="replace"))
        if self._engine.plugin and not announced:
            raise self._failure("did not load the plugin, which must be installed where vLLM is")
        return {**report, "announcements": announced}

    def timed(self) -> Report:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # the missing report says more
            self._process.stdin.write(b"\n")
        report = self._report()
        self.stop()  # and is gone from the GPU before the next one is timed
        return report

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._reports.close()

    def _report(self) -> Report:
        if line := self._reports.readline():
            return json.loads(line)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)  # for its traceback
        raise self._failure("failed")

    def _failure(self, what: str) -> EngineFailed:
        self.stop()
        lines = self._log.read_text(errors="replace").splitlines()[-QUOTED_LINES:]
        return EngineFailed("\n    ".join((f"{self._engine.name}: the engine {what}. Its log ends:", *lines)))
