"""Moves elements between the lanes of vectors, without going through memory."""

from collections.abc import Callable, Sequence

from delegate.codegen.index import Index
from delegate.codegen.values import Shuffle, Value, stack
from delegate.sizes import cover
from delegate.targets.target import Limits


def pick(limits: Limits, vectors: Sequence[Value], picks: Sequence[int]) -> Value:
    """Builds one vector of the picked elements, which are numbered through vectors of one width."""
    width, lanes = vectors[0].lanes, len(picks)
    places = [divmod(each, width) for each in picks]
    if not limits.shuffles or width == 1:
        return stack([vectors[number].part(lane) for number, lane in places])
    first, *others = sorted({number for number, _ in places})
    result, held = vectors[first], [lane for _, lane in places]
    assert width == lanes or len(others) <= 1
    for other in others or [first]:
        chosen = [width + lane if number == other else -1 for number, lane in places]
        result = Shuffle(result, vectors[other], list(map(max, chosen, held)))
        held = list(range(lanes))
    return result


def load_scattered(
    limits: Limits, load: Callable[[Index, int], Value], positions: Sequence[Index]
) -> Value:
    """Loads an element for each lane, each from its own position.

    Those at known distances may be picked from whole vectors.
    """
    distances = [each - positions[0] for each in positions]
    offsets, lanes = [each.offset for each in distances], len(positions)
    lowest, span = min(offsets), max(offsets) - min(offsets) + 1
    known = not any(each.terms for each in distances)
    if not (limits.shuffles and known and 1 < span <= lanes * lanes // 2):
        return stack([load(each, 1) for each in positions])
    # The last vector moves back, to end with the last element that is wanted.
    pieces = cover(span, lanes, narrowest=lanes)
    vectors = [load(positions[0] + (lowest + start), width) for start, width in pieces]
    width = vectors[0].lanes
    places = [(each - lowest, (each - lowest) // width) for each in offsets]
    return pick(limits, vectors, [number * width + at - pieces[number][0] for at, number in places])


def deinterleave(limits: Limits, vectors: Sequence[Value]) -> list[Value]:
    """Turns rows that lie one after another into a vector for each column.

    There are as many rows as a vector has lanes.
    """
    count, lanes = len(vectors), vectors[0].lanes
    half = count * lanes // 2
    return _permuted(
        limits,
        vectors,
        lambda at: at % lanes * count + at // lanes,
        lambda at: at % 2 * half + at // 2,
    )


def interleave(limits: Limits, vectors: Sequence[Value]) -> list[Value]:
    """Turns a vector for each column into consecutive rows, which undoes `deinterleave`."""
    count, lanes = len(vectors), vectors[0].lanes
    half = count * lanes // 2
    return _permuted(
        limits,
        vectors,
        lambda at: at % count * lanes + at // count,
        lambda at: at % half * 2 + at // half,
    )


def _permuted(
    limits: Limits,
    vectors: Sequence[Value],
    origin: Callable[[int], int],
    riffle: Callable[[int], int],
) -> list[Value]:
    """Permutes elements across vectors. `origin` and `riffle` both say where an element comes from.

    One perfect shuffle for each doubling of the lanes comes to the same as `origin`, and takes
    fewer instructions where there are many vectors.
    """
    count, lanes = len(vectors), vectors[0].lanes
    riffles, result = lanes.bit_length() - 1, list(vectors)
    if count == 1:
        return result
    for step in [riffle] * riffles if limits.shuffles and count > riffles + 1 else [origin]:
        picks = list(map(step, range(count * lanes)))
        result = [
            pick(limits, result, picks[at : at + lanes]) for at in range(0, len(picks), lanes)
        ]
    return result


def transpose_squares(limits: Limits, rows: Sequence[Sequence[Value]]) -> list[Value]:
    """Transposes some squares, given by their rows, and joins their like columns end to end."""
    if len(rows[0]) == 1:
        return deinterleave(limits, [row for (row,) in rows])
    # Elements move only within their own square, which is what processors shuffle fastest.
    side, vectors = len(rows), list(map(joined, rows))
    lanes, half = vectors[0].lanes, side // 2
    low = [at % 2 * lanes + at // side * side + at % side // 2 for at in range(lanes)]
    for _ in range(side.bit_length() - 1):
        vectors = [
            Shuffle(first, second, [at + offset for at in low])
            for first, second in zip(vectors[:half], vectors[half:], strict=True)
            for offset in (0, half)
        ]
    return vectors


def joined(vectors: Sequence[Value]) -> Value:
    """Joins vectors end to end. They have one width, and their number is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    first, second = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return Shuffle(first, second, range(2 * first.lanes))


def across_lanes(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """Reduces a vector to a scalar, by halves."""
    while (half := vector.lanes // 2) > 0:
        vector = combine(vector.part(0, half), vector.part(half, half))
    return vector
