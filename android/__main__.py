"""`python -m android`: the smoke check on devices that adb reaches."""

from typing import Any

import click

from android.adb import find_devices
from android.fleet import check_fleet, fleet_flags
from delegate.cli.framework import Result, subcommand


@subcommand(
    "",
    "model.tflite --all --require opencl --junit smoke.xml",
    "--serial emulator-5554 --in-python",
    program="python -m android",
)
@click.option(
    "-s", "--serial", "serials", multiple=True, envvar="ANDROID_SERIAL", help="Check this device."
)
@click.option("--all", "every", is_flag=True, help="Check every device, in parallel.")
@fleet_flags
def main(serials: tuple[str, ...], every: bool, **flags: Any) -> Result:
    """Checks MODELS on each backend of Android devices, and gives one report.

    It exports the models and runs that library, so a device needs nothing, and nothing is left on
    it. With --in-python it runs `delegate smoke` there, which needs numpy and an interpreter.
    """
    return check_fleet(lambda: find_devices(serials, every), **flags)


if __name__ == "__main__":
    main()
