"""The `delegate` command."""

import click

from delegate import __version__
from delegate.cli.bench import bench
from delegate.cli.devices import devices, probe
from delegate.cli.execute import execute
from delegate.cli.export import export
from delegate.cli.framework import EXIT_CODES
from delegate.cli.inspect import inspect
from delegate.cli.plugin import plugin
from delegate.cli.run import run
from delegate.cli.smoke import smoke
from delegate.cli.verify import verify
from delegate.cli.warm import warm


@click.group(
    commands=[devices, probe, inspect, run, verify, bench, warm, export, plugin, smoke, execute],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=EXIT_CODES,
)
@click.version_option(__version__, prog_name="delegate")
def main() -> None:
    """Runs programs with the GPU delegate for TensorFlow Lite, and checks it on this device."""


for command in main.commands.values():  # click would cut a long summary short
    command.short_help = (command.help or "").partition("\n")[0]
