"""Runs built models through the stock interpreter, with and without the delegate."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import delegate
from delegate.compiler.emit import Emitter
from delegate.measuring.interpreters import infer
from delegate.modelbuilder import ModelBuilder

try:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType
except ImportError:
    from tflite_runtime.interpreter import Interpreter, OpResolverType

__all__ = ["Interpreter", "infer"]

ROOT = Path(__file__).parents[1]


def create(backend, **options):
    return delegate.load_delegate(delegate.Options(backend=backend, **options))


def load(model, *delegates, xnnpack=False):
    """Without XNNPACK, the stock kernels work out every shape themselves."""
    resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(
        model_content=model.build() if isinstance(model, ModelBuilder) else model,
        experimental_delegates=list(delegates),
        experimental_op_resolver_type=resolver,
    )
    interpreter.allocate_tensors()
    return interpreter


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype(np.float32)


def noise_for(interpreter, seed=0):
    details = enumerate(interpreter.get_input_details())
    return [noise(*each["shape"], seed=seed * 100 + i).astype(each["dtype"]) for i, each in details]


def mismatch(got, want, quantized=False):
    """How `got` differs from `want` by more than rounding, or None."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"got {got.dtype} {got.shape}, want {want.dtype} {want.shape}"
    if want.dtype.kind == "f":
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        close = np.isclose(got, want, rtol=1e-4, atol=1e-5 * largest, equal_nan=True)
    else:
        close = np.abs(got.astype(np.int64) - want) <= quantized
    if close.all():
        return None
    at = tuple(np.argwhere(~close)[0].tolist())
    return f"{(~close).sum()} of {close.size} differ; at {at} got {got[at]}, want {want[at]}"


def assert_same(got, want):
    faults = [mismatch(a, b) for a, b in zip(got, want, strict=True)]
    assert not any(faults), faults


def check(model, backend, inputs=None, left=(), xnnpack=False, **options):
    """Asserts the stock answer, and that exactly the ops in `left` stayed. Returns the report."""
    gpu = create(backend, **options)
    stock, subject = load(model, xnnpack=xnnpack), load(model, gpu, xnnpack=xnnpack)
    for seed in (0, 1):
        values = inputs or noise_for(stock, seed)
        assert_same(infer(subject, values), infer(stock, values))
    assert [node.op for node in gpu.report.left] == list(left), str(gpu.report)
    return gpu.report


def convolve(model, x, channels=4, size=3, seed=0, **params):
    weights = noise(channels, size, size, x.shape[3], seed=seed) / size
    return model.op("CONV_2D", x, weights, noise(channels, seed=seed), **params)


def unsupported(model, x):
    """A node that the delegate leaves, and that keeps the shape."""
    return model.op(
        "CONV_2D", x, noise(x.shape[3], 1, 1, x.shape[3]), noise(x.shape[3]), activation="TANH"
    )


def small_model():
    model = ModelBuilder()
    model.output(convolve(model, model.input((1, 5, 5, 3)), activation="RELU"))
    return model


def deep_model(layers):
    model = ModelBuilder()
    x = model.input((1, 16, 16, 4))
    for seed in range(layers):
        x = convolve(model, x, size=1, seed=seed)
    model.output(x)
    return model


def emitted_kernels(monkeypatch):
    """A list that gains every kernel for which code is generated."""
    kernels, emit = [], Emitter.emit
    monkeypatch.setattr(Emitter, "emit", lambda self, x: kernels.extend(x) or emit(self, x))
    return kernels


def run_python(code, **environment):
    """For what can happen only once in a process: loading drivers, and exiting."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=ROOT,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done
