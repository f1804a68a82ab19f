"""What particular drivers need. Most facts about phones come from LiteRT's GPU delegate."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Quirks:
    opengl_flush_period: int = 0  # in dispatches, each with its barrier; 0 for never
    opencl_flush_period: int = 0  # in launches
    readonly_buffers: bool = True  # whether GLSL's qualifier may be used
    unpacks_float16: bool = True  # in a shader, cheaply enough to be worth the memory saved
    uncached_readback: bool = False  # Vulkan has no memory type that is both cached and coherent


# The first pattern that is found in a device's name and versions applies.
BY_VENDOR = {
    # With Mesa's drivers for Adreno, that makes kernels half as long again, or more.
    r"^FD\d.*Mesa|^Turnip": Quirks(unpacks_float16=False),
    # These GPUs do not share the processor's last cache: Core Ultra's, and some Atoms'.
    r"Intel.*\((MTL|ARL|APL|BXT|GLK)\b": Quirks(uncached_readback=True),
    # These drivers decide for themselves when to flush.
    r"Mesa|rusticl|clvk": Quirks(),
    # Android 8's compiler rejects `readonly`.
    r"Mali|Immortalis": Quirks(opencl_flush_period=24, readonly_buffers=False),
    r"PowerVR.* (GE8|GM9|G6|GX6|GT7|GE7)\d": Quirks(opencl_flush_period=4),
    r"PowerVR": Quirks(opencl_flush_period=16),
    # Older Adrenos go wrong without a flush after each barrier, and have small command buffers.
    # The 505 and the 630 are known to be right, and up to twice as fast, with fewer flushes.
    r"Adreno\D*(505|630)\b": Quirks(opengl_flush_period=10, opencl_flush_period=16),
    r"Adreno\D*([2-5]\d|6[0-2])\d\b": Quirks(opengl_flush_period=1, opencl_flush_period=16),
    r"Adreno": Quirks(opengl_flush_period=1),
}


def quirks_of(*description: str) -> Quirks:
    text = " ".join(description)
    return next((each for pattern, each in BY_VENDOR.items() if re.search(pattern, text)), Quirks())
