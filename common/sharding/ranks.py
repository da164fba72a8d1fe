"""The collectives that sharding needs, and a check that ranks agree."""

import hashlib
import json
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

MESSAGE_BYTES = 4096
LONGEST_VALUE = 400


class Ranks(ABC):
    rank: int
    size: int

    @abstractmethod
    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Each rank's tensor, all of one shape, joined along the first axis."""


class LayerRanks(Ranks):
    """With the further collectives that a tensor-parallel attention layer needs."""

    @abstractmethod
    def add_up(self, tensor: torch.Tensor) -> None:
        """Replaces each rank's tensor with the sum of all."""

    @abstractmethod
    def exchange(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sends entry i of the first axis to rank i. Entry i of the result comes from rank i."""


class GroupRanks(LayerRanks):
    def __init__(self, group: Any) -> None:
        if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a torch.distributed ProcessGroup that this rank is in, got {group!r}")
        self._group = group
        self.rank, self.size = group.rank(), group.size()
        # A destroyed group's threads end only when nothing holds it. Left to run as Python exits, Gloo's can abort it.
        weakref.finalize(self, vars(self).pop, "_group")

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        gathered = tensor.new_empty((self.size * tensor.shape[0], *tensor.shape[1:]))
        # PyTorch 2.13 renamed it.
        all_gather = dist.all_gather_single if hasattr(dist, "all_gather_single") else dist.all_gather_into_tensor
        all_gather(gathered, tensor.contiguous(), group=self._group)
        return gathered

    def add_up(self, tensor: torch.Tensor) -> None:
        dist.all_reduce(tensor, group=self._group)

    def exchange(self, tensor: torch.Tensor) -> torch.Tensor:
        received = torch.empty_like(tensor)
        dist.all_to_all_single(received, tensor, group=self._group)
        return received


def brief(values: Any) -> Any:
    """Equal for equal values, and short enough for a message."""
    listed = None if values is None else np.asarray(values).tolist()
    if listed is None or len(listed) <= 16:
        return listed
    return f"{len(listed)} values with digest {hashlib.sha256(repr(listed).encode()).hexdigest()[:12]}"


@contextmanager
def in_agreement(ranks: Ranks | None, device: torch.device, call: str) -> Iterator[dict[str, Any]]:
    """Yields facts to fill in. It fails on all ranks or on none, since one left out would leave the others waiting."""
    facts: dict[str, Any] = {}

    def compare(outcome: str) -> None:
        if ranks is not None:
            _require_agreement(ranks, device, {**facts, f"the outcome of {call}": outcome})

    try:
        yield facts
    except Exception as error:
        compare(str(error))
        raise
    compare("success")


def on_any_rank(ranks: Ranks | None, device: torch.device, fault: str | None) -> str | None:
    """The first rank's fault that there is, as every rank learns it."""
    if ranks is None:
        return fault
    faults = _gather_json(ranks, device, fault and fault[:LONGEST_VALUE])
    return next((f"on rank {rank}, {each}" for rank, each in enumerate(faults) if each), None)


def _gather_json(ranks: Ranks, device: torch.device, value: Any) -> list[Any]:
    """The message has a fixed size, so this cannot itself hang."""
    message = np.frombuffer(json.dumps(value).encode().ljust(MESSAGE_BYTES), dtype=np.uint8).astype(np.int32)
    received = ranks.gather(torch.from_numpy(message).to(device)).cpu().numpy().astype(np.uint8)
    return [json.loads(row.tobytes()) for row in received.reshape(ranks.size, -1)]


def _require_agreement(ranks: Ranks, device: torch.device, facts: dict[str, Any]) -> None:
    """Raises on every rank if any fact differs."""
    first, *others = _gather_json(ranks, device, {name: ascii(value)[:LONGEST_VALUE] for name, value in facts.items()})
    for rank, theirs in enumerate(others, 1):
        for name in first:
            if name in theirs and first[name] != theirs[name]:  # a rank that failed has fewer facts
                raise ValueError(
                    f"{name} must be the same on every rank, got {first[name]} on rank 0 "
                    f"and {theirs[name]} on rank {rank}"
                )
