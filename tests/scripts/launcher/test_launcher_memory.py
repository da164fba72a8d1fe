"""The estimate of a card's memory, and what the launcher does with it."""

import re
import shlex

import pytest
import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.integrations.serving.layer import SparseLayer
from dsa_indexer.latent_format import LayerShape
from dsa_indexer.scripts.launcher import fill
from dsa_indexer.scripts.launcher.console import Console
from dsa_indexer.scripts.launcher.memory import launch_demand
from dsa_indexer.scripts.launcher.model_sizes import Split, read_sizes
from dsa_indexer.scripts.launcher.settings import read_settings
from dsa_indexer.scripts.launcher.variables import Variables
from dsa_indexer.warmup.server_buckets import read_bucket_file
from tests.scripts.launcher.machine import GLM_5, GLM_5_2, SCRIPTS, V3_2, free_address

LONG = "-t", 8, "-x", "128K", "-k", "8K", "-b", 32, "-B", 2
OWN_BUCKETS = {"VLLM_BUCKETING_STRATEGY": "exp"}  # so that none are designed


def demand(config, layers, environ=None, **flags):
    console, environ = Console(dry_run=True), environ or {}
    settings = read_settings({letter: [str(value)] for letter, value in {"w": "./a", **flags}.items()}, {}, console)
    return launch_demand(config, settings, Variables(environ, console), layers)


def held(result):
    """Blocks and sequences, for each chip that was estimated."""
    found = re.findall(r"hold (\d+) blocks.*or ([\d.]+) sequences", result.err)
    return [(int(blocks), float(sequences)) for blocks, sequences in found]


def ceiling(path):
    return max(blocks for _, _, blocks in read_bucket_file(path).decode)


@pytest.mark.parametrize(("config", "billions"), [(V3_2, 671), (GLM_5, 744)])
def test_parameters_are_the_published_counts(config, billions):
    sizes = read_sizes(config)
    assert sizes.parameters(range(sizes.num_hidden_layers)) / 1e9 == pytest.approx(billions, abs=1)


def test_weights_are_those_that_eight_cards_logged_for_r1():
    """79.41 GiB, in HabanaAI/vllm-fork#809. R1 is V3.2 without indexers."""
    r1 = read_sizes(V3_2)._replace(sharing_layers=frozenset(range(61)))
    assert r1.card_bytes(range(61), Split(8, 1, linear_bytes=1)) / 2**30 == pytest.approx(79.41, abs=0.2)


@pytest.mark.parametrize(
    ("config", "layers", "extra", "token_bytes"),
    [
        (V3_2, [61], "", [61 * (1152 + 132)]),
        (V3_2, [61], "--kv-cache-dtype fp8_inc", [61 * (576 + 132)]),
        (V3_2, [61], "-sc.method ngram -sc.num_speculative_tokens 3", [61 * (1152 + 132)]),
        (GLM_5_2, [78], "-sc.method mtp -sc.num_speculative_tokens 3", [79 * 1152 + 22 * 132]),
        (GLM_5_2, [38, 40], "", [38 * 1152 + 11 * 132, 40 * 1152 + 10 * 132]),
    ],
)
def test_a_token_has_latents_in_every_layer_and_a_key_in_each_indexer(config, layers, extra, token_bytes):
    assert [stage.block / 128 for stage in demand(config, layers, e=extra).stages] == token_bytes


def test_weights_follow_the_dtype_the_drafter_and_the_parallel_sizes():
    def weights(config=V3_2, layers=(61,), **flags):
        return sum(stage.weights for stage in demand(config, layers, **{"t": 8, **flags}).stages)

    bf16 = V3_2 | {"quantization_config": None}
    assert weights(bf16) == pytest.approx(2 * weights(), rel=0.02)
    assert weights(bf16, d="fp8") == weights() == pytest.approx(weights(layers=(30, 31)))
    assert weights(e="--spec-method mtp --spec-tokens 1") == pytest.approx(weights() * 59 / 58, rel=0.003)
    assert 1.1 * weights() < weights(t=1, e="-dp 8") < 1.3 * weights()  # only the experts are divided


@pytest.mark.parametrize("crossover", [0, 65536])
def test_scratch_is_what_the_worker_sets_aside(crossover):
    config = IndexerConfig.from_model(V3_2, max_model_len=131072, max_num_batched_tokens=4096, max_scratch_mb=300)
    indexer = Indexer(config, "cpu", "hpu")
    layer = SparseLayer(indexer, LayerShape(128, 128, 64, 512, 128, 1.0, torch.bfloat16), crossover)
    environ = {"VLLM_SPARSE_INDEXER_MAX_LOGITS_MB": "300", "DSA_INDEXER_CROSSOVER": str(crossover)}
    assert demand(V3_2, [61], environ, x="128K", k="4K").scratch == indexer.runtime.budget.bytes + layer.held_bytes


@pytest.mark.parametrize(("flags", "graphs"), [({}, 10), ({"e": "--enforce-eager"}, 0)])
def test_the_shares_are_taken_from_what_the_weights_leave(flags, graphs):
    asked = demand(V3_2, [61], {"VLLM_GRAPH_RESERVED_MEM": "0.25"}, t=8, u=0.8, **flags)
    estimate = asked.on(asked.stages[0].weights + (50 << 30))
    assert (estimate.unclaimed, estimate.graphs) == (10 << 30, graphs << 30)
    assert estimate.caches + estimate.scratch == 40 - graphs << 30


def test_the_decode_ceiling_has_room_for_a_low_estimate_and_for_shared_blocks(machine):
    flags = "-w", machine.add_model("v3.2", V3_2), *LONG, "-C", "gaudi3"
    result = machine.dry_run(*flags)
    [(blocks, sequences)], path = held(result), result.variables["VLLM_BUCKETING_FROM_FILE"]
    assert sequences == 3.8
    assert 3 * 1.05 * blocks < ceiling(path) < 3 * 1.15 * blocks
    assert "--num-gpu-blocks-override" not in result.command
    assert ceiling(machine.dry_run(*flags, "-c", "cache", script=fill).option("--buckets")) == ceiling(path)
    given = machine.dry_run(*flags, "-e", "--num-gpu-blocks-override 2000")
    assert ceiling(given.variables["VLLM_BUCKETING_FROM_FILE"]) == 6000


def test_without_a_chip_both_are_estimated_and_nothing_depends_on_it(machine):
    result = machine.dry_run("-w", machine.add_model("glm", GLM_5), *LONG)
    assert [sequences for _, sequences in held(result)] == [0.3, 2.4]
    assert ceiling(result.variables["VLLM_BUCKETING_FROM_FILE"]) == 32 * 1024


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-t", 4), "gaudi2 has no room for the weights"),
        ((), "gaudi2 has no room for one sequence of 131072 tokens; lower -x"),
        (("-e", "--num-gpu-blocks-override 1024"), "gaudi2 has no room for 1024 blocks"),
    ],
)
def test_a_launch_that_cannot_fit_is_stopped(machine, flags, message):
    flags = "-w", machine.add_model("glm", GLM_5), *LONG, *flags
    assert message in machine.refusal("-D", "-C", "gaudi2", *flags)
    machine.add_vllm()
    machine.add_cards()
    assert message in machine.refusal("-a", free_address(), "-C", "gaudi3", *flags)  # hl-smi knows better
    # A dry run may be meant for another machine, and the indexer's own warmup loads no weights.
    assert message in machine.dry_run(*flags, **OWN_BUCKETS).err
    assert message in machine.dry_run("-C", "gaudi2", "-c", "cache", *flags, script=fill, **OWN_BUCKETS).err


@pytest.mark.parametrize(("length", "warned"), [("48K", True), ("auto", False)])
def test_a_launch_that_might_fit_goes_on(machine, length, warned):
    flags = "-w", machine.add_model("glm", GLM_5 | {"max_position_embeddings": 131072}), *LONG, "-x", length
    assert ("may have no room" in machine.dry_run(*flags, "-C", "gaudi2").err) == warned


def test_hl_smi_names_the_chip(machine):
    machine.add_cards()
    flags = "-w", machine.add_model("v3.2", V3_2), *LONG
    assert held(machine.dry_run(*flags, FAKE_CHIP="HL-325L", **OWN_BUCKETS))[0][1] == 3.8
    assert held(machine.dry_run(*flags, **OWN_BUCKETS))[0][1] == 1.1


@pytest.mark.parametrize(
    "change", [{"hidden_size": None}, {"vocab_size": "many"}, {"quantization_config": {"quant_method": "modelopt"}}]
)
def test_weights_of_unknown_size_get_no_estimate(machine, change):
    result = machine.dry_run("-w", machine.add_model("odd", V3_2 | change), "-C", "gaudi2")
    assert (held(result), "-C has no effect" in result.err) == ([], True)


def test_bad_input_to_the_estimate_is_named(machine):
    flags = "-D", "-w", machine.add_model("v3.2", V3_2)
    assert "-C must be" in machine.refusal(*flags, "-C", "gaudi4")
    assert "VLLM_GRAPH_RESERVED_MEM must be a number" in machine.refusal(*flags, VLLM_GRAPH_RESERVED_MEM="10%")


def test_the_readmes_commands_fit_as_it_says(machine):
    machine.add_model("deepseek-ai/DeepSeek-V3.2", V3_2)
    machine.add_model("zai-org/GLM-5.2-FP8", GLM_5_2)
    readme = (SCRIPTS / "README.md").read_text().replace("\\\n", "")
    commands = re.findall(r"^# .*Gaudi (\d).* ([\d.]+) full-length.*\nstart_gaudi_vllm_server.sh (.*)", readme, re.M)
    assert sorted(chip for chip, _, _ in commands) == ["2", "2", "3", "3"]
    for chip, sequences, flags in commands:
        result = machine.dry_run(*shlex.split(flags), "-C", f"gaudi{chip}", **OWN_BUCKETS)
        assert held(result)[0][1] == float(sequences) >= 2
