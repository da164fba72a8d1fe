"""The plugin's switch, and the rehearsal. tests/integrations/vllm starts real servers this way."""

import pytest

from tests.scripts.launcher.machine import free_address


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
