"""Keeps a loop over tiles out of a caller's traced graph, which would hold every pass of it.

`hpu_backend` runs an operator that it does not know eagerly, between the recipes before and after it.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence

import torch

from dsa_indexer.modes import without_autocast

_numbers = itertools.count()
_bodies: dict[str, weakref.WeakMethod] = {}  # weak, so that an owner's memory goes with its last reference


class Opaque:
    """Calls the method `body(out, tensors, *constants)`, which fills `out`. It traces to one node.

    The caller's graph takes it for pure. So `body` may write only to tensors that the graph uses nowhere else, and
    that it gets whole, as inputs.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._name = f"{body.__name__}_{next(_numbers)}"
        _bodies[self._name] = weakref.WeakMethod(body)
        weakref.finalize(self, _bodies.pop, self._name)

    def __call__(
        self, shape: Sequence[int], dtype: torch.dtype, tensors: Sequence[torch.Tensor], constants: Sequence[int] = ()
    ) -> torch.Tensor:
        call = _operator if torch.compiler.is_compiling() else _call
        return call(self._name, list(shape), dtype, list(tensors), list(constants))

    def into(self, out: torch.Tensor, tensors: Sequence[torch.Tensor], constants: Sequence[int] = ()) -> None:
        if torch.compiler.is_compiling():
            out.copy_(self(out.shape, out.dtype, tensors, constants))
        else:
            _fill(self._name, out, tensors, constants)


def _fill(name: str, out: torch.Tensor, tensors: Sequence[torch.Tensor], constants: Sequence[int]) -> None:
    body = _bodies[name]()
    assert body is not None  # its owner is the caller
    # Compiled programs are keyed by the autograd mode and the dispatch keys, so every call gets the same ones.
    with torch.inference_mode(), torch._C._AutoDispatchBelowADInplaceOrView(), without_autocast(out.device):
        body(out, tuple(tensors), *constants)


def _call(
    name: str, shape: list[int], dtype: torch.dtype, tensors: list[torch.Tensor], constants: list[int]
) -> torch.Tensor:
    out = _result(name, shape, dtype, tensors, constants)
    _fill(name, out, tensors, constants)
    return out


def _result(
    name: str, shape: list[int], dtype: torch.dtype, tensors: list[torch.Tensor], constants: list[int]
) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=tensors[0].device)


_operator = torch.library.custom_op("dsa_indexer::run_opaque", _call, mutates_args=())
_operator.register_fake(_result)
