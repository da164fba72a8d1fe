"""What the launcher does unasked opens nothing, prints no secret and serves the model as it is."""

import subprocess

import pytest

from dsa_indexer.scripts.launcher import fill, serve
from tests.scripts.launcher.machine import INDEXER_CONFIG, Result, free_address


def run_as_given(machine, capsys, model, *flags):
    return Result(serve.main(["-D", "-w", model, "-b", "2", *flags], machine.environ), *capsys.readouterr())


def test_development_endpoints_and_remote_code_are_opt_in(machine):
    result = machine.dry_run("-a", "0.0.0.0:8000")
    assert "VLLM_SERVER_DEV_MODE" not in result.variables
    assert "--trust-remote-code" not in result.command
    assert "development endpoints" in machine.dry_run("-a", "0.0.0.0:8000", VLLM_SERVER_DEV_MODE="1").err


def test_a_step_may_take_an_hour_unless_the_user_says_otherwise(machine):
    name = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"
    assert machine.dry_run().variables[name] == "3600"
    assert machine.dry_run(**{name: "60"}).variables[name] == "60"


def test_a_model_with_its_own_code_is_told_the_flag(machine):
    model = machine.add_model("custom", {"model_type": "custom", "auto_map": {"AutoConfig": "config.Custom"}})
    assert '-e "--trust-remote-code"' in machine.dry_run("-w", model).err
    trusted = machine.dry_run("-w", model, "-e", "--trust-remote-code")
    assert "--trust-remote-code" in trusted.command
    assert "its own code" not in trusted.err


@pytest.mark.parametrize(
    "extra",
    [
        "--api-key hunter2 hunter2b",
        "--api_key=hunter2",
        "--api-k -hunter2",
        "--hf-token hunter2 --seed 1",
        '--model-loader-extra-config {"s3_secret_access_key": "hunter2"}',
        "--kv-transfer-config.password hunter2",
        "--otlp-traces-endpoint https://user:hunter2@localhost",
    ],
)
def test_no_secret_is_printed(machine, extra):
    result = machine.dry_run("-e", extra)
    assert "hunter2" not in result.out + result.err


def test_a_misquoted_secret_is_not_repeated(machine):
    assert "hunter2" not in machine.refusal("-e", "--api-key", "hunter2")


def test_the_printed_script_takes_its_key_from_the_environment(machine):
    machine.add_vllm()
    script = machine.dry_run("-e", "--api-key hunter2").out
    assert '--api-key "${VLLM_API_KEY:?}"' in script
    refused = subprocess.run(["/bin/sh", "-c", script], env=machine.environ, capture_output=True, text=True)
    assert "VLLM_API_KEY" in refused.stderr
    assert not machine.record.exists()


@pytest.mark.parametrize("address", ["127.0.0.1:8000", "localhost:8000", "[::1]:8000", "0.0.0.0:8000"])
def test_the_ranks_of_one_machine_talk_over_the_loopback(machine, address):
    variables = machine.dry_run("-a", address, "-t", 8).variables
    assert variables["GLOO_SOCKET_IFNAME"] == variables["HCCL_SOCKET_IFNAME"] == "lo"


@pytest.mark.parametrize("script", [serve, fill])
@pytest.mark.parametrize(("release", "lazy"), [("current", "0"), ("fork", "1")])
def test_the_mode_follows_the_installed_server(machine, tmp_path, script, release, lazy):
    machine.add_vllm(release)
    assert machine.dry_run("-c", tmp_path / "cache", script=script).variables["PT_HPU_LAZY_MODE"] == lazy


def test_an_unread_config_stops_a_launch_unless_the_user_has_said(machine, monkeypatch):
    import huggingface_hub

    def unreachable(*arguments, **options):
        raise OSError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", unreachable)
    machine.add_vllm()
    assert "set DSA_INDEXER=1" in machine.refusal("-w", "someone/model", "-a", free_address())
    said = machine.dry_run("-w", "someone/model", DSA_INDEXER="1")
    assert said.variables["VLLM_CONTIGUOUS_PA"] == "false"
    assert "set DSA_INDEXER=1" not in said.err


@pytest.mark.parametrize("flags", [("-e", "--max-model-len auto"), ("-e", "--max-model-len -1"), ("-x", "auto")])
def test_a_length_of_auto_reaches_vllm_with_buckets_for_the_models_own(machine, capsys, flags):
    model = machine.add_model("short", {**INDEXER_CONFIG, "max_position_embeddings": 1024})
    result = run_as_given(machine, capsys, model, *flags)
    assert result.option("--max-model-len") == "auto"
    same = run_as_given(machine, capsys, model, "-x", "1024")
    assert result.variables["VLLM_BUCKETING_FROM_FILE"] == same.variables["VLLM_BUCKETING_FROM_FILE"]


@pytest.mark.parametrize("flags", [(), ("-x", "1000")])
def test_the_length_stays_within_the_models_own(machine, capsys, flags):
    model = machine.add_model("short", {**INDEXER_CONFIG, "max_position_embeddings": 1000})
    result = run_as_given(machine, capsys, model, *flags)
    assert result.option("--max-model-len") == "896"
    assert "VLLM_ALLOW_LONG_MAX_MODEL_LEN" not in result.variables


def test_the_indexers_cache_is_filled_for_the_servers_ranks(machine, tmp_path):
    assert machine.dry_run("-c", tmp_path / "cache", "-t", 8, script=fill).option("--tensor-parallel-size") == "8"
