"""Checks the host against the source that the adapter was written for, and reaches into it."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any


def log(message: str) -> None:
    logging.getLogger("vllm.dsa_indexer").info(message)  # vLLM prints the loggers below its own


def mismatch(problem: str) -> RuntimeError:
    return RuntimeError(
        f"dsa-indexer does not fit this vllm-gaudi and vLLM: {problem}. "
        "Install a revision that its docs/vllm-gaudi.md names, or unset DSA_INDEXER"
    )


def intercept(owner: Any, name: str, around: Callable[..., Any], *parameters: str) -> None:
    """Sends calls of a method to `around(method, ...)`. The method's first arguments must be `parameters`."""
    require_method(owner, name, *parameters, takes_more=True)
    method = getattr(owner, name)
    setattr(owner, name, functools.update_wrapper(functools.partial(around, method), method))


def require(owner: Any, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise mismatch(f"{_name(owner)} has no {', '.join(missing)}")


def require_method(owner: Any, name: str, *parameters: str, takes_more: bool = False) -> None:
    """The method must take `parameters` in this order, and need no other unless it `takes_more`."""
    require(owner, name)
    actual = [each for each in inspect.signature(getattr(owner, name)).parameters.values() if each.name != "self"]
    needs_more = not takes_more and any(
        each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        for each in actual[len(parameters) :]
    )
    names = [each.name for each in actual]
    if needs_more or tuple(names[: len(parameters)]) != parameters:
        raise mismatch(f"{_name(owner)}.{name} takes ({', '.join(names)}), not ({', '.join(parameters)})")


def _name(owner: Any) -> str:
    return (owner if isinstance(owner, type) else type(owner)).__name__
