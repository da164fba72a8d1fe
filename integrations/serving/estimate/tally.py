"""Adds up the kernels of programs that run on tensors without data.

Elementwise operators fuse into the reduction that reads them, or into one kernel where something else does. A result
that takes at most half the SRAM stays there until its program ends, and the matmul that makes it runs beside the vector
cores. No other kernels overlap. A pessimistic tally has neither fusion nor overlap.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dsa_indexer.checks import FP8
from dsa_indexer.hpu.gaudi import CHIPS
from dsa_indexer.integrations.serving.estimate import rates
from dsa_indexer.integrations.serving.estimate.rates import CYCLES_PER_ACCESS, RATES, VECTOR_BYTES
from dsa_indexer.intmath import ceil_div, round_up

REDUCTIONS = {"amax", "amin", "any", "sum"}
FILLS = {"arange", "full", "new_full", "new_zeros", "ones_like", "scalar_tensor", "zeros", "zeros_like"}
COPIES = {"_to_copy", "masked_fill", "clone", "copy"}
STEPS = {"_softmax": 16, "exp": 10, "exp2": 10, "log2": 10, "div": 6}  # vector operations, where they are not 1


class Read(NamedTuple):
    storage: int
    bytes: int
    on_chip: bool


class Pending(NamedTuple):
    """Elementwise work that no kernel has been charged for."""

    reads: frozenset[Read] = frozenset()
    steps: frozenset[tuple[int, float]] = frozenset()  # each operator's number, and its cycles

    def __or__(self, other: "Pending") -> "Pending":
        return Pending(self.reads | other.reads, self.steps | other.steps)


class Tally(TorchDispatchMode):
    """`seconds` is the device's time by kind of kernel. `counts` has launches, operators and bytes."""

    def __init__(self, chip: str, pessimistic: bool = False) -> None:
        super().__init__()
        self.seconds: dict[str, float] = defaultdict(float)
        self.counts: Counter[str] = Counter()
        self._rates, self._sram, self._pessimistic = RATES[chip], CHIPS[chip].sram_bytes, pessimistic
        self._on_chip_seconds = {True: 0.0, False: 0.0}  # in this program: of the cores, and of the matrix engines
        self._pending: dict[int, Pending] = {}
        self._made: dict[int, torch.Tensor] = {}  # in this program; held, so that no storage's number is reused

    def end_program(self, results: Any) -> None:
        for tensor in _tensors(results):
            self._stored(tensor)
        self.seconds["matrix"] -= 0 if self._pessimistic else min(self._on_chip_seconds.values())
        self._on_chip_seconds = dict.fromkeys(self._on_chip_seconds, 0)
        self._pending.clear()
        self._made.clear()
        self.counts["launches"] += 1

    def collective(self, received_bytes: int) -> None:
        self.counts["launches"] += 1
        self.seconds["collectives"] += rates.COLLECTIVE_SECONDS + received_bytes / self._rates.link_bytes

    def matmul(self, a: torch.Tensor, b: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        *batch, rows, columns = result.shape
        padded = min(round_up(rows, tall) * round_up(columns, wide) for tall, wide in rates.MATRIX_TILES)
        peak = self._rates.fp8_flops if a.dtype == FP8 else self._rates.bf16_flops / (4 if a.itemsize > 2 else 1)
        seconds = 2 * math.prod(batch) * padded * a.shape[-1] / peak
        return self._kernel("matrix", [self._stored(a), self._stored(b)], result, seconds, on_cores=False)

    def fused_attention(self, operands: list[torch.Tensor], flops: float, share: float, result: torch.Tensor) -> None:
        seconds = flops / (share * self._rates.bf16_flops)
        self._kernel("fused attention", list(map(self._stored, operands)), result, seconds, on_cores=False)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if func.namespace == "aten" and func.has_kernel_for_dispatch_key(composite):  # inference mode leaves them whole
            with self:
                return func._op_dk(composite, *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.removesuffix("_")
        if not (func.is_view or name in ("_unsafe_view", "empty", "new_empty")):
            self.counts["operators"] += 1
            self._charge(name, torch.Tag.pointwise in func.tags, args, result)
        return result

    def _charge(self, name: str, pointwise: bool, args: Any, result: Any) -> None:
        inputs = [] if name in FILLS else list(_tensors(args[name == "copy" :]))
        if pointwise or name in FILLS or name in COPIES or name in STEPS:
            self._defer(inputs, result, STEPS.get(name, 1))
        elif name in REDUCTIONS:
            self._vector_kernel(self._work(inputs, inputs[0], 1), result)
        elif name in ("bmm", "mm"):
            self.matmul(args[0], args[1], result)
        elif name == "topk":
            self._addressing("topk", inputs, result[0], rates.TOPK_CYCLES * args[0].numel())
        elif name == "cumsum":
            self._addressing("vector", inputs, result, rates.SCAN_STEPS * 4 * result.numel() / VECTOR_BYTES)
        elif name in ("scatter", "index_add"):
            self._addressing("scatter", inputs, result, CYCLES_PER_ACCESS * args[2].numel())
        elif name in ("index_select", "index_copy"):
            self._move_rows(args[0], args[2], result if name == "index_select" else args[3], name == "index_select")
        elif name in ("cat", "stack"):  # the compiler has each part written to its place
            for tensor in inputs:
                self._stored(tensor)
            self._made[_storage(result)] = result
        elif name == "constant_pad_nd":
            self._addressing("vector", inputs, result, 0)
        else:
            raise NotImplementedError(f"the estimate has no cost for the operator {name}")

    def _defer(self, inputs: list[torch.Tensor], result: torch.Tensor, steps: int) -> None:
        self._pending[_storage(result)] = self._work(inputs, result, steps)
        self._made[_storage(result)] = result
        if self._pessimistic:
            self._stored(result)

    def _work(self, inputs: list[torch.Tensor], over: torch.Tensor, steps: int) -> Pending:
        widest = min(max(tensor.itemsize for tensor in (*inputs, over)), 4)
        work = Pending(steps=frozenset({(self.counts["operators"], steps * over.numel() * widest / VECTOR_BYTES)}))
        for tensor in inputs:
            work |= self._pending.get(_storage(tensor)) or Pending(frozenset({self._stored(tensor)}))
        return work

    def _stored(self, tensor: torch.Tensor) -> Read:
        """Charges for whatever work the tensor still needs."""
        storage = _storage(tensor)
        if work := self._pending.pop(storage, None):
            self._vector_kernel(work, self._made[storage])
        return Read(storage, _bytes(tensor), self._on_chip(storage))

    def _on_chip(self, storage: int) -> bool:
        return storage in self._made and _bytes(self._made[storage]) <= self._sram // 2

    def _move_rows(self, whole: torch.Tensor, index: torch.Tensor, rows: torch.Tensor, gathers: bool) -> None:
        accesses = index.numel() * ceil_div(_bytes(rows) // index.numel(), VECTOR_BYTES)
        other_end = self._stored(whole)._replace(bytes=_bytes(rows))
        if gathers and whole.ndim == 2 and whole.is_floating_point() and _storage(whole) not in self._made:
            self.counts["gathered bytes"] += _bytes(rows)
        if not gathers:
            self._stored(rows)
        seconds = CYCLES_PER_ACCESS * accesses / self._rates.vector_cycles
        self._kernel("gather", [other_end, self._stored(index)], rows, seconds)

    def _addressing(self, kind: str, inputs: list[torch.Tensor], result: torch.Tensor, cycles: float) -> None:
        self._kernel(kind, list(map(self._stored, inputs)), result, cycles / self._rates.vector_cycles)

    def _vector_kernel(self, work: Pending, result: torch.Tensor) -> None:
        self._kernel("vector", list(work.reads), result, sum(c for _, c in work.steps) / self._rates.vector_cycles)

    def _kernel(
        self, kind: str, reads: list[Read], result: torch.Tensor, seconds: float, on_cores: bool = True
    ) -> torch.Tensor:
        storage, chip = _storage(result), self._rates
        self._made.setdefault(storage, result)
        moves = [*reads, Read(storage, _bytes(result), self._on_chip(storage))]
        traffic = sum(move.bytes / (chip.sram_bytes if move.on_chip else chip.hbm_bytes) for move in moves)
        accesses = on_cores * sum(move.bytes for move in moves) / VECTOR_BYTES * CYCLES_PER_ACCESS / chip.vector_cycles
        seconds = max(seconds, traffic, accesses)
        self.seconds[kind] += rates.KERNEL_SECONDS + seconds
        if moves[-1].on_chip and kind in ("matrix", "vector", "gather"):
            self._on_chip_seconds[on_cores] += seconds
        return result


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    return (leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _bytes(tensor: torch.Tensor) -> int:
    """A broadcast axis is read once, and Gaudi's kernels take indices as int32."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * min(tensor.itemsize, 4)
