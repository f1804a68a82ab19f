"""The op tables can see a fault that stays within one step."""

import pytest

from delegate.codegen import maths
from delegate.lowering import integer_results, numerics
from tests.ops import (  # noqa: F401 - importing a table lists its cases
    test_elementwise,
    test_movement,
    test_reductions,
    test_weighted,
)
from tests.ops.cases import EVERY_CASE, I8, build, case, check_cases, x


def rounds(each):
    _, _, owners = build([each])
    return any(output.quantization for _, output in owners) and not each.is_exact


def test_every_8_bit_case_fails_if_results_are_truncated(monkeypatch):
    quantize, unseen = numerics.quantize, []
    monkeypatch.setattr(
        numerics,
        "quantize",
        lambda tensor, value, factor, *rest: quantize(
            tensor, maths.floor(value * factor), 1.0, *rest
        ),
    )
    monkeypatch.setattr(
        numerics,
        "requantize",
        lambda tensor, total, *rest: numerics.quantize(tensor, maths.to_float(total), *rest[:2]),
    )
    monkeypatch.setattr(integer_results, "rounding", lambda shift: 0)
    cases = list(filter(rounds, EVERY_CASE))
    for each in cases:
        try:
            check_cases([each], "cpu")
        except AssertionError:
            continue
        unseen.append(str(each))
    assert len(cases) > 30 and not unseen, "\n".join(unseen)


def test_a_moved_element_must_be_exact(monkeypatch):
    def encode(tensor, value):
        return maths.where(maths.equal(value, 5), 6, value)

    monkeypatch.setattr(numerics, "encode", encode)
    with pytest.raises(AssertionError, match="should be exact"):
        check_cases([case("TRANSPOSE", x(31, 33, **I8), [1, 0])], "cpu")
