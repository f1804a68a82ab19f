"""The custom ops that start a keyword spotter: a sound's spectrogram, and its mel cepstrum."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.maths import Number
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Value, lane_numbers, literal
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.limits import MAX_WINDOW_STEP
from delegate.graph.params import MfccParams, SpectrogramParams
from delegate.kernels import fft
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import FLOAT, Fusion, Op, Signature, register
from delegate.sizes import power_of_two_from
from delegate.symbolic import greater, same

LEAST_ENERGY = 1e-12  # of a band, whose logarithm is taken
MOST_BANDS = 1024
MELS, CORNER_HERTZ = 1127.0, 700.0  # of the mel scale


@register("AudioSpectrogram")
class AudioSpectrogram(Op):
    """An op from [sample, channel] to [channel, frame, frequency], through a Hann window."""

    fusion = Fusion.NONE

    def check(self, node: Node) -> None:
        super().check(node)
        own = node.params_as(SpectrogramParams)
        fits = 2 <= own.window_size <= MAX_WINDOW_STEP + 1 and 1 <= own.stride <= MAX_WINDOW_STEP
        require(fits, f"it cannot have a window of {own.window_size} and a stride of {own.stride}")

    def window(self, node: Node) -> Array:
        size = node.params_as(SpectrogramParams).window_size
        return np.sin(np.arange(size) * (np.pi / size)) ** 2

    def work(self, node: Node) -> int:
        return 8 * node.output.size * node.output.shape[-1].bit_length()

    def shapes(self, node: Node) -> list[Shape]:
        require(node.input(0).rank == 2, "its input must have rank 2")
        (samples, channels), own = node.input(0).shape, node.params_as(SpectrogramParams)
        frames = greater((samples - own.window_size) // own.stride + 1, 0)
        return [(channels, frames, power_of_two_from(own.window_size) // 2 + 1)]

    def magnitude(self, node: Node, real: Number, imag: Number) -> Number:
        power = maths.multiply_add(real, real, imag * imag)
        return power if node.params_as(SpectrogramParams).magnitude_squared else maths.sqrt(power)

    def reference(self, node: Node, *values: Any) -> Array:
        own = node.params_as(SpectrogramParams)
        frames = np.lib.stride_tricks.sliding_window_view(values[0].T, own.window_size, axis=1)
        windowed = frames[:, :: own.stride] * self.window(node)
        spectra = np.fft.rfft(windowed, power_of_two_from(own.window_size))
        return self.magnitude(node, spectra.real, spectra.imag)

    def lower(self, node: Node, lowering: Lowering) -> None:
        own, (channels, frames, _) = node.params_as(SpectrogramParams), node.output.shape
        window = Tensor.constant(self.window(node).astype(np.float32))

        def sample(k: TensorKernel, row: Index, column: Index) -> Value | None:
            if (exists := column < own.window_size) is False:
                return None
            (channel, frame), column = divmod(row, frames), column.or_zero(exists)
            value = k.load(node.input(0), (frame * own.stride + column) * channels + channel)
            result: Value = maths.where(exists, value * k.load(window, column), 0.0)
            return result

        def write(k: TensorKernel, at: Index, z: fft.Complex) -> None:
            k.write(node.output, at, self.magnitude(node, *z))

        length = power_of_two_from(own.window_size)
        fft.transform_real_rows(lowering, channels * frames, length, sample, write)


def _mels(hertz: Number) -> Number:
    return MELS * maths.log(1 + hertz * (1 / CORNER_HERTZ))


class MelBands:
    """The triangular bands that sum a spectrum's bins, for kernels and references alike."""

    def __init__(self, node: Node, rate: Number) -> None:
        self._own, self.bins = node.params_as(MfccParams), int(node.input(0).shape[2])
        self._rate, self._intervals = maths.maximum(maths.to_int64(rate), 1), 2 * (self.bins - 1)

    @property
    def fit(self) -> Number:
        """Whether the spectrum reaches the top band. If not, the stock kernel gives only zeros."""
        return self._rate * self.bins > self._own.upper_frequency_limit * self._intervals

    def weight(self, bin_: Number, band: Number) -> Number:
        own, rate = self._own, self._rate
        low, high = float(_mels(own.lower_frequency_limit)), float(_mels(own.upper_frequency_limit))
        hertz = _as_real(bin_) * _as_real(rate) * (1 / self._intervals)
        place = (_mels(hertz) - low) * ((own.filterbank_channel_count + 1) / (high - low))
        height = maths.maximum(1 - abs(place - _as_real(band + 1)), 0.0)
        # The first bin lies over half a bin above the lower limit.
        is_used = (
            maths.to_int64(2 * bin_ - 1) * rate > 2 * own.lower_frequency_limit * self._intervals
        )
        return maths.where(is_used, height, 0.0)

    def weights(self) -> Array:
        bins, bands = np.indices((self.bins, self._own.filterbank_channel_count))
        return np.asarray(self.weight(bins, bands))


def _as_real(x: Number) -> Number:
    return maths.to_float(x) if isinstance(x, Value) else np.asarray(x, np.float64)


@register("Mfcc")
class Mfcc(Op):
    """An op from a spectrogram of squared magnitudes and a sample rate to cepstral coefficients."""

    signature = Signature(FLOAT, (2, 2), indices=(1,), static_types=("int32",))
    fusion = Fusion.NONE

    def check(self, node: Node) -> None:
        super().check(node)
        own = node.params_as(MfccParams)
        counts = 1 <= own.dct_coefficient_count <= own.filterbank_channel_count <= MOST_BANDS
        require(counts, f"it needs a band for each coefficient, and at most {MOST_BANDS:,}")
        limits = 0 <= own.lower_frequency_limit < own.upper_frequency_limit
        require(limits, "its limits must be two frequencies in order")

    def work(self, node: Node) -> int:
        return 32 * node.input(0).size

    def shapes(self, node: Node) -> list[Shape]:
        spectra, rate = node.present_inputs
        require(spectra.rank == 3 and int(spectra.shape[2]) > 1, "its input must be a spectrogram")
        require(same(rate.size, 1), "it needs one sample rate")
        return [(*spectra.shape[:2], node.params_as(MfccParams).dct_coefficient_count)]

    def cosines(self, node: Node) -> Array:
        """The discrete cosine transform, as [band, coefficient]."""
        own = node.params_as(MfccParams)
        count = own.filterbank_channel_count
        angles = np.outer(np.arange(count) + 0.5, range(own.dct_coefficient_count)) * np.pi / count
        return np.asarray(math.sqrt(2 / count) * np.cos(angles))

    def logarithm(self, bands: MelBands, energy: Number) -> Number:
        return maths.where(bands.fit, maths.log(maths.maximum(energy, LEAST_ENERGY)), 0.0)

    def reference(self, node: Node, *values: Any) -> Array:
        require(values[1].item() > 0, _bad_rate(node))
        bands = MelBands(node, values[1].item())
        is_used = (weights := bands.weights()).any(axis=1)
        energies = np.sqrt(values[0][..., is_used].astype(np.float64)) @ weights[is_used]
        return np.asarray(self.logarithm(bands, energies) @ self.cosines(node))

    def lower(self, node: Node, lowering: Lowering) -> None:
        spectra, rate = node.present_inputs
        weights, used = self._weights(node, lowering)
        logarithms = lowering.scratch((*spectra.shape[:2], weights.shape[1]))

        def term(value: Value, weight: Value) -> Number:
            return maths.where(weight > 0, maths.sqrt(value) * weight, 0.0)

        def finish(k: TensorKernel, energy: Value) -> Number:
            return self.logarithm(MelBands(node, k.load(rate, Index())), energy)

        _multiply(lowering, spectra, weights, used, logarithms, term, finish)
        cosines = Tensor.constant(self.cosines(node).astype(np.float32))
        every = range(cosines.shape[0])
        _multiply(lowering, logarithms, cosines, every, node.output, Value.__mul__, lambda _, x: x)

    def _weights(self, node: Node, lowering: Lowering) -> tuple[Tensor, range]:
        """The bands' weights as [bin, band], and the bins that may have any."""
        rate, bins = node.input(1), int(node.input(0).shape[2])
        if rate.data is not None and rate.data.item() > 0:
            table = MelBands(node, rate.data.item()).weights()
            used = np.flatnonzero(table.any(axis=1)).tolist() or [0]
            return Tensor.constant(table.astype(np.float32)), range(used[0], used[-1] + 1)
        weights = lowering.scratch((bins, node.params_as(MfccParams).filterbank_channel_count))
        with lowering.kernel() as k:
            for (bin_, band), lanes in k.sweep(weights.shape):
                k.status.fail_when((given := k.load(rate, Index())) <= 0, _bad_rate(node))
                value = MelBands(node, given).weight(bin_.value, lane_numbers(lanes) + band.value)
                k.write(weights, bin_ * weights.shape[1] + band, value)
        return weights, range(bins)


def _bad_rate(node: Node) -> str:
    return f"{node} has a sample rate that is not positive"


def _multiply(
    lowering: Lowering,
    source: Tensor,
    matrix: Tensor,
    rows: range,
    output: Tensor,
    term: Callable[[Value, Value], Value],
    finish: Callable[[TensorKernel, Value], Value],
) -> None:
    """Sums the terms of each frame's elements with some rows of a small matrix."""
    depth, columns = matrix.shape
    with lowering.kernel() as k:
        for (frame, column), lanes in k.sweep((output.size // columns, columns)):
            total = k.variable(literal(0, FLOAT32, lanes))
            with k.loop(len(rows)) as turn:
                row = turn + rows.start
                weight = k.load(matrix, row * columns + column, lanes)
                k.assign(total, total + term(k.load(source, frame * depth + row), weight))
            k.write(output, frame * columns + column, finish(k, total))
