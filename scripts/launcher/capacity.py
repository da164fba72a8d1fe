"""Tells the operator what fits on the cards, and stops a launch that clearly cannot."""

from collections.abc import Mapping

from dsa_indexer.intmath import ceil_div
from dsa_indexer.scripts.launcher import cards
from dsa_indexer.scripts.launcher.console import Console
from dsa_indexer.scripts.launcher.memory import Demand, Estimate
from dsa_indexer.scripts.launcher.settings import Settings

GIB = 1 << 30
CARD_GIB = {"gaudi2": 96, "gaudi3": 128}
ALLOCATABLE = 94.62 / 96  # as vllm-gaudi's manual logs it for Gaudi 2
DOUBT = 0.03  # of a card: how far off the estimate may be


def card_bytes(chip: str) -> int:
    return int(CARD_GIB[chip] * GIB * ALLOCATABLE)


def most_blocks(
    demand: Demand, settings: Settings, environ: Mapping[str, str], console: Console, must_fit: bool
) -> int | None:
    """A generous size of the cache, so that buckets made for it cover the real one. None if there is no telling."""
    chip = _chip(settings, environ, console)
    if chip is None:
        for each in CARD_GIB:
            console.notice(_described(demand.on(card_bytes(each)), each, settings))
        console.notice("hl-smi names no known chip; with -C, the launch is checked and the decode buckets are sized")
        return None
    likely, generous = demand.on(card_bytes(chip)), demand.on(int(card_bytes(chip) * (1 + DOUBT)))
    console.notice(_described(likely, chip, settings))
    if problem := _shortfall(generous, settings):
        message = f"by that estimate, {chip} has no room for {problem}"
        if not must_fit:
            console.warn(message)
        elif chip == settings.chip:  # no other machine can be meant
            raise ValueError(message)
        else:
            console.obstacle(message)
        return None
    if problem := _shortfall(likely, settings):
        console.warn(f"by that estimate, {chip} may have no room for {problem}")
    return max(generous.blocks, _sequence_blocks(settings))


def _chip(settings: Settings, environ: Mapping[str, str], console: Console) -> str | None:
    found = cards.chip_family(environ)
    if found and settings.chip not in (None, found) and not console.dry_run:
        console.no_effect("C", f"hl-smi reports {found}")
        return found
    return settings.chip or found


def _shortfall(estimate: Estimate, settings: Settings) -> str | None:
    """What does not fit, and the remedy."""
    if estimate.weights >= estimate.card:
        return "the weights; use more cards (-t, -r) or FP8 weights"
    if settings.num_blocks:  # the server then takes these, whatever -u leaves
        spare = estimate.card - estimate.weights - estimate.scratch
        fits = settings.num_blocks * estimate.block <= spare
        return None if fits else f"{settings.num_blocks} blocks; lower --num-gpu-blocks-override in -e"
    if estimate.blocks >= (1 if settings.fits_length else _sequence_blocks(settings)):
        return None
    narrower = "" if settings.cache_dtype == "fp8_inc" else ', pass -e "--kv-cache-dtype fp8_inc"'
    sequence = "any cache" if settings.fits_length else f"one sequence of {settings.max_model_len} tokens"
    return f"{sequence}; lower -x, raise -u{narrower} or use more cards (-t, -r)"


def _described(estimate: Estimate, chip: str, settings: Settings) -> str:
    parts = {
        "weights": estimate.weights,
        "caches": estimate.caches,
        "scratch": estimate.scratch,
        "graphs": estimate.graphs,
        "left by -u for activations": estimate.unclaimed,
    }
    sequences = estimate.blocks * 10 // _sequence_blocks(settings) / 10  # rounded down, so that 1.0 means one fits
    replicas = " for each data-parallel rank" if settings.data_parallel > 1 else ""
    return (
        f"an estimate of the {estimate.card / GIB:.1f} GiB of a {chip} card: "
        + ", ".join(f"{size / GIB:.1f} {name}" for name, size in parts.items())
        + f"\n  The caches hold {estimate.blocks} blocks{replicas}, "
        f"or {sequences:.1f} sequences of {settings.max_model_len} tokens."
    )


def _sequence_blocks(settings: Settings) -> int:
    return ceil_div(settings.max_model_len, settings.block_size)
