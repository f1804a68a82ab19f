"""What code generation knows about a device: its limits, and the schedule that suits it."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Limits:
    """The defaults are what every OpenGL ES 3.1 device offers."""

    bindings: int = 4
    buffer_bytes: int = 1 << 27
    group_size: int = 128
    groups_per_axis: int = 65_535
    lanes: int = 4
    loop_iterations: int | None = None  # in one thread, all loops counted together


@dataclass(frozen=True)
class Schedule:
    name: str
    lanes: int  # the vector width
    group_size: int
    serial_items: int  # how many work items one thread may loop over
    min_threads: int  # tiles and serial loops shrink until there are this many threads
    tile_rows: int  # a matrix product's register tile: rows ...
    tile_vectors: int  # ... by vectors of columns
    min_accumulators: int  # fewer independent sums than this leave a thread waiting
    depth_lanes: int  # how many neighbouring inputs a matrix product loads at once
    coalesced: bool  # neighbouring threads read neighbouring weights; else each has a panel
    tile_pixels: int  # outputs along a row that share a depthwise convolution's loads
    reduction_chunk: int  # a longer reduction is split between threads


GPU = Schedule(
    name="gpu",
    lanes=4,
    group_size=64,
    serial_items=1,
    min_threads=4096,
    tile_rows=4,
    tile_vectors=2,
    min_accumulators=1,
    depth_lanes=4,
    coalesced=True,
    tile_pixels=2,
    reduction_chunk=128,
)

# For OpenCL on a processor. Groups of one stop PoCL from vectorising across threads, which
# would undo our own vectors.
CPU_DRIVER = Schedule(
    name="cpu-driver",
    lanes=8,
    group_size=1,
    serial_items=1024,
    min_threads=32,
    tile_rows=6,
    tile_vectors=2,
    min_accumulators=8,
    depth_lanes=1,
    coalesced=False,
    tile_pixels=4,
    reduction_chunk=1024,
)

SCHEDULES = (GPU, CPU_DRIVER)


@dataclass(frozen=True)
class Target:
    limits: Limits
    schedule: Schedule

    @classmethod
    def fitting(cls, schedule: Schedule, limits: Limits) -> "Target":
        """The schedule, narrowed to what the device can do."""
        lanes = min(schedule.lanes, limits.lanes)
        group_size = min(schedule.group_size, limits.group_size)
        return cls(limits, replace(schedule, lanes=lanes, group_size=group_size))
