"""An exported library in the place of TFLite's own C library."""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import pytest

from tests.export import models
from tests.export.c_api import CApi, Interpreter, dims_of
from tests.export.calls import CALLS, answers_of, name_of
from tests.export.models import content_of
from tests.support import assert_same, load, noise


@pytest.fixture
def api(library):
    return CApi(library("whole"))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("make", models.WHOLE, ids=name_of)
def test_it_gives_the_cpu_backends_answers(api, make, threads):
    with Interpreter(api, content_of(make), threads) as subject:
        for inputs, want in zip(CALLS[make], answers_of(make), strict=True):
            assert_same(subject.ask(inputs), want)


class Params(ctypes.Structure):
    _fields_ = (("scale", c_float), ("zero_point", c_int))


def test_a_tensor_has_the_files_details_before_it_has_memory(api):
    (want,) = load(content := content_of(models.quantized)).get_input_details()
    api.library.TfLiteTensorQuantizationParams.restype = Params
    with Interpreter(api, content) as subject:
        tensor = api.InterpreterGetInputTensor(subject.handle, 0)
        params = api.library.TfLiteTensorQuantizationParams(tensor)
        assert (params.scale, params.zero_point) == want["quantization"]
        assert api.TensorName(tensor).decode() == want["name"]
        assert api.InterpreterGetInputTensorIndex(subject.handle, 0) == want["index"]
        assert api.InterpreterGetTensor(subject.handle, want["index"]).value == tensor.value
        assert not api.TensorData(tensor) and (nbytes := api.TensorByteSize(tensor)) == 9 * 9 * 24
        assert api.TensorCopyFromBuffer(tensor, bytes(nbytes), c_size_t(nbytes))
        assert api.InterpreterInvoke(subject.handle) and "not allocated" in api.errors.pop()
        assert not api.InterpreterAllocateTensors(subject.handle)
        assert api.TensorCopyFromBuffer(tensor, bytes(nbytes), c_size_t(nbytes - 1))
        assert not any(api.InterpreterGetOutputTensor(subject.handle, at) for at in (-1, 1))


def test_any_change_to_the_file_is_refused(api, tmp_path):
    content = content_of(models.sparse)
    flipped = (content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in (0, 999, -2))
    for other in (*flipped, content[:-1], content + b"\0", b""):
        with pytest.raises(
            RuntimeError, match=r"another model.*exported for convolutions quantized"
        ):
            Interpreter(api, other)
    for path in (tmp_path / "missing", tmp_path):
        assert not api.ModelCreateFromFileWithErrorReporter(bytes(path), api.reporter, None)
        assert str(path) in api.errors.pop()


@pytest.mark.parametrize("shape", [(1, 41, 3, 3), (1, 3, 3), (1, 2**30, 2**20, 3), (1, -1, 3, 3)])
def test_a_shape_that_was_not_exported_fails_and_a_later_one_works(api, shape):
    with Interpreter(api, content_of(models.any_size)) as subject:
        dims = (c_int * len(shape))(*shape)
        failed = api.InterpreterResizeInputTensor(subject.handle, 0, dims, len(shape))
        assert failed or api.InterpreterAllocateTensors(subject.handle)
        assert ("negative" if failed else "not exported for the shapes") in api.errors.pop()
        assert api.InterpreterInvoke(subject.handle)
        assert_same(subject.ask(CALLS[models.any_size][0]), answers_of(models.any_size)[0])


def test_variable_tensors_can_be_reset(api):
    with Interpreter(api, content_of(models.lstm)) as subject:
        assert api.InterpreterGetVariableTensorCount(subject.handle) == 2
        first, second = (subject.ask(CALLS[models.lstm][0]) for _ in range(2))
        assert subject.read(api.InterpreterGetVariableTensor(subject.handle, 1)).any()
        assert not np.array_equal(first, second)
        assert not api.InterpreterResetVariableTensors(subject.handle)
        assert_same(subject.ask(CALLS[models.lstm][0]), first)


def test_signatures_run_by_name_and_share_variables(api):
    make = models.counter
    with Interpreter(api, content_of(make)) as subject:
        (total,) = subject.ask(CALLS[make][0])
        keys = [api.InterpreterGetSignatureKey(subject.handle, at) for at in range(3)]
        assert keys == [b"add", b"scaled", None]
        assert not api.InterpreterGetSignatureRunner(subject.handle, b"other")
        runner = api.InterpreterGetSignatureRunner(subject.handle, b"scaled")
        assert api.SignatureRunnerGetInputCount(runner) == api.SignatureRunnerGetOutputCount(runner)
        name, factor = api.SignatureRunnerGetInputName(runner, 0), np.float32(3)
        assert not api.SignatureRunnerResizeInputTensor(runner, name, *dims_of(factor))
        assert not api.SignatureRunnerAllocateTensors(runner)
        assert not api.SignatureRunnerGetInputTensor(runner, b"other")
        subject.write(api.SignatureRunnerGetInputTensor(runner, name), factor)
        assert not api.SignatureRunnerInvoke(runner)
        name = api.SignatureRunnerGetOutputName(runner, 0)
        assert_same([subject.read(api.SignatureRunnerGetOutputTensor(runner, name))], [total * 3])
        api.SignatureRunnerDelete(runner)


def test_a_tensor_can_lie_in_the_apps_memory(api):
    make, memory = models.sparse, np.zeros((2, 32), np.float32)
    with Interpreter(api, content_of(make)) as subject:

        def lend(nbytes):
            index = api.InterpreterGetOutputTensorIndex(subject.handle, 0)
            given = byref((c_size_t * 2)(memory.ctypes.data, nbytes))
            api.InterpreterSetCustomAllocationForTensor(subject.handle, index, given, c_int64(0))
            subject.ask(CALLS[make][0])

        with pytest.raises(RuntimeError, match="too small"):
            lend(memory.nbytes - 1)
        lend(memory.nbytes)
    assert_same([memory], answers_of(make)[0])


def test_a_long_loop_can_be_cancelled_and_leaves_the_variables(api):
    make = models.counter
    with Interpreter(api, content_of(make), may_cancel=True) as subject:
        has_ended = threading.Event()

        def cancel():
            while not has_ended.wait(0.01):
                api.InterpreterCancel(subject.handle)

        (thread := threading.Thread(target=cancel)).start()
        with pytest.raises(RuntimeError, match="it failed"):
            subject.ask([noise(4, 20), np.int32(2**31 - 1)])
        has_ended.set()
        thread.join()
        assert_same(subject.ask(CALLS[make][0]), answers_of(make)[0])


def test_a_delegate_of_ours_gives_its_options(library, monkeypatch):
    monkeypatch.setenv("DELEGATE_BACKEND", "cpu")
    api, content, x = CApi(library("float16")), content_of(models.overflowing), noise(64)
    gpu = api.GpuDelegateV2Create(None)
    with Interpreter(api, content) as plain, Interpreter(api, content, delegate=gpu) as exact:
        (rounded,), (want,) = plain.ask([x]), exact.ask([x])
    api.GpuDelegateV2Delete(gpu)
    assert np.array_equal(rounded, want.astype(np.float16)) and not np.array_equal(rounded, want)


@pytest.mark.parametrize(
    "make", [models.convolutions, models.counter, models.growing, models.any_size], ids=name_of
)
def test_any_allocation_may_fail_and_a_second_try_works(api, make):
    content, probes, inputs = content_of(make), api.library, CALLS[make][0]
    before, failures = probes.live_allocations(), 0
    for count in range(10_000):
        probes.fail_after(ctypes.c_long(count))
        try:
            with Interpreter(api, content, threads=2) as subject:
                try:
                    got = subject.ask(inputs)
                except RuntimeError:
                    got, failures = subject.ask(inputs), failures + 1
                assert_same(got, answers_of(make)[0])
        except RuntimeError as error:
            assert "not enough memory" in str(error) or count == 1  # the options have no reporter
        assert probes.live_allocations() == before
        if not probes.fail_after(ctypes.c_long(-1)):
            break
    assert failures > 10


@pytest.mark.parametrize("make", [models.convolutions, models.counter], ids=name_of)
def test_threads_make_and_run_interpreters_at_once(api, make):
    content, wanted, barrier = content_of(make), answers_of(make), threading.Barrier(4, timeout=60)

    def work(_):
        for _ in range(10):
            barrier.wait()
            with Interpreter(api, content, threads=2) as subject:
                for inputs, want in zip(CALLS[make], wanted, strict=True):
                    assert_same(subject.ask(inputs), want)

    with ThreadPoolExecutor(barrier.parties) as pool:
        list(pool.map(work, range(barrier.parties)))


def _threads():
    return set(os.listdir("/proc/self/task"))


def test_interpreters_share_threads_that_end_with_the_last(api):
    make = models.convolutions
    content, before = content_of(make), _threads()
    with Interpreter(api, content) as alone:
        alone.ask(CALLS[make][0])
        assert _threads() <= before
    with Interpreter(api, content, threads=2) as first:
        with Interpreter(api, content, threads=2) as second:
            first.ask(CALLS[make][0]), second.ask(CALLS[make][0])
        helpers = _threads() - before
        assert len(helpers) == min(len(os.sched_getaffinity(0)), 2) - 1
    for _ in range(1000):  # Linux wakes the joiner a moment before it forgets the thread
        if not helpers & _threads():
            return
        threading.Event().wait(0.001)
    pytest.fail("a thread is left")


def test_it_can_be_loaded_twice_and_unloaded(library, tmp_path):
    make, paths = models.convolutions, [tmp_path / f"copy{number}.so" for number in range(2)]
    for path in paths:
        path.write_bytes(library("whole").read_bytes())
    for _ in range(2):
        apis = [CApi(path) for path in paths]
        with Interpreter(apis[0], content_of(make), 2) as first:
            with Interpreter(apis[1], content_of(make), 2) as second:
                assert_same(second.ask(CALLS[make][0]), first.ask(CALLS[make][0]))
            assert not ctypes.CDLL(None).dlclose(c_void_p(apis[1].library._handle))
            assert_same(first.ask(CALLS[make][0]), answers_of(make)[0])
        assert not ctypes.CDLL(None).dlclose(c_void_p(apis[0].library._handle))
        with open("/proc/self/maps") as maps:
            assert str(tmp_path) not in maps.read()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_goes_on_with_threads_of_its_own(api, request):
    make = models.convolutions
    threads = 1 if request.config.getoption("sanitize") == "thread" else 2  # it forbids new ones
    with Interpreter(api, content_of(make), threads) as subject:
        want = subject.ask(CALLS[make][0])
        if not (child := os.fork()):
            is_same = all(map(np.array_equal, subject.ask(CALLS[make][0]), want))
            subject.__exit__()
            os._exit(not is_same)
        assert os.waitpid(child, 0)[1] == 0
