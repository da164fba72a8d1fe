"""The scripts' flags. Lower-case letters are those of Intel's script; capitals are added here."""

import getopt
import textwrap
from collections.abc import Mapping, Sequence

from dsa_indexer.scripts.launcher.secrets import variable_for

Flags = Mapping[str, tuple[str, str]]
"""Each letter's value (empty for a switch) and help."""

SERVER_FLAGS: Flags = {
    "w": ("MODEL", "model folder or Hugging Face id (required)"),
    "t": ("N", "tensor-parallel size (1)"),
    "r": ("N", "pipeline-parallel size (1)"),
    "m": ("IDS", "module IDs, such as 0,1, one for each card; binds to their NUMA node (any idle modules)"),
    "a": ("IP:PORT", "address to serve on (127.0.0.1:30001)"),
    "d": ("TYPE", "bfloat16, float16, fp8, awq or gptq (bfloat16)"),
    "q": ("FILE", "quantization config; implies -d fp8 (quantization/<model>/maxabs_quant_g2.json)"),
    "x": ("TOKENS", "max-model-len, rounded up to whole blocks, or auto (16384, or the model's own if less)"),
    "k": ("TOKENS", "turn chunked prefill on, with at most this many tokens in a step (off)"),
    "p": ("N", "most prefills in a step; '' for as many as fit (1)"),
    "n": ("N", "most sequences in a mixed step, between -p and -b (as -p)"),
    "b": ("N", "max-num-seqs (128)"),
    "g": ("TOKENS", "longest prefill captured in an HPU graph (8192 on Intel's fork, else the server's default)"),
    "u": ("SHARE", "share of the card's memory to use (0.9)"),
    "e": ("ARGS", "more arguments for vLLM, quoted as in a shell; nothing in them is expanded or run"),
    "l": ("SHARE", "bound on any step's padding, from 0 to 0.5 (none, for the fewest buckets; 0.25 on Intel's fork)"),
    "c": ("DIR", "warmup cache, filled by generate_warmup_cache.sh or by the server; never wiped"),
    "s": ("", "skip warmup, for debugging"),
    "f": ("", "turn the profiler on"),
    "M": ("MIB", "the indexer's scratch budget, as VLLM_SPARSE_INDEXER_MAX_LOGITS_MB (512)"),
    "X": ("TOKENS", "length beyond which a prefill gathers its keys, as `bench --suite layer` prints it (an estimate)"),
    "C": ("CHIP", "gaudi2 or gaudi3, for the memory estimate (the one that hl-smi reports)"),
    "B": ("N", "at most N prompt and N decode buckets (as many as vllm-gaudi's own default)"),
    "T": ("FILE", "request trace to fit the buckets to, as JSON or CSV"),
    "R": ("", "rehearse on this machine's CPU; -w may then be tiny-deepseek (the default) or tiny-glm"),
    "D": ("", "print the environment and the command, shell-quoted, and start nothing"),
    "h": ("", "print this help"),
}


def parse_flags(argv: Sequence[str], flags: Flags) -> dict[str, list[str]]:
    """Every value given for each letter, in order."""
    letters = "".join(letter + ":" * bool(value) for letter, (value, _) in flags.items())
    try:
        pairs, stray = getopt.getopt(list(argv), letters, ["help"])
    except getopt.GetoptError as error:
        raise ValueError(f"{error}; -h lists the flags, and vLLM's own go inside -e") from None
    if stray:
        shown = "a value" if pairs and variable_for(pairs[-1][1].rpartition(" ")[2]) else repr(stray[0])
        raise ValueError(f'{shown} belongs to no flag; quote a value that has spaces, as in -e "--seed 1"')
    given: dict[str, list[str]] = {}
    for flag, value in pairs:
        given.setdefault(flag.lstrip("-")[0], []).append(value)
    return given


def usage(synopsis: str, summary: str, flags: Flags) -> str:
    rows = [
        textwrap.fill(text, 100, initial_indent=f"  -{letter} {value}".ljust(15), subsequent_indent=" " * 15)
        for letter, (value, text) in flags.items()
    ]
    return "\n".join(
        [
            f"usage: {synopsis}",
            "",
            summary,
            "Defaults are in parentheses. In sizes, 8k is 8000 and 8K is 8192.",
            "",
            *rows,
        ]
    )
