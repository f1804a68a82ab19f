"""The compiled CPU backend's threads, and code for processors that this one is not."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from delegate import GpuBackend
from delegate.backends.cpu import device, pool
from delegate.backends.cpu.host import processor_from
from delegate.codegen.native import runtime_library, sharing
from delegate.codegen.native.toolchain import machine_for
from delegate.codegen.render.llvm import render_module
from delegate.compiler.compile import lower
from delegate.measuring.partitions import read_partitions
from delegate.modelbuilder import ModelBuilder
from delegate.modelbuilder.mobilenet import build_mobilenet
from delegate.targets.cpu import cpu_target, processor_at
from delegate.targets.target import Processor
from tests.ops.cases import build, case, w, x
from tests.runtime.test_autotuning import LAYERS
from tests.support import assert_same, check, convolve, create, infer, load, noise_for, run_python

CPU = GpuBackend.CPU


def source_for(processor, cases):
    """The LLVM IR that the cases have on a processor."""
    (partition,), target = read_partitions(build(cases)[0].build()), cpu_target(processor)
    kernels = [launch.kernel for launch in lower(partition.graph, target).launches]
    return render_module(kernels, processor.is_arm)[0]


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_any_number_of_threads_gives_one_answer_every_time(monkeypatch, threads):
    for module in (device, pool):
        monkeypatch.setattr(module, "core_count", lambda: threads)
    model = build_mobilenet()
    alone, together = (load(model, create(CPU, num_threads=n)) for n in (1, threads))
    inputs = [noise_for(alone, seed) for seed in range(2)]
    wanted = [infer(alone, each) for each in inputs]
    for call in range(40):
        assert_same(infer(together, inputs[call % 2]), wanted[call % 2])


@pytest.mark.parametrize(
    ("core", "hwcap", "hwcap2", "products"),
    [
        ("cortex-a72", 0x887, 0, []),
        ("cortex-a76", 0x10119FFF, 0, ["sdot"]),
        ("cortex-a710", 0xEFBFFFFF, 0x6181, ["smmla"]),
        ("cortex-a710", 0x10119FFF, 0, ["sdot"]),  # beside little cores that have no i8mm
    ],
)
def test_an_arm_core_gets_the_products_that_linux_reports(core, hwcap, hwcap2, products):
    """LLVM finds no dot product by itself. The emulated device's tests read a real kernel's."""
    auxiliary_vector = {16: hwcap, 26: hwcap2}
    arm = processor_from("aarch64-unknown-linux-gnu", core, {"neon": True}, auxiliary_vector.get)
    code = machine_for(arm).emit_assembly(llvm.parse_assembly(source_for(arm, LAYERS)))
    assert [each for each in ("sdot", "smmla") if each in code] == products and "fmla" in code


# An incomplete model of a core aborts LLVM at an instruction with two results. On Arm these layers
# have both kinds: a load of two vectors, and a load that steps its address.
TWO_RESULTS = [
    case("FULLY_CONNECTED", x(1, 32), w(8, 32), w(8)),
    case("DEPTHWISE_CONV_2D", x(1, 5, 5, 3), w(1, 3, 3, 6), w(6)),
]
EVERY_CORE = """
    import sys
    from delegate.codegen.native.toolchain import compile_module
    from delegate.targets.target import Processor
    for name in {names}:
        print(name, file=sys.stderr, flush=True)
        assert compile_module(Processor({triple!r}, name, {features!r}), open({path!r}).read())
"""


@pytest.mark.parametrize(
    ("architecture", "features", "layers"),
    [
        ("aarch64", "+neon", TWO_RESULTS),
        ("x86_64", "+64bit,+sse2", TWO_RESULTS),
        pytest.param("aarch64", "+neon,+dotprod,+i8mm", LAYERS[1::2], marks=pytest.mark.slow),
    ],
    ids=["arm64", "x86-64", "arm64 with dot products"],
)
def test_kernels_compile_for_every_core_that_llvm_knows(tmp_path, architecture, features, layers):
    """The names that it can detect are among these, so a new LLVM's are tested too."""
    triple, path = f"{architecture}-unknown-linux-gnu", tmp_path / "kernels.ll"
    listed = run_python(f"""
        import llvmlite.binding as llvm
        llvm.initialize_all_targets()
        llvm.Target.from_triple({triple!r}).create_target_machine("help")
    """)
    names = sorted(set(re.findall(r"Select the (\S+) processor", listed.stderr)))
    assert {"oryon-1", "znver4"} & set(names)
    path.write_text(source_for(Processor(triple, "generic", features), layers))
    run_python(EVERY_CORE.format(names=names, triple=triple, features=features, path=str(path)))


def test_code_stays_near_its_constants_and_imports_beside_large_arrays():
    """Each gap holds one page, so sections that are mapped one by one land gigabytes apart."""
    run_python("""
        import mmap
        from tests.support import check, small_model
        from delegate.modelbuilder import ModelBuilder
        check(small_model(), "cpu")
        fillers = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(5000)]
        gaps, arrays = [], []
        for _ in range(40):
            gaps.append(mmap.mmap(-1, mmap.PAGESIZE))
            arrays.append(mmap.mmap(-1, (3 << 30) + mmap.PAGESIZE, mmap.MAP_PRIVATE, prot=0))
        gaps.clear()
        model = ModelBuilder()
        model.output(model.op("SIN", model.op("TANH", model.input((9,)))))
        check(model, "cpu")
    """)


@pytest.mark.parametrize("threads", [1, 2])
def test_denormals_are_flushed_in_kernels_and_nowhere_else(threads):
    """Interpreter.invoke() flushes them itself, and a signature runner does not."""
    model, x = ModelBuilder(), np.full(100_000, 1e-30, np.float32)
    model.output(model.op("MUL", model.input(x.shape), 1e-10))
    model.signature = "main"
    runner = load(model, create(CPU, num_threads=threads)).get_signature_runner()
    (got,) = runner(input0=x).values()
    assert not got.view(np.int32).any() and (x * np.float32(1e-10)).all()


def test_kernels_in_several_objects_share_their_helpers(monkeypatch):
    """Each size is a kernel of its own, and a cosine calls a helper for large angles."""
    monkeypatch.setattr("delegate.compiler.object_files.MODULE_CHARACTERS", 1)
    model = ModelBuilder()
    for size in range(21, 24):
        model.output(model.op("COS", model.op("MUL", model.input((size,)), 1e6)))
    assert check(model, "cpu").partitions[0].launches == 3


@pytest.mark.parametrize(("level", "clock"), [("sse2", "rdtsc"), ("neon", "CNTVCT_EL0")])
def test_the_scheduler_reads_a_real_clock(level, clock):
    processor = processor_at(level)
    module = llvm.parse_assembly(runtime_library.core_source(processor.architecture))
    assert clock in machine_for(processor).emit_assembly(module)


def test_a_brief_job_has_one_answer_alone_and_shared():
    """It is run both ways in its first calls, to see which is faster."""
    model = ModelBuilder()
    model.output(convolve(model, model.input((1, 24, 24, 8))))
    subject, stock = load(model, create(CPU, num_threads=2)), load(model)
    for call in range(3 * sharing.TRIAL):
        assert_same(*(infer(each, noise_for(stock, call)) for each in (subject, stock)))


def test_threads_share_the_copy_of_a_large_cache():
    model, size = ModelBuilder(), runtime_library.SHARED_COPY_BYTES // 4 + 1001
    cache, row = model.input((size,)), model.input((8,))
    model.output(model.op("DYNAMIC_UPDATE_SLICE", cache, row, [size // 2]))
    model.output(model.op("TANH", model.input((size,))))  # a step that gives the call its threads
    subject, stock = load(model, create(CPU, num_threads=2)), load(model)
    for call in range(3):
        assert_same(*(infer(each, noise_for(stock, call)) for each in (subject, stock)))
