"""Free shapes and signatures."""

import numpy as np
import pytest

from delegate.cli.smoke_child import check
from delegate.compiler.emit import Emitter
from delegate.modelbuilder import ModelBuilder
from tests.support import convolve, create, load, noise, small_model

QUICK = {"bench": ("--min_secs=0", "--warmup_min_secs=0"), "warm": ("--no-tune", "--threads", 1)}


def framing():
    """Its input is [-1, -1], and it runs only on whole frames of four."""
    model = ModelBuilder()
    frames = model.op("RESHAPE", model.input((1, 1), has_unknown_size=True), [-1, 4], shape=(1, 4))
    model.output(model.op("FULLY_CONNECTED", frames, noise(3, 4), noise(3)))
    model.names[model.inputs[0]] = "x:0"
    return model


def two_signatures():
    """Only the second has a depthwise convolution."""
    model = small_model()
    second = model.subgraph()
    x = convolve(second, second.input((1, 6, 6, 2)))
    second.output(second.op("DEPTHWISE_CONV_2D", x, noise(1, 3, 3, 4), noise(4)))
    model.signature, second.signature = "prefill", "decode"
    return model


@pytest.mark.parametrize("name", ["inspect", "verify", "bench", "warm"])
def test_a_free_input_needs_a_shape_and_takes_one(command, save, name):
    arguments = name, save(framing()), *QUICK.get(name, ())
    assert "needs a shape; give --shape x:0=N,N" in command(*arguments, code=2)
    assert "does not run on the shapes [[1, 7]]" in command(*arguments, "--shape=1,7", code=2)
    command(*arguments, "--shape=1,8")


@pytest.mark.slow
def test_smoke_takes_a_shape(command, save):
    arguments = "smoke", save(framing()), "--backend", "cpu"
    output = command(*arguments, code=2)
    assert "needs a shape" in output and "fail" not in output.lower()
    assert command(*arguments, "--shape", "1,8", "--json")["rows"][0]["status"] == "ok"


@pytest.mark.parametrize("flag", ["2,8", "2x8", "x:0=2,8", " x:0 = [2, 8]", "(2, 8)", "2 8"])
def test_ways_to_type_a_shape(command, save, flag):
    assert "float32 [4, 3]" in command("inspect", save(framing()), "--shape", flag)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--shape=1,-1"], "positive sizes"),
        (["--shape=0,4"], "positive sizes"),
        (["--shape=99999,99999"], "positive sizes"),
        (["--shape=8"], "takes 2 sizes"),
        (["--shape=y=1,8"], "no input 'y'; it has ['x:0']"),
        (["--shape=1,8", "--shape=1,4"], "do not pair up"),
        (["--signature=decode"], "no signature 'decode'"),
    ],
)
def test_a_bad_shape_or_signature(command, save, flags, cause):
    assert cause in command("verify", save(framing()), *flags, code=2)


def test_a_free_input_that_runs_at_size_one_gets_a_warning(command, save):
    model = ModelBuilder()
    model.output(model.op("NEG", model.input((1, 1), has_unknown_size=True)))
    assert "each free axis has size 1" in command("verify", save(model))


def test_a_size_that_only_the_stock_kernels_refuse_is_not_timed(command, save):
    model = ModelBuilder()
    rows = model.op("RESHAPE", model.input((1, 1), has_unknown_size=True), [1, 1, -1, 1])
    model.output(
        model.op("CONV_2D", rows, noise(2, 1, 5, 1), noise(2), padding="VALID", shape=(1, 1, 1, 2))
    )
    output = command("bench", save(model), "--backend", "cpu", *QUICK["bench"], code=2)
    assert "needs a shape" in output and "needs a shape" in command("inspect", "model.tflite")


def test_every_signature_is_verified_unless_one_is_named(command, save, wrong_depthwise):
    path = save(two_signatures())
    assert "in signature decode, node 1 (DEPTHWISE" in command("verify", path, code=1)
    assert "result: ok" in command("verify", path, "--signature", "prefill")
    assert [check("cpu", str(path), key).status for key in ("prefill", "decode")] == [
        "ok",
        "failed",
    ]


def test_each_signature_has_its_profile(command, save):
    _, first, second = command("inspect", save(two_signatures()), "--profile").split("profile of ")
    assert first.startswith("prefill") and "CONV_2D" in first and "DEPTHWISE" not in first
    assert second.startswith("decode") and "DEPTHWISE" in second


def test_a_signature_is_shaped_run_and_timed(command, save):
    flags = save(two_signatures()), "--signature", "decode", "--shape", "input0=2,7,7,2", "--json"
    np.savez("x.npz", input0=noise(2, 7, 7, 2))
    (output,) = command("run", *flags, "x.npz")["outputs"]
    assert (output["name"], output["shape"]) == ("output0", [2, 7, 7, 4])
    report = command("bench", *flags, "--backend", "cpu", *QUICK["bench"])["report"]
    assert [bool(x["partitions"][0]["launches"]) for x in report["subgraphs"]] == [False, True]
    ranking = command("bench", *flags, "--backend", "cpu", "--compare")["ranking"]
    assert {row["backend"] for row in ranking if row["milliseconds"]} == {None, "CPU"}


def test_warm_prepares_every_signature(command, save, tmp_path, monkeypatch):
    command("warm", save(two_signatures()), "--cache-dir", "baked", *QUICK["warm"])
    monkeypatch.setattr(Emitter, "emit", lambda *_: pytest.fail("it compiled"))
    gpu = create("cpu", serialization_dir=tmp_path / "baked")
    load(two_signatures(), gpu).get_signature_runner("decode")(input0=noise(1, 6, 6, 2))
    assert all(part.launches for part in gpu.report.partitions)
