"""Whole-number arithmetic on sizes."""


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def power_of_two_from(number: int) -> int:
    """The least power of two that is no smaller than the number."""
    return 1 << max(number - 1, 0).bit_length()


def power_of_two_within(number: int) -> int:
    """The greatest power of two that is no larger than the number, or zero."""
    return 1 << number.bit_length() >> 1


def cover(count: int, lanes: int, narrowest: int = 1) -> list[tuple[int, int]]:
    """Covers `count` elements with vectors, as (offset, lanes). The last two may overlap."""
    lanes = min(lanes, power_of_two_within(count)) if count else lanes
    whole, rest = divmod(count, lanes)
    last = min(max(power_of_two_from(rest), narrowest), lanes)
    return [(i * lanes, lanes) for i in range(whole)] + [(count - last, last)] * bool(rest)
