import re
import shutil

import numpy as np
import pytest

from delegate import BackendUnavailableError
from delegate.backends.cpu.device import CompiledDevice
from delegate.cli import main
from delegate.compiler.emit import Emitter
from delegate.modelbuilder import ModelBuilder
from tests.support import convolve, create, load, noise, run_python, small_model, unsupported


def three_layers():
    model = ModelBuilder()
    x = convolve(model, model.input((1, 8, 8, 3)))
    x = model.op("DEPTHWISE_CONV_2D", x, noise(1, 3, 3, 4), noise(4))
    model.output(convolve(model, x))
    return model


def partly_left():
    model = ModelBuilder()
    model.output(convolve(model, unsupported(model, model.input((1, 5, 5, 3)))))
    return model


@pytest.mark.parametrize("name", main.commands)
def test_help(command, name):
    output = command(name, "--help")
    assert all(
        part in output for part in ("--json", f"Examples:\n    delegate {name}", "Exit codes")
    )


def test_no_summary_is_cut_short(command):
    listing = " ".join(command("--help").split())
    for name, each in main.commands.items():
        summary = each.help.partition("\n")[0]
        assert summary.endswith(".") and f"{name} {summary}" in listing


@pytest.mark.parametrize(
    ("arguments", "asked"),
    [
        *[([name], "AUTO") for name in ("inspect", "verify", "warm")],
        (["run", "x.npy"], "AUTO"),
        (["inspect", "--backend", "unset"], "UNSET"),
        (["inspect", "-o", "backend=unset"], "UNSET"),
        (["inspect", "-o", "experimental_flags=3"], "OPENCL"),
        (["bench", "--use_gpu=true"], "UNSET"),
        (["bench", "--use_gpu=true", "--gpu_backend=gl", "--fp16"], "OPENGL"),
        (["bench", "--use_gpu=true", "--backend", "auto"], "AUTO"),
        (["bench", "--fp16"], "AUTO"),
    ],
    ids=str,
)
def test_the_default_backend(command, save, monkeypatch, arguments, asked):
    def refuse(options):
        raise BackendUnavailableError(f"asked for {options.backend}")

    monkeypatch.setattr("delegate.factory.start_delegate", refuse)
    np.save("x.npy", noise(1, 5, 5, 3))
    name, *flags = arguments
    assert f"asked for {asked}" in command(name, save(small_model()), *flags, code=3)


def test_the_cpu_backend_is_not_called_software(command, save, tmp_path):
    path = save(small_model())
    texts = [
        command("inspect", path, "--html", "page.html"),
        (tmp_path / "page.html").read_text(),
        command("bench", path, "--backend", "cpu", *QUICK),
        command("smoke", path, "--backend", "cpu"),
        *re.findall(r"^CPU .*", command("devices"), re.MULTILINE),
    ]
    assert all("CPU" in text and "software" not in text for text in texts)


def test_bench_says_when_the_delegate_is_off(command, save):
    assert "delegate is off" in command("bench", save(small_model()), "--gpu_backend=cl", *QUICK)
    assert "delegate is off" not in command("bench", "model.tflite", "--use_gpu", *QUICK)


def test_devices(command):
    for entry in command("devices", "--json")["backends"]:
        assert entry["devices"] if entry["available"] else "Install" in entry["reason"]
    assert re.search(r"^CPU +0 ", command("devices"), re.MULTILINE)


def test_probe(command):
    (row,) = command("probe", "--quick", "--backend", "cpu", "--class", "fft", "--json")["rows"]
    assert (row["class"], row["backend"], row["rel_score"]) == ("Fft", "CPU", 1)


def test_a_missing_device_and_a_wrong_option(command, save):
    path = save(small_model())
    assert "no device matches" in command("inspect", path, "--device", "absent", code=3)
    assert (
        "choose from" in command("inspect", path, "--backend", "metal", "--json", code=2)["error"]
    )


def test_inspect(command, save):
    output = command("inspect", save(partly_left()))
    assert "1 of 2 nodes delegated" in output and "left: CONV_2D (node 0)" in output
    assert command("inspect", "model.tflite", "--json")["memory_bytes"] > 0


def test_the_page_keeps_names_as_text(command, save, tmp_path):
    model = small_model()
    model.names[model.inputs[0]] = "<script>$title\x1b[31m"
    command("inspect", save(model, "<b>.tflite"), "--profile", "--html", "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;$title\\x1b" in page and "GFLOPS" in page
    assert not re.search("<script|<b>|src=|https?:", page)


def test_each_partition_on_the_page_has_its_own_colour(command, save, tmp_path):
    model = ModelBuilder()
    x = model.input((1, 5, 5, 3))
    for _ in range(9):
        x = convolve(model, unsupported(model, x))
    model.output(x)
    command("inspect", save(model), "--html", "page.html")
    page = (tmp_path / "page.html").read_text()
    colours = dict(re.findall(r"\.(\w+) { --own: (.*?);", page))
    keys = re.findall(r'class="key (\w+)"', page)
    assert len({colours[each] for each in keys}) == len(keys) == 10
    assert set(re.findall(r'<tr id="\S+" class="(\w+)"', page)) == set(keys)


def test_verify(command, save, backend):
    assert command("verify", save(three_layers()), "--backend", backend, "--json")["passed"]


def test_verify_names_a_wrong_kernel(command, save, backend, wrong_depthwise):
    output = command("verify", save(three_layers()), "--backend", backend, code=1)
    assert "FAILED, node 1 (DEPTHWISE_CONV_2D)" in output


def test_verify_does_not_cry_wolf_on_a_quantized_model(command, save, shared_model):
    result = command("verify", save(shared_model("mobilenet_v2_1.0_224_int8")), "--json")
    assert result["passed"] and result["layers_checked"] > 60


QUICK = "--min_secs=0", "--warmup_min_secs=0"
SUMMARY = (
    r"Inference timings in us: Init: \d+, First inference: \d+, "
    r"Warmup \(avg\): [\d.]+, Inference \(avg\): [\d.]+"
)


def test_bench_prints_benchmark_models_lines(command, save):
    flags = f"--graph={save(small_model())}", "--use_gpu=true", "--num_runs=10", "--use_nnapi=false"
    output = command("bench", *flags, *QUICK)
    assert re.search(SUMMARY, output) and "count=10 first=" in output
    assert "completely executed" in output and "Unconsumed cmdline flags: --use_nnapi" in output


def test_bench_shapes_an_input(command, save):
    model = three_layers()
    model.names[model.inputs[0]] = "x:0"
    flags = save(model), "--use_gpu", "--json", *QUICK
    shaped = (
        "--input_layer=x:0",
        "--input_layer_shape=9,50,50,3",
        "--input_layer_value_range=x:0,1,2",
    )
    small, large = (command("bench", *flags, *more)["report"] for more in ((), shaped))
    sizes = [each["subgraphs"][0]["partitions"][0]["memory_bytes"] for each in (small, large)]
    assert sizes[0] * 10 < sizes[1]
    assert "no input 'y'" in command("bench", flags[0], "--input_layer=y", code=2)


def test_bench_can_require_every_node(command, save):
    flags = "--use_gpu=true", "--require_full_delegation=true"
    assert "CPU fallback" in command("bench", save(partly_left()), *flags, code=1)


def test_warm_leaves_nothing_to_compile(command, save, tmp_path, monkeypatch):
    command("warm", save(small_model()), "--cache-dir", "baked")
    monkeypatch.setattr(Emitter, "emit", lambda *_: pytest.fail("it compiled"))
    for preference in (0, 1):
        gpu = create("cpu", serialization_dir=tmp_path / "baked", inference_preference=preference)
        assert load(small_model(), gpu) and gpu.report.partitions[0].launches


def test_warm_refuses_a_cache_that_is_off(command, save):
    assert "turned off" in command("warm", save(small_model()), "-o", "cache_allowed=no", code=2)


@pytest.fixture
def plugin(command):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    return command("plugin", "--output", "lib.so").strip()


def test_the_stock_load_delegate_takes_the_plugin(plugin, backend):
    code = f"""
        import pytest
        from delegate.measuring.interpreters import stock_module
        from delegate.tflite.plugin import _delegates
        from tests.support import assert_same, infer, load, noise_for, small_model
        gpu = stock_module().load_delegate({plugin!r}, {{"backend": "{backend}"}})
        stock, subject = load(small_model()), load(small_model(), gpu)
        assert_same(infer(subject, noise_for(stock)), infer(stock, noise_for(stock)))
        (ours,) = _delegates.values()
        print(ours.report())
        with pytest.raises(ValueError, match="nearest known one is 'backend'"):
            stock_module().load_delegate({plugin!r}, {{"backnd": "cl"}})
    """
    output = run_python(code).stdout
    assert f"backend: {backend}" in output and "1 of 1 nodes delegated" in output


def test_a_signal_while_the_plugin_starts(plugin):
    done = run_python(f"""
        import signal, sys
        from delegate import get_backend
        from delegate.measuring.interpreters import stock_module
        backend = get_backend("cpu")
        def interrupted():
            del backend.find_devices
            signal.raise_signal(signal.SIGTERM)
        backend.find_devices = interrupted
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("mine"))
        try:
            stock_module().load_delegate({plugin!r}, {{"backend": "cpu"}})
        except SystemExit as error:
            print(error)
    """)
    assert done.stdout == "mine\n"


def test_bench_compares_with_a_vendors_delegate(command, save, plugin):
    vendor = f"--external_delegate_path={plugin}", "--external_delegate_options=backend:cpu"
    ranking = command("bench", save(small_model()), "--compare", *vendor, "--json")["ranking"]
    assert {plugin, "the plain interpreter"} < {row["label"] for row in ranking}
    times = [row["milliseconds"] for row in ranking]
    assert times == sorted(times)


def test_bench_takes_the_flags_of_the_other_subcommands(command, save, monkeypatch):
    threads, load_program = [], CompiledDevice.load
    monkeypatch.setattr(
        CompiledDevice, "load", lambda *a: threads.append(a[-1]) or load_program(*a)
    )
    arguments = "bench", save(small_model()), *QUICK, "--backend", "cpu"
    report = command(*arguments, "--threads", 2, "--json")["report"]
    assert (report["backend"], threads) == ("CPU", [2])
    assert report["subgraphs"][0]["partitions"][0]["precision"] == "float32"
    assert command(*arguments, "--use_gpu=false", "--json")["report"] is None
    assert "give only one" in command(*arguments, "--gpu_backend=cl", code=2)
