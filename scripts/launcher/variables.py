"""The server's environment. A variable that the user set is never changed."""

import math
import os
import time
from collections.abc import Mapping
from pathlib import Path

from dsa_indexer.budget import BUDGET_VARIABLE
from dsa_indexer.integrations.serving.settings import CROSSOVER
from dsa_indexer.integrations.vllm import PLUGIN_NAME, SWITCH, is_on
from dsa_indexer.scripts.launcher.console import Console
from dsa_indexer.scripts.launcher.model import Model
from dsa_indexer.scripts.launcher.network import EVERY_ADDRESS, interface_for, is_loopback
from dsa_indexer.scripts.launcher.settings import CARDS_PER_MACHINE, DEFAULT_HOST, Settings
from dsa_indexer.warmup.cache_dir import cache_environment
from dsa_indexer.warmup.server_buckets.upstream.ranges import switch

ALLOWED_PLUGINS = "VLLM_PLUGINS"
RECIPE_CACHE = "PT_HPU_RECIPE_CACHE_CONFIG"
GRAPH_SHARE, DEFAULT_GRAPH_SHARE = "VLLM_GRAPH_RESERVED_MEM", 0.1
LAZY_MODE = "PT_HPU_LAZY_MODE"
SERVER_DEFAULTS = {
    GRAPH_SHARE: str(DEFAULT_GRAPH_SHARE),
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "3600",  # a step that compiles can outlast vLLM's 300
    "VLLM_ZERO_PADDING": "true",
    "TOKENIZERS_PARALLELISM": "true",
    "PT_HPU_SDPA_QKV_SLICE_MODE_FWD": "0",
}
FP32_SOFTMAX_MODELS = ("deepseek-r1-distill-qwen-7b", "qwen2-7b-instruct", "qwen2.5-7b-instruct")


class Variables:
    def __init__(self, inherited: Mapping[str, str], console: Console) -> None:
        self.inherited = inherited
        self.added: dict[str, str] = {}
        self.kept: dict[str, str] = {}
        """The user's own values of variables that the launcher would have set."""
        self._console = console

    @property
    def merged(self) -> dict[str, str]:
        return {**self.inherited, **self.added}

    def is_on(self, name: str) -> bool:
        return switch(self.merged, name, False)

    @property
    def is_lazy(self) -> bool:
        return self.merged.get(LAZY_MODE, "0") != "0"

    def number(self, name: str, default: float, high: float) -> float:
        text = self.merged.get(name, "").strip()
        try:
            value = float(text or default)
        except ValueError:
            value = math.nan
        if not 0 <= value <= high:
            raise ValueError(f"{name} must be a number from 0 to {high}, got {text!r}")
        return value

    def default(self, name: str, value: str) -> None:
        if self.inherited.get(name):
            self.kept[name] = self.inherited[name]
        else:
            self.added[name] = value

    def for_flag(self, letter: str, name: str, value: str) -> bool:
        """Whether the flag has its way."""
        self.default(name, value)
        agrees = self.is_on(name) if value == "true" else self.merged[name] == value
        if not agrees:
            self._console.no_effect(letter, f"{name} is already set to {self.inherited[name]!r}, and is left alone")
        return agrees


def starting_environment() -> dict[str, str]:
    """As the user gave it. Importing torch loads Gaudi's bridge, which may add variables to `os.environ`."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return dict(os.environ)
    return dict(os.fsdecode(entry).split("=", 1) for entry in entries if b"=" in entry[1:])


def add_plugin(variables: Variables) -> bool:
    """Whether the server will run this package's indexer: the user may have turned it off."""
    variables.default(SWITCH, "1")
    wanted, allowed = is_on(SWITCH, variables.merged), variables.merged.get(ALLOWED_PLUGINS)
    if wanted and allowed is not None and PLUGIN_NAME not in allowed.split(","):
        raise ValueError(f"{ALLOWED_PLUGINS} must list {PLUGIN_NAME}, or {SWITCH} must be 0; got {allowed!r}")
    return wanted


def add_device_variables(variables: Variables, settings: Settings, on_fork: bool) -> None:
    """Those that the indexer's own warmup must share with the server."""
    variables.default(LAZY_MODE, "1" if on_fork else "0")  # the mode that Intel tests each in
    if settings.scratch_mb:
        variables.for_flag("M", BUDGET_VARIABLE, str(settings.scratch_mb))


def add_server_variables(variables: Variables, settings: Settings, model: Model, console: Console) -> None:
    for name, value in SERVER_DEFAULTS.items():
        variables.default(name, value)
    # Delayed sampling expects a token from every step, and an unfinished prefill yields none.
    variables.default("VLLM_DELAYED_SAMPLING", "false" if settings.chunked else "true")
    if model.has_indexer:
        # The plugin never pages contiguously, so the defragmenter that this setting starts would gain nothing.
        variables.default("VLLM_CONTIGUOUS_PA", "false")
        if settings.crossover:
            variables.for_flag("X", CROSSOVER, str(settings.crossover))
    else:
        for letter in sorted({"M", "X", "C"}.intersection(settings.given)):
            console.no_effect(letter, "the model has no indexer")
    if settings.cards > 1:
        variables.default("PT_HPU_ENABLE_LAZY_COLLECTIVES", "true")
    if any(name in settings.model_name for name in FP32_SOFTMAX_MODELS):
        variables.default("VLLM_FP32_SOFTMAX", "true")
    if "s" in settings.given:
        variables.for_flag("s", "VLLM_SKIP_WARMUP", "true")
    if "f" in settings.given and variables.for_flag("f", "VLLM_PROFILER_ENABLED", "true"):
        started = time.strftime("%Y-%m-%d-%H-%M-%S")
        variables.default("VLLM_PROFILE_FILE", f"serve_{settings.model_name}_{started}_profile.json")
    if settings.dtype == "fp8":
        _add_quantization(variables, settings, console)
    if settings.cache_dir:
        _add_cache(variables, settings.cache_dir)
    _add_network(variables, settings, console)
    if variables.is_on("VLLM_SERVER_DEV_MODE") and not is_loopback(settings.listen_host):
        console.warn("VLLM_SERVER_DEV_MODE is set, so vLLM's development endpoints will be open to the network")


def user_cache(environ: Mapping[str, str]) -> Path:
    home_cache = Path(environ.get("HOME") or Path.home(), ".cache")
    return Path(environ.get("XDG_CACHE_HOME") or home_cache, "dsa-indexer").absolute()


def uses_cache(variables: Variables, settings: Settings) -> bool:
    """Whether the server's recipes go to the folder of `-c`."""
    folder = variables.merged.get(RECIPE_CACHE, "").split(",")[0]
    return bool(folder and settings.cache_dir and Path(folder).resolve() == settings.cache_dir.resolve())


def _add_cache(variables: Variables, directory: Path) -> None:
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"-c must name a folder, got the file {directory}")
    for name, value in cache_environment(directory).items():
        preset_folder = variables.inherited.get(name, "").split(",")[0]
        if name == RECIPE_CACHE and Path(preset_folder).resolve() != directory.resolve():
            variables.for_flag("c", name, value)
        else:
            variables.default(name, value)


def _add_quantization(variables: Variables, settings: Settings, console: Console) -> None:
    variables.default("PT_HPU_WEIGHT_SHARING", "0")
    if settings.quant_config:
        variables.for_flag("q", "QUANT_CONFIG", str(settings.quant_config))
    else:
        variables.default("QUANT_CONFIG", os.path.abspath(f"quantization/{settings.model_name}/maxabs_quant_g2.json"))
    if not os.path.isfile(path := variables.merged["QUANT_CONFIG"]):
        console.obstacle(f"fp8 needs a quantization config, and {path} does not exist; name one with -q")


def _add_network(variables: Variables, settings: Settings, console: Console) -> None:
    """The ranks' own traffic has no authentication, so it leaves the loopback only for an address that was named."""
    host, one_machine = settings.host, settings.cards <= CARDS_PER_MACHINE
    variables.default("VLLM_HOST_IP", DEFAULT_HOST if host in EVERY_ADDRESS and one_machine else host)
    host = variables.merged["VLLM_HOST_IP"]
    if is_loopback(host) and not one_machine:
        console.warn(f"other machines cannot reach {host}: give this machine's address in -a or VLLM_HOST_IP")
    if interface := interface_for(host):
        variables.default("GLOO_SOCKET_IFNAME", interface)
        variables.default("HCCL_SOCKET_IFNAME", interface)
