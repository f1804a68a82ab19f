"""What is made of a GPU's name, and of what its driver offers."""

import re
from dataclasses import replace

import numpy as np
import pytest

from delegate import DeviceKind, GpuBackend, get_backend
from delegate.backends.base import describe
from delegate.backends.streams import stream_target
from delegate.modelbuilder import ModelBuilder
from delegate.targets.gpu import family_of, target_of
from delegate.targets.target import GpuApi, IntegerProducts, Limits
from tests.conftest import devices_of
from tests.support import check

EVERYTHING = Limits(integer_products=IntegerProducts.SDOT, half_arithmetic=True, subgroup=128)


@pytest.mark.parametrize(
    ("name", "schedule", "dots", "halves", "subgroup"),
    [
        ("Mali-G610 MC4 (Panfrost)", "mali", True, True, 0),
        ("Mali-G715-Immortalis MC11", "mali", True, True, 0),
        ("Mali-G52 r1", "mali", True, True, 0),
        ("Mali-G72", "mali", False, True, 0),
        ("QUALCOMM Adreno(TM) 750", "adreno", True, True, 0),
        ("QUALCOMM Adreno(TM) 740", "adreno", False, True, 0),
        ("AMD Radeon RX 580 Series (RADV POLARIS10)", "amd", False, False, 32),
        ("AMD Radeon Graphics (RADV RENOIR)", "amd", False, True, 32),
        ("Intel(R) UHD Graphics 620 (KBL GT2)", "intel", False, True, 8),
        ("V3D 7.1.7.0", "v3d", False, False, 0),
        ("AMD Radeon 680M (RADV REMBRANDT)", "amd", True, True, 32),
        ("gfx1035", "amd", True, True, 32),
        ("NVIDIA Tegra Orin (nvgpu)", "nvidia", True, True, 32),
        ("Intel(R) Iris(R) Xe Graphics", "intel", True, True, 8),
        ("llvmpipe (LLVM 15.0.6, 256 bits)", "software-gpu", False, False, 0),
        ("Another Chip", "gpu", False, False, 0),
    ],
)
def test_a_family_takes_only_what_helps_it(name, schedule, dots, halves, subgroup):
    info = describe(GpuBackend.VULKAN, name, "", DeviceKind.INTEGRATED_GPU)
    target = target_of(info, GpuApi(info.backend), EVERYTHING)
    limits = target.limits
    has_dots = limits.integer_products is IntegerProducts.SDOT
    assert (target.schedule.name, has_dots) == (schedule, dots)
    assert (limits.half_arithmetic, limits.subgroup) == (halves, subgroup)
    assert target_of(info, GpuApi(info.backend), Limits()).limits == Limits(
        loop_iterations=limits.loop_iterations
    )


WITH_DOT_PRODUCTS = """
    Turnip Adreno (TM) 750; FD750; Adreno (TM) 830; Qualcomm(R) Adreno(TM) X2-85 GPU
    AMD Radeon Pro VII (RADV VEGA20); AMD Radeon Pro Vega II; AMD Radeon RX 5500 XT (RADV NAVI14)
    AMD Radeon Pro 5600M; AMD Radeon RX 6800 (radeonsi, navi21, ACO); AMD Radeon AI PRO R9700
    AMD Radeon(TM) 780M; gfx906:sramecc+:xnack-; gfx90a; gfx1012; gfx1036; gfx1201
    Intel(R) UHD Graphics (TGL GT1); Intel(R) UHD Graphics 770; Intel(R) Graphics (ADL-N)
    Intel(R) Iris(R) Xe Graphics (RPL-P); Intel(R) Arc(tm) A770 Graphics (DG2)
"""
WITHOUT_DOT_PRODUCTS = """
    Adreno (TM) 540; FD660; Turnip Adreno (TM) 730; Adreno X1-85; Adreno 7c+ Gen 3; Adreno 8c Gen 3
    QUALCOMM Adreno(TM); Radeon RX 570 Series; AMD Radeon R7 Graphics (radeonsi, carrizo, ACO)
    AMD Radeon(TM) Vega 8 Graphics; AMD Radeon RX Vega (RADV VEGA10); AMD RAVEN2 (LLVM 15.0.6)
    AMD Radeon RX 5700 XT; AMD BC-250 (RADV GFX1013); gfx803; gfx900:xnack-; gfx90c; gfx1010
    Intel(R) HD Graphics 530 (SKL GT2); Intel(R) UHD Graphics P630; Intel(R) Iris(TM) Graphics 550
    Intel(R) Iris(R) Plus Graphics; Intel(R) UHD Graphics (CML GT2); Intel(R) UHD Graphics (JSL)
"""


@pytest.mark.parametrize(
    ("names", "has"),
    [(WITH_DOT_PRODUCTS, True), (WITHOUT_DOT_PRODUCTS, False)],
    ids=["has", "lacks"],
)
def test_which_generations_have_a_signed_dot_product(names, has):
    families = {name: family_of(name) for name in re.split(r"[;\n] +", names.strip())}
    assert all(each.schedule.name != "gpu" for each in families.values())
    assert not [name for name, family in families.items() if family.dot_products != has]


@pytest.mark.parametrize(("architecture", "has"), [("gfx90c:xnack-", False), ("gfx1036", True)])
def test_rocm_goes_by_the_architecture(architecture, has):
    driver = f"HIP 60443483, {architecture}"
    info = describe(GpuBackend.ROCM, "AMD Radeon Graphics", driver, DeviceKind.INTEGRATED_GPU)
    assert (stream_target(info).limits.integer_products is IntegerProducts.SDOT) == has


@pytest.mark.parametrize(
    ("change", "kept"),
    [("", True), ("#define DOT4_U8(t, a, b) DOT4_S8(t, a, b)", False), ("#error lacking", False)],
    ids=["right", "wrong", "refused"],
)
def test_opencls_dot_product_is_tried_before_it_is_used(request, monkeypatch, change, kept):
    device = devices_of(request, GpuBackend.OPENCL)[0]
    from delegate.backends.opencl import abilities

    monkeypatch.setattr(abilities, "DOT_PRODUCTS", f"{abilities.DOT_PRODUCTS}{change}\n")
    claimed = replace(EVERYTHING, half_arithmetic=False)
    assert (abilities.confirmed(claimed, device.context, device._build) == claimed) == kept


def test_the_listed_extensions_choose_the_dot_product(request):
    devices_of(request, GpuBackend.OPENCL)
    from delegate.backends.opencl.abilities import ARM_DOT, DOT_PRODUCTS, KHRONOS_DOT, build_options

    khronos = ["-DKHRONOS_DOT", "-cl-std=CL3.0"]
    assert build_options(DOT_PRODUCTS, "OpenCL 3.0 NEO", KHRONOS_DOT) == khronos
    assert build_options(DOT_PRODUCTS, "OpenCL 2.0", KHRONOS_DOT) == khronos[:1]
    assert build_options(DOT_PRODUCTS, "OpenCL 3.0", f"{KHRONOS_DOT} {ARM_DOT}") == ["-DARM_DOT"]
    assert not build_options(DOT_PRODUCTS, "OpenCL 3.0", "cl_khr_fp16")
    assert not build_options("", "OpenCL 3.0 NEO", KHRONOS_DOT)


def test_large_inputs_and_outputs_need_no_staging_where_memory_is_shared(request, monkeypatch):
    device = devices_of(request, GpuBackend.VULKAN)[0]
    if not device.shares_host_memory:
        pytest.skip("a discrete GPU")
    sizes, write = [], device.gpu.queue.write_buffer
    monkeypatch.setattr(
        device.gpu.queue,
        "write_buffer",
        lambda buffer, at, data: (
            sizes.append(np.asarray(memoryview(data)).nbytes) or write(buffer, at, data)
        ),
    )
    model = ModelBuilder()
    large, small = model.input((100_003,)), model.input((5,))
    model.output(
        model.op("NEG", large), model.op("ABS", small), model.op("RESHAPE", large, [1, -1])
    )
    check(model, get_backend("vulkan").name)
    assert 20 in sizes and max(sizes) < 100_000
