import pytest
from click.testing import CliRunner

from delegate.cli import main
from delegate.modelbuilder import ModelBuilder
from delegate.ops.weighted import Operands
from tests.support import small_model, unsupported


def smoke(*arguments):
    return CliRunner().invoke(main, ["smoke", "--backend", "cpu", *map(str, arguments)])


def test_smoke_with_the_built_in_model():
    result = smoke()
    assert result.exit_code == 0, result.output
    for text in ("backend: CPU", "device: ", "43 of 43 nodes", "difference: ", " ms without"):
        assert text in result.output


def test_smoke_notices_a_wrong_answer(monkeypatch):
    right = Operands.write
    monkeypatch.setattr(Operands, "write", lambda *a: right(*a[:-1], a[-1] * 1.01))
    result = smoke()
    assert result.exit_code == 1 and "the answer differs" in result.output


def test_smoke_reports_each_model(tmp_path):
    left = ModelBuilder()
    left.output(unsupported(left, left.input((1, 2, 2, 3))))
    contents = {"junk": b"not a model", "left": left.build(), "good": small_model().build()}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    result = smoke(*(tmp_path / name for name in contents))
    verdicts = [line for line in result.output.splitlines() if line.startswith("result: ")]
    assert result.exit_code == 1
    assert "did not run" in verdicts[0]
    assert verdicts[1:] == ["result: FAILED, no node was delegated", "result: ok"]


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--backend", "metal"], "choose from"), (["gone"], "not exist")]
)
def test_bad_arguments(arguments, message):
    result = smoke(*arguments)
    assert result.exit_code == 2 and message in result.output
