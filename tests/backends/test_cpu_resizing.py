"""The CPU's programs for resizable executables, called from Python and as native code would."""

import random
from ctypes import CFUNCTYPE, addressof, c_int64, c_uint64, c_void_p

import numpy as np
import pytest

from delegate.backends.base import IoType
from delegate.backends.cpu import pool
from delegate.backends.cpu.program import CompiledProgram
from delegate.codegen.native import runtime_library
from delegate.codegen.native.resizing.abi import Port
from delegate.codegen.native.toolchain import compile_module
from delegate.executable import Place
from delegate.executable.formulas import ARITHMETIC, bits_of, float_of
from delegate.executable.sizing import Sizing
from delegate.targets.target import Processor
from delegate.tflite.capi import int_array
from tests.resizable import LONGEST, Sketch, adding_turns, put


def sized(executable, x):
    sizing = Sizing(executable)
    assert sizing.start([x.shape], {0: x})
    return sizing.sized()


def call_natively(call, x, y):
    """Returns whether the call answered."""
    dims = int_array(x.shape)
    Port.from_address(call.ports.inputs[0]).dims = addressof(dims)
    for slot, array in zip(call.slots, (x, y), strict=True):
        c_uint64.from_address(slot).value = array.ctypes.data
    return not CFUNCTYPE(c_int64, c_void_p)(call.function)(call.argument)


def answer(executable, x, count):
    program, y = CompiledProgram(sized(executable, x), 1), np.empty(count, np.int32)
    assert call_natively(program.native_call([IoType.STORED] * 2, executable), x, y)
    return y


def showing(s, registers, dtype, length):
    """An executable whose output has the low half of each of those registers."""
    shown = s.CONSTANT(len(registers))
    x, y = Place(0, s.zero, s.zero), Place(0, s.zero, s.MULTIPLY(shown, s.four))
    steps = [s.step(put, s.one, [y], [s.CONSTANT(at), r]) for at, r in enumerate(registers)]
    inputs, outputs = [(x, (length,)), x], [(y, (shown,)), x]
    return s.finish(steps, inputs, outputs, dtype, buffer_sizes=[y.nbytes])


@pytest.mark.parametrize(
    "x",
    [
        np.int32([7, -3, 0, 2**31 - 1]),
        np.int64([-(2**40), 2**33 + 5, 3]),
        np.float32([2.5, -3.5, 1e20, np.inf, np.nan, -0.0, 0.3, -3e9]),
        np.array([True, False]),
    ],
    ids=lambda x: x.dtype.name,
)
def test_random_formulas_give_what_sizing_does(x):
    s, draw = Sketch(), random.Random(len(x))
    known = {s.ELEMENT(0, len(x)): 0, (length := s.EXTENT(0, 0)): len(x)}
    for at, element in enumerate(x.tolist()):
        known[s.ELEMENT(0, at)] = bits_of(element) if x.dtype.kind == "f" else int(element)
    known |= {s.CONSTANT(n): n for n in (-7, 2, bits_of(0.5), bits_of(-6.5))}
    while len(known) < 600:
        operator, operands = draw.choice(list(ARITHMETIC)), draw.choices(list(known), k=2)
        value = ARITHMETIC[operator](*map(known.get, operands))
        # Which NaN comes out depends on the order of the operands.
        if abs(value) < 2**62 and not ("FLOAT" in operator.name and np.isnan(float_of(value))):
            known[getattr(s, operator.name)(*operands)] = value
    halves = [*known, *(s.DIVIDE(each, s.CONSTANT(2**32)) for each in known)]
    executable = showing(s, halves, x.dtype.name, length)
    wanted = np.int64([step.arguments[1] for step in sized(executable, x).steps]).astype(np.int32)
    assert answer(executable, x, len(halves)).tolist() == wanted.tolist()


def test_sums_and_products_saturate():
    s = Sketch()
    large, small = s.CONSTANT(2**62), s.CONSTANT(-(2**62) - 1)
    results = [s.ADD(large, large), s.ADD(small, small)]
    results += [s.MULTIPLY(large, large), s.MULTIPLY(small, large)]
    results = [s.DIVIDE(each, large) for each in results]
    assert answer(showing(s, results, "int32", s.one), np.int32([0]), 4).tolist() == [1, -2, 1, -2]


@pytest.mark.parametrize("threads", [1, 3])
def test_python_and_native_code_take_turns_to_resize(monkeypatch, threads):
    monkeypatch.setattr(pool, "core_count", lambda: threads)
    executable, status = adding_turns(), np.zeros(1, np.int32)
    program = CompiledProgram(sized(executable, np.zeros(2)), threads)
    call, largest = program.native_call([IoType.STORED] * 2, executable), 0
    for ours, theirs in [(5, 0), (0, 100), (1, 100), (900, 100), (40, 2000), (40, 3)]:
        x, y = np.arange(ours, dtype=np.int32), np.empty(ours, np.int32)
        program.resize(sized(executable, x))
        other, got = np.arange(theirs, dtype=np.int32), np.empty(theirs, np.int32)
        assert call_natively(call, other, got)
        program.run_whole([x, status], [y, status])
        assert (got == other + other.sum()).all() and (y == x + x.sum()).all()
        largest = max(largest, 4 * ours + 4, 4 * theirs + 4)
        assert largest <= program.scratch_bytes <= 1.2 * max(largest, 12)
    refused = [np.zeros(shape, np.int32) for shape in (13, LONGEST + 1, (2, 2), ())]
    assert not any(call_natively(call, each, each.copy()) for each in refused)
    assert call_natively(call, other, got) and got.tolist() == [3, 4, 5]


def test_a_buffer_that_cannot_grow_spoils_no_later_call():
    s = Sketch()
    room = s.ROOM(s.ELEMENT(0, 0))
    executable = showing(s, [room], "int64", s.one)
    executable.buffer_sizes[:], y = [room], np.empty(1, np.int32)
    program = CompiledProgram(sized(executable, np.int64([8])), 1)
    call = program.native_call([IoType.STORED] * 2, executable)
    assert not call_natively(call, np.int64([2**62]), y)
    with pytest.raises(MemoryError):
        program.resize(sized(executable, np.int64([2**62])))
    assert all(call_natively(call, np.int64([n]), y) and y[0] == 20 for n in (20, 12))


def test_the_resizing_functions_compile_for_arm():
    arm = Processor("aarch64-unknown-linux-gnu", "generic", "+neon")
    assert compile_module(arm, runtime_library.source(arm.architecture, is_resizable=True))
