from xml.etree import ElementTree

import pytest

from delegate.cli.smoke_child import check
from delegate.kernels.operands import Operands
from delegate.modelbuilder import ModelBuilder
from tests.support import small_model, unsupported


def test_the_built_in_model(command):
    (row,) = command("smoke", "--backend", "cpu", "--json")["rows"]
    assert (row["status"], row["delegated"], row["nodes"]) == ("ok", 43, 43)
    assert row["difference"] < 1e-4 and row["milliseconds"] > 0 and row["stock_milliseconds"] > 0


def test_a_wrong_answer_fails(wrong_depthwise):
    row = check("cpu", "")
    assert row.status == "failed" and "DEPTHWISE_CONV_2D" in row.problem


def test_an_error_of_one_percent_fails(monkeypatch):
    right = Operands.write
    monkeypatch.setattr(Operands, "write", lambda *a: right(*a[:-1], a[-1] * 1.01))
    row = check("cpu", "")
    assert row.status == "failed" and "node 0 (CONV_2D)" in row.problem


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--backend", "metal"], "choose from"), (["gone"], "No such file")]
)
def test_bad_arguments(command, arguments, message):
    assert message in command("smoke", *arguments, code=2)


def test_each_model_has_a_row_and_a_test_case(command, save):
    left = ModelBuilder()
    left.output(unsupported(left, left.input((1, 2, 2, 3))))
    paths = save(b"not a model", "junk"), save(left, "left"), save(small_model(), '<a "b">')
    output = command("smoke", *paths, "--backend", "cpu", "--junit", "out/smoke.xml", code=2)
    assert "not a TFLite model" in output and "no node was delegated" in output
    suite = ElementTree.parse("out/smoke.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("3", "2")
    assert suite[2].get("name") == str(paths[2]) and suite[2].find("failure") is None


def test_a_missing_backend_fails_only_if_required(command, save, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", "/nonexistent")
    path = save(small_model())
    rows = command("smoke", path, "--json")["rows"]
    assert {row["backend"]: row["status"] for row in rows}["OPENCL"] == "skipped"
    output = command("smoke", path, "--backend", "cpu", "--require", "cl", code=3)
    assert "OPENCL is not available: no OpenCL driver" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("driver", "problem"),
    [("import os; os.abort()", "it crashed (Abort"), ("import time; time.sleep(999)", "no answer")],
)
def test_a_driver_that_crashes_or_hangs_fails_one_row(command, save, monkeypatch, driver, problem):
    monkeypatch.setenv("PYTHONPATH", str(save(driver.encode(), "pyopencl.py").parent), prepend=":")
    flags = "--backend", "opencl", "--backend", "cpu", "--timeout", 15, "--json"
    broken, sound = command("smoke", save(small_model()), *flags, code=1)["rows"]
    assert problem in broken["problem"] and sound["status"] == "ok"
