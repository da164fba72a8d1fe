"""The cache folder's manifest, and the command that fills it."""

import errno
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.hpu.runner import CompilingRunner
from dsa_indexer.scripts.cli import main
from dsa_indexer.scripts.warmup import command
from dsa_indexer.sharding.lone_rank import LoneRank
from dsa_indexer.warmup.cache_dir import DamagedManifest, WarmupCache, cache_environment
from dsa_indexer.warmup.facts import indexer_facts
from tests.support.paths import DATA

FACTS = {"config": {"topk": 8, "pad": True}, "buckets": (128, 256), "chip": "GAUDI2"}


@pytest.fixture
def notices():
    return []


@pytest.fixture
def folder(tmp_path, notices):
    (tmp_path / "notes.txt").write_text("the user's own")
    yield WarmupCache(tmp_path, notices.append)
    assert (tmp_path / "notes.txt").read_text() == "the user's own"


def fill(folder, facts=FACTS, then=None):
    with folder.filling(facts, "indexer"):
        (folder.directory / "a.recipe").write_text("compiled")
        if then:
            raise then


def test_staleness_names_the_field(folder):
    assert "does not exist" in folder.staleness(FACTS, "indexer")[0]
    fill(folder)
    assert folder.staleness(FACTS, "indexer") == []
    assert folder.staleness({**FACTS, "config": {"topk": 16, "pad": True}, "chip": "GAUDI3"}, "indexer") == [
        "config.topk: the cache has 8, this needs 16",
        'chip: the cache has "GAUDI2", this needs "GAUDI3"',
    ]
    (folder.directory / "a.recipe").unlink()
    assert folder.staleness(FACTS, "indexer") == ["files: the cache has lost 1 of its 1, such as a.recipe"]


@pytest.mark.parametrize("path", ["b.metadata", "rank0/b.recipe", "triton/key/b.cubin", "inductor/fxgraph/b"])
def test_other_files_neither_hide_a_loss_nor_count_as_one(folder, path):
    compiled, log = folder.directory / path, folder.directory / "server.log"
    compiled.parent.mkdir(parents=True, exist_ok=True)
    compiled.write_text("compiled")
    log.touch()
    fill(folder)
    log.unlink()
    assert folder.staleness(FACTS, "indexer") == []
    compiled.unlink()
    log.touch()
    with folder.filling({"chip": "B"}, "indexer"):
        (folder.directory / "later.recipe").write_text("compiled")
    assert folder.staleness(FACTS, "indexer") == [f"files: the cache has lost 1 of its 2, such as {path}"]


def test_a_manifest_of_version_1_opens(folder):
    folder.manifest_path("indexer").write_bytes((DATA / "manifest_v1.json").read_bytes())
    assert folder.staleness(FACTS, "indexer") == ["files: the cache had 1 when filled, and now has 0"]
    (folder.directory / "a.recipe").write_text("compiled")
    assert folder.staleness(FACTS, "indexer") == []


def test_a_killed_run_resumes_and_spoils_no_earlier_one(folder, notices):
    fill(folder)
    program = """
import os, signal, sys
from dsa_indexer.warmup.cache_dir import WarmupCache
with WarmupCache(sys.argv[1]).filling({"chip": "GAUDI3"}, "indexer"):
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", program, folder.directory], check=False).returncode == -9
    assert folder.staleness(FACTS, "indexer") == []
    assert folder.staleness({"chip": "GAUDI3"}, "indexer") == ["complete: the run that was filling it has not finished"]
    fill(folder, {"chip": "GAUDI3"})
    assert notices[0].startswith("Resuming")
    assert folder.staleness({"chip": "GAUDI3"}, "indexer") == []


@pytest.mark.parametrize("kept_bytes", [0, 20, 4000])
def test_a_library_that_a_killed_run_left_unfinished_is_stale_and_then_built_again(folder, kept_bytes):
    fill(folder)
    whole = Path(torch._C.__file__).read_bytes()
    (libraries := folder.directory / "inductor" / "ab").mkdir(parents=True)
    (libraries / "whole.so").write_bytes(whole)
    (libraries / "cut.so").write_bytes(whole[:kept_bytes])
    assert folder.staleness(FACTS, "indexer") == ["files: the cache has 1 cut short, such as inductor/ab/cut.so"]
    fill(folder)
    assert [path.name for path in libraries.iterdir()] == ["whole.so"]
    assert folder.staleness(FACTS, "indexer") == []


def test_a_kernel_that_lost_part_of_a_file_is_compiled_again(folder):
    (kernel := folder.directory / "triton" / "KEY").mkdir(parents=True)
    for name in ("a.cubin", "a.json", "__grp__a.json"):
        (kernel / name).write_text("compiled")
    fill(folder)
    (kernel / "a.cubin").write_text("comp")
    assert "cut short" in folder.staleness(FACTS, "indexer")[0]
    fill(folder)
    assert [path.name for path in kernel.iterdir()] == ["a.json"]


def test_another_thread_count_is_stale(folder, monkeypatch):
    indexer = Indexer(IndexerConfig(), "cpu", compile=True)
    fill(folder, indexer_facts(indexer, 1, [], folder.directory))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1000)
    (line,) = folder.staleness(indexer_facts(indexer, 1, [], folder.directory), "indexer")
    assert line.startswith("threads: ")


def test_a_cache_for_eight_ranks_holds_the_programs_of_a_servers_prefill(tmp_path, monkeypatch):
    programs, results = set(), {}

    def record(runner, program, *tensors, **constants):
        """Gives zeros of the program's shapes, which every later operator takes."""
        signature = (program, *constants.items(), *((tensor.shape, tensor.dtype) for tensor in tensors))
        programs.add(signature)
        if signature not in results:
            results[signature] = program(*(torch.empty_like(each, device="meta") for each in tensors), **constants)
        return tuple(torch.zeros_like(each, device="cpu") for each in results[signature])

    def warmed_for(ranks):
        programs.clear()
        flags = f"--model {model} --max-model-len 16K --chunk-size 1K --max-num-seqs 1 --max-scratch-mb 16 --device cpu"
        assert main(["warmup", "--cache-dir", str(tmp_path), "--tensor-parallel-size", ranks, *flags.split()]) == 0
        return set(programs)

    (model := tmp_path / "config.json").write_text('{"index_n_heads": 4, "index_head_dim": 16, "index_topk": 64}')
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(CompilingRunner, "run", record)
    for_one, for_eight = warmed_for("1"), warmed_for("8")
    programs.clear()
    limits = {"max_model_len": 16384, "max_num_batched_tokens": 1024, "max_num_seqs": 1, "max_scratch_mb": 16}
    config = IndexerConfig.from_model(model, **limits)
    server = Indexer(config, "cpu", compile=True, group=LoneRank(3, 8), shard="rows", min_saved_pairs=0)
    starts, table = torch.tensor([0, 1024]), torch.zeros((1, 128), dtype=torch.int32)
    for context in (4096, 10240, 16384):
        plan = server.plan_from_device(starts, torch.tensor([context]), table, 1024, 1024, context)
        server.select(plan, torch.ones(1024, 4, 16), torch.ones(1024, 4), server.new_cache(1))
    assert programs <= for_eight
    assert not programs <= for_one


def test_a_second_run_waits_for_the_first(folder):
    waiting = threading.Event()
    second = threading.Thread(target=fill, args=(WarmupCache(folder.directory, lambda _: waiting.set()), {"chip": "B"}))
    with folder.filling(FACTS, "indexer"):
        second.start()
        assert waiting.wait(30)
        assert not (folder.directory / "a.recipe").exists()
    second.join()
    assert folder.staleness(FACTS, "indexer") == folder.staleness({"chip": "B"}, "indexer") == []


def test_a_full_disk_loses_nothing(folder, monkeypatch):
    fill(folder)
    manifest, full = folder.manifest_path("indexer").read_bytes(), OSError(errno.ENOSPC, "No space left on device")

    def fail(descriptor):
        raise full

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        with pytest.raises(OSError, match=r"is full\. What was compiled is kept"):
            fill(folder, {"chip": "B"})
    assert folder.manifest_path("indexer").read_bytes() == manifest
    assert not list(folder.directory.glob("*.tmp"))
    with pytest.raises(OSError, match="is full"):
        fill(folder, {"chip": "B"}, then=full)
    assert folder.staleness({"chip": "B"}, "indexer")[0].startswith("complete")


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b'{"format": "dsa-ind',
        b"\xff\xfe\x00",
        b"[]",
        b'{"format": "dsa-indexer warmup manifest", "version": 1, "entries": [1]}',
    ],
)
def test_a_damaged_manifest_is_set_aside(folder, notices, damage):
    folder.manifest_path("indexer").write_bytes(damage)
    with pytest.raises(DamagedManifest):
        folder.staleness(FACTS, "indexer")
    fill(folder)
    assert "is damaged" in notices[0]
    assert (folder.directory / "dsa-indexer.indexer.json.damaged-1").read_bytes() == damage
    assert folder.staleness(FACTS, "indexer") == []


def test_a_later_format_is_left_alone(folder):
    text = '{"format": "dsa-indexer warmup manifest", "version": 2}'
    folder.manifest_path("indexer").write_text(text)
    with pytest.raises(ValueError, match="has format version 2"):
        fill(folder)
    assert folder.manifest_path("indexer").read_text() == text


def test_gaudi_is_never_told_to_wipe_the_folder():
    assert cache_environment("/a b")["PT_HPU_RECIPE_CACHE_CONFIG"] == "/a b,false,40960"
    with pytest.raises(ValueError, match="no comma"):
        cache_environment("/a,true")


def test_inductor_is_given_no_path_that_it_would_split(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert main(["warmup", "--cache-dir", str(tmp_path / "a b"), "--device", "cpu"]) == 2
    assert "must have no space" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_each_of_a_models_ratios_is_warmed(tmp_path, monkeypatch):
    model, warmed = tmp_path / "config.json", []
    model.write_text(
        json.dumps({"index_n_heads": 2, "index_head_dim": 32, "index_topk": 8, "compress_ratios": [1, 2, 2]})
    )
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(command, "warm_up", lambda indexer, *_: warmed.append(indexer.config.compress_ratio))
    flags = ["warmup", "--cache-dir", str(tmp_path / "cache"), "--model", str(model), "--device", "cpu"]
    assert (main([*flags, "--verify"]), main(flags), main([*flags, "--verify"])) == (1, 0, 0)
    assert warmed == [1, 2]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_second_process_starts_without_compiling(device, tmp_path, capsys, monkeypatch):
    model = tmp_path / "config.json"
    model.write_text(json.dumps({"index_n_heads": 2, "index_head_dim": 32, "index_topk": 8}))
    flags = ["warmup", "--cache-dir", str(tmp_path / "cache"), "--model", str(model), "--device", device, "--json"]
    flags += ["--max-model-len", "128", "--chunk-size", "1", "--max-num-seqs", "1"]

    def start():
        program = [sys.executable, "-m", "dsa_indexer.scripts", *flags]
        return json.loads(subprocess.run(program, capture_output=True, check=True).stdout)

    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # as in this process, which verifies
    cold, warm = start(), start()
    assert cold["new_files"] >= cold["graphs"] > 0
    assert warm["new_files"] == 0

    monkeypatch.setattr(os, "environ", dict(os.environ))  # the command points the compilers at its folder
    assert main([*flags, "--verify"]) == 0
    capsys.readouterr()
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert main([*flags, "--verify", "--max-num-seqs", "2"]) == 1
    stale = json.loads(capsys.readouterr().out)["stale"]
    assert [line.partition(":")[0] for line in stale] == ["config.max_num_seqs", "software.torch"]
