"""A renderer spells all that its devices are given, and fails loudly on anything else."""

from functools import partial

import pytest

from delegate.codegen.builder import KernelBuilder
from delegate.codegen.index import Index
from delegate.codegen.kernel import Space, Storage, View
from delegate.codegen.operations import WIDENED, Operation
from delegate.codegen.render.llvm import render_module
from delegate.codegen.scalars import BOOL, FLOAT32, INT8, INT32
from delegate.codegen.values import apply, convert
from delegate.errors import RenderError
from delegate.extension import render_cpp, render_glsl, render_opencl, render_wgsl
from delegate.targets.gpu import GPU
from delegate.targets.target import Limits, Target

RENDERERS = {
    "llvm": lambda kernel: render_module([kernel])[0],
    "opencl": lambda kernel: render_opencl([kernel])[0],
    "cpp": lambda kernel: render_cpp([kernel])[0],
    "glsl": partial(render_glsl, embedded=True),
    "wgsl": render_wgsl,
}
FOR_GPUS, SHADERS = "opencl cpp glsl wgsl", "glsl wgsl"
PACKED = {x for x in Operation if "DOT" in x.name} | {Operation.MATRIX_S8, *WIDENED}
PACKED |= {Operation.SATURATE_TO_INT8}
LIKE_DOTS = {Operation.DOT4_S8_S8, Operation.DOT4_U8_U8}
UNSPELLED = {
    "llvm": {Operation.EXCHANGE},
    "opencl": PACKED - LIKE_DOTS | {Operation.EXCHANGE},
    "cpp": PACKED - LIKE_DOTS,
    "glsl": PACKED | {Operation.EXCHANGE},
    "wgsl": PACKED - LIKE_DOTS,
}


def kernel_of(build):
    k = KernelBuilder(Target(Limits(), GPU))
    with k.grid(64):
        build(k, View(k.bind(writable=False), Storage.INT8))
    return k.finish()


def applying(operation):
    def build(k, view):
        typing, whole = operation.typing, view.load(Index(), 4)
        samples = {INT32: whole, FLOAT32: apply(Operation.BITS_AS_FLOAT, whole), BOOL: whole < 0}
        operands = [next(samples[each] for each in typing.operands if each in samples)]
        operands = [whole < 1] * typing.condition + operands * typing.arity + [3] * typing.constant
        result = apply(operation, *operands)
        k.variable(convert(result, INT32) if result.type is INT8 else result)

    return kernel_of(build)


@pytest.mark.parametrize("language", RENDERERS)
def test_every_operation_is_spelled_unless_a_device_must_declare_it(language):
    render, refused = RENDERERS[language], set()
    for operation in Operation:
        try:
            render(applying(operation))
        except RenderError as error:
            assert operation.name in str(error)
            refused.add(operation)
    assert refused == UNSPELLED[language]


@pytest.mark.parametrize(
    ("build", "what", "refusing"),
    [
        (lambda k, _: k.barrier(), "a barrier", "llvm"),
        (lambda k, _: k.array(Space.SHARED, Storage.INT32, 4), "a shared array", "llvm"),
        (lambda k, _: k.array(Space.PRIVATE, Storage.INT32, 4), "a private array", FOR_GPUS),
        (lambda k, view: k.variable(view.load_words(Index(1), 1)), "four bytes", FOR_GPUS),
        (lambda k, view: k.variable(view.load(Index(), 8)), "8 lanes", SHADERS),
    ],
)
@pytest.mark.parametrize("language", RENDERERS)
def test_what_a_language_lacks_is_an_error(language, build, what, refusing):
    if language in refusing:
        with pytest.raises(RenderError, match=what):
            RENDERERS[language](kernel_of(build))
    else:
        assert RENDERERS[language](kernel_of(build)) != RENDERERS[language](kernel_of(lambda *_: 0))
