"""The package's layers, which `make lint` checks."""

import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

from tests.support import ROOT


def test_no_modules_import_each_other_even_lazily():
    graph = grimp.build_graph("delegate", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(graph.modules) > 100


@pytest.mark.parametrize(
    ("module", "line", "complaint"),
    [
        ("graph/limits.py", "import delegate.errors", None),
        ("graph/limits.py", "import delegate.runtime.cache", "graph is not allowed"),
        ("ops/dense.py", "def f(): import delegate.backends.base", "ops is not allowed"),
        ("lowering/plan.py", "from delegate import Options", "lowering is not allowed"),
        ("ops/dense.py", "import delegate.codegen.render.glsl", "ops is not allowed"),
        ("loose.py", "", "delegate.loose"),
    ],
)
def test_the_linter_fails_on_an_import_that_points_up(tmp_path, module, line, complaint):
    shutil.copytree(ROOT / "delegate", tmp_path / "delegate")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    with (tmp_path / "delegate" / module).open("a") as file:
        print(line, file=file)
    linter = Path(sys.executable).with_name("lint-imports")
    done = subprocess.run([linter, "--no-cache"], cwd=tmp_path, capture_output=True, text=True)
    assert bool(done.returncode) == bool(complaint) and (complaint or "") in done.stdout
