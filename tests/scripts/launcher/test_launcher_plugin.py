"""The plugin's switch, and the rehearsal. tests/integrations/vllm starts real servers this way."""

import pytest

from dsa_indexer.scripts.launcher import fill, serve
from dsa_indexer.warmup.server_buckets import read_bucket_file
from tests.scripts.launcher.machine import GLM_5_2, INDEXER_CONFIG, free_address

PARTITION = "VLLM_PP_LAYER_PARTITION"
MTP = "-sc.method mtp -sc.num_speculative_tokens 1"


def test_the_switch_is_set_for_a_model_with_an_indexer_alone(machine):
    assert machine.dry_run().variables["DSA_INDEXER"] == "1"
    assert "DSA_INDEXER" not in machine.dry_run("-w", machine.add_model("dense", {"hidden_size": 8})).variables


def test_the_user_may_turn_the_plugin_off(machine):
    result = machine.dry_run(DSA_INDEXER="0", VLLM_PLUGINS="hpu")
    assert (result.variables["DSA_INDEXER"], "its own attention" in result.err) == ("0", True)


def test_intels_fork_gets_no_plugin(machine):
    machine.add_vllm("late fork")
    result = machine.dry_run()
    assert "DSA_INDEXER" not in result.variables
    assert "without the indexer" in result.err


@pytest.mark.parametrize(
    ("extra", "variables", "message"),
    [
        ("--block-size 512", {}, "--block-size 512"),
        ("--kv-cache-dtype fp8", {}, "--kv-cache-dtype fp8"),
        ("-dcp 2", {}, "--decode-context-parallel-size 2"),
        ("--prefill_context_parallel_size=2", {}, "--prefill-context-parallel-size 2"),
        ("--worker-cls my.Worker", {}, "--worker-cls my.Worker"),
        ("--spec-method eagle3 --spec-tokens 2", {}, "method 'eagle3'"),
        ('-sc {"model": "small", "num_speculative_tokens": 2}', {}, "method 'draft_model'"),
        (f"{MTP} --enable-lora", {}, "drafts with LoRA"),
        ("", {"VLLM_MERGED_PREFILL": "true"}, "merged prefill"),
        ("", {"PT_HPU_USE_EAGER_FALLBACK": "0"}, "PT_HPU_USE_EAGER_FALLBACK=0"),
    ],
)
def test_what_the_plugin_would_refuse_stops_every_script(machine, extra, variables, message):
    machine.add_vllm()
    for script, flags in [(serve, ["-D"]), (serve, ["-a", free_address()]), (fill, ["-D"]), (fill, ["-D", "-S"])]:
        assert message in machine.refusal(*flags, "-c", "cache", "-e", extra, script=script, **variables)


@pytest.mark.parametrize("config", [{"model_type": "deepseek_v4"}, {"model_type": "step5", "sparse_config": {}}, None])
def test_another_family_is_served_only_without_the_plugin(machine, config):
    model = machine.add_model("other", config) if config else "deepseek-ai/DeepSeek-V4-Flash"
    assert "it serves DeepSeek V3.2 and GLM-5" in machine.refusal("-D", "-w", model)
    assert machine.dry_run("-w", model, DSA_INDEXER="0").variables["DSA_INDEXER"] == "0"


@pytest.mark.parametrize(
    ("extra", "variables"),
    [
        (f"{MTP} --kv-cache-dtype fp8_inc", {}),
        ("--no-enable-prefix-caching", {"VLLM_CONTIGUOUS_PA": "true"}),
        ('--kv-transfer-config {"kv_connector": "NixlConnector"}', {}),
        ("--enforce-eager", {"PT_HPU_USE_EAGER_FALLBACK": "0"}),
        ("", {"PT_HPU_USE_EAGER_FALLBACK": "0", "PT_HPU_LAZY_MODE": "1"}),
    ],
)
def test_what_the_plugin_serves_gets_a_bucket_file(machine, extra, variables):
    buckets = read_bucket_file(machine.dry_run("-e", extra, **variables).variables["VLLM_BUCKETING_FROM_FILE"])
    assert max(buckets.decode) == (2, 1, 8)


def test_drafts_need_no_buckets_under_the_plugin(machine):
    runs = machine.dry_run(), machine.dry_run("-e", "-sc.model ngram -sc.num_speculative_tokens 2")
    plain, drafting = (read_bucket_file(each.variables["VLLM_BUCKETING_FROM_FILE"]) for each in runs)
    assert drafting == plain


def test_no_pipeline_stage_starts_at_a_layer_that_shares_indices(machine):
    flags = "-w", machine.add_model("glm", GLM_5_2), "-r", 2
    assert machine.dry_run(*flags).variables[PARTITION] == "38,40"
    assert machine.dry_run(*flags, **{PARTITION: "42,36"}).variables[PARTITION] == "42,36"
    assert f"set {PARTITION}=38,40" in machine.refusal("-D", *flags, **{PARTITION: "39,39"})
    assert "add up to 78" in machine.refusal("-D", *flags, **{PARTITION: "38,x"})
    assert PARTITION not in machine.dry_run(*flags[:2]).variables
    assert "neither chosen nor checked" in machine.dry_run("-w", "zai-org/GLM-5.2", "-r", 2).err


def test_a_bad_config_is_named(machine):
    model = machine.add_model("bad", {**INDEXER_CONFIG, "index_head_dim": "wide"})
    assert "index_head_dim" in machine.refusal("-D", "-w", model)


def test_a_rehearsal_keeps_the_schedulers_options_and_drops_gaudis(machine):
    flags = "-k", 256, "-M", 8, "-e", "--block-size 64"
    real, rehearsal = machine.dry_run(*flags), machine.dry_run("-R", "-m", 3, "-c", "cache", *flags)
    for option in ("--max-num-batched-tokens", "--max-num-seqs", "--max-model-len", "--block-size", "--dtype"):
        assert rehearsal.option(option) == real.option(option)
    assert "--enable-chunked-prefill" in rehearsal.command
    assert rehearsal.variables == {
        "DSA_INDEXER": "1",
        "DSA_INDEXER_CPU": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_PLUGINS": "dsa_indexer",
        "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB": "8",
    }
    assert "-m has no effect" in rehearsal.err
    assert "-c has no effect" in rehearsal.err


@pytest.mark.parametrize(("given", "served"), [("", "tiny-deepseek"), ("tiny-glm", "tiny-glm")])
def test_a_dry_rehearsal_names_the_tiny_model_and_writes_nothing(machine, given, served):
    result = machine.dry_run("-R", "-w", given)
    assert result.option("--served-model-name") == served
    assert result.command[2].startswith(str(machine.folder / "home/.cache/dsa-indexer" / served))
    assert not (machine.folder / "home").exists()


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ((), {"VLLM_PLUGINS": "hpu"}, "VLLM_PLUGINS must list dsa_indexer"),
        ((), {"DSA_INDEXER": "yes"}, "DSA_INDEXER must be 0 or 1"),
        (("-R",), {"DSA_INDEXER": "0"}, "must be 1 or unset"),
        (("-R", "-r", 2), {}, "sizes must be 1, got 2"),
        (("-R", "-w", "tiny-llama"), {}, "the config of tiny-llama could not be read"),
    ],
)
def test_a_launch_that_would_lack_the_indexer_is_refused(machine, flags, variables, message):
    machine.add_vllm()
    assert message in machine.refusal("-a", free_address(), *flags, **variables)
