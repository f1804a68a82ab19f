"""Checks that one plan takes a model through many shapes, each with the stock answer."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from delegate.runtime import session
from tests.ops.cases import Data, build
from tests.support import create, infer, load, mismatch

# The second is the example that the plan is compiled for. Then come the shortest axes, lengths
# around those of vectors and tiles, and more than the example had.
SIZES = [
    (2, 6, 5),
    (3, 21, 18),
    (1, 1, 1),
    (1, 2, 35),
    (5, 3, 2),
    (2, 16, 7),
    (1, 8, 16),
    (4, 67, 9),
]
SIZES = [dict(zip("ntu", each, strict=True)) for each in (*SIZES, (1, 33, 4), (17, 5, 3))]


def ask(interpreter, inputs, before=None):
    if before:
        before(interpreter, inputs)
    for details, value in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.resize_tensor_input(details["index"], value.shape)
    interpreter.allocate_tensors()
    interpreter.reset_all_variables()
    return infer(interpreter, inputs)


def _poisoned(inputs):
    return [np.full_like(x, np.nan) if x.dtype.kind == "f" else x for x in inputs]


def _differences(got, want, details):
    for ours, theirs, output in zip(got, want, details, strict=True):
        if theirs.dtype == np.complex64:
            ours, theirs = ours.view(np.float32), theirs.view(np.float32)
        if fault := mismatch(ours, theirs, quantized=any(output["quantization"])):
            yield f"tensor {output['index']}: {fault}"


def follow(
    model,
    backend,
    calls,
    plans=1,
    poisons=True,
    left=(),
    before=None,
    differences=_differences,
    oracle=None,
    **options,
):
    """Asserts the stock answer to each call's inputs, and how many plans there are but the first.

    The first call has the model's stored shapes, and the second must differ on every free axis.
    With `poisons`, a call with NaN comes before each, to fill whatever the next does not write.
    An `oracle` gives the answers to a call's inputs, where the stock kernels cannot. `before` is
    given each interpreter and the inputs, ahead of a resize.
    """
    graphs, build_executor = [], session.build_executor
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "FIRST_FEW", 1)
        patch.setattr(
            session, "build_executor", lambda *x: graphs.append(x[0]) or build_executor(*x)
        )
        oracle = oracle or partial(ask, load(model), before=before)
        subject = load(model, gpu := create(backend, **options))
        # That simulator is there to judge accesses, and these calls would take most of its time.
        poisons &= "oclgrind" not in gpu.report.device.name.lower()
        for number, inputs in enumerate(calls):
            if poisons and number > 1:
                ask(subject, _poisoned(calls[1]), before)
            answers = ask(subject, inputs, before), oracle(inputs)
            faults = list(differences(*answers, subject.get_output_details()))
            assert not faults, ([x.shape for x in inputs], faults)
    assert [node.op for node in gpu.report.left] == list(left), str(gpu.report)
    # While every output folds away, a hardware GPU has yet to be checked, and nothing is compiled.
    compiles = any(each.nodes or each.origin for each in graphs)
    if compiles and "NumPy" not in gpu.report.device.name:
        later = [([x.shape for x in each.inputs], bool(each.origin)) for each in graphs[1:]]
        assert len(later) == plans and (left or all(is_free for _, is_free in later)), later
    return subject


def _sized(data, sizes):
    """An extent may be a formula of n, t and u, as text."""
    if not isinstance(data, Data):
        return data
    return replace(data, shape=tuple(eval(str(each), {}, sizes) for each in data.shape))


def check_resizing(cases, backend, sizes=SIZES, **arguments):
    """As `check_cases`, for cases whose inputs have free extents."""

    def at(own):
        return [replace(x, inputs=tuple(_sized(y, own) for y in x.inputs)) for x in cases]

    def inputs_at(own, random):
        given = (y for x in at(own) for y in x.inputs if isinstance(y, Data) and not y.constant)
        return [each.sample(random) for each in given]

    random = np.random.default_rng(1)
    follow(build(at(sizes[0]))[0], backend, [inputs_at(x, random) for x in sizes], **arguments)
