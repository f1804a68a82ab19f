"""The target for a GPU, from its API, its family and its limits.

`python -m tools.targets` shows what each family's compiler makes of its schedule.
"""

import re
from dataclasses import dataclass, replace
from functools import partial

from delegate.gpu_backend import GpuBackend
from delegate.report import DeviceInfo, DeviceKind
from delegate.targets.quirks import quirks_of
from delegate.targets.target import GpuApi, IntegerProducts, Limits, Schedule, Target

LLVMPIPE_LOOP_ITERATIONS = 65_000


# An estimate of a tenth of a second's work on the slowest GPUs: 0.4 GFLOP of a float product.
MOST_EFFORT = 50_000_000
DISCRETE_SPEEDUP = 16
# The names of discrete GPUs, for OpenGL, which cannot say.
DISCRETE = r"GeForce|Quadro|RTX|Tesla|NVIDIA [A-Z][A-Z]*\d|Radeon (RX|Pro|VII)|Arc\S* [AB]\d"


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

DISCRETE_WORKERS = 4  # times the threads that fill its integrated kin
_ANY = replace(GPU, split_k=64)


@dataclass(frozen=True)
class Family:
    """A family's schedule, and the operations that its hardware has.

    An API may offer an operation that the hardware lacks, and emulate it slowly.
    """

    schedule: Schedule = _ANY
    dot_products: bool = False  # of four bytes
    half_arithmetic: bool = False  # at twice float32's rate
    subgroup: int = 0  # the fewest threads in one. Mali and Adreno need a loop for an exchange.
    truncates_halves: bool = False  # in shaders, whose languages leave the rounding open


_PACKED = partial(Family, dot_products=True, half_arithmetic=True)
# A thread has 64 registers, and shared memory is only the same cache again.
_MALI = replace(_ANY, name="mali", workers=2048, registers=12, tile_pixels=6)
_OLDER_MALI = replace(_MALI, workers=1024)
# A thread has 64 registers at half occupancy, of which each load in flight takes four.
_V3D = replace(_ANY, name="v3d", workers=512, registers=7, rolls_loops=True)
# With 128 registers a thread, enough of them still run at once.
_ROOMY = replace(_ANY, registers=17, tile_pixels=7)
# These have 256, and shared memory that is much faster than their caches.
_STAGED = replace(_ANY, registers=26, tile_lines=2, tile_pixels=7, shared_depth=16)

_ADRENO = _PACKED(replace(_ROOMY, name="adreno"), truncates_halves=True)
_AMD = _PACKED(replace(_STAGED, name="amd"), subgroup=32, truncates_halves=True)
_INTEL = _PACKED(replace(_ROOMY, name="intel"), subgroup=8)

# Generations go by the chip's name where the driver gives it, and otherwise by the product's.
# Before Vega, AMD has neither a dot product nor packed halves.
_BEFORE_VEGA = (
    r"(?i)\bgfx[678]\d\d\b|Radeon.*\b(HD \d|R[579] |RX ?[45]\d0\b|Vega M\b)|(AMD|Radeon).*\b("
    r"tahiti|pitcairn|verde|oland|hainan|bonaire|kaveri|kabini|hawaii"
    r"|tonga|iceland|carrizo|fiji|stoney|polaris1\d|vegam)\b"
)
# Of Vega and the first RDNA, only Vega 20, Navi 12 and Navi 14 have a dot product.
_VEGA_OR_NAVI_10 = (
    r"(?i)\bgfx(90[0249c]|101[03])\b|Radeon.*\b(RX Vega|Vega \d|RX 5[67]00)"
    r"|(AMD|Radeon).*\b(vega1[02]|raven2?|renoir|navi10)\b"
)
# Intel's dot product came with Xe, which is its twelfth generation.
_BEFORE_XE = (
    r"Intel.*(\bHD Graphics|UHD Graphics P?6\d\d|Iris\S* (Pro|Plus|Graphics)"
    r"|\((AML|CFL|WHL|CML|ICL|EHL|JSL)\b)"
)

# The first pattern that is found in a device's name applies.
FAMILIES = {
    r"Mali-(T\d|G(31|51|71|72)\b)": Family(_OLDER_MALI, half_arithmetic=True),
    r"Mali-G(52|76)\b": _PACKED(_OLDER_MALI),
    r"Mali|Immortalis": _PACKED(_MALI),
    r"V3D|VideoCore": Family(_V3D),
    r"(Adreno\D*|\bFD)(750|8\d\d)\b|Adreno.* X2": _ADRENO,
    # From the 650 on they have a dot product too, but not of two signed operands.
    r"Adreno|\bFD\d{3}": replace(_ADRENO, dot_products=False),
    _BEFORE_VEGA: replace(_AMD, dot_products=False, half_arithmetic=False),
    _VEGA_OR_NAVI_10: replace(_AMD, dot_products=False),
    r"AMD|Radeon|radeonsi|^gfx\d": _AMD,
    r"NVIDIA|GeForce|Quadro|Tesla|Tegra": _PACKED(replace(_STAGED, name="nvidia"), subgroup=32),
    _BEFORE_XE: replace(_INTEL, dot_products=False),
    r"Intel": _INTEL,
}


def family_of(name: str) -> Family:
    return next((each for pattern, each in FAMILIES.items() if re.search(pattern, name)), Family())


def gpu_target(api: GpuApi, family: Family, offered: Limits, discrete: bool = False) -> Target:
    """The target for a family of GPU, with those operations that the API offers and that help."""
    schedule = family.schedule
    if discrete:
        schedule = replace(schedule, workers=schedule.workers * DISCRETE_WORKERS)
    if api.backend in (GpuBackend.OPENGL, GpuBackend.VULKAN):
        schedule = replace(schedule, truncates_halves=family.truncates_halves)
        api = replace(api, most_effort=MOST_EFFORT * (DISCRETE_SPEEDUP if discrete else 1))
    limits = replace(
        offered,
        integer_products=offered.integer_products if family.dot_products else IntegerProducts.PLAIN,
        half_arithmetic=offered.half_arithmetic and family.half_arithmetic,
        subgroup=min(offered.subgroup, family.subgroup),
    )
    return Target(limits, schedule, api).refitted()


def target_of(info: DeviceInfo, api: GpuApi, offered: Limits) -> Target:
    """The target for a device, whose name tells its family."""
    if "llvmpipe" in info.name and api.backend is not GpuBackend.OPENCL:
        offered = replace(offered, loop_iterations=LLVMPIPE_LOOP_ITERATIONS)
    api = replace(api, readonly_buffers=quirks_of(info.name, info.driver).readonly_buffers)
    family = Family(SOFTWARE_GPU) if info.is_software else family_of(info.name)
    return gpu_target(api, family, offered, info.kind is DeviceKind.DISCRETE_GPU)
