"""The spacings of Intel's bucketing strategies, and the variables that tune them."""

import math
from collections.abc import Mapping

import numpy as np

MAX_STRATEGY_BUCKETS = 600_000


def check_count(count: int) -> None:
    """Refuses a strategy whose list is too long to reproduce, let alone to warm."""
    if count > MAX_STRATEGY_BUCKETS:
        raise ValueError(f"the strategy has more than {MAX_STRATEGY_BUCKETS:,} candidate buckets at these limits")


def switch(environ: Mapping[str, str], name: str, default: bool) -> bool:
    return environ[name].lower() in ("true", "t", "1", "yes", "y", "on") if name in environ else default


def integer_variable(environ: Mapping[str, str], name: str, least: int = 0) -> int | None:
    if name not in environ:
        return None
    if not environ[name].strip().isdecimal() or int(environ[name]) < least:
        raise ValueError(f"{name} must be a whole number from {least} up, in plain digits, got {environ[name]!r}")
    return int(environ[name])


def settings(environ: Mapping[str, str], *dimensions: str, **defaults: int) -> list[int]:
    """Each default, unless `VLLM_<dimension>_BUCKET_<its name>` is set for one of the dimensions; the first wins."""
    values = []
    for key, default in defaults.items():
        names = [f"VLLM_{dimension}_BUCKET_{key.upper()}" for dimension in dimensions]
        value = integer_variable(environ, next((name for name in names if name in environ), ""), int(key == "step"))
        values.append(default if value is None else value)
    return values


def linear(low: int, step: int, high: int) -> list[int]:
    """Doubles up to `step`, then takes its multiples. `high` is left out unless it is one."""
    _check_order(low, high)
    check_count(high // step)
    doubled = (low << shift for shift in range(step.bit_length() if low else 1))
    ramp = [size for size in doubled if size < step and size <= high]
    return ramp + [size for size in range(step, high + 1, step) if size >= low]


def geometric_points(low: int, high: float, count: int) -> list[float]:
    # The order of operations is Intel's: a last bit decides which multiple a point is rounded up to.
    return [float(low * np.float_power(high / low, (1.0 / (count - 1)) * index)) for index in range(count)]


def exponential(low: int, step: int, high: int, count: int, exact_top: bool) -> list[int]:
    """`count` geometric points, rounded up to `step`. A `low` of 0 or 1 is kept, and the points start at `step`."""
    if count <= 1:
        return [high]
    sizes = [math.ceil(point / step) * step for point in geometric_points(low if low > 1 else step, high, count)]
    if exact_top:
        sizes[-1] = high
    *lower, top = sorted({*sizes, low} if low <= 1 else set(sizes))
    return sorted([*lower, min(top, high)])


def padding_aware(low: int, step: int, high: int, pad_max: int, pad_percent: int) -> list[int]:
    """Doubles past `step`, then keeps a step wherever skipping it would pad by more than either limit."""
    _check_order(low, high)
    check_count(high // step)
    if pad_percent > 50:
        raise ValueError(f"a BUCKET_PAD_PERCENT variable must be at most 50, got {pad_percent}")
    pad_max = pad_max or high
    sizes, size = [low], low
    while size <= min(step, high):
        size = max(2 * size, 1)
        if size <= high:
            sizes.append(size)
    for candidate in range(size, high + 1, step):
        padding = candidate + step - sizes[-1] - 1
        too_much = padding > pad_max or padding / (candidate + step) > pad_percent / 100
        if candidate != sizes[-1] and (too_much or candidate % pad_max == 0):
            sizes.append(candidate)
    return sizes if sizes[-1] == high else [*sizes, high]


def log2_ceil(value: float) -> int:
    return math.ceil(math.log2(value))


def _check_order(low: int, high: int) -> None:
    if low > high:
        raise ValueError(f"a bucket range's MIN must not exceed its MAX, got {low} and {high}")
