"""`delegate exec`, on programs that know nothing of the delegate."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from delegate.cli import main
from tests.support import ROOT, Interpreter, assert_same, deep_model

EXEC = [sys.executable, "-m", "delegate", "exec"]
PROGRAM = [sys.executable, Path(__file__).with_name("program.py")]


def run(*command, code=0, **environment):
    environment = {**os.environ, **environment}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done


def answers(done):
    return [np.float32(json.loads(line)) for line in done.stdout.splitlines()]


def our_lines(done):
    return [line for line in done.stderr.splitlines() if line.startswith(("delegate", "{"))]


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(deep_model(3).build())
    return path


@pytest.mark.parametrize(
    "methods", [["spawn"], pytest.param(["fork", "forkserver"], marks=pytest.mark.slow)], ids=str
)
def test_a_program_and_its_children(model, cache_folder, methods):
    done, count = run(*EXEC, "--", *PROGRAM, model, *methods), 1 + len(methods)
    assert_same(answers(done), answers(run(*PROGRAM, model)) * count)
    found = [re.fullmatch(r"delegate: 3 of 3 nodes on \S.*", x) for x in our_lines(done)]
    assert len(found) == count and all(found), done.stderr
    assert list(cache_folder.rglob("*.entry"))


@pytest.mark.slow
def test_the_flags_reach_the_program(model, tmp_path):
    flags = ["--fp16", "-o", "min_nodes_per_partition=4", "--json"]
    (line,) = map(json.loads, our_lines(run(*EXEC, *flags, *PROGRAM, model)))
    assert "min_nodes_per_partition=4" in line["report"]["subgraphs"][0]["left"][0]["reason"]
    relative = os.path.relpath(tmp_path / "moved", ROOT)
    flags = ["--quiet", "--measure", "-o", f"serialization_dir={relative}"]
    done = run(*EXEC, *flags, "sh", "-c", 'cd /dev && "$@"', "sh", *PROGRAM, model)
    sizes = [each.stat().st_size for each in (tmp_path / "moved").rglob("*.entry")]
    assert not our_lines(done) and len(sizes) > 1 and min(sizes) < 100  # the verdict is two numbers


@pytest.mark.slow
def test_a_program_that_also_installs_gets_one_delegate(model):
    code = f"""if True:
        import delegate
        from tests.installing.program import answer
        with delegate.install():
            answer({str(model)!r})
        answer({str(model)!r})
    """
    (line,) = our_lines(run(*EXEC, *EXEC, sys.executable, "-c", code))
    assert line.startswith("delegate: 3 of 3")


def test_a_process_with_no_interpreter_is_left_as_it_was(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.own = 'ran'")
    code = f"""if True:
        import sys, sitecustomize
        print(own, sitecustomize.__file__, sys.path, sys.argv)
        print(*sorted(x for x in sys.modules if not x.startswith(("importlib", "__future__"))))
        import {Interpreter.__module__}
        print(*sorted(x for x in sys.modules if x.startswith(("delegate", "llvmlite"))))
    """
    command = sys.executable, "-c", code, "--quiet", "a b"
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    ours, stock = (run(*x, *command, PYTHONPATH=path).stdout.split("\n") for x in (EXEC, []))
    assert ours[0] == stock[0] and ours[0].startswith("ran")
    loaded = ["delegate.installing.hook", "delegate.installing.unreached"]
    assert {*ours[1].split()} - {*stock[1].split()} <= {*loaded, "atexit", "warnings"}
    assert ours[2].split() == loaded


@pytest.mark.parametrize(
    ("package", "cause"),
    [("mediapipe", "MediaPipe"), ("litert_lm", "LiteRT-LM"), ("other", "loaded no model")],
)
def test_a_program_that_ends_with_nothing_delegated_is_told_why(package, cause, tmp_path):
    (tmp_path / f"{package}.py").touch()
    code = f"import {package}, subprocess, sys; subprocess.run([sys.executable, '-c', '']); exit(5)"
    (line,) = our_lines(run(*EXEC, sys.executable, "-c", code, code=5, PYTHONPATH=str(tmp_path)))
    assert line.startswith("delegate: nothing was delegated") and cause in line


def test_a_model_in_a_child_counts_and_leaves_no_file(model, tmp_path):
    (folder := tmp_path / "temporary").mkdir()
    code = "import subprocess, sys; subprocess.run(sys.argv[1:], check=True)"
    done = run(*EXEC, sys.executable, "-c", code, *PROGRAM, model, TMPDIR=str(folder))
    (line,) = our_lines(done)
    assert line.startswith("delegate: 3 of 3") and not list(folder.iterdir())
    (line,) = our_lines(run(*EXEC, "--json", sys.executable, "-c", ""))
    assert json.loads(line)["delegate"].startswith("nothing was delegated")


@pytest.mark.slow
def test_a_native_program_is_told_at_once(tmp_path):
    program = tmp_path / "native"
    program.write_bytes(Path(shutil.which("true")).read_bytes() + b"TfLiteInterpreterCreate")
    program.chmod(0o755)
    (line,) = our_lines(run(*EXEC, program))
    assert "delegate export" in line and not our_lines(run(*EXEC, "true"))


@pytest.mark.slow
def test_a_python_that_lacks_the_package_warns_once_and_runs(model, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "packages").mkdir()
    for each in Path(sysconfig.get_path("platlib")).iterdir():
        if not each.name.startswith("delegate"):
            (tmp_path / "packages" / each.name).symlink_to(each)
    command = tmp_path / "other/bin/python", PROGRAM[1], model, "fork"
    done = run(*EXEC, *command, PYTHONPATH=str(tmp_path / "packages"))
    assert_same(answers(done), answers(run(*PROGRAM, model)) * 2)
    (line,) = our_lines(done)
    assert str(command[0]) in line and "No module named" in line


@pytest.mark.slow
def test_signals_and_the_exit_code_are_the_program_s():
    script = "trap 'exit 42' TERM; yes | head -n 1; while :; do sleep 0.02; done"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*EXEC, "sh", "-c", script], cwd=ROOT, **pipes) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGTERM)
        # `yes` would complain of its broken pipe if it had inherited Python's way with SIGPIPE.
        assert (child.wait(60), child.stderr.read()) == (42, b"")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["sh", "-c", "kill -KILL $$"], -signal.SIGKILL, ""),
        (["no-such-command"], 127, "cannot run no-such-command: No such file"),
        ([__file__], 126, "Permission denied"),
        ([], 2, "Missing argument"),
        ([""], 2, "the command is empty"),
        (["--backend", "abacus", "true"], 2, "unknown backend 'abacus'"),
    ],
)
def test_exit_codes(arguments, code, message):
    errors = run(*EXEC, *arguments, code=code).stderr
    assert message in errors and "Traceback" not in errors


def test_on_windows_the_command_is_found_on_the_path(monkeypatch, tmp_path):
    module, started = sys.modules["delegate.cli.execute"], []
    monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32", exit=sys.exit))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(subprocess, "call", lambda command, env: started.append(command) or 7)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "python").touch(0o755)
    codes = [CliRunner().invoke(main, ["exec", x, "app.py"]).exit_code for x in ("python", "gone")]
    assert (codes, started) == ([7, 127], [[str(tmp_path / "python"), "app.py"]])
