"""What suits each family of GPU. `python -m tools.targets` shows what its compiler makes of it."""

import re
from dataclasses import dataclass, replace

from delegate.codegen.target import GPU, SOFTWARE_GPU, IntegerProducts, Limits, Schedule, Target
from delegate.report import DeviceInfo, DeviceKind

DISCRETE_WORKERS = 4  # times the threads that fill its integrated kin


@dataclass(frozen=True)
class Family:
    """An API may offer an operation that the hardware lacks, and emulate it slowly."""

    schedule: Schedule = GPU
    dot_products: bool = False  # of four bytes
    half_arithmetic: bool = False  # at twice float32's rate
    subgroup: int = 0  # the fewest threads in one. Mali and Adreno need a loop for an exchange.


# A thread has 64 registers, and shared memory is only the same cache again.
_MALI = replace(GPU, name="mali", workers=2048, registers=12, tile_pixels=7)
# These have 256 registers a thread, and shared memory that is much faster than their caches.
_STAGED = replace(GPU, registers=26, tile_lines=2, tile_pixels=7, shared_depth=16)

# The first pattern that is found in a device's name applies.
FAMILIES = {
    r"Mali-(T\d|G(31|51|71|72)\b)": Family(replace(_MALI, workers=1024), half_arithmetic=True),
    r"Mali-G(52|76)\b": Family(replace(_MALI, workers=1024), True, True),
    r"Mali|Immortalis": Family(_MALI, True, True),
    # A thread has 64 registers at half occupancy, of which each load in flight takes four.
    r"V3D|VideoCore": Family(replace(GPU, name="v3d", workers=512, registers=9, tile_pixels=7)),
    r"Adreno|\bFD\d{3}": Family(
        replace(GPU, name="adreno", registers=17, tile_pixels=7), True, True
    ),
    r"AMD|Radeon|radeonsi|^gfx\d": Family(replace(_STAGED, name="amd"), True, True, subgroup=32),
    r"NVIDIA|GeForce|Quadro|Tesla|Tegra|Orin|Xavier": Family(
        replace(_STAGED, name="nvidia"), True, True, subgroup=32
    ),
    r"Intel": Family(
        replace(GPU, name="intel", registers=17, tile_pixels=7), True, True, subgroup=8
    ),
}


def family_of(name: str) -> Family:
    return next((each for pattern, each in FAMILIES.items() if re.search(pattern, name)), Family())


def target_of(info: DeviceInfo, offered: Limits) -> Target:
    """With those of the API's operations that help this device."""
    family = Family(SOFTWARE_GPU) if info.is_software else family_of(info.name)
    schedule = family.schedule
    if info.kind is DeviceKind.DISCRETE_GPU:
        schedule = replace(schedule, workers=schedule.workers * DISCRETE_WORKERS)
    limits = replace(
        offered,
        integer_products=offered.integer_products if family.dot_products else IntegerProducts.PLAIN,
        half_arithmetic=offered.half_arithmetic and family.half_arithmetic,
        subgroup=min(offered.subgroup, family.subgroup),
    )
    return Target.fitting(schedule, limits)
