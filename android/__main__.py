"""`python -m android`: the smoke check on devices that adb reaches."""

from typing import Any

import click

from android.adb import find_devices
from android.fleet import check_fleet, fleet_flags
from delegate.cli.framework import Result, subcommand


@subcommand(
    "",
    "model.tflite --all --require opencl --junit smoke.xml",
    "--serial emulator-5554 --python /data/local/tmp/python/bin/python3",
    program="python -m android",
)
@click.option(
    "-s", "--serial", "serials", multiple=True, envvar="ANDROID_SERIAL", help="Check this device."
)
@click.option("--all", "every", is_flag=True, help="Check every device, in parallel.")
@fleet_flags
def main(serials: tuple[str, ...], every: bool, **flags: Any) -> Result:
    """Runs `delegate smoke` on MODELS on Android devices, and gives one report.

    A device needs Python with numpy and an interpreter. Nothing is installed or left on it.
    """
    return check_fleet(lambda: find_devices(serials, every), **flags)


if __name__ == "__main__":
    main()
