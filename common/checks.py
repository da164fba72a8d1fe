"""Argument checks. Each error names the argument, its value and what is allowed."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
import torch

FP8 = torch.float8_e4m3fn
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)
INT32_MAX = 2**31 - 1

HostIntegers = Sequence[int] | np.ndarray | torch.Tensor


class Unavailable(RuntimeError):
    """This machine lacks the device or the software that was asked for."""


def integer(name: str, value: Any, low: int, high: int | None = INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    value = int(value)
    if value < low or (high is not None and value > high):
        allowed = f"at least {low}" if high is None else f"between {low} and {high}"
        raise ValueError(f"{name} must be {allowed}, got {value}")
    return value


def choice(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if not any(type(value) is type(option) and value == option for option in allowed):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def tensor(
    name: str,
    value: Any,
    shape: tuple[int | str, ...] | None,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None,
) -> None:
    """A string in `shape` names a dimension of any size."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if shape is not None:
        fits = value.ndim == len(shape)
        for wanted, size in zip(shape, value.shape, strict=False):
            fits = fits and (isinstance(wanted, str) or wanted == size)
        if not fits:
            raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(value.shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on the indexer's device, {device}, got {value.device}")


def no_overlap(name: str, out: torch.Tensor) -> None:
    """For a tensor that is written: no two of its elements may share memory."""
    reach = 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= reach and out.numel():
            raise ValueError(f"{name} must not overlap itself, got strides {out.stride()}")
        reach += stride * (size - 1)


def host_integers(name: str, values: HostIntegers, low: int, high: int) -> np.ndarray:
    """`values` as a flat int64 array."""
    if isinstance(values, torch.Tensor):
        if values.device.type != "cpu":
            raise ValueError(f"{name} must be on the host, got {values.device}; plan_from_device takes device tensors")
        tensor(name, values, None, INTEGERS, None)
        values = values.numpy()
    try:
        array = _as_array(values)
    except ValueError as error:
        raise ValueError(f"{name} must be a flat list of integers, got a ragged one") from error
    if array.ndim != 1:
        raise ValueError(f"{name} must be a flat list of integers, got shape {list(array.shape)}")
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {array.dtype} values such as {array.tolist()[0]!r}")
    within(name, array, low, high)
    return array.astype(np.int64, copy=False)


def _as_array(values: Sequence[int] | np.ndarray) -> np.ndarray:
    if isinstance(values, list) and values and type(values[0]) is int:
        with suppress(struct.error, TypeError):  # NumPy takes three times as long, but tells what else the list holds
            return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)
    return np.asarray(values)


def within(name: str, values: np.ndarray, low: int, high: int) -> None:
    if values.size and (values.item(values.argmin()) < low or values.item(values.argmax()) > high):
        index = int(np.flatnonzero((values < low) | (values > high))[0])
        raise ValueError(f"{name}[{index}] must be between {low} and {high}, got {values.flat[index]}")


def same_length(name: str, length: int, other_name: str, other_length: int) -> None:
    if length != other_length:
        raise ValueError(f"{name} must be as long as {other_name} ({other_length}), got {length}")
