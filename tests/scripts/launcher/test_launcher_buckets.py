"""The buckets that the launcher hands each kind of server."""

import random
from pathlib import Path

import pytest

from dsa_indexer.warmup.server_buckets import read_bucket_file

FILE = "VLLM_BUCKETING_FROM_FILE"


def buckets_of(result):
    return read_bucket_file(result.variables[FILE])


def landing(buckets, *step):
    return next(bucket for bucket in sorted(buckets) if all(map(int.__ge__, bucket, step)))


def test_the_file_covers_the_chunks_and_is_all_that_a_dry_run_writes(machine):
    before = set(machine.folder.rglob("*"))
    result = machine.dry_run("-k", 200)
    path, buckets = Path(result.variables[FILE]), buckets_of(result)
    assert {new for new in set(machine.folder.rglob("*")) - before if new.is_file()} == {path}
    assert path.is_relative_to(machine.environ["HOME"])
    assert str(path) in result.err
    assert max(query for _, query, _ in buckets.prompt) == 200
    for context in range(512):
        assert landing(buckets.prompt, 1, min(200, 512 - context), -(-context // 128))
    assert landing(buckets.decode, 2, 1, 8)
    assert "VLLM_EXPONENTIAL_BUCKETING" not in result.variables


def test_servers_with_other_limits_get_other_files_and_a_damaged_one_is_rewritten(machine):
    first = machine.dry_run("-k", 200, "-c", "my cache")
    path, buckets = Path(first.variables[FILE]), buckets_of(first)
    assert path.parent == machine.folder / "my cache"
    assert machine.dry_run("-k", 256, "-c", "my cache").variables[FILE] != str(path)
    path.write_text("(1, 1")
    assert buckets_of(machine.dry_run("-k", 200, "-c", "my cache")) == buckets


def test_an_unwritable_home_is_explained(machine):
    (machine.folder / "home").touch()
    assert "XDG_CACHE_HOME" in machine.refusal("-D")
    assert machine.dry_run(XDG_CACHE_HOME="elsewhere").variables[FILE].startswith(str(machine.folder / "elsewhere"))


@pytest.mark.parametrize("bound", [0.25, 0.5])
def test_l_bounds_padding(machine, bound):
    prompt = buckets_of(machine.dry_run("-x", 2048, "-l", bound)).prompt
    assert max(1 - query / landing(prompt, 1, query, 0)[1] for query in range(128, 2049)) <= bound


def test_cap_and_its_clash_with_l(machine):
    buckets = buckets_of(machine.dry_run("-B", 3))
    assert max(len(buckets.prompt), len(buckets.decode)) == 3
    assert "-l 0.1 with -B 3" in machine.refusal("-D", "-B", 3, "-l", 0.1)
    assert "-l 0 with -B 3" in machine.refusal("-D", "-B", 3, "-l", 0)


@pytest.mark.parametrize("bound", [0, 0.05])
def test_a_bound_too_tight_for_a_file_means_linear_buckets(machine, bound):
    variables = machine.dry_run("-x", "128K", "-l", bound).variables
    assert (variables["VLLM_BUCKETING_STRATEGY"], FILE in variables) == ("lin", False)


def test_a_trace_moves_the_buckets(machine):
    lengths = random.Random(0).choices(range(180, 193), k=50)
    rows = ["A title", "contexttokens;generatedtokens", *(f"{length};4" for length in lengths)]
    Path("my trace.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    general, fitted = (buckets_of(machine.dry_run("-B", 3, *flags)).prompt for flags in ([], ["-T", "my trace.csv"]))
    assert landing(fitted, 1, 192, 0)[1] < landing(general, 1, 192, 0)[1]
    Path("bad.csv").write_text("ContextTokens,GeneratedTokens\n5,x\n")
    assert "bad.csv, line 2" in machine.refusal("-D", "-T", "bad.csv")


@pytest.mark.parametrize(
    "extra", ['-sc {"num_speculative_tokens": 1}', "--speculative-config.num_speculative_tokens 1", "--spec-tokens 1"]
)
def test_speculation_reaches_the_design(machine, extra):
    assert "For speculation" in machine.dry_run("-e", extra, DSA_INDEXER="0").err


@pytest.mark.parametrize(
    ("extra", "covered"),
    [
        ('-sc {"method": "ngram", "num_speculative_tokens": 2}', True),
        ("-sc.method ngram -sc.num_speculative_tokens 2", True),
        ('-sc {"method": "mtp", "num_speculative_tokens": 2}', False),
    ],
)
def test_partial_drafts_are_covered_for_a_drafter_that_makes_them(machine, extra, covered):
    result = machine.dry_run("-e", extra, DSA_INDEXER="0")
    assert (max(buckets_of(result).decode)[0], "may compile" in result.err) == ((4, False) if covered else (2, True))


def test_data_parallel_steps_are_covered_or_said_not_to_be(machine):
    assert "data-parallel" not in machine.dry_run().err
    assert "are covered too" in machine.dry_run("-e", "-dp 2").err
    assert "size may compile" in machine.dry_run("-e", "-dp 2", "-p", 2).err


def test_the_caches_size_reaches_the_design(machine):
    decode = buckets_of(machine.dry_run("-b", 8, "-e", "--num-gpu-blocks-override 4")).decode
    assert max(blocks for _, _, blocks in decode) == 12


def test_a_cache_too_small_is_named_as_it_was_given(machine):
    assert "--num-gpu-blocks-override in -e must be at least 4" in machine.refusal(
        "-D", "-e", "--num-gpu-blocks-override 3"
    )


@pytest.mark.parametrize("name", ["QUANT_CONFIG", "VLLM_PROMPT_BS_BUCKET_MAX"])
def test_an_empty_variable_that_the_server_would_misread_is_reported(machine, name):
    assert f"warning: {name} is empty" in machine.dry_run(**{name: ""}).err


def test_the_file_is_not_left_to_contiguous_attention(machine):
    result = machine.dry_run("-w", "llama", "-e", "--no-enable-prefix-caching")
    assert result.variables["VLLM_CONTIGUOUS_PA"] == "false"


@pytest.mark.parametrize(
    "variable",
    [
        "VLLM_PROMPT_SEQ_BUCKET_MAX=256",
        "VLLM_DECODE_BS_BUCKET_STEP=4",
        "VLLM_BUCKETING_STRATEGY=pad",
        "VLLM_EXPONENTIAL_BUCKETING=true",
        "VLLM_ENABLE_BUCKETING=false",
        "VLLM_MERGED_PREFILL=1",
        "VLLM_CONTIGUOUS_PA=true",
    ],
)
def test_the_users_variables_suppress_the_file(machine, variable):
    name, value = variable.split("=")
    result = machine.dry_run(DSA_INDEXER="0", **{name: value})
    assert FILE not in result.variables
    assert any("no bucket file" in line and name in line for line in result.err.splitlines())
    assert not (machine.folder / "home").exists()


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("# mine\r\n(1, [128, 256], range(0, 4))\r\n\r\n(2, 1, 8)  # all\r\n", None),
        ("\ufeff(1, 128, 0)\n(2, 1, 8)", "line 1: vllm-gaudi reads only"),
        ("(1, 128, 0)\n(2; 1; 8)", "line 2: vllm-gaudi reads only"),
        ("(1, 128, 0),\n(2, 1, 8),", "line 1: vllm-gaudi reads only"),
        ("(1, 128, 0)\n(2, 1, range(2, 8,))", "line 2: vllm-gaudi reads only"),
        ("(1, 128, 0)\n(2, 1)", "line 2"),
        ("(1, 128, 0)", "1 prompt and 0 decode"),
    ],
)
def test_the_users_own_file_is_checked_as_the_server_will_read_it(machine, text, error):
    Path("mine.txt").write_bytes(text.encode())
    if error:
        assert error in machine.refusal("-D", **{FILE: "mine.txt"})
    else:
        assert machine.dry_run(**{FILE: "mine.txt"}).variables[FILE] == "mine.txt"


def test_the_fork_gets_ranges_and_a_list_of_cold_chunks(machine):
    machine.add_vllm("late fork")
    result = machine.dry_run(
        "-x", 4000, "-b", 5, "-k", 512, "-p", 2, "-l", 0.1, "-B", 9, VLLM_DECODE_BS_BUCKET_STEP="4"
    )
    ranges = {
        "PROMPT_BS": (1, 1, 2),
        "PROMPT_SEQ": (128, 128, 4096),
        "DECODE_BS": (1, 4, 6),
        "DECODE_BLOCK": (128, 128, 256),
    }
    for name, sizes in ranges.items():
        found = [result.variables[f"VLLM_{name}_BUCKET_{part}"] for part in ("MIN", "STEP", "MAX", "LIMIT")]
        assert found == [*map(str, sizes), "0.1"]
    assert FILE not in result.variables
    assert "cached tokens compile on first use" in result.err
    assert "-B has no effect" in result.err
