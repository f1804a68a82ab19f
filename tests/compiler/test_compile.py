"""`compile(graph, target)`, with no device: for this machine, and for others."""

import json
import struct
from dataclasses import replace

import numpy as np
import pytest

from delegate import DeviceKind, GpuBackend
from delegate.compiler.compile import compile
from delegate.errors import DeviceError, ModelError
from delegate.executable.format import parse, serialise
from delegate.measuring.partitions import read_partitions
from delegate.modelbuilder import ModelBuilder
from delegate.modelbuilder.mobilenet import build_mobilenet
from delegate.targets.cpu import cpu_target, processor_at
from delegate.targets.gpu import family_of, gpu_target
from delegate.targets.target import GpuApi, IntegerProducts, Limits
from tests.conftest import devices_of
from tests.control import repeat, variables
from tests.ops.cases import build
from tests.ops.test_weighted import conv, int8
from tests.standalone import Standalone
from tests.support import (
    assert_same,
    infer,
    load,
    mismatch,
    noise,
    noise_for,
    run_python,
    small_model,
    unsupported,
)

AARCH64, X86_64 = 183, 62  # an ELF file's e_machine
ARM = cpu_target(processor_at("dotprod"), threads=4)
OFFERED = Limits(bindings=8, integer_products=IntegerProducts.SDOT)
MALI = gpu_target(GpuApi(GpuBackend.VULKAN), family_of("Mali-G610"), OFFERED)


def layers():
    cases = conv((1, 14, 14, 16), (24, 3, 3, 16)), int8("CONV_2D", (1, 9, 9, 32), (16, 1, 1, 32))
    return build(cases)[:2]


def compiled(model, target):
    """The bytes of a model's one partition."""
    content = model.build() if isinstance(model, ModelBuilder) else model
    (partition,) = read_partitions(content)
    return b"".join(serialise(compile(partition.graph, target)))


def machines_in(content):
    """The architecture of every object file that lies anywhere in the bytes."""
    return [struct.unpack_from("<H", each, 14)[0] for each in content.split(b"\x7fELF")[1:]]


def assert_answers(content, device):
    """The executable of `layers` gives the stock answer, in which bytes may be one step off."""
    model, inputs = layers()
    got, want = Standalone(content, device).run(inputs), infer(load(model), inputs)
    assert_same(got[:1], want[:1])
    assert not mismatch(got[1], want[1], quantized=True)


@pytest.fixture
def cpu(request):
    return devices_of(request, GpuBackend.CPU)[0]


def test_an_arm64_executable_holds_only_arm64_code():
    content = compiled(layers()[0], ARM)
    executable = parse(content)
    assert machines_in(content) == [AARCH64] * (len(executable.code) + 1)
    assert machines_in(bytes(executable.runtime_library)) == [AARCH64]
    words = np.concatenate([np.frombuffer(each, "<u4") for each in executable.code])
    assert (words & 0xBFC0F400 == 0x0F80E000).sum() > 8  # sdot, by element
    assert set(machines_in(compiled(layers()[0], cpu_target(processor_at("avx2"))))) == {X86_64}


IN_A_NEW_PROCESS = """
    import hashlib, json, os, sys
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}])
    from delegate import list_backends
    from delegate.process.cores import core_count
    from tests.compiler.test_compile import ARM, MALI, build_mobilenet, compiled, layers
    models = build_mobilenet(), layers()[0]
    digests = [hashlib.sha256(compiled(x, y)).hexdigest() for x in models for y in (ARM, MALI)]
    opened = [str(each.name) for each in list_backends() if each.is_loaded]
    opened += sorted({{"pyopencl", "moderngl", "wgpu", "cuda"}} & set(sys.modules))
    print(json.dumps([core_count(), digests, opened]))
"""


def test_arm64_and_mali_need_no_device_and_ignore_this_machines_cores():
    one, many = (json.loads(run_python(IN_A_NEW_PROCESS.format(cores=n)).stdout) for n in (1, 64))
    if many[0] == 1:
        pytest.skip("this machine has one core")
    assert one[0] == 1 and one[1] == many[1] and len(set(one[1])) == 4
    assert one[2] == many[2] == []


def test_the_targets_threads_decide_the_tiles():
    alone = cpu_target(ARM.platform, threads=1)
    steps = (parse(compiled(build_mobilenet(), target)).steps for target in (ARM, alone))
    assert len({tuple(step.threads for step in each) for each in steps}) == 2


def test_what_was_compiled_before_makes_no_difference():
    first = compiled(small_model(), ARM)
    compiled(layers()[0], ARM)
    assert compiled(small_model(), ARM) == first


def test_a_mali_executable_gives_the_stock_answer(request):
    device, content = devices_of(request, GpuBackend.VULKAN)[0], compiled(layers()[0], MALI)
    executable = parse(content)
    assert not machines_in(content) and b"dot4I8Packed" in content
    assert {each.schedule.split(",")[0] for each in executable.layers} == {"mali"}
    if device.info.kind is DeviceKind.DISCRETE_GPU:
        pytest.skip("a discrete GPU slices its launches otherwise")
    assert_answers(content, device)


@pytest.mark.parametrize("change", ["triple", "features", "api"])
def test_a_device_refuses_another_platforms_executable(cpu, change):
    executable = parse(compiled(small_model(), cpu.target))
    other = {
        "triple": replace(cpu.processor, triple="riscv64-unknown-linux-gnu"),
        "features": replace(cpu.processor, features=cpu.processor.features + ",+unheard-of"),
        "api": MALI.platform,
    }
    with pytest.raises(DeviceError, match="the executable is for"):
        cpu.load(replace(executable, platform=str(other[change])), 1)


def test_an_executable_describes_its_inputs_and_outputs():
    model, _ = layers()
    executable, stock = parse(compiled(model, ARM)), load(model)
    described = *executable.input_tensors, *executable.output_tensors
    details = *stock.get_input_details(), *stock.get_output_details()
    assert len(described) == len(details) == 4
    for tensor, detail in zip(described, details, strict=True):
        wanted = detail["index"], np.dtype(detail["dtype"]).name, tuple(detail["shape"])
        assert (tensor.tensor_index, tensor.dtype, tensor.shape) == wanted
        quantization = detail["quantization_parameters"]
        assert tensor.scales == tuple(quantization["scales"])
        assert tensor.zero_points == tuple(quantization["zero_points"])


def test_an_executable_holds_its_variables_first_values(cpu):
    model, shape = ModelBuilder(), (2, 5000)
    first, second = variables(model, first=noise(*shape), second=np.full(shape, 3, np.float32))
    old = first.read(model)
    first.assign(model, model.op("ADD", second.read(model), model.input(shape)))
    second.assign(model, old)
    model.output(model.op("SUB", first.read(model), old))
    content, stock = compiled(model, cpu.target), load(model)
    held = {x.variable: len(x.first_value) for x in parse(content).input_tensors if x.variable}
    assert held == {"first": 40_000, "second": 4}
    subject = Standalone(content, cpu)
    for seed in range(4):
        inputs = noise_for(stock, seed)
        assert_same(subject.run(inputs), infer(stock, inputs))


def test_an_executable_holds_its_loops_constant_outputs_and_error_texts(cpu):
    model = ModelBuilder()
    x, index = model.input((3, 4)), model.input((1,), "int32")
    turns = model.input((), "int32")
    (y,) = repeat(model, turns, lambda body, count, y: [body.op("ADD", y, y)], x)
    shape = model.op("SHAPE", x, dtype="int32", out_type="int32")
    model.output(shape, model.op("GATHER", y, index))
    subject = Standalone(compiled(model, cpu.target), cpu)
    inputs = [noise(3, 4), np.int32([2]), np.array(3, np.int32)]
    assert_same(subject.run(inputs), infer(load(model), inputs))
    with pytest.raises(RuntimeError, match=r"\(GATHER\) has an index"):
        subject.run([inputs[0], np.int32([7]), inputs[2]])


def test_partitions_take_the_shapes_that_are_asked_for():
    (partition,) = read_partitions(small_model().build(), shapes=[(2, 9, 7, 3)])
    assert compile(partition.graph, MALI).output_tensors[0].shape == (2, 9, 7, 4)


def test_shapes_that_arrive_as_data_are_refused():
    model = ModelBuilder()
    x = model.input((1, 2, 3, 4))
    shape = model.op("SHAPE", x, dtype="int32", out_type="int32")  # it crosses between partitions
    left = unsupported(model, model.op("ABS", x))
    model.output(model.op("NEG", model.op("RESHAPE", left, shape, shape=x.shape)))
    with pytest.raises(ModelError, match="known only at run time"):
        read_partitions(model.build())
