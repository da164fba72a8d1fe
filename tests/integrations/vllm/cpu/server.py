"""A real vLLM server on the loopback, started as a user would, with the probe beside the plugin."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsa_indexer.scripts.launcher.trial_run import _end_with_parent
from tests.scripts.launcher.machine import SCRIPTS, free_address
from tests.support.paths import ROOT

START_SECONDS = REQUEST_SECONDS = 600


class Server:
    def __init__(self, folder, address):
        self.folder, self.address = folder, address

    @property
    def log(self):
        return (self.folder / "server.log").read_text(errors="replace")

    @property
    def steps(self):
        return [json.loads(line) for line in (self.folder / "steps.jsonl").read_text().splitlines()]

    def request(self, path, body=None):
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=REQUEST_SECONDS)) as connection:
            method, payload = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, payload, {"Content-Type": "application/json"})
            response = connection.getresponse()
            text = response.read().decode()
        assert response.status == 200, f"{text}\n{self.log[-6000:]}"
        return json.loads(text or "null")

    def complete(self, prompts, **options):
        """Greedy, and all at once."""
        body = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True, **options}
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.request("/v1/completions", {"prompt": prompt, **body}), prompts))


@contextlib.contextmanager
def rehearse(folder, user_cache, backend, *flags):
    (metadata := folder / "probe-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: probe\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "[vllm.general_plugins]\nprobe = tests.integrations.vllm.cpu.probe:install\n"
    )
    environ = {
        **{name: value for name, value in os.environ.items() if not name.startswith(("VLLM_", "DSA_", "TRITON_"))},
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]),
        "XDG_CACHE_HOME": str(user_cache),
        "VLLM_PLUGINS": "dsa_indexer,probe",
        "PROBE_FOLDER": str(folder),
        "PROBE_BACKEND": backend,
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "1",
    }
    server = Server(folder, free_address())
    command = [SCRIPTS / "start_gaudi_vllm_server.sh", "-R", "-a", server.address, *map(str, flags)]
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(
            command,
            env=environ,
            cwd=folder,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=_end_with_parent,
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while "Application startup complete" not in server.log:
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"the server did not start:\n{server.log[-8000:]}")
            time.sleep(0.2)
        yield server
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
