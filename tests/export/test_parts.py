"""The parts of the library's C that have a counterpart in Python, each beside that."""

import ctypes
import os
import re
import subprocess
from ctypes import c_int64, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from delegate.export import linking
from delegate.export.digest import CHUNK_BYTES, Digest
from delegate.export.exporter import export
from delegate.export.gpu_tables import PATTERNS
from delegate.export.gpus import APIS
from delegate.export.platforms import PLATFORMS
from delegate.export.recipes import RecipeBook
from delegate.graph import Quantization
from delegate.modelbuilder import ModelBuilder
from delegate.targets.gpu import FAMILIES
from delegate.targets.quirks import BY_VENDOR
from tests.export import models
from tests.export.building import requests_for
from tests.ops import test_sparse
from tests.ops.recurrent_models import Layers
from tests.process import test_cores
from tests.support import noise


@pytest.fixture(scope="module")
def parts(library, request, tmp_path_factory):
    """Its /proc and /sys lie in the working folder, and it sees eight cores."""
    folder, sanitizers = tmp_path_factory.mktemp("parts"), request.config.getoption("sanitize")
    (folder / "eight.c").write_text("int eight(int p, long n, char* s) { return *s = -1, 0; }")
    sources = [
        x
        for name in ("packing*", "digest", "cores", "gpu/patterns")
        for x in linking.SOURCES.glob(f"{name}.c")
    ]
    flags = [
        *linking.C_FLAGS,
        "-fvisibility=default",
        '-DSYSTEM_ROOT="."',
        "-Dsched_getaffinity=eight",
    ]
    flags += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-g"] * bool(sanitizers)
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    command = "gcc", *flags, "-shared", *sources, "eight.c", "-o", "parts.so"
    subprocess.run(command, cwd=folder, env=environment, check=True)
    return ctypes.CDLL(str(folder / "parts.so"))


@pytest.mark.parametrize("size", [0, 1, 8, 63, 64, 65, CHUNK_BYTES, 2 * CHUNK_BYTES + 13])
def test_the_digest_is_pythons(parts, size):
    content, ours, theirs = np.random.default_rng(size).bytes(size), c_int64(), Digest()
    parts.digest_number(ctypes.byref(ours), c_int64(-size))
    parts.digest_bytes(ctypes.byref(ours), content, c_size_t(size))
    theirs.add_number(-size)
    theirs.add_bytes(content)
    assert ours.value == theirs.value


@pytest.mark.parametrize(("groups", "files", "count"), test_cores.QUOTAS)
def test_a_quota_limits_the_cores(parts, tmp_path, monkeypatch, groups, files, count):
    monkeypatch.chdir(tmp_path)
    test_cores.write(tmp_path, {"proc/self/cgroup": groups})
    test_cores.write(tmp_path / "sys/fs/cgroup", files)
    assert parts.core_count() == count


@pytest.mark.parametrize(("values", "big"), test_cores.CAPACITIES)
def test_little_cores_are_told_from_big_ones(parts, tmp_path, monkeypatch, values, big):
    monkeypatch.chdir(tmp_path)
    test_cores.write(tmp_path, test_cores.capacities(*enumerate(values)))
    assert parts.find_big_cores(found := (c_uint64 * 16)()) == len(big) % 8
    assert found[0] == sum(1 << core for core in big)


@pytest.mark.parametrize("pattern", [*FAMILIES, *BY_VENDOR, *PATTERNS])
def test_the_tables_patterns_are_found_where_python_finds_them(parts, pattern):
    ascii_ = st.characters(min_codepoint=32, max_codepoint=126)

    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(st.from_regex(pattern, alphabet=ascii_))
    def check(name):
        near = (name[:at] + x + name[at + 1 :] for at in range(len(name)) for x in ("", "7", " "))
        for text in (name, name.swapcase(), f"x{name}x", *near):
            assert parts.is_found(pattern.encode(), text.encode()) & 1 == bool(
                re.search(pattern, text)
            )

    check()


def four_bit():
    model, values = ModelBuilder(), (noise(96, 256) * 7).astype(np.int8)
    weights = model.sub_byte_constant(values, Quantization((0.1,) * 96, (0,) * 96))
    x = model.input((8, 256))
    model.output(model.op("FULLY_CONNECTED", x, weights, None, version=12))
    return model


def unsigned():
    def constant(*shape):
        return model.constant((noise(*shape) * 127 + 128).astype(np.uint8), scale)

    model, scale = ModelBuilder(), Quantization((0.02,), (121,))
    x = model.input((1, 8, 8, 200), "uint8", quantization=scale)
    biases = [model.constant(np.zeros(n, np.int32), Quantization((4e-4,), (0,))) for n in (200, 70)]
    x = model.op("DEPTHWISE_CONV_2D", x, constant(1, 5, 5, 200), biases[0])
    model.output(model.op("CONV_2D", x, constant(70, 1, 1, 200), biases[1]))
    return model


def halves():
    model = ModelBuilder()
    weights = model.op("DEQUANTIZE", noise(50, 1, 1, 130).astype(np.float16), dtype="float32")
    model.output(model.op("CONV_2D", model.input((1, 4, 4, 130)), weights, noise(50)))
    return model


def pruned():
    model, weights = ModelBuilder(), test_sparse.pruned(130, 1, 1, 300)
    x = model.input((1, 6, 5, 300))
    model.output(model.op("CONV_2D", x, model.op("DENSIFY", model.sparse_constant(weights)), None))
    return model


def recurrent():
    (layers := Layers("int8", features=40, units=33)).lstm()
    return layers.model


@pytest.mark.parametrize("platform", ["linux-x86_64", "android-arm64"])
@pytest.mark.parametrize(
    "make",
    [
        *(models.convolutions, models.quantized, models.hybrid, models.sparse, models.embedding),
        *(four_bit, unsigned, halves, pruned, recurrent),
    ],
)
def test_every_levels_weights_are_packed_from_the_file_bit_for_bit(
    parts, monkeypatch, make, platform
):
    add, added = RecipeBook.add, []

    def watched(book, blob):
        added.append((book, number := add(book, blob), bytes(blob)))
        return number

    monkeypatch.setattr(RecipeBook, "add", watched)
    (request,) = requests_for({make: ()})
    has_gpus = "arm" in platform  # they cannot read a table where it lies
    export([request], PLATFORMS[platform], True, True, APIS * has_gpus)
    if make is models.embedding and not has_gpus:
        assert sum(len(want) for *_, want in added) < 1000
        return
    book, file = added[0][0], np.frombuffer(request.content, np.uint8)
    sources = (c_void_p * len(book.sources))(*(file.ctypes.data + at for at, _ in book.sources))
    for _, number, want in added:
        got = np.full(len(want), 0xA5, np.uint8)
        parts.follow_recipe(book.serialise(), c_int64(number), sources, c_void_p(got.ctypes.data))
        assert got.tobytes() == want
    assert len(book.serialise()) < len(request.content) / 3
