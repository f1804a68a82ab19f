"""The kernel language refuses what is ill-typed, and computes the rest as NumPy does."""

import pickle

import numpy as np
import pytest

from delegate import get_backend
from delegate.codegen import maths
from delegate.codegen.builder import KernelBuilder
from delegate.codegen.index import Index
from delegate.codegen.kernel import Storage, View, digest_of
from delegate.codegen.operations import Operation
from delegate.codegen.scalars import BOOL, FLOAT16, FLOAT32, INT16, INT32, INT64, Kind
from delegate.codegen.values import Name, apply, convert, literal, stack
from delegate.errors import RenderError
from delegate.targets.gpu import GPU
from delegate.targets.target import Limits, Target
from tests.codegen.running import run_kernel

WHOLE, REAL, FLAG = Name("i"), Name("x", FLOAT32), Name("b", BOOL)
VECTOR = Name("v", FLOAT32, 4)


def test_numbers_take_the_type_and_the_width_beside_them():
    assert ((VECTOR * 2).type, (2 * VECTOR).lanes) == (FLOAT32, 4)
    assert (convert(WHOLE, INT64) + 2**40).type is INT64
    assert ((VECTOR < REAL).type, (VECTOR < REAL).lanes) == (BOOL, 4)
    assert maths.where(FLAG, VECTOR, 0).lanes == 4
    assert literal(0.1, FLOAT16).number == float(np.float16(0.1))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: WHOLE + REAL, "int32 and float32"),
        (lambda: WHOLE + convert(WHOLE, INT64), "int32 and int64"),
        (lambda: WHOLE + 0.5, "0.5 is not of type int32"),
        (lambda: WHOLE / 2, "DIVIDE does not take int32"),
        (lambda: ~WHOLE, "NOT does not take int32"),
        (lambda: REAL & REAL, "BIT_AND does not take float32"),
        (lambda: FLAG + FLAG, "ADD does not take bool"),
        (lambda: maths.exp(convert(REAL, FLOAT16)), "EXP does not take float16"),
        (lambda: maths.where(WHOLE, REAL, REAL), "a condition is int32"),
        (lambda: apply(Operation.ADD, WHOLE), "ADD takes 2 operands"),
        (lambda: convert(FLAG, INT32), "cannot convert bool"),
        (lambda: VECTOR + VECTOR.part(0, 2), "cannot widen 2 lanes"),
        (lambda: VECTOR.part(3, 2), "4 lanes do not have 2 from 3"),
        (lambda: stack([REAL, WHOLE]), "scalars of one type"),
        (lambda: bool(FLAG), "unknown while building"),
    ],
)
def test_what_is_ill_typed_is_refused(build, message):
    with pytest.raises(TypeError, match=message):
        build()


def test_statements_check_their_types():
    k = KernelBuilder(Target(Limits(), GPU))
    view = View(k.bind(writable=True), Storage.FLOAT16)
    with pytest.raises(TypeError, match="int32 where float32"):
        k.store(view, Index(), WHOLE)
    with pytest.raises(TypeError, match="float16 where float32"):
        k.assign(k.variable(REAL), convert(REAL, FLOAT16))
    with pytest.raises(TypeError, match="int32 where bool"), k.when(WHOLE):
        pass


def test_kernels_that_differ_in_any_detail_have_different_digests():
    def digest(formula):
        k = KernelBuilder(Target(Limits(), GPU))
        x = View(k.bind(writable=False), Storage.INT32).load(Index(), 4)
        k.store(View(k.bind(writable=True), Storage.INT32), Index(), formula(x))
        return digest_of(k.finish())

    formulas = [
        *(lambda x: x + 1, lambda x: x + 2, lambda x: x - 1),
        *(lambda x: x.part(0), lambda x: x.part(1)),
        *(lambda x: convert(convert(x, INT16), INT32), lambda x: convert(convert(x, INT64), INT32)),
    ]
    digests = list(map(digest, formulas))
    assert len(set(digests)) == len(formulas) and digests == list(map(digest, formulas))
    assert len(set(map(pickle.dumps, Operation))) == len(Operation)


REFUSED_BY = {
    INT16: "OPENGL VULKAN",
    INT32: "",
    INT64: "",
    FLOAT16: "OPENCL OPENGL VULKAN CUDA ROCM",
}
ON_NUMBERS = [
    lambda a, b: a + b,
    lambda a, b: abs(-a - b),
    lambda a, b: maths.maximum(a, b) - maths.minimum(a, 7),
    lambda a, b: maths.where((a < b) | maths.equal(a, 9), a, -b),
]
ON_INTEGERS = [lambda a, b: ((a >> 3) ^ (b & 0x55)) | 2, maths.divide_integers]
# Each depends on its width.
ONLY_IN = {
    INT16: lambda a, b: (a * b) >> 2,
    INT64: lambda a, b: (a * b * 2**33 + -(2**62)) >> 40,
    FLOAT16: lambda a, b: (a + 8192) - 8192 + maths.floor(b * 0.3),
    INT32: lambda a, b: a * b,
}


@pytest.mark.parametrize("type_", REFUSED_BY, ids=lambda each: each.dtype)
def test_arithmetic_in_each_width_is_right_or_refused(backend, type_):
    if type_ is FLOAT16 and not get_backend(backend).all_devices()[0].target.limits.float16:
        pytest.skip("the device has no float16")
    formulas = [*ON_NUMBERS, ONLY_IN[type_], *ON_INTEGERS * (type_.kind is Kind.INT)]
    data = np.int32([[300, -41, 9, 1999, -250], [-301, 17, 5, 1003, -7]])

    def build(k, source, result):
        with k.grid(1):
            for start, lanes in ((0, 4), (4, 1)):
                a, b = (convert(k.load(source, Index(at + start), lanes), type_) for at in (0, 5))
                for row, formula in enumerate(formulas):
                    k.write(result, Index(5 * row + start), convert(formula(a, b), INT32))

    if str(backend) not in REFUSED_BY[type_].split():
        want = [formula(*data.astype(type_.dtype)).tolist() for formula in formulas]
        assert run_kernel(backend, build, data, (len(formulas), 5)).tolist() == want
    else:
        with pytest.raises(RenderError, match=f"{type_.dtype} arithmetic"):
            run_kernel(backend, build, data, (len(formulas), 5))
