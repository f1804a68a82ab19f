"""The package's layers, which `make lint` checks."""

import ast
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

from delegate.ops import REGISTRY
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
        ("ops/linear/dense.py", "def f(): import delegate.backends.base", "ops is not allowed"),
        ("lowering/plan.py", "from delegate import Options", "lowering is not allowed"),
        ("ops/linear/dense.py", "import delegate.codegen.render.glsl", "ops is not allowed"),
        ("kernels/sort.py", "def f(): import delegate.ops.base", "kernels is not allowed"),
        ("compiler/emit.py", "import delegate.backends.base", "compiler is not allowed"),
        ("executable/format.py", "import delegate.lowering.plan", "executable is not allowed"),
        ("targets/cpu.py", "import delegate.codegen.kernel", "targets is not allowed"),
        ("backends/cpu/host.py", "import delegate.backends.opengl.egl", "cpu is not allowed"),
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


def nodes_by_file(folder):
    root = ROOT / "delegate" / folder
    return {
        path.relative_to(root).as_posix(): list(ast.walk(ast.parse(path.read_bytes())))
        for path in root.rglob("*.py")
    }


def test_no_kernel_names_an_op_or_asks_a_node_for_its_op():
    files = nodes_by_file("kernels")
    naming = [
        f"{name}:{node.lineno}"
        for name, nodes in files.items()
        for node in nodes
        if (isinstance(node, ast.Constant) and node.value in REGISTRY)
        or (isinstance(node, ast.Attribute) and node.attr == "op")
    ]
    assert "gemm/tiled.py" in files and not naming


def test_every_file_of_ops_but_the_framework_defines_an_op():
    def registers(node):
        called = ast.unparse(node.func) if isinstance(node, ast.Call) else None
        return called in ("register", "add_op", "FUSED.update")

    files = nodes_by_file("ops")
    others = {Path(name).name for name, nodes in files.items() if not any(map(registers, nodes))}
    assert others == {"__init__.py", "base.py", "combiners.py", "dispatch.py", "registry.py"}
