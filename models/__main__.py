"""`python -m models`: lists or fetches the catalogue's models."""

from pathlib import Path

import click

from models import catalogue


@click.group()
def main() -> None:
    """Published models to try the delegate on."""


@main.command("list")
def list_models() -> None:
    """Shows each model's licence and maker."""
    for entry in catalogue.entries():
        click.echo(f"{entry.name:48} {entry.licence:12} {entry.maker}")


@main.command()
@click.argument("names", nargs=-1)
@click.option(
    "--folder", type=click.Path(file_okay=False, path_type=Path), default=catalogue.default_folder
)
def fetch(names: tuple[str, ...], folder: Path) -> None:
    """Fetches the models whose names contain one of NAMES, or all, and prints their paths."""
    entries = catalogue.entries()
    for name in names:
        if not any(name in entry.name for entry in entries):
            raise click.UsageError(f"no model matches {name!r}; see python -m models list")
    wanted = [each for each in entries if not names or any(name in each.name for name in names)]
    try:
        click.echo("\n".join(map(str, catalogue.fetch(wanted, folder))))
    except (catalogue.FetchError, OSError) as error:
        raise click.ClickException(str(error)) from error


main()
