"""The `abele` command. A command imports what it needs when it runs, so that the rest stay fast."""

import itertools
import os
import sys
from pathlib import Path
from typing import Any

import click

import abele
from abele import devices as pool
from abele.base import system
from abele.errors import AbeleError
from abele_tools.run import environment
from abele_tools.run import flags as shared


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


@main.command(context_settings={"allow_interspersed_args": False})
@shared.ops
@shared.libraries
@click.option("-m", "module", is_flag=True, help="SCRIPT is a module, as with `python -m`.")
@click.argument("script")
@click.argument("args", nargs=-1)
def run(
    ops: tuple[Path, ...],
    libraries: tuple[str, ...],
    module: bool,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run SCRIPT as Python does, with stand-ins for Horovod and for Poplar libraries."""
    command = [sys.executable, "-m" if module else "--", script, *args]
    system.become(command, os.environ | environment(ops, libraries, os.environ))


@main.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@shared.ops
@click.option("-q", "--quiet", is_flag=True, help="List only what needs a port, or may.")
def check(paths: tuple[Path, ...], ops: tuple[Path, ...], quiet: bool) -> None:
    """Read a program without running it, and say what needs a port."""
    from abele_tools import check as checker

    findings, files = checker.check(paths, ops)
    if not files:
        raise click.UsageError("There is no Python file, notebook or C++ file to check there.")
    for line in checker.report(findings, files, quiet):
        click.echo(line)
    sys.exit(int(any(finding.verdict is checker.Verdict.PORT for finding in findings)))


@main.command()
def doctor() -> None:
    """Try the compiler, processor, devices and cache, and say what to mend."""
    from abele_tools.doctor import examine

    healthy = True
    for subject, (state, text) in examine():
        click.echo(f"{subject:<10} {state:<8} {text}")
        healthy &= state != "problem"
    sys.exit(0 if healthy else 1)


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


@main.command()
@click.option("--clear", is_flag=True, help="Remove it all. Programs that are running go on.")
def cache(clear: bool) -> None:
    """Show where compiled code is kept, and how much of it."""
    from abele.backends.native import cache as compiled

    if clear:
        compiled.clear()
    folder, files, size = compiled.usage()
    click.echo(f"{folder}: {files} file{'s' * (files != 1)}, {size / 1e6:.1f} MB")


@main.command("build-op")
@click.argument(
    "sources", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The shared library to write.",
)
@click.option("-X", "--flag", "flags", multiple=True, help="One more argument for the compiler.")
def build_op(sources: tuple[Path, ...], output: Path, flags: tuple[str, ...]) -> None:
    """Compile C++ custom ops into a library that registers them as it loads."""
    from abele.custom_ops.build import build

    click.echo(build(sources, output, flags), err=True, nl=False)
