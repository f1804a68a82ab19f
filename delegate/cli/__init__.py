"""The `delegate` command."""

import click

from delegate import __version__
from delegate.cli.smoke import smoke


@click.group()
@click.version_option(__version__, prog_name="delegate")
def main() -> None:
    """Checks the GPU delegate for TensorFlow Lite on this device."""


main.add_command(smoke)
