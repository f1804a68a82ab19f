"""Packed weights are held once, by every shape, interpreter and process."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest

from delegate import get_backend
from delegate.graph import Quantization
from delegate.modelbuilder import ModelBuilder
from delegate.runtime import cache_folder as folder_module
from delegate.runtime.weight_store import names_in_use
from tests.runtime.test_cache import DAMAGE, compilations  # noqa: F401
from tests.support import (
    Interpreter,
    OpResolverType,
    assert_same,
    check,
    create,
    infer,
    load,
    noise,
    run_python,
)

pytestmark = pytest.mark.usefixtures("no_reuse")

DEPTH, COLUMNS = 300, 400


def dense(rows=1, layers=1, seed=0):
    model = ModelBuilder()
    x = model.input((rows, DEPTH))
    for layer in range(layers):
        weights = noise(COLUMNS, DEPTH, seed=seed + layer)
        model.output(model.op("FULLY_CONNECTED", x, weights, noise(COLUMNS)))
    return model


def weight_files(cache_folder):
    return sorted(cache_folder.glob("kernels/weights-*"))


def test_every_batch_size_shares_one_copy(cache_folder):
    gc.collect()
    before = set(names_in_use())
    stock, subject = load(dense()), load(dense(), gpu := create("cpu"))
    for rows in (1, 2, 7, 64):
        for each in (stock, subject):
            each.resize_tensor_input(0, (rows, DEPTH))
            each.allocate_tensors()
        assert_same(*(infer(each, [noise(rows, DEPTH)]) for each in (subject, stock)))
    assert len(weight_files(cache_folder)) == len(set(names_in_use()) - before) == 1
    assert sum(path.stat().st_size for path in cache_folder.rglob("*")) < 1.5 * 4 * DEPTH * COLUMNS
    assert 1 <= gpu.report.memory_bytes / (4 * DEPTH * COLUMNS) < 1.5
    del subject, each
    gc.collect()
    assert set(names_in_use()) <= before


def test_no_file_stays_open_or_mapped(cache_folder):
    check(dense(), "cpu")
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    subject = load(dense(layers=5), create("cpu"))
    assert len(weight_files(cache_folder)) == 5 and len(os.listdir("/proc/self/fd")) <= before
    assert str(cache_folder) not in Path("/proc/self/maps").read_text(), subject


@pytest.mark.parametrize("cached", [True, False])
def test_one_interpreter_outlives_another_with_its_weights(backend, cached):
    gpus = [create(backend, cache_allowed=cached) for _ in range(2)]
    live, model = get_backend(backend).all_devices()[0].uploads._live, dense(seed=7)
    gc.collect()
    before, interpreters = set(live), [load(model, gpu) for gpu in gpus]
    assert len(set(live) - before) == (backend.name != "CPU")
    gpus[0].close()
    values = [noise(1, DEPTH)]
    assert_same(infer(interpreters[1], values), infer(load(model), values))
    gpus[1].close()
    if worker := getattr(get_backend(backend).all_devices()[0], "worker", None):
        worker.call(int)  # releasing is not waited for
    assert set(live) <= before


@pytest.mark.parametrize("damage", [*DAMAGE.values(), None], ids=[*DAMAGE, "deleted"])
def test_damaged_weights_are_rebuilt(compilations, cache_folder, damage):  # noqa: F811
    check(dense(), "cpu")
    gc.collect()
    (path,) = weight_files(cache_folder)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    for _ in range(2):
        check(dense(), "cpu")
    assert len(compilations) == 2


def test_weights_under_another_name_are_not_used(cache_folder):
    check(dense(layers=2), "cpu")
    gc.collect()
    first, second = weight_files(cache_folder)
    second.write_bytes(first.read_bytes())
    check(dense(layers=2), "cpu")


@pytest.mark.parametrize("damage", [*DAMAGE.values(), None], ids=[*DAMAGE, "deleted"])
@pytest.mark.parametrize("warm", [False, True])
def test_nothing_done_to_the_cache_reaches_a_live_model(cache_folder, damage, warm):
    if warm:
        check(dense(), "cpu")
        gc.collect()
    subject, values = load(dense(), create("cpu")), [noise(1, DEPTH)]
    (want,) = infer(subject, values)
    for path in cache_folder.glob("kernels/*"):
        path.write_bytes(damage(path.read_bytes()[::-1])) if damage else path.unlink()
    np.testing.assert_array_equal(infer(subject, values)[0], want)


def test_weights_that_cannot_be_written_stay_in_memory(monkeypatch, cache_folder):
    def refuse(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.replace", refuse)
    for _ in range(2):
        check(dense(), "cpu")


def test_a_model_past_the_size_of_the_cache_is_cached(compilations, cache_folder, monkeypatch):  # noqa: F811
    monkeypatch.setattr(folder_module, "MAX_BYTES", 1000)
    monkeypatch.setattr(folder_module, "DISK_SHARE", 0)
    for seed in (0, 0, 9):
        check(dense(layers=2, seed=seed), "cpu")
        gc.collect()
    assert len(compilations) == len(weight_files(cache_folder)) == 2


def test_another_process_reads_what_this_one_wrote(cache_folder):
    check(dense(), "cpu")
    run_python("""
        from delegate.compiler.emit import Emitter
        from tests.runtime.test_weights import check, dense
        del Emitter.emit
        check(dense(), "cpu")
    """)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_processor_reads_an_embedding_table_where_it_lies(dtype, cache_folder):
    model, table = ModelBuilder(), (noise(4096, 256) * 127).astype(dtype)
    scales = Quantization((0.5,), (0,)) if dtype == "int8" else None
    rows = model.input((3,), "int32")
    model.output(model.op("EMBEDDING_LOOKUP", rows, model.constant(table, scales), dtype="float32"))
    assert check(model, "cpu", [np.int32([4095, 0, 7])]).memory_bytes < table.nbytes / 10
    assert sum(each.stat().st_size for each in cache_folder.rglob("*")) < table.nbytes / 10


def test_a_model_that_is_overwritten_while_open_does_not_spoil_the_cache(tmp_path):
    def answer_for_two_rows(interpreter):
        interpreter.resize_tensor_input(0, (2, DEPTH))
        interpreter.allocate_tensors()
        return infer(interpreter, [noise(2, DEPTH)])

    (path := tmp_path / "model.tflite").write_bytes(dense(seed=1).build())
    opened = Interpreter(
        str(path),
        experimental_delegates=[create("cpu")],
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    opened.allocate_tensors()
    path.write_bytes(dense(seed=2).build())
    answer_for_two_rows(opened)
    for model in (dense(seed=1), dense(seed=2)):
        assert_same(*(answer_for_two_rows(x) for x in (load(model, create("cpu")), load(model))))
