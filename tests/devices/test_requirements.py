"""`pip install ".[all]"` asks each platform only for packages that have a wheel there."""

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT

tomllib = pytest.importorskip("tomllib")

WITHOUT_WHEELS = {
    ("linux", "aarch64"): {"adbutils", "moderngl"},
    ("darwin", "arm64"): {"adbutils", "cuda-bindings"},
    ("win32", "ARM64"): {"adbutils", "moderngl", "pyopencl", "soxr"},
}


def names(lines, extras, environment):
    for each in map(Requirement, lines):
        if each.name == "delegate":
            yield from names([x for name in each.extras for x in extras[name]], extras, environment)
        elif not each.marker or each.marker.evaluate(environment):
            yield each.name


@pytest.mark.parametrize("platform", WITHOUT_WHEELS, ids="-".join)
def test_on_arm64(platform):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines, extras = [*project["dependencies"], "delegate[all]"], project["optional-dependencies"]
    keys = "sys_platform", "platform_machine", "python_version"
    asked = set(names(lines, extras, dict(zip(keys, (*platform, "3.13"), strict=True))))
    assert {"ai-edge-litert", "llvmlite", "soundfile", "wgpu"} <= asked
    assert not asked & WITHOUT_WHEELS[platform]
