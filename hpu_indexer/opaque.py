"""Keeps a loop over tiles out of a caller's traced graph, which would hold every pass of it.

`hpu_backend` runs an operator that it does not know eagerly, between the recipes before and after it.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from dsa_indexer.hpu.runner import Tensors
from dsa_indexer.platforms import without_autocast

Kinds = list[tuple[list[int], torch.dtype]]  # each result's shape and dtype

_numbers = itertools.count()
_owners: weakref.WeakValueDictionary[str, "Opaque"] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def program_modes(device: torch.device) -> Iterator[None]:
    """Compiled programs are keyed by the autograd mode and the dispatch keys, so every call gets the same ones."""
    with torch.inference_mode(), torch._C._AutoDispatchBelowADInplaceOrView(), without_autocast(device):
        yield


class Opaque:
    """Calls the method `body(tensors, *constants)`, which gives a new, contiguous tensor. It traces to one node.

    The caller's graph takes it for pure. So `body` may write only to tensors that the graph uses nowhere else, and
    that it gets whole, as inputs.
    """

    def __init__(self, body: Callable[..., Any]) -> None:
        self._name = f"{body.__name__}_{next(_numbers)}"
        self._body = weakref.WeakMethod(body)  # weak, so that an owner's memory goes with its last reference
        _owners[self._name] = self

    def __call__(
        self, shape: Sequence[int], dtype: torch.dtype, tensors: Sequence[torch.Tensor], constants: Sequence[int] = ()
    ) -> torch.Tensor:
        call = _operator if torch.compiler.is_compiling() else _call
        return call(self._name, list(shape), dtype, [], [], list(tensors), list(constants))[0]

    def _run(self, tensors: Tensors, *arguments: object) -> torch.Tensor:
        body = self._body()
        assert body is not None  # its owner is the caller
        with program_modes(tensors[0].device):
            return body(tensors, *arguments)

    def _results(self, kinds: Kinds, tensors: Tensors, constants: Sequence[int]) -> list[torch.Tensor]:
        return [self._run(tensors, *constants)]


class OpaqueWriter(Opaque):
    """For a method `body(tensors, outs, *constants)` that fills `outs`, so that an untraced call copies nothing."""

    def into(
        self,
        out: torch.Tensor,
        fp32_out: torch.Tensor | None,
        tensors: Tensors,
        constants: Sequence[int] = (),
        int32_out: torch.Tensor | None = None,
    ) -> None:
        """`body` gets `out`, and then those of `fp32_out` and `int32_out` that there are."""
        outs = tuple(each for each in (out, fp32_out, int32_out) if each is not None)
        if not torch.compiler.is_compiling():
            self._run(tensors, outs, *constants)
            return
        others = [[] if each is None else list(each.shape) for each in (fp32_out, int32_out)]
        results = _operator(self._name, list(out.shape), out.dtype, *others, list(tensors), list(constants))
        for target, result in zip(outs, results, strict=True):
            target.copy_(result)

    def _results(self, kinds: Kinds, tensors: Tensors, constants: Sequence[int]) -> list[torch.Tensor]:
        outs = _allocate(kinds, tensors[0].device)
        self._run(tensors, tuple(outs), *constants)
        return outs


def _kinds(shape: list[int], dtype: torch.dtype, fp32_shape: list[int], int32_shape: list[int]) -> Kinds:
    others = (fp32_shape, torch.float32), (int32_shape, torch.int32)
    return [(shape, dtype), *(kind for kind in others if kind[0])]


def _allocate(kinds: Kinds, device: torch.device) -> list[torch.Tensor]:
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in kinds]


def _call(
    name: str,
    shape: list[int],
    dtype: torch.dtype,
    fp32_shape: list[int],
    int32_shape: list[int],
    tensors: list[torch.Tensor],
    constants: list[int],
) -> list[torch.Tensor]:
    return _owners[name]._results(_kinds(shape, dtype, fp32_shape, int32_shape), tuple(tensors), constants)


_operator = torch.library.custom_op("dsa_indexer::run_opaque", _call, mutates_args=())
_operator.register_fake(
    lambda name, shape, dtype, fp32_shape, int32_shape, tensors, constants: _allocate(
        _kinds(shape, dtype, fp32_shape, int32_shape), tensors[0].device
    )
)
