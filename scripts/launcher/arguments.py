"""vLLM's command line."""

from dsa_indexer.scripts.launcher.console import Console
from dsa_indexer.scripts.launcher.installed import Vllm
from dsa_indexer.scripts.launcher.model import Model
from dsa_indexer.scripts.launcher.settings import CARDS_PER_MACHINE, CHUNKING, TOKEN_BUDGET, Settings

WITHOUT_EXPERT_PARALLEL = "llama-4-scout-17b-16e-instruct"
MIXED_SEQS, PADDING_AWARE = "--max-num-mixed-seqs", "--use-padding-aware-scheduling"

Options = dict[str, object]
"""None marks a switch."""


def server_command(settings: Settings, model: Model, vllm: Vllm, console: Console) -> list[str]:
    options = _common_options(settings, console) | _release_options(settings, model, vllm, console)
    return _command(settings, vllm, options)


def rehearsal_command(settings: Settings, vllm: Vllm, console: Console) -> list[str]:
    """The same scheduler, with a process for each card."""
    options = _common_options(settings, console)
    options["--distributed-executor-backend"] = "mp" if settings.cards > 1 else "uni"
    for card_option in ("--gpu-memory-utilization", "--quantization"):
        options.pop(card_option, None)
    return _command(settings, vllm, options)


def _command(settings: Settings, vllm: Vllm, options: Options) -> list[str]:
    command = [*vllm.serve, settings.model]
    for name, value in options.items():
        if name == CHUNKING or not settings.extra.mentions(name):
            command += [name] if value is None else [name, str(value)]
    return command + settings.extra.words


def _common_options(settings: Settings, console: Console) -> Options:
    """Those that every vLLM has."""
    options: Options = {
        "--host": settings.listen_host,
        "--port": settings.port,
        "--block-size": settings.block_size,
        "--dtype": "bfloat16",
        "--max-model-len": "auto" if settings.fits_length else settings.max_model_len,
        TOKEN_BUDGET: settings.step_tokens,
        "--max-num-seqs": settings.max_num_seqs,
        "--gpu-memory-utilization": settings.memory_share,
        "--tensor-parallel-size": settings.tensor_parallel,
        "--pipeline-parallel-size": settings.pipeline_parallel,
        "--distributed-executor-backend": "ray" if settings.cards > CARDS_PER_MACHINE else "mp",
        "--seed": 2025,
    }
    if settings.chunked:
        options[CHUNKING] = None
    if settings.dtype in ("awq", "gptq"):
        options["--quantization"] = f"{settings.dtype}_hpu"
        if settings.extra.mentions("--quantization"):
            console.no_effect("d", "-e gives --quantization")
    return options


def _release_options(settings: Settings, model: Model, vllm: Vllm, console: Console) -> Options:
    """Those that only some releases have."""
    options: Options = {"--max-seq-len-to-capture": settings.capture_tokens, MIXED_SEQS: settings.max_mixed_seqs}
    # The fork only warns about expert parallelism for a dense model; vLLM itself refuses to start.
    if (model.has_experts or vllm.is_fork) and WITHOUT_EXPERT_PARALLEL not in settings.model_name:
        options["--enable-expert-parallel"] = None
    if "f" not in settings.given:
        options["--disable-log-requests"] = None
    if "g" in settings.given and "--max-seq-len-to-capture" not in vllm.options:
        successor = "--max-cudagraph-capture-size"  # vllm-gaudi holds HPU graphs to it
        options[successor] = settings.capture_tokens
        if successor not in vllm.options:
            console.no_effect("g", "this vLLM has no --max-seq-len-to-capture")
        elif settings.extra.mentions(successor):
            console.no_effect("g", f"-e gives {successor}")
    if "n" in settings.given and MIXED_SEQS not in vllm.options:
        console.no_effect("n", f"this vLLM has no {MIXED_SEQS}")
    elif "n" in settings.given and not settings.chunked:
        console.no_effect("n", "only chunked prefill (-k) mixes prefills and decodes")
    if vllm.is_fork:
        options |= _fork_scheduling(settings, model, vllm, console)
    return {name: value for name, value in options.items() if name in vllm.options}


def _fork_scheduling(settings: Settings, model: Model, vllm: Vllm, console: Console) -> Options:
    if not settings.chunked or MIXED_SEQS in vllm.options or PADDING_AWARE not in vllm.options:
        return {"--max-num-prefill-seqs": settings.max_prefill_seqs}
    # Until it gained mixed steps, the fork refused chunking under its padding-aware scheduler, which -p needs.
    console.warn("this release of Intel's fork predates its chunked prefill, and may fail on a prompt's second chunk")
    if model.has_latent_attention:
        console.no_effect("k", "this release of Intel's fork turns chunked prefill off for latent attention")
    if "p" in settings.given:
        console.no_effect("p", "this release of Intel's fork cannot limit prefills while chunking")
    return {PADDING_AWARE: "false"}
