"""The switches for finding a fault."""

import pytest

from delegate.compiler.emit import Emitter
from delegate.errors import DeviceError
from delegate.modelbuilder import ModelBuilder
from tests.support import check, convolve, create, deep_model, load, small_model

LANGUAGES = {
    "CPU": (".ll", "define void @kernel0"),
    "OPENCL": (".cl", "void kernel0"),
    "OPENGL": (".comp", "#version"),
    "VULKAN": (".wgsl", "@compute"),
    "CUDA": (".cpp", "__global__"),
    "ROCM": (".cpp", "__global__"),
}


def fusable():
    model = ModelBuilder()
    padded = model.op("PAD", model.input((1, 6, 6, 4)), [[0, 0], [1, 1], [1, 1], [0, 0]])
    model.output(model.op("TANH", convolve(model, padded)))
    return model


def test_without_fusion_each_node_is_a_launch(backend, monkeypatch, cache_folder):
    assert check(fusable(), backend).partitions[0].launches == 1
    entries = set(cache_folder.rglob("*"))
    monkeypatch.setenv("DELEGATE_DEBUG_NO_FUSION", "1")
    assert check(fusable(), backend).partitions[0].launches == 3
    assert set(cache_folder.rglob("*")) == entries


def test_without_buffer_reuse_each_tensor_has_its_own_memory(backend, monkeypatch):
    tensor_bytes = 16 * 16 * 4 * 4
    assert check(deep_model(12), backend).memory_bytes < 3 * tensor_bytes
    monkeypatch.setenv("DELEGATE_DEBUG_NO_BUFFER_REUSE", "1")
    assert check(deep_model(12), backend).memory_bytes >= 11 * tensor_bytes


def test_the_source_is_written_even_if_it_was_cached_or_is_rejected(backend, monkeypatch, tmp_path):
    def reject(self, kernels):
        raise DeviceError("no")

    check(fusable(), backend)
    monkeypatch.setenv("DELEGATE_DEBUG_DUMP_DIR", str(tmp_path / "new" / "dump"))
    monkeypatch.setattr(Emitter, "emit", reject)
    with pytest.raises(RuntimeError, match="failed: no"):
        load(fusable(), create(backend))
    (folder,), (suffix, sign) = (tmp_path / "new" / "dump").iterdir(), LANGUAGES[str(backend)]
    assert sign in (folder / f"source0{suffix}").read_text()
    layer, launch = (folder / "launches.txt").read_text().splitlines()
    assert layer.startswith("nodes 1 (CONV_2D), 2 (TANH)") and launch.startswith("  kernel 0")


def test_a_dump_folder_that_cannot_be_made_is_an_error(monkeypatch):
    monkeypatch.setenv("DELEGATE_DEBUG_DUMP_DIR", __file__)
    with pytest.raises(RuntimeError, match="cannot write to DELEGATE_DEBUG_DUMP_DIR"):
        load(small_model(), create("cpu"))
