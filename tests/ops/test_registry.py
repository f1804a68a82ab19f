"""Rare families of ops are imported only when a model has one."""

import json
import os
import zipfile

from delegate.ops.registry import ON_DEMAND
from tests.support import ROOT, run_python

SCRIPT = """
    import importlib, json, pkgutil, sys
    from delegate import ops
    listed, at_first = sorted(ops.REGISTRY), sorted(ops.REGISTRY.data)
    loaded = [name for name in sys.modules if name.startswith("delegate.")]
    for module in pkgutil.walk_packages(ops.__path__, "delegate.ops."):
        importlib.import_module(module.name)
    homes = {name: type(op).__module__ for name, op in ops.REGISTRY.data.items()}
    print(json.dumps([listed, at_first, loaded, homes]))
"""


def test_it_lists_every_op_without_importing_the_rare_ones():
    listed, at_first, loaded, homes = json.loads(run_python(SCRIPT).stdout)
    assert listed == sorted(homes)
    rare = {f"delegate.ops.{family}" for family in ON_DEMAND}
    assert {homes[name] for name in {*homes} - {*at_first}} == rare
    assert not {*loaded} & {*rare, "delegate.kernels.attention", "delegate.kernels.fft"}


def test_looking_up_a_rare_op_imports_only_its_family():
    script = """
        import sys
        from delegate.ops.registry import ON_DEMAND
        from delegate.ops import REGISTRY
        assert "NO_SUCH_OP" not in REGISTRY and REGISTRY["IMAG"].signature.types == ("complex64",)
        print(*(family for family in ON_DEMAND if f"delegate.ops.{family}" in sys.modules))
    """
    assert run_python(script).stdout.split() == ["spectral"]


def test_a_zipped_package_still_has_its_rare_ops(tmp_path):
    archive = tmp_path / "package.zip"
    with zipfile.ZipFile(archive, "w") as file:
        for path in (ROOT / "delegate").rglob("*.py"):
            file.write(path, path.relative_to(ROOT))
    script = f"""
        import sys
        sys.path.insert(0, {os.fspath(archive)!r})
        from delegate import ops
        print("package.zip" in ops.__file__, "SVDF" in ops.REGISTRY)
    """
    assert run_python(script).stdout.split() == ["True", "True"]
