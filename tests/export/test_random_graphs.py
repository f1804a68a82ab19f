"""Random graphs, all in one library."""

import pytest
from hypothesis import given

from tests.compiler.test_random_graphs import assert_close, graphs, seeded
from tests.export.c_api import CApi, Interpreter
from tests.support import infer, load, noise_for


@pytest.mark.slow
@pytest.mark.usefixtures("library")
def test_one_library_gives_the_stock_answer_for_each(command, save, request, tmp_path):
    contents = []
    seeded(request)(given(graphs())(lambda model: contents.append(model.build())))()
    paths = [save(content, f"{number}.tflite") for number, content in enumerate(contents)]
    command("export", *paths, "--target", "linux-x86_64", "--output", "lib.so", "--standalone")
    for content in contents:
        inputs = noise_for(stock := load(content))
        with Interpreter(CApi(tmp_path / "lib.so"), content, threads=2) as subject:
            assert_close(subject.ask(inputs), infer(stock, inputs))
