"""A target is all that the compiler knows of a device: its limits, a schedule and a platform."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from delegate.gpu_backend import GpuBackend
from delegate.sizes import power_of_two_within

MAX_BUFFER_BYTES = 2**31 - 256  # kernels index with 32-bit integers
MAX_BINDINGS = 16  # well within the 256 bytes of arguments that every OpenCL device takes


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
    """What a device can do. The defaults are what every OpenGL ES 3.1 device offers."""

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
    int64: bool = False  # if not, kernels compute with it in pairs of words
    wide_vectors: bool = False  # a vector may be wider than `lanes`, and takes several registers
    byte_table: int = 0  # the entries among which one instruction picks a byte for each lane
    half_arithmetic: bool = False  # float16 multiply-adds, two for the price of one
    subgroup: int = 0  # so many neighbouring threads can exchange values with no memory
    narrow_lanes: bool = False  # vectors compute in 8 or 16 bits, and then hold more elements
    shuffles: bool = False  # one instruction picks a vector's lanes from two others
    unaligned_loads: bool = False  # a vector may start at any byte, at little cost
    prefetches: bool = False  # a thread can ask for a cache line before it needs it
    follows_jumps: bool = False  # it runs loops and branches without waiting for the host

    @property
    def quantizes_dynamically(self) -> bool:
        """Whether a dynamic-range layer may quantize its input, and then multiply bytes."""
        return self.narrow_lanes and self.integer_products is not IntegerProducts.PLAIN


@dataclass(frozen=True)
class Schedule:
    """How to shape loops, tiles and groups for a class of device. It never changes an answer."""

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
        """Whether the loads of an unrolled loop can push a thread's sums out of its registers."""
        return self.registers <= 12


@dataclass(frozen=True)
class Processor:
    """The platform of a CPU target, in LLVM's names."""

    triple: str
    name: str
    features: str  # such as "+avx2,-avx512f"

    def __str__(self) -> str:
        return " ".join((self.triple, self.name, self.features))

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0].replace("arm64", "aarch64")

    @property
    def is_arm(self) -> bool:
        return self.architecture == "aarch64"

    def has(self, *features: str) -> bool:
        return {f"+{feature}" for feature in features} <= set(self.features.split(","))


@dataclass(frozen=True)
class GpuApi:
    """The platform of a GPU target: the API, and the dialect that its driver takes."""

    backend: GpuBackend
    embedded: bool = False  # OpenGL ES
    readonly_buffers: bool = True  # whether GLSL's qualifier may be used
    most_effort: int = 0  # of one shader's launch, which must end before the GPU's watchdog

    def __str__(self) -> str:
        name = f"{self.backend.name.lower()}{'-es' * self.embedded}"
        return f"{name} {self.most_effort}" if self.most_effort else name

    def must_slice(self, effort: int, groups: int, limits: Limits) -> bool:
        """Whether a shader has too much effort or too many groups for one launch."""
        return effort > self.most_effort or groups > limits.groups_per_axis


@dataclass(frozen=True)
class Target:
    """A device, as plain data. `cpu.cpu_target` and `gpu.gpu_target` make one."""

    limits: Limits
    schedule: Schedule
    platform: Processor | GpuApi | None = None  # None if the device compiles kernels by itself

    @classmethod
    def fitting(cls, schedule: Schedule, limits: Limits) -> "Target":
        """The schedule, narrowed to what the device can do."""
        size = min(schedule.group_size, power_of_two_within(limits.group_size))
        split_k = min(schedule.split_k, size) if limits.shared_bytes >= Limits.shared_bytes else 1
        lanes = min(schedule.lanes, limits.lanes)
        return cls(limits, replace(schedule, lanes=lanes, group_size=size, split_k=split_k))

    def refitted(self, schedule: Schedule | None = None, limits: Limits | None = None) -> "Target":
        """The same platform, with another schedule or other limits."""
        fitted = Target.fitting(schedule or self.schedule, limits or self.limits)
        return replace(fitted, platform=self.platform)

    def alternatives(self) -> list[Schedule]:
        """The other schedules that autotuning tries on each layer, the likeliest first."""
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
