"""Flags, `-e` and the user's variables, seen through dry runs."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsa_indexer.scripts.launcher import network, serve
from dsa_indexer.scripts.launcher.extra_args import split_words
from dsa_indexer.scripts.launcher.flags import SERVER_FLAGS
from tests.scripts.launcher.machine import free_address

BUDGET = "--max-num-batched-tokens"


def test_defaults_are_intels(machine):
    machine.add_vllm("fork")
    result = machine.dry_run("-x", "", "-b", "", "-w", machine.add_model("llama", {"model_type": "llama"}))
    expected = (
        "--host 127.0.0.1 --port 30001 --block-size 128 --dtype bfloat16 --max-model-len 16384 "
        "--max-num-batched-tokens 16384 --max-num-seqs 128 --gpu-memory-utilization 0.9 --tensor-parallel-size 1 "
        "--pipeline-parallel-size 1 --distributed-executor-backend mp --seed 2025 "
        "--max-seq-len-to-capture 8192 --enable-expert-parallel --disable-log-requests --max-num-prefill-seqs 1"
    )
    assert result.command[3:] == expected.split()
    assert {
        name: value for name, value in result.variables.items() if "BUCKET_" not in name and "IFNAME" not in name
    } == {
        "PT_HPU_LAZY_MODE": "1",
        "PT_HPU_SDPA_QKV_SLICE_MODE_FWD": "0",
        "TOKENIZERS_PARALLELISM": "true",
        "VLLM_DELAYED_SAMPLING": "true",
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "3600",
        "VLLM_EXPONENTIAL_BUCKETING": "false",
        "VLLM_GRAPH_RESERVED_MEM": "0.1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_ZERO_PADDING": "true",
    }
    assert "warning" not in result.err


@pytest.mark.parametrize(
    ("flags", "options", "variables"),
    [
        ("-X 12K", {}, {"DSA_INDEXER_CROSSOVER": "12288"}),
        ("-x 500", {"--max-model-len": "512", BUDGET: "2048"}, {}),
        ("-x 1K -k 256", {"--max-model-len": "1024", BUDGET: "256"}, {"VLLM_DELAYED_SAMPLING": "false"}),
        ("-t 2 -r 2", {"--pipeline-parallel-size": "2"}, {"PT_HPU_ENABLE_LAZY_COLLECTIVES": "true"}),
        ("-t 16", {"--tensor-parallel-size": "16", "--distributed-executor-backend": "ray"}, {}),
        ("-a [::1]:8000 -u .5", {"--port": "8000", "--gpu-memory-utilization": "0.5"}, {"VLLM_HOST_IP": "::1"}),
        ("-d awq", {"--quantization": "awq_hpu", "--dtype": "bfloat16"}, {}),
        ("-d gptq", {"--quantization": "gptq_hpu"}, {}),
        ("-q /q.json", {"--dtype": "bfloat16"}, {"QUANT_CONFIG": "/q.json", "PT_HPU_WEIGHT_SHARING": "0"}),
        ("-g 4096", {"--max-cudagraph-capture-size": "4096"}, {}),
        ("-p 2", {}, {"VLLM_PROMPT_BS_BUCKET_MAX": "2"}),
        ("-p ''", {}, {"VLLM_PROMPT_BS_BUCKET_MAX": "2"}),
        ("-sf", {}, {"VLLM_SKIP_WARMUP": "true", "VLLM_PROFILER_ENABLED": "true"}),
        ("-M 64", {}, {"VLLM_SPARSE_INDEXER_MAX_LOGITS_MB": "64", "VLLM_CONTIGUOUS_PA": "false"}),
        ("-w Qwen2.5-7B-Instruct", {}, {"VLLM_FP32_SOFTMAX": "true"}),
        ("-e '-tp 2 --seed 1'", {"--tensor-parallel-size": "2", "--seed": "1"}, {}),
        ("-e --port=9 -e '--block-size 64'", {"--port": "9", "--block-size": "64"}, {}),
    ],
)
def test_flag_reaches_the_server(machine, flags, options, variables):
    result = machine.dry_run(*shlex.split(flags))
    assert {name: result.option(name) for name in options} == options
    assert variables.items() <= result.variables.items()


def test_fp8_looks_for_the_models_quantization_config(machine):
    path = machine.folder / "quantization/deepseek tiny/maxabs_quant_g2.json"
    machine.add_vllm()
    assert str(path) in machine.refusal("-d", "fp8", "-a", free_address())
    assert machine.dry_run("-d", "fp8").variables["QUANT_CONFIG"] == str(path)


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ("-k 256", 256),
        ("-e --enable-chunked-prefill", 2048),
        ("-x 32K -B 4 -e --enable_chunked_prefill=True", 8192),
        ("-e '--max_num_batched_tokens=256'", 256),
        ("-k 256 -e '--enable-chunked-prefill --max-num-batched-tokens 256'", 256),
        ("-k 256 -e --no-enable-chunked-prefill -e --enable-chunked-prefill", 256),
    ],
)
def test_ways_to_turn_chunking_on(machine, flags, tokens):
    result = machine.dry_run(*shlex.split(flags))
    assert result.option(BUDGET) == str(tokens)
    assert [word for word in result.command if "chunked" in word] == ["--enable-chunked-prefill"]
    assert result.variables["VLLM_DELAYED_SAMPLING"] == "false"


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("-k 256 -e '--max-num-batched-tokens 128'", "-k gives 256, but --max-num-batched-tokens in -e gives 128"),
        ("-k 256 -e --max_num_batched=1k", "in -e gives 1000"),
        ("-k 256 -e --no-enable-chunked-prefill", "-e turns it off"),
        ("-k 256 -e --disable-chunked-prefill", "-e turns it off"),
        ("-k 256 -e '--enable-chunked-prefill False'", "-e turns it off"),
        ("-e '--no-enable-chunked-prefill --max-num-batched-tokens 256'", "must be at least -x, 512"),
        ("-e '--max-model-len 1024'", "-x gives 512"),
        ("-k 128 -b 256", "-k must be at least -b, 256"),
        ("-k 0", "-k must be a whole number above 0"),
        ("-k -D", "-k must be a whole number"),
        ("-x 1.5", "-x must be a whole number"),
        ("-b 5000", "-b must be between 1 and 4096"),
        ("-p 3", "-p must be between 1 and 2"),
        ("-p 2 -n 1", "-n must be between 2 and 2"),
        ("-l 0.6", "-l must be a number from 0 to 0.5"),
        ("-l nan", "-l must be a number"),
        ("-u 0", "-u must be above 0"),
        ("-M 1G", "-M must be a whole number of MiB"),
        ("-d int4", "-d must be one of"),
        ("-a 8000", "-a must be IP:PORT"),
        ("-a localhost:70000", "between 1 and 65535"),
        ("-m 0,0 -t 2", "different module IDs"),
        ("-m 0,1", "one module for each card, 1"),
        ("-w ''", "-w must name a model"),
        ("-c a,b", "no comma"),
        ("-z", "option -z not recognized"),
        ("-k", "option -k requires argument"),
        ("-e --seed 1", "'1' belongs to no flag"),
        ("-e seed", "must begin with one of vLLM's options"),
        ("-e --block=64", "--block in -e may stand for --block-size: spell it out"),
        ("-e --tensor=2", "--tensor in -e may stand for --tensor-parallel-size"),
        ("""-e "--chat-template 'open" """, "unfinished '"),
        ("""-e '--hf-overrides {"a": }'""", "broken JSON"),
        ("""-e '-sc {"method": "mtp"}'""", "must give num_speculative_tokens"),
        ("-T missing.csv", "missing.csv"),
    ],
)
def test_bad_input_is_named(machine, flags, error):
    assert error in machine.refusal("-D", *shlex.split(flags))


@pytest.mark.parametrize(
    ("flags", "variables", "letter"),
    [
        ("-d float16", {}, "d"),
        ("-d awq -q q.json", {}, "d"),
        ("-n 2", {}, "n"),
        ("-q q.json", {"QUANT_CONFIG": "mine.json"}, "q"),
        ("-s", {"VLLM_SKIP_WARMUP": "false"}, "s"),
        ("-M 64", {"VLLM_SPARSE_INDEXER_MAX_LOGITS_MB": "32"}, "M"),
        ("-M 64 -w llama", {}, "M"),
        ("-X 8K", {"DSA_INDEXER_CROSSOVER": "4096"}, "X"),
        ("-X 8K -w llama", {}, "X"),
        ("-c cache", {"PT_HPU_RECIPE_CACHE_CONFIG": "/mine,false,1"}, "c"),
        ("-m 3", {"HABANA_VISIBLE_MODULES": "0,1"}, "m"),
        ("-m 3", {"HLS_MODULE_ID": "0"}, "m"),
        ("-l 0.1", {"VLLM_BUCKETING_STRATEGY": "pad"}, "l"),
        ("-B 9", {"VLLM_BUCKETING_STRATEGY": "pad"}, "B"),
        ("-p 2", {"VLLM_PROMPT_BS_BUCKET_MAX": "1"}, "p"),
    ],
)
def test_flag_without_effect_warns(machine, flags, variables, letter):
    result = machine.dry_run(*shlex.split(flags), **variables)
    assert f"warning: -{letter} has no effect" in result.err
    assert variables.items() <= result.variables.items()


def test_every_variable_the_user_set_is_left_alone(machine):
    machine.add_vllm("fork")
    machine.add_cards()
    flags = ("-t", 2, "-k", 256, "-sf", "-M", 8, "-d", "fp8", "-c", "cache", "-l", 0.1)
    mine = dict.fromkeys(machine.dry_run(*flags).variables, "7")
    assert len(mine) > 30
    assert machine.dry_run(*flags, **mine).variables.items() <= mine.items()


@pytest.mark.parametrize("spelling", ["--hf-overrides '{}'", "--hf-overrides {}", "--hf-overrides={}"])
def test_json_arrives_intact(machine, spelling):
    text = json.dumps({"a b": ["$HOME", 'say "hi"', "`id`"], "n": {"m": 1}})
    command = machine.dry_run("-e", spelling.format(text) + " --seed 1").command
    assert command[-3].removeprefix("--hf-overrides=") == text


@given(st.lists(st.text("""a1 \t\n'"\\${}[]=:,#é""")))
def test_words_survive_shell_quoting(words):
    assert split_words(shlex.join(words)) == words


def test_double_quotes_and_continued_lines():
    assert split_words('--a "x \\"y\\" \\n" \\\n --b c\\ d') == ["--a", 'x "y" \\n', "--b", "c d"]


def test_collectives_use_the_hosts_interface(machine, monkeypatch):
    assert "127.0.0.1" in network.interface_addresses().values()
    monkeypatch.setattr(network, "interface_addresses", lambda: {"lo": "127.0.0.1", "a": "192.0.2.1", "b": "192.0.2.2"})
    assert machine.dry_run("-a", "0.0.0.0:1", "-t", 16).variables["HCCL_SOCKET_IFNAME"] == "a"
    assert machine.dry_run("-a", "192.0.2.2:1").variables["GLOO_SOCKET_IFNAME"] == "b"


def test_help_lists_every_flag(capsys):
    assert serve.main(["--help"], {}) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  -")]
    assert listed == [f"-{letter}" for letter in SERVER_FLAGS]
