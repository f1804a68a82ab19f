"""The adb and ssh commands, against stand-ins. test_emulator.py has the real adb."""

import json
import os
import sys
import threading
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from android import __main__ as over_adb
from android import adb, ssh
from tests.devices.adb_server import AdbServer
from tests.support import small_model

HERE = "--python", sys.executable, "--backend", "cpu"


def run(program, *arguments, code):
    arguments = [*map(str, arguments), "--json"]
    result = CliRunner().invoke(program.main, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)


def problems(report):
    return {each["name"]: each["rows"][0]["problem"] for each in report["devices"]}


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The devices' folder, in which nothing may be left."""
    (folder := tmp_path / "device").mkdir()
    for remote in (adb.AdbRemote, ssh.SshRemote):
        monkeypatch.setattr(remote, "scratch", str(folder))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    yield folder
    assert not list(folder.iterdir())


@pytest.fixture
def server(monkeypatch, scratch):
    with AdbServer() as made:
        threading.Thread(target=made.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("ANDROID_ADB_SERVER_HOST", "127.0.0.1")
        monkeypatch.setenv("ANDROID_ADB_SERVER_PORT", str(made.server_address[1]))
        monkeypatch.delenv("ANDROID_SERIAL", raising=False)
        yield made
        made.shutdown()


@pytest.fixture
def model(tmp_path):
    path = tmp_path / 'it\'s a "model"; $(exit) é.tflite'
    path.write_bytes(small_model().build())
    return path


def test_one_report_from_devices_in_every_state(server, model, tmp_path):
    server.states |= {"locked": "unauthorized", "asleep": "offline", "usb": "no permissions (x)"}
    server.states |= dict.fromkeys(("good", "loose", "looser"), "device")
    server.unplugged_at |= {"loose": ".zip", "looser": "sync:"}
    flags = "--all", "--serial", "typo", "--junit", tmp_path / "all.xml"
    report = run(over_adb, model, *HERE, *flags, code=1)
    causes = {"typo": "does not list it", "locked": "Allow USB debugging", "asleep": "offline"}
    causes |= {"usb": "udev", "loose": "vanished", "looser": "vanished"}
    assert all(cause in problems(report)[name] for name, cause in causes.items()), report
    (good,) = [each for each in report["devices"] if each["passed"]]
    assert (good["name"], good["rows"][0]["model"]) == ("good", str(model))
    assert len(ElementTree.parse(tmp_path / "all.xml").findall("*/*/failure")) == len(causes)
    for interrupted in (tmp_path / "device").iterdir():
        interrupted.unlink()


def test_choosing_a_device(server):
    assert "adb lists no device" in run(over_adb, code=3)["error"]
    server.states |= {"a": "device", "b": "device"}
    assert "adb lists a, b; choose" in run(over_adb, code=2)["error"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("exit 127", "it has no Python at"),
        ("echo False", "not a 64-bit Python 3.10"),
        (f'exec "{sys.executable}" -S "$@"', "needs numpy"),
    ],
)
def test_a_python_that_will_not_do(server, tmp_path, text, cause):
    server.states["a"] = "device"
    python = script(tmp_path / "a python", text)
    assert cause in problems(run(over_adb, "--python", python, code=1))["a"]


def test_termux_is_entered_with_run_as(server, model, tmp_path):
    server.states["a"] = "device"
    script(tmp_path / "python3", "exit 127")
    script(tmp_path / "run-as", "echo 'run-as: package not debuggable: com.termux' >&2")
    assert "Termux's GitHub build" in problems(run(over_adb, code=1))["a"]
    script(tmp_path / "run-as", f'[ $1 = com.termux ] && shift 2 && exec "{sys.executable}" "$@"')
    assert run(over_adb, model, "--backend", "cpu", code=0)["passed"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.tflite"], "No such"),
        (["--env", "A"], "NAME=VALUE"),
        (["--wheel", __file__], "wheel"),
    ],
)
def test_bad_arguments_reach_no_device(server, arguments, cause):
    assert cause in run(over_adb, *arguments, code=2)["error"]


def test_ssh(scratch, model, tmp_path):
    stand_in = """while [ "$1" != -- ]; do shift; done
    [ "$2" = up ] || { echo "ssh: connect to host $2: No route to host" >&2; exit 255; }
    echo "Welcome to {the board}"; exec sh -c "$3" """
    script(tmp_path / "ssh", stand_in)
    hidden = "--require", "opencl", "--env", "OCL_ICD_VENDORS=/no such folder"
    report = run(ssh, model, *HERE, *hidden, "--host", "up", "--host", "down", code=1)
    assert [row["status"] for row in report["devices"][0]["rows"]] == ["ok", "missing"]
    assert "No route to host" in problems(report)["down"]
