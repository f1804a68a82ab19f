"""The disk cache saves compiling, and nothing that happens to it changes an answer."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from delegate import GpuBackend, Options, get_backend
from delegate.backends.cpu import host
from delegate.compiler.emit import Emitter
from delegate.modelbuilder import ModelBuilder
from delegate.runtime import cache
from tests.conftest import devices_of
from tests.support import ROOT, check, convolve, small_model

pytestmark = pytest.mark.usefixtures("no_reuse")

CPU = GpuBackend.CPU


@pytest.fixture
def compilations(monkeypatch):
    calls, real = [], Emitter.emit
    monkeypatch.setattr(Emitter, "emit", lambda *a: calls.append(1) or real(*a))
    return calls


def entries(folder):
    """The cache's files, but for the one that describes the processor."""
    description = json.dumps(host.description()).encode()
    files = sorted((folder / "kernels").glob("*"))
    return [x for x in files if not (x.is_file() and x.read_bytes().endswith(description + b"]"))]


def test_a_second_load_compiles_nothing(backend, compilations):
    first, second = (check(small_model(), backend) for _ in range(2))
    assert len(compilations) == 1 and first == second


def test_opencl_binaries_are_cached(request, compilations, monkeypatch):
    for device in devices_of(request, GpuBackend.OPENCL):
        monkeypatch.setattr(device, "keeps_binaries", True)
    for _ in range(2):
        check(small_model(), GpuBackend.OPENCL)
    assert len(compilations) == 1


def test_a_stale_token_cannot_give_another_models_kernels(compilations, cache_folder):
    for seed in range(2):
        model = ModelBuilder()
        model.output(convolve(model, model.input((1, 5, 5, 3)), seed=seed))
        check(model, CPU, model_token="../my model")
    assert len(compilations) == 2
    assert [path.name.split("-")[0] for path in entries(cache_folder)] == ["___my_model"] * 2


def test_what_compiled_code_depends_on_is_in_the_key(compilations, monkeypatch):
    model = ModelBuilder()
    model.output(model.op("FULLY_CONNECTED", model.input((1, 2)), np.eye(2, dtype="f"), None))
    monkeypatch.setattr("delegate.backends.cpu.device.core_count", lambda: 2)
    for options in ({}, {"num_threads": 2}, {"precision_loss_allowed": True}):
        check(model, CPU, **options)
    monkeypatch.setattr(type(get_backend(CPU).all_devices()[0]), "identity", "another processor")
    check(model, CPU)
    monkeypatch.setattr(cache, "_own_code", lambda: b"another version")
    check(model, CPU)
    assert len(compilations) == 5


def test_a_change_to_the_code_generator_changes_the_key(tmp_path):
    shutil.copytree(ROOT / "delegate", tmp_path / "delegate")
    command = [
        sys.executable,
        "-c",
        "from delegate.runtime.cache import _own_code as f; print(f())",
    ]
    before = subprocess.check_output(command, cwd=tmp_path)
    assert subprocess.check_output(command, cwd=tmp_path) == before
    with (tmp_path / "delegate/codegen/render/llvm.py").open("a") as file:
        file.write("# another version\n")
    assert subprocess.check_output(command, cwd=tmp_path) != before


def test_where_it_lives_and_turning_it_off(cache_folder, tmp_path, monkeypatch):
    check(small_model(), CPU, cache_allowed=False)
    monkeypatch.setenv("DELEGATE_NO_CACHE", "1")
    check(small_model(), CPU)
    monkeypatch.delenv("DELEGATE_NO_CACHE")
    check(small_model(), CPU, serialization_dir=tmp_path / "mine")
    assert not cache_folder.exists() and len(entries(tmp_path / "mine")) == 1
    monkeypatch.delenv("DELEGATE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    check(small_model(), CPU)
    (entry,) = entries(tmp_path / "home" / "delegate")
    assert not (entry.stat().st_mode | entry.parent.stat().st_mode) & 0o077


DAMAGE = {
    "emptied": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "altered": lambda content: content[:-900] + bytes([content[-900] ^ 1]) + content[-899:],
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_rebuilt(compilations, cache_folder, damage):
    check(small_model(), CPU)
    (entry,) = entries(cache_folder)
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        check(small_model(), CPU)
    assert len(compilations) == 2


def test_an_entry_under_another_name_is_not_used(cache_folder):
    store = cache.Cache(Options())
    store.write("one", [b"1"])
    (one,) = entries(cache_folder)
    store.write("two", [b"2"])
    (two,) = set(entries(cache_folder)) - {one}
    two.write_bytes(one.read_bytes())
    assert store.read("two") is None and store.read("one") == b"1"


@pytest.mark.parametrize("exposed", ["folder", "entry"])
def test_what_others_can_write_is_not_loaded(compilations, cache_folder, exposed):
    check(small_model(), CPU)
    (entry,) = entries(cache_folder)
    (entry if exposed == "entry" else entry.parent).chmod(0o777)
    check(small_model(), CPU)
    assert len(compilations) == 2


@pytest.mark.parametrize("function", ["tempfile.mkstemp", "os.replace"])
def test_a_read_only_or_full_folder_costs_nothing(monkeypatch, cache_folder, caplog, function):
    def refuse(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(function, refuse)
    check(small_model(), CPU)
    assert not entries(cache_folder) and "No space left" in caplog.text


def test_a_file_where_the_folder_should_be(cache_folder):
    cache_folder.write_text("mine")
    check(small_model(), CPU)
    assert cache_folder.read_text() == "mine"


def test_the_least_recently_used_entries_go_first(monkeypatch, cache_folder):
    monkeypatch.setattr("delegate.runtime.cache_folder.MAX_BYTES", 3500)
    store = cache.Cache(Options())
    for key in "abc":
        store.write(key, [bytes(1000)])
    for path in entries(cache_folder):
        os.utime(path, (0, 0))
    (cache_folder / "kernels" / "notes.txt").write_bytes(bytes(9000))
    store.read("a"), store.read("c")
    store.write("d", [bytes(1000)])
    assert [key for key in "abcd" if store.read(key)] == ["a", "c", "d"]
    assert (cache_folder / "kernels" / "notes.txt").exists()


def test_a_file_that_cannot_be_deleted_does_not_end_the_eviction(monkeypatch, cache_folder):
    store = cache.Cache(Options())
    for key in "abc":
        store.write(key, [bytes(1000)])
    (stuck := cache_folder / "kernels" / "stuck.entry").mkdir()
    for path in entries(cache_folder):
        os.utime(path, (0, path == stuck))
    monkeypatch.setattr("delegate.runtime.cache_folder.MAX_BYTES", 0)
    store.write("d", [bytes(1000)])
    assert [key for key in "abcd" if store.read(key)] == ["d"]


def test_a_killed_writer_and_several_at_once(cache_folder):
    code = "from tests.support import check, small_model; check(small_model(), 'cpu')"
    killed = "import os; os.replace = lambda *paths: os.kill(os.getpid(), 9); " + code
    assert subprocess.run([sys.executable, "-c", killed], cwd=ROOT).returncode == -9
    writers = [subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [0] * 3
    assert len([path for path in entries(cache_folder) if "unfinished" not in path.name]) == 1
