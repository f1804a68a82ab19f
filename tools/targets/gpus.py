"""Each GPU that we count for, and the figures of a model on it."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from delegate.codegen.kernel import Kernel
from delegate.targets.target import Target
from tools.targets import listings, shimmed, vendors
from tools.targets.listings import Listing
from tools.targets.plans import Launch, launches_of
from tools.targets.shimmed import Shim
from tools.targets.weighting import executed, longest_chain

log = logging.getLogger("delegate.tools")

LONG_TURNS, FEW_THREADS = 128, 4096  # a launch with both cannot fill a device
SLOW_PIPE = 4  # Valhall's for shifts and integer products has a quarter of the rate

G610 = Shim("panfrost", "panfrost", {"PAN_GPU_ID": "a867"}, is_arm=True)
G52 = Shim("panfrost", "panfrost", {"PAN_GPU_ID": "7212"}, is_arm=True)
V3D = Shim("v3d", "broadcom", {"V3D_GPU_ID": "71"}, is_arm=True)
A660 = Shim("freedreno", "freedreno", {"FD_GPU_ID": "660"})
REMBRANDT = Shim("amdgpu", "radeon", {"AMDGPU_GPU_ID": "rembrandt"})


class Compiler(Protocol):
    target: Target

    def listing(self, launch: Launch) -> str: ...


@dataclass(frozen=True)
class Gpu:
    start: Callable[[], AbstractContextManager[Compiler]]
    read: Callable[[str], Listing]


def _shimmed(shim: Shim, backend: str, read: Callable[[str], Listing]) -> Gpu:
    return Gpu(partial(shimmed.started, shim, backend), read)


GPUS = {
    "g610-opengl": _shimmed(G610, "opengl", listings.valhall),
    "g610-vulkan": _shimmed(G610, "vulkan", listings.valhall),
    "g52-opengl": _shimmed(G52, "opengl", listings.bifrost),
    "a660-opengl": _shimmed(A660, "opengl", listings.adreno),
    "a660-vulkan": _shimmed(A660, "vulkan", listings.adreno),
    "v3d-opengl": _shimmed(V3D, "opengl", listings.v3d),
    "amd-opengl": _shimmed(REMBRANDT, "opengl", listings.amd),
    "amd-vulkan": _shimmed(REMBRANDT, "vulkan", listings.amd),
    "intel-opencl": Gpu(lambda: nullcontext(vendors.IrisXe()), listings.intel),
    "orin-cuda": Gpu(lambda: nullcontext(vendors.Orin()), listings.nvidia),
}


def _rows(gpu: Gpu, compiler: Compiler, model: Path, float16: bool) -> Iterator[dict[str, Any]]:
    known: dict[Kernel, dict[str, Any]] = {}
    for launch in launches_of(model, compiler.target, float16):
        if (kernel := launch.kernel) not in known:
            log.info("compiling %s of %s", launch.layer, model.name)
            listing, launched = (
                gpu.read(compiler.listing(launch)),
                kernel.groups * kernel.group_size,
            )
            pipes = executed(kernel, listing)
            known[kernel] = {
                "kernel": len(known),
                "threads": kernel.threads,
                "turns": longest_chain(kernel),
                "registers": listing.registers,
                "spills": listing.spills,
                "pipes": {name: n * launched for name, n in pipes.items() if name != "free"},
            }
        own = {"layer": launch.layer, "kind": launch.kind, "multiply_adds": launch.multiply_adds}
        yield own | known[kernel]


def figures_of(gpu: Gpu, compiler: Compiler, model: Path, float16: bool) -> dict[str, Any]:
    """All of a layer's launches count towards its kind, and so do threads that repeat others."""
    rows = list(_rows(gpu, compiler, model, float16))
    pipes: dict[str, Counter[str]] = defaultdict(Counter)
    work: Counter[str] = Counter()
    for row in rows:
        pipes[row["kind"]].update(row["pipes"])
        work[row["kind"]] += row["multiply_adds"]
    figures: dict[str, Any] = {
        kind: pipes[kind].total() / work[kind] for kind in ("products", "depthwise") if work[kind]
    }
    if (own := pipes["products"])["fma"]:
        figures["bound"] = work["products"] / max(own["fma"], own["cvt"], SLOW_PIPE * own["sfu"])
    return figures | {
        "instructions": sum(each.total() for each in pipes.values()),
        "registers": max((row["registers"] for row in rows), default=0),
        "spills": len({row["kernel"] for row in rows if row["spills"]}),
        "starved": sum(x["turns"] >= LONG_TURNS and x["threads"] < FEW_THREADS for x in rows),
        "launches": rows,
    }
