"""The shell scripts themselves, as processes, and the examples in their README."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest

from dsa_indexer.scripts import chunked_prefill_example
from dsa_indexer.scripts.launcher import fill, serve
from tests.scripts.launcher.machine import INDEXER_CONFIG, SCRIPTS, SMALL, free_address

START, GENERATE = "start_gaudi_vllm_server.sh", "generate_warmup_cache.sh"
README = (SCRIPTS / "README.md").read_text()


@pytest.fixture
def shell(machine):
    for tool in ("bash", "dirname", "readlink"):
        (machine.bin / tool).symlink_to(shutil.which(tool))
    machine.add_vllm()
    machine.add_cards()
    machine.environ.update(FAKE_BEHAVIOUR="hang", PYTHONPATH=os.environ.get("PYTHONPATH", ""))
    processes = []

    def start(script, *flags):
        """Returns once the fake server runs."""
        machine.add_tool("python3", f'exec {shlex.quote(sys.executable)} "$@"')
        (link := machine.folder / "link to script").symlink_to(SCRIPTS / script)
        command = [link, "-w", machine.model, *SMALL, "-a", free_address(), *flags]
        processes.append(process := subprocess.Popen(command, env=machine.environ))
        wait_until(lambda: machine.record.exists() or process.poll() is not None)
        return process

    yield start
    for process in processes:
        process.kill()
        process.wait()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_server_replaces_the_script_and_gets_text_as_typed(machine, shell):
    model = machine.add_model("it's a $(echo > pwned) *", INDEXER_CONFIG)
    overrides = '{"a b": "$(echo > pwned); `echo > pwned`"}'
    (machine.folder / "argparse.py").write_text("raise SystemExit('imported from the current folder')")
    machine.environ["PYTHONPATH"] = machine.environ["PYTHONPATH"].strip(":") or str(machine.bin)
    process = shell(START, "-w", model, "-m", "5", "-k", "256", "-c", "my cache", "-e", f"--hf-overrides '{overrides}'")
    started = machine.started()
    assert started["pid"] == process.pid
    assert (started["arguments"][1], started["arguments"][-1]) == (model, overrides)
    assert started["environ"]["FAKE_BINDING"] == "-C 50-59 -p 1"
    assert os.path.isfile(started["environ"]["VLLM_BUCKETING_FROM_FILE"])
    assert not (machine.folder / "pwned").exists()
    process.terminate()
    assert process.wait(10) == 40


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_fill_stops_its_server(machine, shell, number, status):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    process = shell(GENERATE, "-S", "-c", "cache")
    signal.signal(signal.SIGINT, previous)
    process.send_signal(number)
    assert process.wait(10) == status
    wait_until((machine.folder / "signal").exists)
    assert "has not finished" in machine.dry_run("-c", "cache").err


def test_a_dry_runs_output_is_a_script_that_starts_the_same_server(machine, shell):
    result = machine.dry_run("-c", "it's $HOME", "-e", """--hf-overrides {"a": "$PATH"}""")
    assert (
        subprocess.run(["bash", "-c", result.out], env={**machine.environ, "FAKE_BEHAVIOUR": "crash"}).returncode == 7
    )
    assert machine.started()["arguments"] == result.command[1:]
    assert result.variables.items() <= machine.started()["environ"].items()


def test_without_a_python_that_has_the_package(machine, shell):
    machine.add_tool("python3", "exit 1")
    script = shutil.copy(SCRIPTS / START, machine.bin)
    result = subprocess.run([script, "-h"], env=machine.environ, capture_output=True, text=True)
    assert (result.returncode, "no Python on PATH has dsa-indexer" in result.stderr) == (2, True)


def test_asking_the_cpu_script_for_help_installs_nothing(machine, shell):
    result = subprocess.run([SCRIPTS / "serve_on_cpu.sh", "-h"], env=machine.environ, capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()[:2], result.stderr) == (0, ["usage:", "serve_on_cpu.sh"], "")


def test_the_readmes_example_prints_what_it_shows(capsys):
    assert chunked_prefill_example.main() == 0
    assert capsys.readouterr().out in README


def test_the_readmes_commands_are_accepted(machine):
    lines = re.findall(rf"^({START}|{GENERATE}) (.*)", README.replace("\\\n", ""), re.MULTILINE)
    assert {script for script, _ in lines} == {START, GENERATE}
    for script, flags in lines:
        # A cap of 2 keeps the design short.
        arguments = [*shlex.split(flags, comments=True), "-D", "-B", "2"]
        assert (serve if script == START else fill).main(arguments, machine.environ) == 0
