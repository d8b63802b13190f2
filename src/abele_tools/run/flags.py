"""The flags that `abele run` and `poprun` share."""

from pathlib import Path

import click

ops = click.option(
    "--ops",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A Python file of custom ops, to use in place of the program's Poplar libraries.",
)
libraries = click.option(
    "--library",
    "libraries",
    multiple=True,
    metavar="NAME",
    help="The file name of a Poplar library that is not recognised as one.",
)
