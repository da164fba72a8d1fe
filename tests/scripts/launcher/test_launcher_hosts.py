"""The launcher against each release of vLLM, kind of model and layout of cards."""

import socket
import sys
from types import SimpleNamespace

import pytest

from dsa_indexer.scripts.launcher import installed
from tests.scripts.launcher.fake_vllm import RELEASES
from tests.scripts.launcher.machine import free_address


@pytest.mark.parametrize("release", RELEASES)
def test_only_options_of_the_installed_release_are_passed(machine, release):
    machine.add_vllm(release)
    result = machine.dry_run("-k", 256, "-g", 4096, "-p", 2, "-n", 2)
    passed, known = {word for word in result.command if word.startswith("--")}, set(RELEASES[release].split())
    assert passed <= known
    assert ("--disable-log-requests" in passed) == ("fork" in release)
    assert ("-g has no effect" in result.err) == (release == "minimal")
    assert ("-n has no effect" in result.err) == (release != "late fork")
    assert not machine.record.exists()


def test_the_early_fork_chunks_only_without_its_padding_aware_scheduler(machine):
    machine.add_vllm("fork")
    result = machine.dry_run("-k", 256)
    assert result.option("--use-padding-aware-scheduling") == "false"
    assert "--max-num-prefill-seqs" not in result.command
    assert "-k has no effect" in result.err
    machine.add_vllm("late fork")
    result = machine.dry_run("-k", 256, "-n", 2)
    assert (result.option("--max-num-prefill-seqs"), result.option("--max-num-mixed-seqs")) == ("1", "2")
    assert "warning" not in result.err


def test_a_vllm_in_this_environment_is_read_not_run(machine, monkeypatch):
    (engine := machine.folder / "vllm/engine").mkdir(parents=True)
    (engine / "arg_utils.py").write_text(
        "group.add_argument('--max-model-len')\ngroup.add_argument(\n  \"--max-num-prefill-seqs\", type=int)\n"
        "raise SystemExit('--disable-log-requests')"
    )
    monkeypatch.setattr(installed, "find_spec", lambda _: SimpleNamespace(origin=str(engine.parent / "__init__.py")))
    result = machine.dry_run()
    assert result.command[:5] == [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", machine.model]
    assert result.option("--max-num-prefill-seqs") == "1"
    assert "--disable-log-requests" not in result.command


def test_without_vllm_only_a_dry_run_works(machine):
    assert "vLLM is not installed" in machine.refusal("-a", free_address())
    assert machine.dry_run().command[:3] == ["vllm", "serve", machine.model]


def test_a_vllm_whose_help_fails_is_taken_for_current(machine):
    machine.add_tool("vllm", "exit 1")
    assert "listed no options" in machine.dry_run().err


def test_a_port_in_use_is_refused(machine):
    with socket.create_server(("127.0.0.1", 0)) as other:
        assert "is in use" in machine.refusal("-a", f"127.0.0.1:{other.getsockname()[1]}")


@pytest.mark.parametrize(
    ("name", "config", "indexer", "experts"),
    [
        ("dense", {"model_type": "llama", "num_local_experts": 0}, False, False),
        ("moe", {"num_local_experts": 8}, False, True),
        ("nested", {"text_config": {"index_topk": 8}}, True, True),
        ("regions", {"model_type": "step5", "text_config": {"sparse_config": {"topk": 8}}}, True, True),
        ("regions off", {"model_type": "step5", "sparse_config": {"enabled": False}}, False, False),
        ("Llama-4-Scout-17B-16E-Instruct", {"num_local_experts": 16}, False, False),
    ],
)
def test_the_models_config_decides(machine, name, config, indexer, experts):
    result = machine.dry_run("-w", machine.add_model(name, config), DSA_INDEXER="0")
    assert ("VLLM_CONTIGUOUS_PA" in result.variables) == indexer
    assert ("--enable-expert-parallel" in result.command) == experts


def test_a_dry_run_never_downloads(machine, monkeypatch):
    downloads = []
    hub = SimpleNamespace(
        hf_hub_download=lambda *a, **_: downloads.append(a), try_to_load_from_cache=lambda *a, **_: None
    )
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    result = machine.dry_run("-w", "deepseek-ai/DeepSeek-V3.2")
    assert "-D downloads nothing" in result.err
    assert result.variables["VLLM_CONTIGUOUS_PA"] == "false"
    assert not downloads


def test_missing_and_damaged_models(machine):
    assert "does not exist" in machine.refusal("-w", "./absent", "-a", free_address())
    assert "a launch here would stop: -w names" in machine.dry_run("-w", "./absent").err
    (machine.folder / "config.json").write_text("{")
    assert "config.json is not valid JSON" in machine.refusal("-D", "-w", ".")


@pytest.mark.parametrize(
    ("flags", "variables", "selected", "binding"),
    [
        ("-m 5", {}, {"HLS_MODULE_ID": "5"}, "numactl -C 50-59 -p 1"),
        ("-m 0,3 -t 2", {}, {"HABANA_VISIBLE_MODULES": "0,3"}, "numactl -C 0-9,30-39 -p 0"),
        ("-m 1", {"FAKE_CORES": "0-7"}, {"HLS_MODULE_ID": "1"}, "numactl -C 2-3 -p 0"),
        ("-m 3,4 -r 2", {}, {"HABANA_VISIBLE_MODULES": "3,4"}, ""),
        ("", {"FAKE_BUSY_INDEX": "1"}, {"HABANA_VISIBLE_MODULES": "0,1,2,3,4,5,7"}, ""),
        ("", {"HABANA_VISIBLE_MODULES": "all"}, {"HABANA_VISIBLE_MODULES": "0,1,2,3,4,5,6,7"}, ""),
        ("", {"HABANA_VISIBLE_MODULES": "2,3"}, {"HABANA_VISIBLE_MODULES": "2,3"}, ""),
    ],
)
def test_modules_and_their_cores(machine, flags, variables, selected, binding):
    machine.add_cards()
    result = machine.dry_run(*flags.split(), **variables)
    assert {name: value for name, value in result.variables.items() if "MODULE" in name} == selected
    assert result.command[: result.command.index("vllm")] == binding.split()


@pytest.mark.parametrize(
    ("flags", "error"),
    [("-m 6", "module 6 is busy or absent"), ("-m 9", "module 9 is busy or absent"), ("-t 8", "8 cards are needed")],
)
def test_busy_modules_stop_a_launch(machine, flags, error):
    machine.add_cards()
    machine.add_vllm()
    assert error in machine.refusal(*flags.split(), "-a", free_address(), FAKE_BUSY_INDEX="1")
