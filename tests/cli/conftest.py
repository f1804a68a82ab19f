import json

import numpy as np
import pytest
from click.testing import CliRunner

from delegate.cli import main
from delegate.kernels.operands import Operands
from delegate.modelbuilder import ModelBuilder


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `delegate` in an empty folder, and checks its exit code. Gives text, or JSON's data."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DELEGATE_BACKEND", "cpu")
    # Otherwise a slow machine would add lines of progress.
    monkeypatch.setattr("delegate.cli.output.LOG_SECONDS", float("inf"))

    def run(*arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        assert "\x1b" not in result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run


@pytest.fixture
def save(tmp_path):
    def write(content, name="model.tflite"):
        path = tmp_path / name
        path.write_bytes(content.build() if isinstance(content, ModelBuilder) else content)
        return path

    return write


@pytest.fixture
def seen(command, save):
    """What an `echo` model is given."""

    def run(model, *arguments):
        command("run", save(model), "--input", *arguments, "--output", "out.npz")
        (value,) = np.load("out.npz").values()
        return value

    return run


@pytest.fixture
def wrong_depthwise(monkeypatch):
    right = Operands.write

    def write(self, k, position, total):
        is_depthwise = self.weights.rank == 4 and self.weights.shape[0] == 1
        right(self, k, position, total * 2 if is_depthwise else total)

    monkeypatch.setattr(Operands, "write", write)
