"""What code generation knows about a device: its limits, and the schedule that suits it."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from delegate.sizes import power_of_two_within


class IntegerProducts(Enum):
    """The most that one lane of one instruction adds to a 32-bit sum."""

    PLAIN = "one product"
    PMADDWD = "two 16-bit products"  # x86
    VNNI = "four products of an unsigned and a signed byte"  # x86 VNNI, which has PMADDWD too
    SDOT = "four products of bytes that are both signed or both unsigned"  # dotprod, GPUs
    SMULL = "two such products"  # any arm64 core
    I8MM = "eight such products"  # Arm i8mm, which has SDOT too

    @property
    def is_x86(self) -> bool:
        return self in (IntegerProducts.PMADDWD, IntegerProducts.VNNI)


@dataclass(frozen=True)
class Limits:
    """The defaults are what every OpenGL ES 3.1 device offers."""

    bindings: int = 4
    buffer_bytes: int = 1 << 27
    group_size: int = 128
    groups_per_axis: int = 65_535
    lanes: int = 4
    loop_iterations: int | None = None  # in one thread, all loops counted together
    shared_bytes: int = 1 << 14  # for each group
    private_bytes: int = 0  # for each thread, where an array is as fast as a processor's stack
    integer_products: IntegerProducts = IntegerProducts.PLAIN
    float16: bool = True
    wide_vectors: bool = False  # a vector may be wider than `lanes`, and takes several registers
    byte_table: int = 0  # the entries among which one instruction picks a byte for each lane
    half_arithmetic: bool = False  # float16 multiply-adds, two for the price of one
    subgroup: int = 0  # so many neighbouring threads can exchange values with no memory
    narrow_lanes: bool = False  # vectors compute in 8 or 16 bits, and then hold more elements
    shuffles: bool = False  # one instruction picks a vector's lanes from two others
    unaligned_loads: bool = False  # a vector may start at any byte, at little cost
    prefetches: bool = False  # a thread can ask for a cache line before it needs it

    @property
    def quantizes_dynamically(self) -> bool:
        """Whether a dynamic-range layer may quantize its input, and then multiply bytes."""
        return self.narrow_lanes and self.integer_products is not IntegerProducts.PLAIN


@dataclass(frozen=True)
class Schedule:
    name: str
    lanes: int  # the vector width
    group_size: int
    serial_items: int  # how many work items one thread may loop over
    workers: int  # how many threads run at once; tiles shrink until there are that many
    registers: int  # the vectors that a tile may keep: its sums, inputs and weights
    tile_rows: int  # the most rows of a matrix product's tile
    min_accumulators: int  # fewer independent sums than this leave a thread waiting
    load_cost: float  # of an operand, where a multiply-add costs 1
    depth_lanes: int  # how many neighbouring inputs a matrix product loads at once
    patch_blocks: int  # a group covers this many tiles' columns, and more rows for the rest
    shared_depth: int  # if not 0, a group fetches this many steps of both operands together
    tile_pixels: int  # the most outputs along a row that share a depthwise convolution's loads
    reduction_chunk: int  # a longer reduction is split between threads
    tile_lines: int = 1  # the most rows of outputs that share a depthwise convolution's loads
    split_k: int = 1  # the most threads of a group that may share one sum
    rolls_loops: bool = False  # the compiler would unroll them, load all at once, and then spill
    truncates_halves: bool = False  # a float16 store rounds towards zero, unless we round first
    lockstep: bool = True  # a group's threads are the SIMD lanes, so their loads should coalesce
    hides_latency: bool = True  # other threads run while one waits, so it needs no second chain
    has_own_cache: bool = False  # a thread gains by working on blocks that fit its core's cache
    cheap_launches: bool = False  # one more pass over a tensor costs little besides its work
    fast_integer_multiply: bool = False  # if not, exact sums of bytes are quicker in floats

    @property
    def is_tight(self) -> bool:
        """The loads of an unrolled loop can push a thread's sums out of its registers."""
        return self.registers <= 12


# Other packages' backends have this one, so it asks for nothing beyond independent threads.
GPU = Schedule(
    name="gpu",
    lanes=4,
    group_size=64,
    serial_items=1,
    workers=4096,
    registers=12,
    tile_rows=8,
    min_accumulators=1,
    load_cost=0.5,
    depth_lanes=4,
    patch_blocks=8,
    shared_depth=0,
    tile_pixels=4,
    reduction_chunk=128,
)

# llvmpipe runs threads as vector lanes, and loads for them one at a time unless they all want the
# same address. So a group shares its weights, and tiles are large.
SOFTWARE_GPU = replace(
    GPU,
    name="software-gpu",
    group_size=8,
    workers=32,
    registers=40,
    patch_blocks=1,
    tile_pixels=8,
    load_cost=2,
)


def processor_schedule(
    lanes: int, registers: int, workers: int = 1, depth_lanes: int = 1
) -> Schedule:
    return Schedule(
        name="processor",
        lanes=lanes,
        group_size=1,  # also stops PoCL from vectorising across threads, over our own vectors
        serial_items=1 << 30,
        workers=workers,
        registers=registers,
        tile_rows=16,
        min_accumulators=8,
        load_cost=0.3,
        depth_lanes=depth_lanes,
        patch_blocks=1,
        shared_depth=0,
        tile_pixels=8,
        reduction_chunk=1024,
        lockstep=False,
        hides_latency=False,
        has_own_cache=True,
        cheap_launches=True,
        fast_integer_multiply=True,
    )


@dataclass(frozen=True)
class Target:
    limits: Limits
    schedule: Schedule

    @classmethod
    def fitting(cls, schedule: Schedule, limits: Limits) -> "Target":
        """The schedule, narrowed to what the device can do."""
        size = min(schedule.group_size, power_of_two_within(limits.group_size))
        split_k = min(schedule.split_k, size) if limits.shared_bytes >= Limits.shared_bytes else 1
        lanes = min(schedule.lanes, limits.lanes)
        return cls(limits, replace(schedule, lanes=lanes, group_size=size, split_k=split_k))

    def alternatives(self) -> list[Schedule]:
        """Other schedules that may suit some layer better, the likeliest first."""
        usual, half = self.schedule, max(self.schedule.lanes // 2, 4)
        changes: dict[str, dict[str, Any]] = {
            "short": {"tile_rows": 4, "tile_pixels": 4},
            "tall": {"load_cost": 0.05, "min_accumulators": 12, "tile_pixels": 14},
            "narrow": {"lanes": half, "tile_pixels": 6},
            "square": {"tile_rows": 6, "load_cost": 1, "tile_pixels": 10},
        }
        if usual.lockstep:
            changes = {
                "shared": {"shared_depth": 16 - usual.shared_depth, "group_size": 128},
                "large": {"registers": usual.registers * 2 - 1, "tile_pixels": 8, "workers": 1024},
                "small": {"registers": 6, "tile_pixels": 2, "workers": usual.workers * 8},
                "rows": {"patch_blocks": 1, "group_size": 128},
                "columns": {"patch_blocks": 32, "group_size": 32},
            }
        return [
            Target.fitting(
                replace(usual, name=f"{usual.name}-{name}", **change), self.limits
            ).schedule
            for name, change in changes.items()
        ]
