"""`python -m android.ssh`: the smoke check on Linux boards."""

import shlex
import subprocess
from pathlib import Path
from typing import Any

import click

from android.fleet import check_fleet, fleet_flags
from android.remote import Finished, Remote, RemoteError
from delegate.cli.framework import Result, subcommand

# Boards are checked in parallel, so none may ask for a password.
SETTINGS = ("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=15")
SSH_FAILED = 255  # its own exit code


class SshRemote(Remote):
    scratch = "/tmp"
    python_cure = "Install python3 on it"

    def __init__(self, host: str, config: Path | None) -> None:
        settings = [f"-o{setting}" for setting in SETTINGS] + ["-F", str(config)] * bool(config)
        self.name, self._ssh = host, ["ssh", "-T", *settings, "--", host]

    def pythons(self, named: str | None) -> list[list[str]]:
        return [[named or "python3"]]

    def execute(self, command: str, seconds: float | None, content: bytes = b"") -> Finished:
        line = shlex.join(["sh", "-c", command])  # whatever the login shell is
        try:
            done = subprocess.run(
                [*self._ssh, line], input=content, capture_output=True, timeout=seconds
            )
        except FileNotFoundError:
            raise RemoteError("this machine has no ssh; install OpenSSH's client") from None
        except subprocess.TimeoutExpired:
            raise RemoteError(f"it gave no answer in {seconds:g} s") from None
        output, errors = (text.decode(errors="replace") for text in (done.stdout, done.stderr))
        finished = Finished(done.returncode, output, errors)
        if finished.status == SSH_FAILED:
            raise RemoteError(f"ssh could not reach it, or lost it: {finished.last_words}")
        return finished

    def upload(self, content: bytes, path: str) -> None:
        done = self.execute(f"umask 077; cat >{path} || ! rm -f {path}", None, content)
        if done.status:
            raise RemoteError(f"the files could not be copied to it: {done.last_words}")


@subcommand(
    "--host pi@raspberrypi.local",
    "model.tflite --host board1 --host board2 --python venv/bin/python --junit smoke.xml",
    program="python -m android.ssh",
)
@click.option("--host", "hosts", multiple=True, required=True, help="As ssh takes it. Repeatable.")
@click.option("--ssh-config", type=click.Path(exists=True, path_type=Path), help="As ssh -F.")
@fleet_flags
def main(hosts: tuple[str, ...], ssh_config: Path | None, **flags: Any) -> Result:
    """Checks MODELS on each backend of Linux boards, and gives one report.

    It exports the models and runs that library, so a board needs only a key that logs in with no
    prompt, and nothing is left on it. With --in-python it runs `delegate smoke` there.
    """
    return check_fleet(lambda: [SshRemote(x, ssh_config) for x in dict.fromkeys(hosts)], **flags)


if __name__ == "__main__":
    main()
