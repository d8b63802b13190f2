"""The `abele` command. A command imports what it needs when it runs, so that the rest stay fast."""

import itertools
from typing import Any

import click

import abele
from abele import devices as pool
from abele.errors import AbeleError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except AbeleError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands)
@click.version_option(abele.__version__, prog_name="abele")
def main() -> None:
    """Tools for PopTorch and PopART programs that run on Abele."""


@main.command()
def devices() -> None:
    """Show the device pool, and who holds what."""
    states = list(zip(pool.device_names(), pool.holders(), strict=True))
    if not states:
        click.echo("The pool is empty, because ABELE_DEVICES is 0.")
        return
    row = "{:<9} {:<8} {:<8} {}"
    click.echo(row.format("ID", "DEVICE", "PID", "COMMAND"))
    for (name, holder), run in itertools.groupby(range(len(states)), states.__getitem__):
        first, *rest = run
        ids = f"{first}-{rest[-1]}" if rest else first
        click.echo(row.format(ids, name, *(holder or ("free", ""))).rstrip())
