"""What the adb and ssh commands share: their flags, and one report from many devices."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import click

from android.bundle import pack
from android.remote import SHORT_SECONDS, Remote, check
from delegate import list_backends
from delegate.cli.framework import Exit, Result, with_flags
from delegate.cli.output import Block
from delegate.cli.smoke import as_table, exit_code, notes, smoke_flags, write_junit
from delegate.errors import InputError

log = logging.getLogger("delegate.android")  # the spinner shows this family of loggers


def fleet_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    wheel = click.Path(exists=True, dir_okay=False, path_type=Path)
    return with_flags(
        function,
        smoke_flags,
        click.option("--python", metavar="PATH", help="The device's Python."),
        click.option("--env", multiple=True, metavar="NAME=VALUE", help="Set this on the device."),
        click.option("--wheel", type=wheel, help="Check this build, and not the clone's."),
    )


def check_fleet(
    find: Callable[[], Sequence[Remote]],
    models: Sequence[str],
    chosen: Sequence[str],
    require: Sequence[str],
    timeout: float,
    junit: Path | None,
    python: str | None,
    env: Sequence[str],
    wheel: Path | None,
) -> Result:
    if malformed := [each for each in env if each.find("=") < 1]:
        raise InputError(f"--env takes NAME=VALUE, not {malformed[0]!r}")
    arguments = [f"--backend={name}" for name in chosen] + [f"--require={name}" for name in require]
    environment = dict(each.split("=", 1) for each in env)
    bundle = pack(wheel, models, [*arguments, f"--timeout={timeout}"], environment)
    most_rows = len([*(chosen or list_backends()), *require]) * max(len(models), 1)
    seconds, remotes = most_rows * timeout + SHORT_SECONDS, find()
    log.info("checking %s", ", ".join(remote.name for remote in remotes))
    with ThreadPool(len(remotes)) as pool:  # its threads do not hold up Ctrl-C
        results = pool.map(lambda remote: check(remote, bundle, python, seconds), remotes, 1)
    suites = {remote.name: rows for remote, rows in zip(remotes, results, strict=True)}
    if junit:
        write_junit(junit, suites)
    text: list[Block] = []
    for name, rows in suites.items():
        text += [f"== {name}", as_table(rows), *notes(rows), ""]
    code = exit_code([row for rows in results for row in rows])
    devices = [
        {"name": name, "passed": exit_code(rows) is Exit.OK, "rows": list(map(asdict, rows))}
        for name, rows in suites.items()
    ]
    data = {"passed": code is Exit.OK, "devices": devices}
    return Result(data, [*text, f"result: {'FAILED' if code else 'ok'}"], code)
