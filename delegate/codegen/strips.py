"""Divides an axis into strips of a few vectors, which a thread works on together."""

from dataclasses import dataclass

from delegate.codegen.index import Index, block_start
from delegate.sizes import ceil_div, cover
from delegate.symbolic import fitting, is_fixed
from delegate.targets.target import Schedule

SERIAL_VECTORS = 8  # enough independent chains to hide an addition's latency


@dataclass(frozen=True)
class Strips:
    extent: int
    lanes: int
    count: int

    @classmethod
    def of(cls, schedule: Schedule, extent: int, lanes: int = 0) -> "Strips":
        lanes = lanes or schedule.lanes
        lanes = lanes if is_fixed(extent) else fitting(extent, lanes)
        most = lanes * (1 if schedule.hides_latency or not is_fixed(extent) else SERIAL_VECTORS)
        return cls(extent, lanes, ceil_div(extent, most))

    def vectors(self, strip: Index) -> list[tuple[Index, int]]:
        """The start and lanes of each vector of a strip.

        The last vectors, and the last strips, may overlap.
        """
        if not is_fixed(self.extent):
            return [(block_start(strip, self.lanes, self.extent), self.lanes)]
        width = min(ceil_div(self.extent, self.count * self.lanes) * self.lanes, self.extent)
        start = block_start(strip, width, self.extent)
        return [(start + offset, lanes) for offset, lanes in cover(width, self.lanes)]
