"""`python -m tools.targets`, and the product on the GPUs and cores that it sets up."""

import json
import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from delegate import DeviceKind, GpuBackend
from delegate.codegen import maths
from delegate.codegen.builder import KernelBuilder
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import literal
from delegate.targets.gpu import GPU
from delegate.targets.target import IntegerProducts, Limits, Target
from tests.compiler.test_compile import ARM, compiled, layers
from tests.ops.cases import build
from tests.ops.test_weighted import conv, int8
from tests.support import ROOT
from tools.targets import arm_cores, goals, gpus, roots, shimmed
from tools.targets.listings import Instruction, Listing
from tools.targets.weighting import executed


def test_a_folder_that_two_runs_need_at_once_is_made_once(monkeypatch, tmp_path):
    monkeypatch.setattr(roots, "FOLDER", tmp_path)
    attempts = []

    def make(path):
        attempts.append(path)
        time.sleep(0.2)
        (path / "inside").mkdir(parents=True)

    with ThreadPoolExecutor() as pool:
        made = list(pool.map(lambda _: roots.made("root", make), range(2)))
    assert made == [tmp_path / "root"] * 2
    assert len(attempts) == 1


def nested_loops():
    """3 turns of 50 turns of 20 multiply-adds, and then 7 turns of one."""
    k = KernelBuilder(Target(Limits(), GPU))
    total = k.variable(literal(1, FLOAT32))
    with k.loop(3), k.loop(50):
        for _ in range(20):
            k.assign(total, maths.multiply_add(total, total, total))
    with k.loop(7):
        k.assign(total, maths.multiply_add(total, total, total))
    return k.finish()


@pytest.mark.parametrize(
    ("length", "jumps", "products"),
    [
        (22, [(0, 21), (1, 21), (21, 22)], 0),
        (28, [(0, 21), (1, 21)], 0),
        (48, [(0, 41), (1, 41)], 1),
        (67, [(0, 20), (20, 40), (40, 60)], 0),
    ],
    ids=["as written", "one unrolled", "one doubled", "the outer one unrolled"],
)
def test_every_loop_is_weighted_however_it_was_unrolled(length, jumps, products):
    code = [Instruction("alu", multiply_adds=products)] * length
    if jumps[0][0] + 1 == jumps[1][0]:
        code[0] = Instruction("free")
    count = executed(nested_loops(), Listing(0, False, code, jumps))["alu"]
    assert count == 3007


def test_a_loop_that_the_kernel_lacks_is_an_error():
    jumps = [(at, at + 1) for at in range(9)]
    with pytest.raises(RuntimeError, match="not the kernel's"):
        executed(nested_loops(), Listing(0, False, [Instruction("alu")] * 9, jumps))


def test_a_figure_is_held_only_to_its_own_goal():
    row = {"target": "g610-vulkan", "model": "m", "type": "float", "bound": 0.79, "products": 9}
    assert list(goals.misses(row)) == ["g610-vulkan, m: bound is 0.79, and the goal 0.8"]
    assert len(list(goals.misses(row | {"type": "8-bit", "spills": 1}))) == 2
    assert not list(goals.misses(row | {"bound": 0.8}))


@pytest.mark.targets
def test_auto_sees_through_a_gpu_that_computes_nothing(tmp_path):
    """A shim has the real drivers and compilers, and drops every job: it is fast and wrong."""
    command, environment = gpus.REMBRANDT.python()
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    python.chmod(0o755)
    code = f"""if True:
        import json, sys
        from tests.runtime.test_placement import check, create, heavy_model
        sys.executable = {str(python)!r}
        first = create("auto").report.backend.name
        report = check(heavy_model(), "auto")
        loaded = "libEGL" in open("/proc/self/maps").read()
        print(json.dumps([first, report.backend.name, loaded, str(report)]))
    """
    for is_cached in (False, True):
        output = roots.output_of(python, "-c", code, cwd=ROOT, env=environment)
        first, chosen, loaded, report = json.loads(output)
        assert (first, chosen, loaded) == ("OPENGL", "CPU", not is_cached), report
        assert "far from the CPU's answer" in report and "reaches the same GPU" in report


@pytest.mark.targets
@pytest.mark.parametrize("chosen", [GpuBackend.VULKAN, GpuBackend.OPENGL])
def test_the_product_starts_on_a_shimmed_gpu(chosen):
    with shimmed.started(gpus.REMBRANDT, chosen.name.lower()) as gpu:
        info, target = gpu.opened
    assert (info.backend, info.kind) == (chosen, DeviceKind.INTEGRATED_GPU)
    assert "rembrandt" in info.name.lower() and not info.is_software and not info.is_slow
    limits, by_vulkan = target.limits, chosen is GpuBackend.VULKAN
    assert target.schedule.name == "amd" and limits.bindings >= 16 and limits.buffer_bytes > 2**27
    assert limits.loop_iterations is None and target.schedule.truncates_halves
    assert (limits.integer_products is IntegerProducts.SDOT) == by_vulkan
    assert (limits.half_arithmetic, limits.subgroup) == (by_vulkan, 32 * by_vulkan)


@pytest.mark.targets
def test_the_check_fails_on_a_miss(tmp_path):
    cases = {
        "deep": int8("CONV_2D", (1, 28, 28, 256), (128, 1, 1, 256)),
        "shallow": conv((1, 28, 28, 1), (4, 1, 1, 1)),  # it has little but its loads and stores
    }
    for name, layer in cases.items():
        (tmp_path / f"{name}.tflite").write_bytes(build([layer])[0].build())
    command = [sys.executable, "-m", "tools.targets", "--target=amd-vulkan", "--no-fp16", "--check"]
    done = subprocess.run([*command, "--json", tmp_path], cwd=ROOT, capture_output=True)
    result = json.loads(done.stdout)
    assert 0.25 < result["rows"][0]["products"] < 0.6
    assert done.returncode == 1 and ["shallow" in each for each in result["missed"]] == [True]


@pytest.mark.targets
@pytest.mark.parametrize(
    ("core", "products", "halves"),
    [("a72", "SMULL", False), ("a76", "SDOT", True), ("a710", "I8MM", True)],
)
def test_the_kernels_on_an_arm_core(core, products, halves):
    tests = [
        "tests/ops/test_weighted.py",
        "tests/ops/test_dynamic_range.py",
        "tests/ops/test_sub_byte.py",
        "tests/ops/test_sparse.py",
        "tests/lowering/test_half_sums.py",
    ]
    code = f"""if True:
        import sys
        sys.path.append({str(Path(pytest.__file__).parents[1])!r})
        import pytest
        from delegate import get_backend
        limits = get_backend("cpu").all_devices()[0].target.limits
        assert (limits.integer_products.name, limits.half_arithmetic) == {products, halves}
        chosen = "--backends=cpu", "-k", "not numpy and not avx2 and not sse2"
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *chosen, *{tests}]))
    """
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = *arm_cores.CORES[core].python(), "-c", code
    assert " passed" in roots.output_of(*command, cwd=ROOT, env=environment)


@pytest.mark.targets
def test_an_executable_that_is_compiled_here_runs_on_an_arm_core(tmp_path):
    (tmp_path / "executable").write_bytes(compiled(layers()[0], ARM))
    code = f"""if True:
        import sys
        sys.path.append({str(Path(pytest.__file__).parents[1])!r})
        from delegate import get_backend
        from delegate.codegen.native import toolchain
        from tests.compiler.test_compile import assert_answers
        toolchain.compile_module = None  # the board has nothing left to compile
        content = open({str(tmp_path / "executable")!r}, "rb").read()
        assert_answers(content, get_backend("cpu").all_devices()[0])
    """
    roots.output_of(*arm_cores.CORES["a76"].python(), "-c", code, cwd=ROOT)
