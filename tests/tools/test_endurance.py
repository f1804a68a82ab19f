"""Short forms of the soak, fault and fuzz runs in tools/."""

import numpy as np
import pytest

from tests.support import run_python
from tools import faults, fuzz


def run_tool(name, *arguments):
    return run_python(f"from tools.{name} import main; main({list(map(str, arguments))})").stdout


def test_nothing_grows_and_idling_is_free(backend):
    output = run_tool("soak", "--backend", backend, "--cycles", 100, "--invokes", 200)
    assert output.count("+0 threads, +0 descriptors") == 2


@pytest.mark.parametrize("step", faults.STEPS)
def test_a_failing_driver(backend, step):
    if step not in faults.steps_of(name := backend.name.lower()):
        pytest.skip("it has no such step")
    faults.check_step(name, step)


@pytest.mark.slow
def test_models_that_lie():
    output = run_tool("fuzz", "--count", 400)
    assert all(fate in output for fate in ("ran", "failed clearly", "was left"))


@pytest.mark.parametrize(
    ("ours", "stock", "agree"),
    [
        ([1, np.nan], [1, 2], False),
        ([1, 2], [1, np.inf], False),
        ([9, np.nan], [1, np.nan], False),
        ([1, np.nan], [1, np.nan], True),
        ([1, -np.inf], [1, np.finfo("f").min], True),
    ],
)
def test_the_fuzzer_sees_past_a_value_that_is_not_finite(ours, stock, agree):
    outcomes = (fuzz.Outcome(outputs=[(np.float32(each), 0)]) for each in (ours, stock))
    assert (fuzz.gap_between(*outcomes) <= fuzz.TOLERANCE) == agree
