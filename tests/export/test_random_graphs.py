"""Random graphs, all in one library."""

import pytest
from hypothesis import given

from delegate.measuring.interpreters import stock_module
from delegate.measuring.structure import outline
from tests.compiler.test_random_graphs import assert_close, graphs, seeded
from tests.support import infer, load, noise_for


@pytest.mark.slow
@pytest.mark.usefixtures("library")
def test_one_library_gives_the_stock_answer_for_each(command, save, request, tmp_path):
    contents = []
    seeded(request)(given(graphs())(lambda model: contents.append(model.build())))()
    paths = [save(content, f"{number}.tflite") for number, content in enumerate(contents)]
    command("export", *paths, "--target", "linux-x86_64", "--output", "lib.so")
    gpu = stock_module().load_delegate(str(tmp_path / "lib.so"), {"num_threads": 2})
    for content in contents:
        inputs = noise_for(stock := load(content))
        assert_close(infer(load(content, gpu), inputs), infer(stock, inputs))
        assert {node.op for node in outline(content, gpu)[0]} <= {"DELEGATE", "CONV_2D"}
