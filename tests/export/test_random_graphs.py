"""Random graphs in exported libraries."""

import numpy as np
import pytest
from hypothesis import given

from delegate.measuring.interpreters import stock_module
from delegate.measuring.structure import outline
from tests.compiler import test_random_shapes
from tests.compiler.test_random_graphs import assert_close, graphs, seeded
from tests.conftest import devices_of
from tests.export.calls import ask
from tests.support import infer, load, noise, noise_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("library")]


def test_one_library_gives_the_stock_answer_for_each(command, save, request, tmp_path):
    contents = []
    seeded(request)(given(graphs())(lambda model: contents.append(model.build())))()
    paths = [save(content, f"{number}.tflite") for number, content in enumerate(contents)]
    command("export", *paths, "--target", "linux-x86_64", "--output", "lib.so", "--backend=cpu")
    gpu = stock_module().load_delegate(str(tmp_path / "lib.so"), {"num_threads": 2})
    for content in contents:
        inputs = noise_for(stock := load(content))
        assert_close(infer(load(content, gpu), inputs), infer(stock, inputs))
        assert {node.op for node in outline(content, gpu)[0]} <= {"DELEGATE", "CONV_2D"}


@pytest.mark.parametrize("api", ["opencl", "opengl"])
def test_a_right_gpu_passes_its_check_on_each(command, save, request, tmp_path, api):
    devices_of(request, api)
    contents = []
    seeded(request, share=4)(given(graphs())(lambda model: contents.append(model.build())))()
    paths = [save(content, f"{number}.tflite") for number, content in enumerate(contents)]
    command("export", *paths, "--target", "linux-x86_64", "--output", "lib.so", "--backend", api)
    gpu = stock_module().load_delegate(str(tmp_path / "lib.so"), {"backend": api})
    for content in contents:
        inputs = noise_for(stock := load(content))
        assert_close(infer(load(content, gpu), inputs), infer(stock, inputs))


def test_a_range_has_no_holes_between_its_samples(command, save, request, tmp_path):
    found = []
    seeded(request, share=4)(given(test_random_shapes.graphs())(lambda x: found.append(x)))()
    for number, model in enumerate(found):
        channels, path = model.inputs[0].shape[3], tmp_path / f"lib{number}.so"
        flags = "--target", "linux-x86_64", "--backend=cpu", "--shape", f"1-3,1-30,1-30,{channels}"
        command("export", save(model), *flags, "--output", path)
        stock, subject = load(model), load(model, stock_module().load_delegate(str(path)))
        for shape in np.random.default_rng(number).integers(1, (4, 31, 31), (60, 3)).tolist():
            inputs = [noise(*shape, channels)]
            assert_close(ask(subject, inputs), ask(stock, inputs))
