"""Fills the warmup cache of -c with the indexer's graphs, or with -S a whole server's, then exits."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from dsa_indexer.checks import Unavailable
from dsa_indexer.families.model_config import is_preset
from dsa_indexer.scripts.launcher import cards
from dsa_indexer.scripts.launcher.buckets import BUCKET_FILE_VARIABLE, add_buckets
from dsa_indexer.scripts.launcher.console import Console
from dsa_indexer.scripts.launcher.flags import SERVER_FLAGS, Flags, parse_flags, usage
from dsa_indexer.scripts.launcher.installed import installed_vllm
from dsa_indexer.scripts.launcher.launch import Launch
from dsa_indexer.scripts.launcher.model import read_model
from dsa_indexer.scripts.launcher.network import check_port_is_free
from dsa_indexer.scripts.launcher.plugin import under_plugin
from dsa_indexer.scripts.launcher.server import CACHE_PART, prepare_server
from dsa_indexer.scripts.launcher.settings import DEFAULT_HOST, Settings, read_settings
from dsa_indexer.scripts.launcher.trial_run import Stopped, run_until_ready
from dsa_indexer.scripts.launcher.variables import (
    RECIPE_CACHE,
    Variables,
    add_device_variables,
    add_plugin,
    starting_environment,
    uses_cache,
)
from dsa_indexer.scripts.support.failures import exit_status
from dsa_indexer.warmup.cache_dir import WarmupCache, cache_environment

PROGRAM = "generate_warmup_cache.sh"
FILL_FLAGS: Flags = {
    "S": ("", "warm the whole server: start it on 127.0.0.1, wait until it is ready, and stop it"),
    **{letter: entry for letter, entry in SERVER_FLAGS.items() if letter != "R"},
    "c": ("DIR", "the folder to fill; never wiped (required)"),
}
SERVER_ONLY_FLAGS = "angfX"
MEMORY_FLAGS = "rdqu"  # they reach the buckets through the memory estimate
UNREACHABLE_OPTIONS = ("--headless", "--uds", "--grpc", "--ssl-cert-reqs")


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    try:
        return exit_status(PROGRAM, lambda: _run(argv, environ))
    except Stopped as stop:
        print(f"{PROGRAM}: stopped. What was compiled is kept: run again to resume", file=sys.stderr)
        return stop.exit_status


def _run(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    flags = parse_flags(argv, FILL_FLAGS)
    if "h" in flags:
        print(usage(f"{PROGRAM} -w MODEL -c DIR [-S] [flags]", __doc__, FILL_FLAGS))
        return 0
    console = Console(dry_run="D" in flags)
    settings = read_settings(flags, environ, console)
    if settings.cache_dir is None:
        raise ValueError("-c must name the folder to fill")
    if "s" in flags:
        raise ValueError("-s skips warmup, which would leave the cache empty")
    if "S" in flags:
        _fill_for_server(settings, settings.cache_dir, environ, console)
        return 0
    launch = _indexer_warmup(settings, settings.cache_dir, environ, console)
    if not console.dry_run:
        launch.replace_process()
    print(launch.script())
    return 0


def _fill_for_server(settings: Settings, directory: Path, environ: Mapping[str, str], console: Console) -> None:
    variables = Variables(environ, console)
    if variables.is_on("VLLM_SKIP_WARMUP"):
        raise ValueError("VLLM_SKIP_WARMUP is set, which would leave the cache empty")
    if environ.get(RECIPE_CACHE) and not uses_cache(variables, settings):
        raise ValueError(f"{RECIPE_CACHE} is set to {environ[RECIPE_CACHE]!r}, so the server would not fill -c")
    if option := next(filter(settings.extra.find, UNREACHABLE_OPTIONS), None):
        raise ValueError(f"-S asks the server over HTTP whether it is warm; leave {option} out of -e")
    # Nobody should find this server: it stops as soon as it is ready. Its cards may still talk across machines.
    private = dataclasses.replace(settings, listen_host=DEFAULT_HOST)
    launch, facts = prepare_server(private, environ, console)
    if console.dry_run:
        print(launch.script())
        return
    assert facts is not None  # the server uses the folder, as checked above
    cache = WarmupCache(directory)
    with cache.filling(facts, CACHE_PART):
        check_port_is_free(DEFAULT_HOST, settings.port)  # now, since another run may have held it with the folder
        run_until_ready(launch, DEFAULT_HOST, settings.port, tls=bool(settings.extra.find("--ssl-certfile")))
        if not (files := cache.compiled_files()):
            raise Unavailable(f"the server became ready but cached nothing in {directory}; is it running on Gaudi?")
    print(f"{directory} holds {len(files)} compiled files. Start the server with the same flags, without -S.")


def _indexer_warmup(settings: Settings, directory: Path, environ: Mapping[str, str], console: Console) -> Launch:
    """A new process, since Gaudi's bridge reads its variables on import."""
    cache_environment(directory)  # refuses a bad path before the bucket file is written there
    servable = not is_preset(settings.model) and read_model(settings, environ, console).has_indexer
    if not is_preset(settings.model) and not servable:
        console.obstacle(f"{settings.model} has no indexer to warm; -S warms the whole server")
    variables = Variables(environ, console)
    vllm = installed_vllm(environ, console)
    on_fork = vllm is not None and vllm.is_fork
    add_device_variables(variables, settings, on_fork)
    for_server = Variables(variables.merged, console)
    if servable and not on_fork and add_plugin(for_server):
        settings = under_plugin(settings, for_server, console, must_fit=False)  # this run loads no weights
    elif settings.chip:
        console.no_effect("C", "memory is estimated only under the plugin")
    for letter in SERVER_ONLY_FLAGS + ("" if settings.estimated_blocks else MEMORY_FLAGS):
        if letter in settings.given:
            console.no_effect(letter, "the indexer's graphs do not depend on it; -S warms the whole server")
    binding = cards.select_modules(variables, settings.modules[:1], 1, console)
    add_buckets(for_server, settings, for_fork=False, console=console)
    options = {
        "--cache-dir": directory,
        "--model": settings.model,
        "--max-model-len": settings.max_model_len,
        "--chunk-size": settings.step_tokens,
        "--max-num-seqs": settings.max_num_seqs,
        "--block-size": settings.block_size,
        "--num-blocks": settings.num_blocks,
        "--tensor-parallel-size": settings.tensor_parallel if settings.tensor_parallel > 1 else None,
        "--speculative-tokens": settings.speculative_tokens,
        "--buckets": for_server.merged.get(BUCKET_FILE_VARIABLE),
    }
    arguments = [word for name, value in options.items() if value for word in (name, str(value))]
    return Launch(variables, [*binding, sys.executable, "-m", "dsa_indexer.scripts", "warmup", *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], starting_environment()))
