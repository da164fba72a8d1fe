"""Arithmetic on sizes."""

import numpy as np


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def pow2_ceil(value: int) -> int:
    """The smallest power of two that is at least `value`."""
    return 1 << max(value - 1, 0).bit_length()


def largest(sizes: np.ndarray) -> int:
    """0 if there are none. On an array of one entry a request, `max` takes three times as long."""
    return sizes.item(sizes.argmax()) if sizes.size else 0


def pow2_ladder(most: int) -> list[int]:
    """The powers of two below `most`, then `most` itself."""
    return [min(1 << power, most) for power in range(pow2_ceil(most).bit_length())]
