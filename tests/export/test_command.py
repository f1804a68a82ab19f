"""`delegate export` and `delegate verify --library`, and the very files that they write."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from android import native
from delegate.export import linking
from delegate.export.platforms import PLATFORMS, Platform
from delegate.measuring.interpreters import stock_module
from delegate.measuring.structure import outline
from delegate.modelbuilder import ModelBuilder
from delegate.targets.cpu import processor_at
from tests.export import models
from tests.export.building import WARNINGS
from tests.export.c_api import CApi, Interpreter
from tests.export.calls import CALLS, answers_of, ask
from tests.export.models import content_of
from tests.support import ROOT, assert_same, load, noise, run_python, small_model

pytestmark = pytest.mark.usefixtures("library")  # for the machine that it insists on

HERE = "--backend=cpu", "--target=linux-x86_64", "--output", "lib.so"
DELEGATE_NAMES = {
    *("tflite_plugin_create_delegate", "tflite_plugin_destroy_delegate", "LiteRtAcceleratorImpl"),
    *(f"TfLiteGpuDelegate{each}" for each in ("V2Create", "V2Delete", "OptionsV2Default")),
}
NEEDED = {
    "linux": {"libc.so.6", "libm.so.6", "libpthread.so.0", "libdl.so.2"},
    "android": {"libc.so", "libm.so", "libdl.so"},
}


def output_of(*command, **settings):
    return subprocess.run(command, capture_output=True, text=True, check=True, **settings).stdout


def plugin(folder):
    return stock_module().load_delegate(str(folder / "lib.so"))


@pytest.mark.slow
@pytest.mark.parametrize("platform", PLATFORMS)
def test_each_target_builds_cleanly_with_few_imports_and_large_pages(
    command, save, monkeypatch, platform
):
    monkeypatch.setattr(linking, "C_FLAGS", [*linking.C_FLAGS, *WARNINGS])
    path, system = save(content_of(models.convolutions)), platform.partition("-")[0]
    for flags in (["--backend=cpu"], ["--backend=cpu", "--standalone"]):
        command("export", path, "--target", platform, "--output", "lib.so", *flags)
        listing = output_of("readelf", "--wide", "--dynamic", "--segments", "--dyn-syms", "lib.so")
        assert set(re.findall(r"\(NEEDED\).*\[(.*)\]", listing)) == NEEDED[system]
        assert set(re.findall(r"^ *LOAD .* (\S+)$", listing, re.MULTILINE)) == {"0x4000"}
        assert not re.search("TEXTREL|NODELETE|RWE| TLS |INIT_ARRAY|FINI", listing)
        assert not re.search(r"UND \S+@", listing)  # a version would tie it to one C library
        names = set(re.findall(r"DEFAULT +\d+ (\w+)@@VERS_1.0", listing))
        assert len(names) == len(re.findall(r"DEFAULT +\d+ ", listing)) and names >= DELEGATE_NAMES
        others = names - DELEGATE_NAMES
        assert bool(others) == ("--standalone" in flags) and all(
            x.startswith("TfLite") for x in others
        )
    runner = linking.Toolchain(PLATFORMS[platform]).link_program(
        native.RUNNER, native.RUNNERS_IMPORTS
    )
    listing = output_of("readelf", "--wide", "--segments", "--dyn-syms", save(runner, "runner"))
    assert ("linker64" in listing, "__libc_init" in listing) == (system == "android",) * 2


@pytest.mark.slow
def test_each_export_gives_the_same_bytes(save, tmp_path):
    paths = [
        save(content_of(x), f"{x.__name__}.tflite") for x in (models.counter, models.quantized)
    ]
    paths.append(save(content_of(models.any_size), "any.tflite"))
    for seed in "12":
        flags = "--target", "android-arm64", "--output", tmp_path / seed / "lib.so", "--fp16"
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        output_of(
            sys.executable, "-m", "delegate", "export", *paths, *flags, env=environment, cwd=ROOT
        )
    assert (tmp_path / "1/lib.so").read_bytes() == (tmp_path / "2/lib.so").read_bytes()


def test_the_example_runs_on_a_standalone_library(command, save, tmp_path):
    make = models.counter
    text = command("export", path := save(content_of(make)), *HERE, "--standalone")
    assert re.search(r"model.tflite: (\d+) of \1 nodes", text)
    output_of("gcc", *WARNINGS, ROOT / "examples/run_model.c", "lib.so", "-Wl,-rpath,$ORIGIN")
    (tmp_path / "in").write_bytes(b"".join(x.tobytes() for call in CALLS[make] for x in call))
    output_of("./a.out", path, "in", "out")
    got = np.fromfile("out", np.float32).reshape(-1, 4, 20)
    assert_same(got, [total for (total,) in answers_of(make)])
    done = subprocess.run(["./a.out", save(small_model()), "in", "out"], capture_output=True)
    assert done.returncode == 1 and b"delegate: this is another model" in done.stderr


def test_compiled_model_takes_it_as_its_gpu_accelerator(command, save, tmp_path):
    pytest.importorskip("ai_edge_litert.compiled_model")
    path, (x,) = save(content_of(models.sparse)), CALLS[models.sparse][0]
    command("export", path, *HERE[:3], "libLiteRtGpuAccelerator.so")
    done = run_python(f"""
        import numpy as np
        from ai_edge_litert.compiled_model import CompiledModel
        from ai_edge_litert.environment import Environment
        from ai_edge_litert.hardware_accelerator import HardwareAccelerator

        environment = Environment.create(runtime_path={str(tmp_path)!r})
        model = CompiledModel.from_file({str(path)!r}, HardwareAccelerator.GPU, environment)
        inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
        inputs[0].write(np.float32({x.tolist()}))
        model.run_by_index(0, inputs, outputs)
        np.save({str(tmp_path / "out")!r}, outputs[0].read(64, np.float32).reshape(2, 32))
        assert model.is_fully_accelerated()
    """)
    assert "delegate: 2 of 2 nodes" in done.stderr
    assert_same([np.load("out.npy")], answers_of(models.sparse)[0])


def test_verify_checks_a_library(command, save, request):
    path = save(content_of(models.counter))
    command("export", path, *HERE)
    assert "signature scaled:" in command("verify", path, "--library", "lib.so")
    other = save(small_model(), "other.tflite")
    assert "takes no nodes" in command("verify", other, "--library", "lib.so", code=2)
    assert "not a library" in command("verify", path, "--library", other, code=2)
    assert "opencl" in command("verify", path, "--library", "lib.so", "--backend", "cl", code=3)
    model = ModelBuilder()
    x = model.input((1, 6, 6, 4))
    model.output(model.op("DEPTHWISE_CONV_2D", x, noise(1, 3, 3, 4), noise(4)))
    request.getfixturevalue("wrong_depthwise")
    command("export", save(model), *HERE[:3], "wrong.so")
    assert "FAILED" in command("verify", path, "--library", "wrong.so", code=1)


def test_other_signatures_stay_with_the_interpreter_or_are_refused(command, save, tmp_path):
    path = save(content := content_of(models.counter))
    data = command("export", path, *HERE, "--signature", "scaled", "--json")
    assert "its signature is not exported" in data["models"][0]["left"][0]["reason"]
    subject = load(content, plugin(tmp_path))
    (total,) = ask(subject, CALLS[models.counter][0])
    assert_same(subject.get_signature_runner("scaled")(input0=np.float32(2)).values(), [total * 2])
    command("export", path, *HERE[:3], "alone.so", "--signature", "scaled", "--standalone")
    alone = Interpreter(CApi(tmp_path / "alone.so"), content)
    with alone, pytest.raises(RuntimeError, match="this signature was not exported"):
        alone.ask(CALLS[models.counter][0])


def test_two_inputs_may_have_to_be_equal_and_any_text_stays_text(command, save, tmp_path):
    model, names = ModelBuilder(), ['"); %n\\', "é =\n"]
    x, y = (model.input((1, 1), has_unknown_size=True) for _ in names)
    model.output(model.op("CONCATENATION", model.op("ADD", x, y), x, axis=0))
    model.names |= dict(zip((x, y), names, strict=True))
    flags = "--shape", "[1, 1 - 500]", "--shape", f"{names[0]}x=1"
    assert "has no input" in command("export", save(model, "%s.tflite"), *HERE, *flags, code=2)
    command("export", "%s.tflite", *HERE, "--shape", "1,1\u2013500", "--shape", "1x1..500")
    subject, stock = load(model, plugin(tmp_path)), load(model)
    for sizes in [(500, 500), (77, 77), (9, 1), (1, 1)]:
        inputs = [noise(1, size, seed=at) for at, size in enumerate(sizes)]
        assert_same(ask(subject, inputs), ask(stock, inputs))


def test_one_network_may_come_with_other_shapes_or_outputs(command, save, tmp_path):
    twins = [ModelBuilder() for _ in range(3)]
    for model, size, count in zip(twins, (4, 9, 4), (1, 1, 2), strict=True):
        inner = model.op("NEG", model.input((size,)))
        model.output(*[model.op("EXP", inner), inner][:count])
    command("export", *(save(x, f"{at}.tflite") for at, x in enumerate(twins)), *HERE)
    for model in twins:
        inputs, gpu = [noise(*model.inputs[0].shape)], plugin(tmp_path)
        assert_same(ask(load(model, gpu), inputs), ask(load(model), inputs))
        assert [node.op for node in outline(model.build(), gpu)[0]] == ["DELEGATE"]


def test_a_processor_below_the_lowest_level_is_refused(command, save, monkeypatch, tmp_path, capfd):
    monkeypatch.setattr(Platform, "processors", {"avx1024": processor_at("sse2")})
    command("export", save(content := content_of(models.sparse)), *HERE, "--standalone")
    assert "DELEGATE" not in [node.op for node in outline(content, plugin(tmp_path))[0]]
    assert "taking no nodes, as this processor lacks avx1024" in capfd.readouterr().err
    with pytest.raises(RuntimeError, match="this processor lacks avx1024"):
        Interpreter(CApi(tmp_path / "lib.so"), content)


def test_constants_that_the_interpreter_copies_to_align_them(command, save, monkeypatch, tmp_path):
    monkeypatch.setattr("delegate.modelbuilder.serialise.BUFFER_ALIGNMENT", 4)
    model, x, rows = ModelBuilder(), noise(9, 3), np.int64([7, 1, 5, 2])
    indices = model.constant(rows)
    model.output(model.op("GATHER", model.input(x.shape), indices), indices)
    for padding in (b"1234", b"12345678"):
        model.metadata["padding"] = padding
        if model.build().index(rows.tobytes()) % 8:
            break
    assert model.build().index(rows.tobytes()) % 8
    command("export", save(model), *HERE, "--standalone")
    with Interpreter(CApi(tmp_path / "lib.so"), model.build()) as subject:
        assert_same(subject.ask([x]), [x[rows], rows])


def test_an_end_of_a_range_that_the_model_cannot_take_gets_a_warning(command, save):
    model = ModelBuilder()
    model.output(model.op("SLICE", model.input((5,), has_unknown_size=True), [1], [3]))
    assert "does not run on [[2]]" in command("export", save(model), *HERE, "--shape", "2-900")


def test_nodes_before_an_op_that_only_the_app_has_are_taken(command, save):
    model = ModelBuilder()
    model.add(
        "TheApps", [model.op("NEG", model.input((4,)))], [made := model.tensor((4,))], options=b""
    )
    model.output(model.op("ABS", made))
    (found,) = command("export", save(model), *HERE, "--json")["models"]
    assert found["nodes_taken"] == 1 and "ahead of time" in found["left"][1]["reason"]


@pytest.mark.parametrize(
    ("make", "flags", "message"),
    [
        (models.divided, ["--standalone"], r"leaves these:\s+node 3 \(CONV_2D\): .*TANH"),
        (models.any_size, ["--shape", "1,9-3,4,3"], "from low to high"),
        (models.any_size, ["--shape", "1,0-3,4,3"], "positive sizes"),
        (models.any_size, ["--shape", "1,3-,4,3"], "positive sizes"),
        (models.any_size, ["--shape", "1,3-9,3"], "takes 4 sizes"),
        (models.any_size, ["--shape", "1,3-9,4,5"], r"does not run on \[\[1, 9, 4, 5\]\]"),
        (models.counter, ["--signature", "missing"], "no signature 'missing'"),
        (models.counter, ["--output", "model.tflite"], "names the library"),
        (models.counter, ["--backend", "cuda"], "'cuda' is not"),
    ],
)
def test_what_cannot_be_exported_leaves_the_files_alone(
    command, save, tmp_path, make, flags, message
):
    path = save(content := content_of(make))
    (tmp_path / "lib.so").write_text("earlier")
    assert re.search(message, command("export", path, *HERE, *flags, code=2))
    assert (path.read_bytes(), (tmp_path / "lib.so").read_text()) == (content, "earlier")
    assert sorted(os.listdir(tmp_path)) == ["lib.so", "model.tflite"]


def test_without_the_extra_it_says_what_to_install(command, save, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert "delegate[export]" in command("export", save(small_model()), *HERE, code=3)
