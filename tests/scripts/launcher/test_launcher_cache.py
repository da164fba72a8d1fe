"""Filling a warmup cache, and what a launch says about one."""

import argparse
import json
import signal
import socket
from pathlib import Path

import pytest

from dsa_indexer.scripts.launcher import fill, trial_run
from dsa_indexer.scripts.warmup import command as warmup_command
from dsa_indexer.warmup.server_buckets import read_bucket_file
from tests.scripts.launcher.machine import INDEXER_CONFIG, free_address

CACHE = Path("my cache")


@pytest.fixture
def fill_server(machine, monkeypatch):
    monkeypatch.setattr(trial_run, "POLL_SECONDS", 0.02)
    machine.add_vllm()
    machine.add_cards()
    address = free_address()
    return lambda *flags, **variables: machine.run("-S", "-c", CACHE, "-a", address, *flags, script=fill, **variables)


def test_a_filled_cache_is_fresh_until_a_named_field_changes(machine, fill_server):
    CACHE.mkdir()
    (CACHE / "mine").write_text("kept")
    assert "has not filled" in machine.dry_run("-c", CACHE).err
    result = fill_server("-k", 256, "-e", "--api-key hush")
    assert result.status == 0, result.err
    assert (machine.folder / "signal").read_text() == str(int(signal.SIGTERM))
    assert machine.started()["environ"]["PT_HPU_RECIPE_CACHE_CONFIG"] == f"{CACHE.absolute()},false,40960"
    assert (CACHE / "mine").read_text() == "kept"
    assert "hush" not in result.err + (CACHE / "dsa-indexer.server.json").read_text()

    def report(*flags, **variables):
        return machine.dry_run("-c", CACHE, "-k", 256, *flags, **variables).err

    assert "was filled for these settings" in report("-a", "127.0.0.1:9", "-m", 2)
    assert "step_tokens: the cache has 256, this needs 128" in report("-k", 128)
    assert "tensor_parallel: " in report("-t", 2)
    assert "buckets.VLLM_BUCKETING_FROM_FILE: " in report("-B", 3)
    assert "options.--kv-cache-dtype: " in report("-e", "--kv-cache-dtype fp8_inc")
    assert "model: " in report("-w", machine.add_model("other", {**INDEXER_CONFIG, "index_topk": 9}))
    assert 'chip: the cache has "HL-225", this needs "HL-325L"' in report(FAKE_CHIP="HL-325L")
    (CACHE / "dsa-indexer.server.json").write_text("{")
    assert "is damaged" in report()


@pytest.mark.parametrize(("behaviour", "error"), [("crash", "status 7 before it was warm"), ("idle", "cached nothing")])
def test_a_failed_run_is_not_marked_complete_and_resumes(machine, fill_server, behaviour, error):
    result = fill_server(FAKE_BEHAVIOUR=behaviour)
    assert (result.status, error in result.err) == (2, True)
    assert "has not finished" in machine.dry_run("-c", CACHE).err
    result = fill_server()
    assert (result.status, "Resuming" in result.err) == (0, True)
    assert "was filled" in machine.dry_run("-c", CACHE).err


def test_another_server_on_the_port_is_not_mistaken_for_ours(machine, fill_server):
    with socket.create_server(("127.0.0.1", 0)) as other:
        result = fill_server("-a", f"127.0.0.1:{other.getsockname()[1]}")
    assert (result.status, "is in use" in result.err, machine.record.exists()) == (2, True, False)


def test_the_server_is_warmed_in_private(machine):
    result = machine.dry_run("-S", "-c", CACHE, "-a", "192.0.2.1:8000", script=fill)
    assert (result.option("--host"), result.variables["VLLM_HOST_IP"]) == ("127.0.0.1", "192.0.2.1")


@pytest.mark.parametrize(
    ("flags", "variables", "error"),
    [
        ("", {}, "-c must name the folder"),
        ("-c c -s", {}, "-s skips warmup"),
        ("-c c -S", {"VLLM_SKIP_WARMUP": "1"}, "VLLM_SKIP_WARMUP is set"),
        ("-c c -S", {"PT_HPU_RECIPE_CACHE_CONFIG": "/other,false,1"}, "would not fill -c"),
        ("-c c -S -e --headless", {}, "leave --headless out"),
        ("-c c -w llama", {"DSA_INDEXER": "0"}, "no indexer to warm"),
    ],
)
def test_runs_that_would_fill_nothing_are_refused(machine, flags, variables, error):
    assert error in machine.refusal(*flags.split(), script=fill, **variables)


def test_without_s_the_flags_become_those_of_the_warmup_command(machine):
    extra = "--num-gpu-blocks-override 9 -sc " + json.dumps({"method": "mtp", "num_speculative_tokens": 1})
    result = machine.dry_run("-c", CACHE, "-k", 256, "-M", 64, "-m", 3, "-u", 0.5, "-e", extra, script=fill)
    parser = argparse.ArgumentParser()
    warmup_command.add_options(parser)
    args = parser.parse_args(result.command[result.command.index("warmup") + 1 :])
    assert (args.cache_dir, args.model) == (str(CACHE.absolute()), machine.model)
    assert (args.max_model_len, args.max_num_batched_tokens, args.max_num_seqs) == (512, 256, 2)
    assert (args.num_blocks, args.speculative_tokens) == (9, 1)
    assert max(query for _, query, _ in read_bucket_file(args.buckets).prompt) == 256
    assert result.variables == {
        "PT_HPU_LAZY_MODE": "0",
        "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB": "64",
        "HLS_MODULE_ID": "3",
    }
    assert "-u has no effect" in result.err


def test_without_s_a_bad_folder_is_refused_before_it_is_made(machine):
    assert "no comma" in machine.refusal("-c", "a,b", "-D", script=fill)
