"""The probe's problems, one for each class of kernel: data, an answer in NumPy, and kernels."""

import math
from abc import ABC, abstractmethod

import numpy as np

from delegate.backends.probing import KernelClass, KernelPanel
from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.maths import Number
from delegate.codegen.scalars import FLOAT32, INT32
from delegate.codegen.values import Value, literal, stack
from delegate.graph import Array, Graph, Node, Shape, Tensor
from delegate.graph.params import FullyConnectedParams
from delegate.kernels.reduce.axis import SUM, read_from, reduce_axis, write_to
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div

SCAN_CHUNK = 64
SAMPLES_PER_THREAD = 32
ROUND_KEYS = (0x3C6F, 0x6A09, 0x510F, 0x1F83, 0x5BE1)


def _noise(*shape: int, low: float = -1) -> Array:
    return np.random.default_rng(shape).uniform(low, 1, shape).astype(np.float32)


def _sum(lowering: Lowering, values: Tensor, total: Tensor) -> None:
    shape = 1, values.size, 1
    reduce_axis(lowering, SUM, FLOAT32, shape, read_from(values), write_to(total))


class Problem(ABC):
    data: Array
    result_shape: Shape = (1,)
    operations: float
    tolerance = 1e-4  # as a share of the largest result

    @abstractmethod
    def __init__(self, panel: KernelPanel) -> None: ...

    @abstractmethod
    def answer(self, data: Array) -> Array:
        """Computes the right answer, in the precision of `data`."""

    @abstractmethod
    def lower(self, lowering: Lowering, source: Tensor, result: Tensor) -> None: ...


class DenseLinear(Problem):
    def __init__(self, panel: KernelPanel) -> None:
        n = panel.dense_n
        self.data, self._weights = _noise(1, n), _noise(n, n)
        self.result_shape, self.operations = (1, n), 2 * n * n

    def answer(self, data: Array) -> Array:
        return data @ self._weights.T

    def lower(self, lowering: Lowering, source: Tensor, result: Tensor) -> None:
        inputs = source, Tensor.constant(self._weights)
        node = Node(
            0, "FULLY_CONNECTED", inputs, (result,), FullyConnectedParams(keep_num_dims=False)
        )
        lowering.lower(Graph((node,), (source,), (result,)))


class ElementwiseMap(Problem):
    def __init__(self, panel: KernelPanel) -> None:
        self.data = _noise(panel.vector_len)
        self.result_shape, self.operations = self.data.shape, 2 * self.data.size

    def answer(self, data: Number) -> Number:
        return maths.multiply_add(data, 1.5, 0.25)

    def lower(self, lowering: Lowering, source: Tensor, result: Tensor) -> None:
        with lowering.kernel() as k:
            for (at,), lanes in k.sweep(source.shape):
                k.write(result, at, self.answer(k.load(source, at, lanes)))


class Reduction(Problem):
    def __init__(self, panel: KernelPanel) -> None:
        self.data, self.operations = _noise(panel.vector_len, low=0), panel.vector_len

    def answer(self, data: Array) -> Array:
        return data.sum(keepdims=True)

    def lower(self, lowering: Lowering, source: Tensor, result: Tensor) -> None:
        _sum(lowering, source, result)


class Stencil(Problem):
    def __init__(self, panel: KernelPanel) -> None:
        self.data = _noise(panel.grid_n)
        self.result_shape, self.operations = self.data.shape, 3 * self.data.size

    def answer(self, data: Array) -> Array:
        return np.diff(np.pad(data, 1, "edge"), 2)

    def lower(self, lowering: Lowering, source: Tensor, result: Tensor) -> None:
        with lowering.kernel() as k:
            for (at,), lanes in k.sweep(source.shape):
                middle = k.load(source, at, lanes)
                before, after = (k.load(source, (at + i).clamped(source.size)) for i in (-1, lanes))
                row = [before, *map(middle.part, range(lanes)), after]
                k.write(result, at, stack(row[:-2]) - 2.0 * middle + stack(row[2:]))


class AllPairs(Problem):
    def __init__(self, panel: KernelPanel) -> None:
        self.data = _noise(3, panel.nbody_n)
        self.operations = 10 * math.comb(panel.nbody_n, 2)

    def answer(self, data: Array) -> Array:
        rows = (data[:, i + 1 :] - data[:, i : i + 1] for i in range(data.shape[1]))
        return np.array([sum((1 / np.sqrt((row * row).sum(0))).sum() for row in rows)])

    def lower(self, lowering: Lowering, source: Tensor, result: Tensor) -> None:
        count = source.shape[1]
        lanes = math.gcd(lowering.schedule.lanes, count)
        by_body = lowering.scratch((count,))
        with lowering.kernel() as k, k.grid(count) as (body,):
            own = [k.variable(k.load(source, body + axis * count)) for axis in range(3)]
            offsets = stack([literal(lane, INT32) for lane in range(lanes)])
            total = k.variable(literal(0, FLOAT32, lanes))
            with k.loop(count // lanes) as step, k.when((step + 1) * lanes - body >= 2):
                first = step * lanes
                x, y, z = (k.load(source, first + i * count, lanes) - own[i] for i in range(3))
                later = offsets + first.value > body.value
                k.assign(total, total + maths.where(later, maths.rsqrt(x * x + y * y + z * z), 0.0))
            k.write(by_body, body, sum(map(total.part, range(1, lanes)), total.part(0)))
        _sum(lowering, by_body, result)


class Fft(Problem):
    """A Fourier transform in Stockham's form, which needs no reordering.

    The real parts come before the imaginary.
    """

    def __init__(self, panel: KernelPanel) -> None:
        self.data = _noise(2, panel.fft_n)
        self.result_shape = self.data.shape
        self.operations = 5 * panel.fft_n * math.log2(panel.fft_n)

    def answer(self, data: Array) -> Array:
        spectrum = np.fft.fft(data[0] + 1j * data[1])
        return np.stack([spectrum.real, spectrum.imag])

    def lower(self, lowering: Lowering, source: Tensor, result: Tensor) -> None:
        half = source.shape[1] // 2
        for run in (1 << stage for stage in range(half.bit_length())):
            sink = result if run == half else lowering.scratch(source.shape)
            self._butterflies(lowering, source, sink, run)
            source = sink

    def _butterflies(self, lowering: Lowering, source: Tensor, sink: Tensor, run: int) -> None:
        count, half = source.shape[1], source.shape[1] // 2
        angles = -np.pi * np.arange(half // run) * run / half
        tables = [Tensor.constant(part(angles).astype(np.float32)) for part in (np.cos, np.sin)]
        with lowering.kernel() as k:
            for (row, column), lanes in k.sweep((half // run, run)):
                at, to = row * run + column, row * (2 * run) + column
                a, b = ([k.load(source, at + i + j, lanes) for j in (0, count)] for i in (0, half))
                cosine, sine = (k.load(table, row) for table in tables)
                real, imaginary = a[0] - b[0], a[1] - b[1]
                k.write(sink, to, a[0] + b[0])
                k.write(sink, to + count, a[1] + b[1])
                k.write(sink, to + run, real * cosine - imaginary * sine)
                k.write(sink, to + (run + count), real * sine + imaginary * cosine)


class Scan(Problem):
    """A prefix sum.

    It sums each chunk, scans those sums, and then scans each chunk from the sum before it.
    """

    tolerance = 2e-5

    def __init__(self, panel: KernelPanel) -> None:
        self.data = _noise(panel.vector_len) + np.float32(0.01)
        self.result_shape, self.operations = self.data.shape, self.data.size

    def answer(self, data: Array) -> Array:
        return data.cumsum()

    def lower(self, lowering: Lowering, source: Tensor, result: Tensor) -> None:
        chunks = ceil_div(source.size, SCAN_CHUNK)
        sums, carries = (lowering.scratch((chunks - 1,)) for _ in range(2))
        if sums.size:
            shape = sums.size, SCAN_CHUNK, 1
            reduce_axis(lowering, SUM, FLOAT32, shape, read_from(source), write_to(sums))
            self.lower(lowering, sums, carries)
        with lowering.kernel() as k, k.grid(chunks) as (chunk,):
            total = k.variable(k.load_or(carries, chunk - 1, 1, chunk >= 1, 0.0))
            with k.loop(SCAN_CHUNK) as step, k.when(chunk * SCAN_CHUNK + step < source.size):
                at = (chunk * SCAN_CHUNK + step).known_within(source.size)
                k.assign(total, total + k.load(source, at))
                k.write(result, at, total)


class Divergent(Problem):
    """Counts random points inside a quarter circle, which estimates pi. The data is the seed."""

    tolerance = 0.0

    def __init__(self, panel: KernelPanel) -> None:
        self.data, self._steps = np.array([2026], np.int32), panel.mc_steps
        self.operations = (7 * len(ROUND_KEYS) + 8) * panel.mc_steps

    def answer(self, data: Array) -> Array:
        return _is_inside(np.arange(self._steps, dtype=np.int32), int(data[0])).sum(keepdims=True)

    def lower(self, lowering: Lowering, source: Tensor, result: Tensor) -> None:
        by_thread = lowering.scratch((ceil_div(self._steps, SAMPLES_PER_THREAD),))
        with lowering.kernel() as k, k.grid(by_thread.size) as (thread,):
            k.write(by_thread, thread, self._count(k, k.load(source, Index()), thread))
        _sum(lowering, by_thread, result)

    def _count(self, k: TensorKernel, seed: Value, thread: Index) -> Value:
        hits = k.variable(literal(0, FLOAT32))
        with k.loop(SAMPLES_PER_THREAD) as step:
            counter = thread * SAMPLES_PER_THREAD + step
            with k.when(_is_inside(counter.value, seed) & (counter < self._steps)):
                k.assign(hits, hits + 1.0)
        return hits


def _is_inside(counter: Number, seed: Number) -> Number:
    """Whether a counter's random point lies inside the quarter circle.

    The point is a Feistel cipher of the 32-bit counter. No step overflows a signed integer.
    """
    x, y = counter >> 16, counter & 0xFFFF
    for key in ROUND_KEYS:
        x, y = y, x ^ (((y ^ seed) * key + key) >> 7 & 0xFFFF)
    x, y = x >> 1, y >> 1
    return x * x + y * y < 1 << 30


PROBLEMS: dict[KernelClass, type[Problem]] = {
    KernelClass(problem.__name__): problem for problem in Problem.__subclasses__()
}
