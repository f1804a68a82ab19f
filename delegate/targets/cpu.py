"""The target for a processor, from its triple, its features and a number of threads."""

from delegate.targets.target import (
    MAX_BINDINGS,
    MAX_BUFFER_BYTES,
    IntegerProducts,
    Limits,
    Processor,
    Schedule,
    Target,
)

PRIVATE_BYTES = 1 << 16  # of a thread's stack, which musl limits to twice this

# These cores wait for each load in turn. LLVM hides that by loading early, into spare registers.
IN_ORDER = tuple(f"cortex-a{x}" for x in (34, 35, 53, 55, 320, 510, 520))
LOADED_AHEAD = 3

_AVX2 = "sse2 ssse3 sse4.1 avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl avx512vnni"
_DOTPROD = "neon dotprod fullfp16"
# Each level's architecture, and the features that our kernels use at that level.
LEVELS = {
    "sse2": ("x86_64", "sse2"),
    "avx2": ("x86_64", _AVX2),
    "avx512-vnni": ("x86_64", _AVX512),
    "avx512-vbmi": ("x86_64", f"{_AVX512} avx512vbmi"),
    "neon": ("aarch64", "neon"),
    "dotprod": ("aarch64", _DOTPROD),
    "i8mm": ("aarch64", f"{_DOTPROD} i8mm"),
}


def processor_at(level: str, system: str = "unknown-linux-gnu") -> Processor:
    """A generic processor of one of the LEVELS. From AVX2 on, it has the rest of x86-64-v3 too."""
    architecture, features = LEVELS[level]
    name = "generic"
    if architecture == "x86_64":  # compiled for the baseline, AVX2 kernels can take a third longer
        name = "x86-64-v3" if "avx2" in features else "x86-64"
    return Processor(f"{architecture}-{system}", name, ",".join(f"+{x}" for x in features.split()))


def cpu_target(processor: Processor, threads: int = 1) -> Target:
    """The target whose tiles are shared out between that many threads."""
    has, is_apple = processor.has, processor.name.startswith("apple")
    lanes, registers, products = 4, 32, IntegerProducts.PLAIN
    if processor.architecture == "x86_64":
        wide = has("avx512f", "avx512bw", "avx512vl")
        lanes, registers = (16, 32) if wide else (8 if has("avx2") else 4, 16)
        dot = has("avx512vnni" if wide else "avxvnni")
        products = IntegerProducts.VNNI if dot else IntegerProducts.PMADDWD
    elif has("dotprod", "i8mm"):
        products = IntegerProducts.I8MM
    elif has("dotprod") or is_apple:
        products = IntegerProducts.SDOT
    elif processor.is_arm:
        products = IntegerProducts.SMULL
    if processor.name in IN_ORDER:
        registers -= LOADED_AHEAD
    limits = Limits(
        bindings=MAX_BINDINGS,
        buffer_bytes=MAX_BUFFER_BYTES,
        lanes=lanes,
        shared_bytes=0,
        private_bytes=PRIVATE_BYTES,
        integer_products=products,
        # Without an instruction for it, LLVM calls a helper that the process may not have.
        float16=processor.is_arm or has("f16c"),
        byte_table=_byte_table(processor),
        half_arithmetic=has("fullfp16") or is_apple,
        int64=True,
        wide_vectors=True,
        narrow_lanes=True,
        shuffles=True,
        unaligned_loads=True,
        prefetches=True,
        follows_jumps=True,
    )
    # Arm multiplies by one lane of a register, where x86 loads each input into all lanes.
    depth_lanes = 4 if processor.is_arm else 1
    return Target(limits, processor_schedule(lanes, registers, threads, depth_lanes), processor)


def _byte_table(processor: Processor) -> int:
    if processor.is_arm:
        return 64
    if processor.has("avx512f", "avx512bw", "avx512vl", "avx512vbmi"):
        return 128
    return 16 if processor.has("avx2") or processor.has("ssse3") else 0


def processor_schedule(
    lanes: int, registers: int, workers: int = 1, depth_lanes: int = 1
) -> Schedule:
    return Schedule(
        name="processor",
        lanes=lanes,
        group_size=1,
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
