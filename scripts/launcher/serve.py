"""Starts a vLLM server on Gaudi, with buckets that cover every chunk and a warmup cache."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dsa_indexer.scripts.launcher.console import Console
from dsa_indexer.scripts.launcher.flags import SERVER_FLAGS, parse_flags, usage
from dsa_indexer.scripts.launcher.network import check_port_is_free
from dsa_indexer.scripts.launcher.rehearsal import prepare_rehearsal, with_default_model
from dsa_indexer.scripts.launcher.server import CACHE_PART, prepare_server
from dsa_indexer.scripts.launcher.settings import read_settings
from dsa_indexer.scripts.launcher.variables import starting_environment
from dsa_indexer.scripts.support.failures import exit_status
from dsa_indexer.warmup.cache_dir import WarmupCache

PROGRAM = "start_gaudi_vllm_server.sh"


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    return exit_status(PROGRAM, lambda: _run(argv, environ))


def _run(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    flags = parse_flags(argv, SERVER_FLAGS)
    if "h" in flags:
        print(usage(f"{PROGRAM} -w MODEL [flags]", __doc__, SERVER_FLAGS))
        return 0
    console = Console(dry_run="D" in flags)
    if "R" in flags:
        flags = with_default_model(flags)
    settings = read_settings(flags, environ, console)
    if not console.dry_run:
        check_port_is_free(settings.host, settings.port)
    launch, facts = (prepare_rehearsal if "R" in flags else prepare_server)(settings, environ, console)
    if settings.cache_dir and facts:
        _report_cache(settings.cache_dir, facts, console)
    if not console.dry_run:
        launch.replace_process()
    print(launch.script())
    return 0


def _report_cache(directory: Path, facts: Mapping[str, Any], console: Console) -> None:
    """A cache in any state is safe to use: the server compiles what it lacks."""
    cache = WarmupCache(directory)
    if not cache.manifest_path(CACHE_PART).exists():
        console.notice(f"generate_warmup_cache.sh -S has not filled {directory}; the server adds what it compiles")
        return
    try:
        differences = cache.staleness(facts, CACHE_PART)
    except (OSError, ValueError) as error:
        console.warn(f"cannot tell whether the cache is fresh: {error}")
        return
    if differences:
        console.warn("\n  ".join([f"the cache in {directory} is stale, so warmup will compile:", *differences]))
    else:
        console.notice(f"the cache in {directory} was filled for these settings")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], starting_environment()))
