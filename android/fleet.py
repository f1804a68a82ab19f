"""What the adb and ssh commands share: their flags, and one report from many devices."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

import click

from android import in_python
from android.bundle import pack
from android.remote import SHORT_SECONDS, Remote, RemoteError
from delegate import list_backends
from delegate.cli.framework import Exit, Result, parse_options, with_flags
from delegate.cli.output import Block
from delegate.cli.smoke import Row, Status, as_table, exit_code, notes, smoke_flags, write_junit
from delegate.errors import InputError

log = logging.getLogger("delegate.android")  # the spinner shows this family of loggers

T = TypeVar("T")
Find = Callable[[], Sequence[Remote]]
Suites = Mapping[str, Sequence[Row]]  # by device


def fleet_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    wheel = click.Path(exists=True, dir_okay=False, path_type=Path)
    return with_flags(
        function,
        smoke_flags,
        click.option("--in-python", "uses_python", is_flag=True, help="Use the device's Python."),
        click.option("--python", metavar="PATH", help="Use this Python of the device's."),
        click.option("--env", multiple=True, metavar="NAME=VALUE", help="Set this on the device."),
        click.option("--wheel", type=wheel, help="Use the device's Python, with this build."),
    )


def check_fleet(
    find: Find,
    models: Sequence[str],
    chosen: Sequence[str],
    require: Sequence[str],
    timeout: float,
    junit: Path | None,
    uses_python: bool,
    python: str | None,
    env: Sequence[str],
    wheel: Path | None,
) -> Result:
    if malformed := [each for each in env if each.find("=") < 1]:
        raise InputError(f"--env takes NAME=VALUE, not {malformed[0]!r}")
    environment = dict(each.split("=", 1) for each in env)
    if uses_python or python or wheel:
        arguments = [*(f"--backend={x}" for x in chosen), *(f"--require={x}" for x in require)]
        bundle = pack(wheel, models, [*arguments, f"--timeout={timeout}"], environment)
        most_rows = len([*(chosen or list_backends()), *require]) * max(len(models), 1)
        seconds = most_rows * timeout + SHORT_SECONDS
        suites = _rows_of(_on_each(find(), lambda x: in_python.check(x, bundle, python, seconds)))
    else:
        suites = _check_natively(find, models, chosen, require, environment, timeout)
    if junit:
        write_junit(junit, suites)
    text: list[Block] = []
    for name, rows in suites.items():
        text += [f"== {name}", as_table(rows), *notes(rows), ""]
    code = exit_code([row for rows in suites.values() for row in rows])
    devices = [
        {"name": name, "passed": exit_code(rows) is Exit.OK, "rows": list(map(asdict, rows))}
        for name, rows in suites.items()
    ]
    data = {"passed": code is Exit.OK, "devices": devices}
    return Result(data, [*text, f"result: {'FAILED' if code else 'ok'}"], code)


def _check_natively(
    find: Find,
    models: Sequence[str],
    chosen: Sequence[str],
    require: Sequence[str],
    environment: Mapping[str, str],
    timeout: float,
) -> Suites:
    from android import native  # it loads LLVM

    named = [str(parse_options({"backend": name}).backend) for name in (*chosen, *require)]
    backends = [*dict.fromkeys([*([] if chosen else map(str, native.BACKENDS)), *named])]
    check = native.NativeCheck(models, backends, named, environment, timeout)
    platforms = _on_each(find(), native.platform_of)
    reached = {x: platform for x, platform in platforms.items() if isinstance(platform, str)}
    for platform in dict.fromkeys(reached.values()):
        check.prepare(platform)
    printed = {**platforms, **_on_each([*reached], lambda x: check.run(x, reached[x]))}
    return _rows_of({x: check.rows(y) if isinstance(y, str) else y for x, y in printed.items()})


def _on_each(
    remotes: Sequence[Remote], job: Callable[[Remote], T]
) -> dict[Remote, T | RemoteError]:
    """Does a job on all the devices at once."""

    def attempt(remote: Remote) -> T | RemoteError:
        try:
            return job(remote)
        except RemoteError as error:
            return error

    log.info("checking %s", ", ".join(remote.name for remote in remotes))
    with ThreadPool(len(remotes) or 1) as pool:  # its threads do not hold up Ctrl-C
        return dict(zip(remotes, pool.map(attempt, remotes, 1), strict=True))


def _rows_of(results: Mapping[Remote, list[Row] | RemoteError]) -> Suites:
    """A device that fails as a whole gives one failed row."""
    return {
        remote.name: x if isinstance(x, list) else [Row("-", "the device", Status.FAILED, str(x))]
        for remote, x in results.items()
    }
