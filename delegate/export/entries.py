"""The subgraphs that an app will call, and the shapes that it may give them."""

import itertools
import math
import random
from dataclasses import dataclass

from delegate.graph import Shape

Shapes = tuple[Shape, ...]

MOST_TO_TRY_ALL = 64
NEAR_AN_END = 3  # small sizes often need kernels of their own, as 1 is broadcast
RANDOM_SAMPLES = 24


@dataclass(frozen=True)
class Entry:
    """A signature or the main graph, with a range for each axis of each input."""

    signature: str | None
    subgraph: int
    indices: tuple[int, ...]  # of its input tensors
    stored: Shapes
    lows: Shapes
    highs: Shapes

    @property
    def _ranges(self) -> list[range]:
        lows, highs = itertools.chain(*self.lows), itertools.chain(*self.highs)
        return [range(low, high + 1) for low, high in zip(lows, highs, strict=True)]

    @property
    def tries_all(self) -> bool:
        return math.prod(map(len, self._ranges)) <= MOST_TO_TRY_ALL

    def samples(self) -> list[Shapes]:
        """Shapes in the range, the largest first, which stand for them all."""
        ranges = self._ranges
        if self.tries_all:
            return [*map(self._shapes, itertools.product(*(each[::-1] for each in ranges)))]
        # Two inputs with the same range, such as tokens and their mask, may have to be equal.
        kinds, draws = list(dict.fromkeys(ranges)), random.Random(0)
        tied = [{x: x[::-1][step % len(x)] for x in kinds} for step in range(NEAR_AN_END + 1)]
        tied += [{x: x[step % len(x)] for x in kinds} for step in range(NEAR_AN_END + 1)]
        tied += [{x: x[0 if x == lowest else -1] for x in kinds} for lowest in kinds]
        tied += [{x: x[-1 if x == highest else 0] for x in kinds} for highest in kinds]
        tied += [{x: draws.choice(x) for x in kinds} for _ in range(RANDOM_SAMPLES // 2)]
        flat = [tuple(sizes[x] for x in ranges) for sizes in tied]
        for odd, end in itertools.product(range(len(ranges)), (0, -1)):
            flat.append(tuple(x[end if at == odd else ~end] for at, x in enumerate(ranges)))
        flat += [tuple(map(draws.choice, ranges)) for _ in range(RANDOM_SAMPLES // 2)]
        return [*map(self._shapes, dict.fromkeys(flat))]

    def _shapes(self, extents: tuple[int, ...]) -> Shapes:
        rest = iter(extents)
        return tuple(tuple(itertools.islice(rest, len(shape))) for shape in self.lows)

    def __str__(self) -> str:
        def listed(lows: Shapes, highs: Shapes) -> str:
            rows = (zip(*pair, strict=True) for pair in zip(lows, highs, strict=True))
            axes = (",".join(f"{x}" if x == y else f"{x}-{y}" for x, y in row) for row in rows)
            return " ".join(f"[{each}]" for each in axes)

        texts = listed(self.lows, self.highs), listed(self.stored, self.stored)
        return " and ".join(dict.fromkeys(texts))
