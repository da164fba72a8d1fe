"""Keeps a loop over tiles out of a caller's traced graph, which would hold every pass of it.

`hpu_backend` runs an operator that it does not know eagerly, between the recipes before and after it.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence

import torch

from dsa_indexer.platforms import without_autocast

_numbers = itertools.count()
_bodies: dict[str, weakref.WeakMethod] = {}  # weak, so that an owner's memory goes with its last reference


class Opaque:
    """Calls the method `body(outs, tensors, *constants)`, which fills `outs`. It traces to one node.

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
        return call(self._name, list(shape), dtype, [], list(tensors), list(constants))[0]

    def into(
        self,
        out: torch.Tensor,
        fp32_out: torch.Tensor | None,
        tensors: Sequence[torch.Tensor],
        constants: Sequence[int] = (),
    ) -> None:
        """`body` gets `out` and, if there is one, `fp32_out`."""
        outs = [out] if fp32_out is None else [out, fp32_out]
        if not torch.compiler.is_compiling():
            _fill(self._name, outs, tensors, constants)
            return
        fp32_shape = [] if fp32_out is None else list(fp32_out.shape)
        results = _operator(self._name, list(out.shape), out.dtype, fp32_shape, list(tensors), list(constants))
        for target, result in zip(outs, results, strict=True):
            target.copy_(result)


def _fill(name: str, outs: list[torch.Tensor], tensors: Sequence[torch.Tensor], constants: Sequence[int]) -> None:
    body = _bodies[name]()
    assert body is not None  # its owner is the caller
    # Compiled programs are keyed by the autograd mode and the dispatch keys, so every call gets the same ones.
    with torch.inference_mode(), torch._C._AutoDispatchBelowADInplaceOrView(), without_autocast(outs[0].device):
        body(tuple(outs), tuple(tensors), *constants)


def _call(
    name: str,
    shape: list[int],
    dtype: torch.dtype,
    fp32_shape: list[int],
    tensors: list[torch.Tensor],
    constants: list[int],
) -> list[torch.Tensor]:
    outs = _results(name, shape, dtype, fp32_shape, tensors, constants)
    _fill(name, outs, tensors, constants)
    return outs


def _results(
    name: str,
    shape: list[int],
    dtype: torch.dtype,
    fp32_shape: list[int],
    tensors: list[torch.Tensor],
    constants: list[int],
) -> list[torch.Tensor]:
    kinds = [(shape, dtype), (fp32_shape, torch.float32)] if fp32_shape else [(shape, dtype)]
    return [torch.empty(size, dtype=kind, device=tensors[0].device) for size, kind in kinds]


_operator = torch.library.custom_op("dsa_indexer::run_opaque", _call, mutates_args=())
_operator.register_fake(_results)
