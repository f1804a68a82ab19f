"""The GPU targets that a library holds, and the source of all their kernels."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from delegate.codegen.kernel import Kernel
from delegate.codegen.render import opencl
from delegate.compiler.emit import Emitter, Sources, emitter_for
from delegate.export.digest import Digest
from delegate.export.platforms import Platform
from delegate.gpu_backend import GpuBackend
from delegate.targets.gpu import FAMILIES, LLVMPIPE_LOOP_ITERATIONS, Family, gpu_target
from delegate.targets.target import MAX_BINDINGS, GpuApi, IntegerProducts, Limits, Target

APIS = (GpuBackend.OPENCL, GpuBackend.OPENGL)
FAMILY_BINDINGS = 8  # a shader's. A device with fewer gets the kernels of an unknown one.


class Choice(NamedTuple):
    """A target, for the devices whose names have the pattern and that offer what it uses."""

    pattern: str
    target: Target


def choices_for(platform: Platform, backend: GpuBackend) -> list[Choice]:
    """The families of GPU that are found beside a platform's processors, and then any other."""
    known = {x: y for x, y in FAMILIES.items() if y.schedule.name in platform.gpus}
    api = GpuApi(backend, embedded=backend is GpuBackend.OPENGL)
    choices = (
        Choice(pattern, gpu_target(api, family, limits))
        for pattern, family in {**known, "": Family()}.items()
        for limits in _offers(backend, is_known=bool(pattern))
    )
    return list(dict.fromkeys(choices))


def _offers(backend: GpuBackend, is_known: bool) -> Iterator[Limits]:
    """What a driver may offer, from the most to the least."""
    if backend is GpuBackend.OPENCL:
        for products, halves in itertools.product(("SDOT", "PLAIN"), (True, False)):
            yield Limits(
                MAX_BINDINGS, integer_products=IntegerProducts[products], half_arithmetic=halves
            )
    elif is_known:
        yield Limits(FAMILY_BINDINGS, half_arithmetic=True)
    else:  # llvmpipe is among these
        yield Limits(loop_iterations=LLVMPIPE_LOOP_ITERATIONS)


def essence(target: Target, is_quantized: bool, float16: bool) -> Target:
    """A target less the arithmetic that a partition has no use for, so that plans are shared."""
    limits = replace(target.limits, half_arithmetic=target.limits.half_arithmetic and float16)
    if not is_quantized:
        limits = replace(limits, integer_products=IntegerProducts.PLAIN)
    return replace(target, limits=limits)


class _OpenClFunctions(Emitter):
    """Gives a text for each function, where a whole program could not be shared."""

    suffix = ".cl"

    def sources(self, kernels: Sequence[Kernel]) -> Sources:
        return opencl.render_functions(kernels)


def emitter_of(target: Target) -> Emitter:
    assert isinstance(target.platform, GpuApi)
    is_opencl = target.platform.backend is GpuBackend.OPENCL
    return _OpenClFunctions() if is_opencl else emitter_for(target.platform, target.limits)


class Source(NamedTuple):
    """A plan's code, as the numbers of texts in its API's archive."""

    prelude: int
    functions: Sequence[int]
    digest: int


class Archive:
    """The source of one API's kernels, with each text once."""

    def __init__(self, backend: GpuBackend) -> None:
        self._is_opencl = backend is GpuBackend.OPENCL
        self._numbers: dict[str, int] = {}
        self._ranks: list[tuple[int, float]] = []

    def add(self, functions: Sequence[str], kin: int) -> Source:
        """Keeps a plan's functions. Plans with the same `kin` differ only in their targets."""
        texts = [opencl.prelude_for(functions) if self._is_opencl else "", *functions]
        digest = Digest()
        for position, text in enumerate(texts):
            if text not in self._numbers:
                self._numbers[text] = len(self._ranks)
                self._ranks.append((kin, position / len(texts)))
            digest.add_bytes(self._named(text))
        prelude, *numbers = map(self._numbers.__getitem__, texts)
        return Source(prelude, numbers, digest.value)

    def deflated(self) -> tuple[bytes, int, list[tuple[int, int]]]:
        """The archive, its size when inflated, and each text's offset and length in that."""
        texts, spans, content = [*map(self._named, self._numbers)], {}, bytearray()
        # Deflate looks back only 32 kB, so one layer's kernels for each family are neighbours.
        for number in sorted(range(len(texts)), key=self._ranks.__getitem__):
            spans[number] = len(content), len(texts[number])
            content += texts[number] + b"\0"
        return zlib.compress(content, 9), len(content), [spans[at] for at in range(len(texts))]

    def _named(self, text: str) -> bytes:
        return (opencl.numbered(text, self._numbers[text]) if self._is_opencl else text).encode()
