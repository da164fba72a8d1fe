"""Runs each engine in a process of its own: vLLM settles its platform and its switches once for a process."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from dsa_indexer.scripts.launcher.trial_run import _end_with_parent
from tests.integrations.vllm.engine.setups import MODEL, RESULT, STEPS
from tests.support.paths import ROOT

SECONDS = float(os.environ.get("ENGINE_TEST_SECONDS", "600"))  # for a child's whole life
LOG_LINES, LINE_WIDTH = 24, 200
# Read as tests are collected: one that runs vLLM in this process hides the GPU from all children after it.
INHERITED = {name: value for name, value in os.environ.items() if not name.startswith(("VLLM_", "DSA_"))}
ENVIRON = {
    "VLLM_PLUGINS": "dsa_indexer",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}


class Child:
    def __init__(self, folder, module, arguments, environ):
        self.folder, self._deadline = folder, time.monotonic() + SECONDS
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        folder.mkdir(exist_ok=True)
        with (folder / "engine.log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", module, *arguments],
                env={**INHERITED, **ENVIRON, "PYTHONPATH": paths, **environ},
                cwd=folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=_end_with_parent,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    @property
    def log(self):
        return (self.folder / "engine.log").read_text(errors="replace")

    @property
    def steps(self):
        return [json.loads(line) for line in (self.folder / STEPS).read_text().splitlines()]

    @property
    def seconds_left(self):
        return max(self._deadline - time.monotonic(), 1e-3)

    def wait_for(self, is_ready):
        while True:
            status = self._process.poll()
            if is_ready():
                return
            if status is not None:
                self.fail(f"ended with status {status}")
            if time.monotonic() > self._deadline:
                self._process.send_signal(signal.SIGUSR1)  # an offline engine then prints its stack
                time.sleep(0.5)
                self.fail(f"took more than {SECONDS:g} s")
            time.sleep(0.2)

    def result(self):
        self.wait_for((self.folder / RESULT).exists)
        return json.loads((self.folder / RESULT).read_text())

    def fail(self, reason):
        lines = [line[:LINE_WIDTH] for line in self.log.splitlines() if not line.rstrip().endswith("^")]
        shown = "\n".join(_cause(lines))
        pytest.fail(f"the engine {reason}. From {self.folder / 'engine.log'}:\n{shown}", pytrace=False)


def _cause(lines):
    """The stack of an engine that hung, or the traceback of a server's core, which its front end's would bury."""
    in_traceback = False
    for at, line in enumerate(lines):
        if "(most recent call first)" in line:
            return lines[max(at - 6, 0) : at + LOG_LINES - 6]
        in_traceback |= all(words in line for words in ("EngineCore", "ERROR", "(most recent call last)"))
        if in_traceback and re.search(r"(Error|Exception)(:|$)", line):
            return lines[max(at + 4 - LOG_LINES, 0) : at + 4]
    return lines[-LOG_LINES:]


def offline_engine(folder, setup):
    environ = {**setup.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    return Child(folder, "tests.integrations.vllm.engine.offline_engine", [json.dumps(setup)], environ)


def http_server(folder, setup, address):
    host, port = address.split(":")
    flags = [
        f"--{name.replace('_', '-')}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in {**setup.arguments, "host": host, "port": port}.items()
    ]
    return Child(folder, "vllm.entrypoints.cli.main", ["serve", MODEL, *flags], setup.environ)
