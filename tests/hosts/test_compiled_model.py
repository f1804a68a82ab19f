"""LiteRT's CompiledModel gets the delegate, by itself or when it is given one."""

import ctypes
import gc
import mmap
import sys
from functools import partial

import numpy as np
import pytest
from ai_edge_litert import compiled_model as litert

import delegate
from delegate.modelbuilder import ModelBuilder
from delegate.tflite import accelerator
from tests import control
from tests.hosts.support import STEPS, break_step, time_as, under_exec
from tests.installing.test_falling_back import warnings_in
from tests.support import assert_same, convolve, create, deep_model, infer, load, noise, unsupported

Hardware = litert.HardwareAccelerator
SHAPE = (2, 7, 6, 3)


def resizable():
    model = ModelBuilder()
    model.output(convolve(model, model.input((1, 5, 5, 3), has_unknown_size=True)))
    model.signature = "main"
    return model


def ask(compiled, value, signature=0):
    (source,), (sink,) = (
        compiled.create_input_buffers(signature),
        compiled.create_output_buffers(signature),
    )
    source.write(value)
    compiled.run_by_index(signature, [source], [sink])
    shape = sink.get_tensor_details()["shape"]
    return [sink.read(int(np.prod(shape)), np.float32).reshape(shape)]


def resized(compiled):
    compiled.resize_input_tensor(0, SHAPE)
    return ask(compiled, noise(*SHAPE))


@pytest.fixture
def content():
    return resizable().build()


@pytest.fixture
def want(content):
    return resized(litert.CompiledModel.from_buffer(content))


@pytest.mark.parametrize("hardware", [None, Hardware.GPU, Hardware.CPU | Hardware.GPU], ids=str)
def test_install_serves_it_and_it_still_resizes(content, want, hardware):
    with delegate.install() as installed:
        compiled = litert.CompiledModel.from_buffer(content, hardware)
    assert_same(resized(compiled), want)
    (report,) = installed.reports
    assert report.partitions and compiled.is_fully_accelerated()
    del compiled
    gc.collect()
    assert not installed.reports


def test_it_keeps_its_threads_its_environment_and_its_signatures(monkeypatch):
    model, threads = resizable(), []
    second = model.subgraph()
    second.output(unsupported(second, convolve(second, second.input((1, 64, 64, 4)))))
    second.signature, session = "second", delegate.runtime.runtime.Session
    monkeypatch.setattr(
        "delegate.runtime.runtime.Session", lambda *x: threads.append(x[2].threads) or session(*x)
    )
    options, environment = (
        litert.Options(cpu_options=litert.CpuOptions(3)),
        litert.Environment.create(),
    )
    make = partial(litert.CompiledModel.from_buffer, model.build(), None, environment, options)
    stock, _ = make(), delegate.install()
    compiled = make()
    assert threads == [3, 3] and compiled.environment is environment
    assert compiled.get_signature_list() == stock.get_signature_list()
    assert not compiled.is_fully_accelerated() and not stock.is_fully_accelerated()
    assert_same(*(ask(each, noise(1, 64, 64, 4), 1) for each in (compiled, stock)))


@pytest.mark.parametrize(
    "options",
    [
        litert.Options(Hardware.NPU | Hardware.CPU),
        litert.Options(cpu_options=litert.CpuOptions(kernel_mode=litert.CpuKernelMode.REFERENCE)),
    ],
    ids=["npu", "reference"],
)
def test_it_keeps_what_it_asks_for(content, want, options, caplog):
    installed = delegate.install()
    assert_same(
        resized(compiled := litert.CompiledModel.from_buffer(content, options=options)), want
    )
    assert not installed.reports and not warnings_in(caplog), compiled


@pytest.mark.parametrize(("owner", "step"), STEPS)
def test_a_failure_at_each_step(content, want, monkeypatch, caplog, tmp_path, owner, step):
    installed = delegate.install()
    break_step(monkeypatch, owner, step)
    (path := tmp_path / "temporary.tflite").write_bytes(content)
    compiled = litert.CompiledModel.from_file(str(path))
    path.unlink()
    assert_same(resized(compiled), want)
    (warning,) = warnings_in(caplog)
    assert "the driver is broken" in warning and not installed.reports


def test_a_model_with_state_raises_once_it_has_answered(monkeypatch):
    model = ModelBuilder()
    (total,) = control.variables(model, total=np.zeros(4, np.float32))
    total.assign(model, result := model.op("ADD", total.read(model), model.input((4,))))
    model.output(result)
    monkeypatch.setattr(STEPS[-1][0], "_open_fast_path", lambda _: None)
    with delegate.install():
        compiled = litert.CompiledModel.from_buffer(model.build())
    assert_same([ask(compiled, noise(4))[0] for _ in range(2)], [noise(4), 2 * noise(4)])
    break_step(monkeypatch, *STEPS[-1])
    with pytest.raises(RuntimeError, match="the driver is broken"):
        ask(compiled, noise(4))


def test_a_bad_model_gets_the_stock_error_alone(caplog):
    with delegate.install(), pytest.raises(RuntimeError) as ours:
        litert.CompiledModel.from_file("no such file")
    with pytest.raises(RuntimeError) as stock:
        litert.CompiledModel.from_file("no such file")
    assert str(ours.value) == str(stock.value) and not warnings_in(caplog)


@pytest.mark.parametrize(("times", "stays"), [((1, 2), True), ((2, 1), False)])
def test_measuring_keeps_the_faster(content, want, monkeypatch, times, stays):
    time_as(monkeypatch, *times)
    installed = delegate.install(measure=True)
    assert_same(resized(compiled := litert.CompiledModel.from_buffer(content)), want)
    assert bool(installed.reports) == stays, compiled


def test_an_unknown_version_is_a_reason_to_stay_out(content, want, monkeypatch, caplog):
    create("cpu").compiled_model(content)  # our table is now filled in
    monkeypatch.setattr(accelerator, "KNOWN_MAJOR", 9)
    with delegate.install():
        assert_same(resized(litert.CompiledModel.from_buffer(content)), want)
    assert "version 1 of its accelerator interface" in warnings_in(caplog)[0]
    with pytest.raises(delegate.BackendUnavailableError, match="version 1"):
        create("cpu").compiled_model(content)


def test_other_systems_get_a_clear_word(monkeypatch):
    monkeypatch.setattr(accelerator, "sys", type(sys)("sys"))
    accelerator.sys.platform = "darwin"
    with pytest.raises(delegate.BackendUnavailableError, match="only on Linux"):
        accelerator._environment.__wrapped__()


def test_one_model_can_be_given_a_delegate(content, want, backend, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(content)
    for source in (content, path):
        compiled = (gpu := create(backend)).compiled_model(source)
        assert gpu.report.backend is backend and gpu.report.partitions
        del gpu
        gc.collect()
        assert_same(resized(compiled), want)
    # Its environment is a plain one to any other model.
    assert_same(
        resized(litert.CompiledModel.from_buffer(content, None, compiled.environment)), want
    )


@pytest.mark.slow
def test_an_unchanged_program_under_exec(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(deep_model(3).build())
    want, (ours, line), (fallen_back, warning) = under_exec(tmp_path, "compiled_model", path)
    assert_same(ours + fallen_back, want * 2)
    assert line.startswith("delegate: 3 of 3 nodes") and "ZeroDivisionError" in warning


def in_place(compiled, pairs, values):
    """Runs with one buffer for each pair of an output and an input, and gives the outputs."""
    sources, sinks = compiled.create_input_buffers(0), compiled.create_output_buffers(0)
    sizes = [int(np.prod(each.get_tensor_details()["shape"])) for each in sinks]
    for output, source in pairs.items():
        sinks[output] = sources[source]
    for source, value in zip(sources, values, strict=True):
        source.write(value)
    compiled.run_by_index(0, sources, sinks)
    return [sink.read(size, np.float32) for sink, size in zip(sinks, sizes, strict=True)]


def overwriting():
    model = ModelBuilder()
    a, b, cache, other = (model.input((1, 24, 24, 4)) for _ in range(4))
    row, start = model.op("SLICE", a, [0] * 4, [1, 1, 24, 4]), [0, 5, 0, 0]
    model.output(model.op("TRANSPOSE", a, [0, 2, 1, 3]), convolve(model, model.op("ADD", a, b)))
    model.output(*(model.op("DYNAMIC_UPDATE_SLICE", each, row, start) for each in (cache, other)))
    model.output(model.op("REVERSE_V2", other, [1]))
    return model


@pytest.mark.parametrize("fp16", [False, True], ids=["float32", "a second try"])
def test_every_op_is_right_where_an_input_is_an_output_too(backend, fp16):
    model = overwriting()
    compiled = create(backend, precision_loss_allowed=fp16).compiled_model(model.build())
    # Such values overflow float16, so the first call runs again.
    values = [noise(1, 24, 24, 4, seed=seed) * 1e6 for seed in range(4)]
    want = [each.ravel() for each in infer(load(model), values)]
    for pairs in ({0: 0, 1: 1, 2: 2, 3: 3}, {0: 1, 1: 2, 2: 3, 4: 0}, {}):
        got = in_place(compiled, pairs, values)
        assert_same(got[::2] if fp16 else got, want[::2] if fp16 else want)


def test_a_cache_in_one_buffer_gets_only_its_new_row():
    """Writing anywhere else would be a fault, as those pages are read-only."""

    model, page = ModelBuilder(), mmap.PAGESIZE // 4
    cache, row, start = model.input((3 * page,)), model.input((8,)), model.input((1,), "int32")
    model.output(model.op("DYNAMIC_UPDATE_SLICE", cache, row, start))
    compiled, memory = create("cpu").compiled_model(model.build()), mmap.mmap(-1, 12 * page)
    (_, *others), values = compiled.create_input_buffers(0), np.frombuffer(memory, np.float32)
    shared = litert.TensorBuffer.create_from_host_memory(values)
    others[0].write(noise(8))
    others[1].write(np.int32([page]))
    for number in (0, 2):
        at = ctypes.c_void_p(values[number * page :].ctypes.data)
        assert not ctypes.CDLL(None).mprotect(at, ctypes.c_size_t(4 * page), mmap.PROT_READ)
    compiled.run_by_index(0, [shared, *others], [shared])
    assert_same([values[page : page + 8]], [noise(8)])
