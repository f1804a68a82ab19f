"""Writes what a library knows of GPUs and their drivers. library/gpu/tables.h lays it out."""

import re
from collections.abc import Iterable, Sequence

from delegate.backends import hardware, libraries
from delegate.backends.base import SLOW_GPUS, SOFTWARE_DRIVERS
from delegate.export.gpus import APIS
from delegate.export.plans import Kernels
from delegate.export.writer import Cell, Span, Writer
from delegate.gpu_backend import GpuBackend
from delegate.runtime.placement import LAUNCH_SECONDS, LAUNCH_WORK
from delegate.targets.gpu import DISCRETE, MOST_EFFORT
from delegate.targets.quirks import BY_VENDOR, Quirks
from delegate.targets.target import IntegerProducts, Limits

LIBRARIES = {GpuBackend.OPENCL: libraries.OPENCL, GpuBackend.OPENGL: libraries.EGL}


def _any_of(parts: Iterable[str]) -> str:
    return "(?i)" + "|".join(map(re.escape, parts))


# For a software driver, a slow GPU and a discrete one, and for an entry of /dev.
PATTERNS = _any_of(SOFTWARE_DRIVERS), _any_of(SLOW_GPUS), DISCRETE, f"^({hardware.ANY_NODE})"


def write_gpu_tables(out: Writer, kernels: Kernels) -> Span:
    quirks = out.table(
        [
            out.text(pattern),
            x.opengl_flush_period,
            x.opencl_flush_period,
            x.readonly_buffers,
            x.unpacks_float16,
        ]
        for pattern, x in {**BY_VENDOR, "": Quirks()}.items()
    )
    row: list[Cell] = [
        out.table(_api(out, kernels, backend) for backend in APIS),
        *(quirks, _paths(out, libraries.GLES), *map(out.text, PATTERNS)),
        *(MOST_EFFORT, Limits.groups_per_axis, Limits.buffer_bytes),
        *(LAUNCH_WORK, round(LAUNCH_SECONDS * 1e9)),
    ]
    return out.table([row])


def _paths(out: Writer, paths: Sequence[str]) -> Span:
    return out.table([out.text(path)] for path in paths if ".so" in path)


def _api(out: Writer, kernels: Kernels, backend: GpuBackend) -> list[Cell]:
    families = out.table(
        [
            *(out.text(pattern), kernels.targets.index(target)),
            target.limits.integer_products is not IntegerProducts.PLAIN,
            *(target.limits.half_arithmetic, target.limits.bindings),
        ]
        for pattern, target in kernels.choices.get(backend, ())
    )
    archive, nbytes, texts = kernels.archives[backend].deflated()
    return [_paths(out, LIBRARIES[backend]), families, out.blob(archive), nbytes, out.table(texts)]
