"""Models of many inputs, subgraphs and layers."""

import re

from delegate import progress
from delegate.cli import output
from delegate.modelbuilder import ModelBuilder
from tests.support import convolve, deep_model, unsupported


def sprawling():
    """30 inputs and partitions, and 20 small subgraphs with a node left in each."""
    model = ModelBuilder()
    x = model.input((1, 2, 2, 4))
    for _ in range(29):
        x = unsupported(model, convolve(model, model.op("ADD", x, model.input(x.shape)), size=1))
    model.output(convolve(model, x))
    for _ in range(20):
        body = model.subgraph()
        body.output(unsupported(body, convolve(body, body.input((1, 2, 2, 4)))))
    return model


def test_inspect_sums_up_long_lists(command, save):
    text = command("inspect", save(sprawling()))
    assert len(text.splitlines()) < 25
    assert "input: tensor0 and 29 more, float32 [1, 2, 2, 4]" in text
    assert "22 more partitions: 43 nodes" in text and "and 21 more): its fused" in text
    assert "and 12 more: 20 of 40 nodes delegated" in text and "CONV_2D (20 in all)" in text
    whole = command("inspect", "model.tflite", "--all")
    assert [whole.count(each) for each in ("input: ", "partition ", "subgraph ")] == [30, 50, 21]


def test_a_long_profile_is_summed_up_by_op(command, save):
    arguments = "inspect", save(deep_model(20)), "--profile"
    assert re.search(r"100.0% +20 x CONV_2D", text := command(*arguments))
    assert (text.count("GFLOPS"), command(*arguments, "--all").count("GFLOPS")) == (8, 20)


def test_a_long_compile_says_how_far_along_it_is(command, save, backend, monkeypatch):
    arguments = "inspect", save(deep_model(3)), "--backend", backend, "-o", "cache_allowed=no"
    monkeypatch.setattr(output, "LOG_SECONDS", 0)
    monkeypatch.setattr(progress, "INTERVAL_SECONDS", 0)
    lines = re.findall(r"^after \d+ s: (.*)", command(*arguments), re.MULTILINE)
    assert lines[:3] == [f"generating layer {number} of 3" for number in (1, 2, 3)]
    assert any(re.fullmatch(r"(compiling|warming up) \w+ 1 of \d", line) for line in lines)
