"""Keeps a loop over tiles out of a caller's traced graph, which would hold every pass of it.

`hpu_backend` runs an operator that it does not know eagerly, between the recipes before and after it.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence

import torch

Body = Callable[..., None]

_numbers = itertools.count()
_live: "weakref.WeakValueDictionary[str, Opaque]" = weakref.WeakValueDictionary()


class Opaque:
    """Calls `body(out, *tensors, *constants)`, which fills `out` and changes nothing else. It traces to one node."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self._name = f"{body.__name__}_{next(_numbers)}"
        _live[self._name] = self

    def __call__(
        self, shape: Sequence[int], dtype: torch.dtype, tensors: Sequence[torch.Tensor], constants: Sequence[int] = ()
    ) -> torch.Tensor:
        call = _operator if torch.compiler.is_compiling() else _call
        return call(self._name, list(shape), dtype, list(tensors), list(constants))


def _call(
    name: str, shape: list[int], dtype: torch.dtype, tensors: list[torch.Tensor], constants: list[int]
) -> torch.Tensor:
    out = _result(name, shape, dtype, tensors, constants)
    with torch.inference_mode():  # one mode for every call, since compiled programs are keyed by it
        _live[name].body(out, *tensors, *constants)
    return out


def _result(
    name: str, shape: list[int], dtype: torch.dtype, tensors: list[torch.Tensor], constants: list[int]
) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=tensors[0].device)


_operator = torch.library.custom_op("dsa_indexer::run_opaque", _call, mutates_args=())
_operator.register_fake(_result)
