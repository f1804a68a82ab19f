"""An exported library as the stock interpreter's delegate."""

import ctypes
import gc
import re
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_int32, c_int64, c_void_p

import numpy as np
import pytest

from delegate.measuring.interpreters import stock_module
from delegate.measuring.structure import outline
from delegate.options import _PARSERS, Options
from delegate.tflite import capi
from tests.export import models
from tests.export.calls import CALLS, answers_of, ask, name_of
from tests.export.models import content_of
from tests.support import Interpreter, assert_same, create, infer, load, noise


@pytest.fixture
def plugin(library):
    def made(make=None, kind=None, **options):
        options = {"backend": "cpu", **options} if kind == "float16" else options
        path = library(kind or ("partial" if make in models.PARTIAL else "whole"))
        return stock_module().load_delegate(str(path), options)

    return made


def plan_of(content, *delegates):
    return [node.op for node in outline(content, *delegates)[0]]


@pytest.mark.parametrize("xnnpack", [False, True])
@pytest.mark.parametrize("make", [*models.WHOLE, *models.PARTIAL], ids=name_of)
def test_it_gives_the_cpu_backends_answers(plugin, make, xnnpack):
    gpu = plugin(make, num_threads=2)
    subject = load(content_of(make), gpu, xnnpack=xnnpack)
    for inputs, want in zip(CALLS[make], answers_of(make), strict=True):
        assert_same(ask(subject, inputs), want)
    assert plan_of(content_of(make), gpu).count("DELEGATE") >= 1
    assert make in models.PARTIAL or plan_of(content_of(make), gpu) == ["DELEGATE"]


@pytest.mark.parametrize(
    ("make", "options", "plan"),
    [
        (models.divided, {}, "DELEGATE CONV_2D DELEGATE"),
        (
            models.divided,
            {"max_delegated_partitions": 1},
            "DEQUANTIZE ABS CONV_2D CONV_2D DELEGATE",
        ),
        (models.divided, {"min_nodes_per_partition": 3}, "DEQUANTIZE ABS CONV_2D CONV_2D DELEGATE"),
        (models.steered, {}, "CONV_2D DELEGATE"),
        (models.shape_as_data, {}, "DELEGATE CONV_2D DELEGATE"),
        (models.after_growth, {}, "DELEGATE CONV_2D NEG"),
        (models.quantized, {"quantized_models_allowed": False}, "CONV_2D"),
        (models.quantized, {"experimental_flags": 0}, "CONV_2D"),
        (models.sparse, {"quantized_models_allowed": False}, "DELEGATE"),
        (models.hybrid, {"dynamic_quantization_allowed": False}, "FULLY_CONNECTED"),
    ],
)
def test_the_options_choose_among_its_partitions(plugin, make, options, plan):
    gpu = plugin(make, **options)
    assert plan_of(content_of(make), gpu) == plan.split()
    if "DELEGATE" in plan:
        assert_same(ask(load(content_of(make), gpu), CALLS[make][0]), answers_of(make)[0])


def test_it_says_one_line_however_often_it_is_resized(plugin, capfd):
    subject = load(content_of(models.divided), plugin(models.divided), xnnpack=True)
    for inputs in CALLS[models.divided]:
        ask(subject, inputs)
    (line,) = (x for x in capfd.readouterr().err.splitlines() if x.startswith("delegate"))
    assert re.fullmatch(r"delegate: 6 of 7 nodes on x86_64 CPU \(\S+\)", line)


def _with_more_outputs():
    model = models.convolutions()
    model.output(model.nodes[0].output)
    return model


def _with_swapped_state():
    model = models.counter()
    body = model._subgraphs[3]
    body.outputs[0], body.outputs[1] = body.outputs[1], body.outputs[0]
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: models.convolutions(seed=1), "other weights"),
        (lambda: models.quantized(scale=0.021), "other weights"),
        (lambda: models.convolutions(activation="RELU6"), "another graph"),
        (models.steered, "another graph"),
        (_with_more_outputs, "other outputs"),
        (_with_swapped_state, "same inputs and outputs"),
    ],
)
def test_it_takes_nothing_of_another_model(plugin, capfd, make, reason):
    content = content_of(make)
    assert plan_of(content, plugin(kind="whole")) == plan_of(content)
    assert re.search(f"delegate: taking no nodes, as .*{reason}", capfd.readouterr().err)


def test_it_takes_nothing_in_a_host_whose_structs_it_does_not_know(plugin, capfd):
    gpu, memory = plugin(), ctypes.create_string_buffer(4096)
    context, tensors = capi.Context.from_buffer(memory), np.full(4096, 0x55, np.uint8)
    context.tensor_count, context.tensors = 3, tensors.ctypes.data_as(ctypes.POINTER(capi.Tensor))
    context.resize_tensor = type(context.resize_tensor)(lambda *_: capi.ERROR)
    address = gpu._get_native_delegate_pointer()
    apply = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p)(
        capi.Delegate.from_address(address).prepare
    )
    assert apply(memory, address) == capi.OK
    assert "structs that we do not know" in capfd.readouterr().err


def test_it_stays_out_where_another_delegate_came_first(plugin, capfd):
    content, make = content_of(models.sparse), models.sparse
    assert_same(infer(load(content, create("cpu"), plugin()), CALLS[make][0]), answers_of(make)[0])
    assert "another delegate has taken node" in capfd.readouterr().err


def test_a_shape_that_was_not_exported_fails_and_a_later_one_works(plugin):
    subject = load(content_of(models.any_size), plugin())
    listed = r"\[1,41,3,3\]; the model's inputs may be \[1-2,3-40,3-40,3\] and \[1,1,1,3\]"
    with pytest.raises(RuntimeError, match=listed):
        ask(subject, [noise(1, 41, 3, 3)])
    assert_same(ask(subject, CALLS[models.any_size][0]), answers_of(models.any_size)[0])


def test_a_run_time_error_has_the_cpu_backends_text(plugin):
    content, texts = content_of(models.embedding), []
    for gpu in (create("cpu"), plugin()):
        with pytest.raises(RuntimeError) as failure:
            infer(subject := load(content, gpu), [np.int64([1, 5000, 2])])
        texts.append(re.search(r"node \d+ \(GATHER\)[^N]*", str(failure.value))[0])
    assert texts[0] == texts[1]
    assert_same(infer(subject, CALLS[models.embedding][0]), answers_of(models.embedding)[0])


def test_signatures_share_their_interpreters_variables_and_no_others(plugin):
    content, gpu = content_of(models.counter), plugin()
    pairs = [(load(content, gpu), load(content)) for _ in range(2)]
    for number in (0, 1, 1, 0, 1):
        answers = []
        for each in pairs[number]:
            each.get_signature_runner("add")(input0=noise(4, 20), input1=np.int32(number + 2))
            answers.append([*each.get_signature_runner("scaled")(input0=np.float32(3)).values()])
        assert_same(*answers)


def test_float16_is_used_if_it_was_exported_and_falls_back_on_an_overflow(plugin, capfd):
    content, x = content_of(models.overflowing), noise(64)
    (exact,) = infer(stock := load(content), [x])
    assert_same(
        infer(load(content, plugin(kind="float16", precision_loss_allowed=0)), [x]), [exact]
    )
    (rounded,) = infer(subject := load(content, plugin(kind="float16")), [x])
    assert np.array_equal(rounded, exact.astype(np.float16))
    assert_same(infer(subject, [x * 100]), infer(stock, [x * 100]))
    assert "float16 fell short" in capfd.readouterr().err


ENTRIES = [
    *({key: text} for key in _PARSERS for text in ("0", "1", " 2 ", "-1", "-7", "TRUE", "x", "")),
    *({"backend": name} for name in ("CPU", "auto", "unset")),
    {"num_threads": "None", "inference_preference": "sustained_speed"},
    {"is_precision_loss_allowed": "1", "precision_loss_allowed": "no"},
    {"inference_priority1": "2", "precision_loss_allowed": "yes"},
    {"inference_priority1": "2", "inference_priority2": "3", "inference_priority3": "1"},
    {"inference_priority1": "2", "inference_priority3": "1"},
    {"experimental_flags": "1", "quantized_models_allowed": "off"},
    {"unknown": "1"},
]


def _python_allows(entries):
    try:
        options = Options.from_dict(entries)
    except (TypeError, ValueError):
        return False
    is_here = str(options.backend).lower() in ("unset", "auto", "cpu") and not options.device
    return is_here and not (options.profiling or options.keep_tensors)


def test_it_takes_the_options_that_python_does(plugin):
    def allows(entries):
        try:
            return bool(plugin(**entries))
        except ValueError:
            return False

    assert [each for each in ENTRIES if allows(each) != _python_allows(each)] == []
    with pytest.raises(ValueError, match="the opencl backend is not available"):
        plugin(backend="cl")


class GpuOptions(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("precision_loss", "preference", "first", "second", "third")),
        *(("flags", c_int64), ("partitions", c_int32), ("folder", c_char_p), ("token", c_char_p)),
    )


class StockGpuDelegate:
    def __init__(self, path, **fields):
        self._library = library = ctypes.CDLL(str(path))
        library.TfLiteGpuDelegateOptionsV2Default.restype = GpuOptions
        library.TfLiteGpuDelegateV2Create.restype = c_void_p
        options = library.TfLiteGpuDelegateOptionsV2Default()
        for name, value in fields.items():
            setattr(options, name, value)
        self._address = library.TfLiteGpuDelegateV2Create(ctypes.byref(options))

    def _get_native_delegate_pointer(self):
        return self._address

    def delete(self):
        self._library.TfLiteGpuDelegateV2Delete(c_void_p(self._address))


def test_it_has_the_stock_gpu_delegates_functions(library, monkeypatch):
    monkeypatch.setenv("DELEGATE_BACKEND", "cpu")
    path, content, make = library("partial"), content_of(models.divided), models.divided
    assert plan_of(content, StockGpuDelegate(path)).count("DELEGATE") == 1
    gpu = StockGpuDelegate(path, partitions=2)
    assert plan_of(content, gpu).count("DELEGATE") == 2
    subject = load(content, gpu)
    gpu.delete()  # too early, which does no harm
    assert_same(infer(subject, CALLS[make][0]), answers_of(make)[0])
    with pytest.raises((RuntimeError, ValueError), match="the opengl backend is not available"):
        load(content, StockGpuDelegate(path, flags=4))
    half = content_of(models.overflowing)
    asked = (StockGpuDelegate(library("float16"), **x) for x in ({}, {"first": 2}))
    exact, rounded = (infer(load(half, each), [noise(64)])[0] for each in asked)
    assert np.array_equal(rounded, exact.astype(np.float16)) and not np.array_equal(rounded, exact)


def test_threads_share_one_delegate(plugin):
    gpu, makes = plugin(num_threads=2), [models.convolutions, models.counter, models.any_size] * 2
    wanted = list(map(answers_of, makes))

    def answers(make):
        subjects = (load(content_of(make), gpu) for _ in range(5))
        return [[ask(subject, inputs) for inputs in CALLS[make]] for subject in subjects]

    with ThreadPoolExecutor(len(makes)) as pool:
        for rounds, want in zip(pool.map(answers, makes), wanted, strict=True):
            for got in rounds:
                assert_same(sum(got, []), sum(want, []))  # noqa: RUF017


@pytest.mark.parametrize("make", [models.convolutions, models.counter, models.steered], ids=name_of)
def test_any_allocation_may_fail_and_none_is_lost(library, plugin, make):
    probes = ctypes.CDLL(str(library("partial" if make in models.PARTIAL else "whole")))
    content, inputs = content_of(make), CALLS[make][0]
    stock = ask(load(content, xnnpack=True), inputs)
    gc.collect()
    before, failures = probes.live_allocations(), 0
    for count in range(10_000):
        probes.fail_after(ctypes.c_long(count))
        try:
            subject = Interpreter(model_content=content, experimental_delegates=[plugin(make)])
            if not all(map(np.array_equal, got := ask(subject, inputs), stock)):  # we may stay out
                assert_same(got, answers_of(make)[0])
        except (RuntimeError, ValueError) as error:
            assert "not enough memory" in str(error)
            failures += 1
        subject = None
        if not probes.fail_after(ctypes.c_long(-1)):
            break
    gc.collect()
    assert failures > 10 and probes.live_allocations() == before
