"""When float16 can stand in for float32."""

from enum import IntEnum

import numpy as np

from delegate.graph import Array

LARGEST = 65504.0
SMALLEST_HEALTHY = 2.0**-14  # below this, float16 loses digits, and some GPUs flush it to zero
WEIGHT_TOLERANCE = 2.0**-10  # of a channel's largest weight; plain rounding gives half of it


class Flag(IntEnum):
    """The status words of one stored tensor. Each says what some thread's largest value was."""

    OVERFLOWED = 0
    TINY = 1
    HEALTHY = 2


def flags_show_damage(words: list[int], first: int) -> bool:
    """Tiny values are harmless among ordinary ones. On their own they are the signal."""
    overflowed, tiny, healthy = words[first : first + len(Flag)]
    return bool(overflowed or (tiny and not healthy))


def would_damage(values: Array) -> bool:
    largest = np.fmax.reduce(abs(values), axis=None, initial=0)
    return bool(largest > LARGEST or 0 < largest < SMALLEST_HEALTHY)


def weights(data: Array, channel_axes: tuple[int, ...]) -> Array:
    """The weights as float16, unless that would cost any output channel more than rounding."""
    if data.dtype != np.float32 or data.size == 0:
        return data
    others = tuple(axis for axis in range(data.ndim) if axis not in channel_axes)
    with np.errstate(all="ignore"):
        halved = data.astype(np.float16)
        error = abs(halved - data).max(axis=others)
    return halved if (error <= WEIGHT_TOLERANCE * abs(data).max(axis=others)).all() else data
