"""`delegate plugin`: builds the library that the stock load_delegate takes."""

import os
import shlex
import subprocess
import tempfile
from importlib import resources
from pathlib import Path

import click
import platformdirs

from delegate.cli.framework import Result, subcommand

NAME = "libdelegate_plugin.so"


@subcommand("", "--output /opt/app/libgpu.so")
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="Where to put it.")
def plugin(output: Path | None) -> Result:
    """Builds a small library for load_delegate(PATH, options), and prints its path.

    It calls this package in the running Python, so it serves Python programs only. It needs a C
    compiler: cc, or the one that CC names.
    """
    path = (output or platformdirs.user_data_path("delegate") / NAME).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    source = resources.files("delegate.tflite").joinpath("plugin.c").read_text()
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    # Built aside and then moved, as a running program may have the old one loaded.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch, NAME)
        command = [*compiler, "-shared", "-fPIC", "-x", "c", "-", "-ldl", "-o", str(built)]
        try:
            done = subprocess.run(command, input=source, capture_output=True, text=True)
        except FileNotFoundError:
            raise RuntimeError(f"there is no C compiler {compiler[0]!r}; install gcc") from None
        if done.returncode:
            raise RuntimeError(f"{compiler[0]} failed: {done.stderr.strip()}")
        built.replace(path)
    return Result({"path": str(path)}, [str(path)])
