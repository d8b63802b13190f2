"""The `poprun` command: runs a program as several instances that train one model."""

import os
import shlex
import socket
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from abele.distributed.launch import Console, launch
from abele.errors import AbeleError
from abele_tools.run import environment, flags

_COUNT = click.IntRange(min=1)
_WITHOUT_MEANING = """
    vipu-server-host vipu-server-port vipu-server-timeout vipu-partition vipu-cluster
    vipu-allocation reset-partition update-partition remove-partition num-ilds sync-type numa-aware
    process-placement instance-mpi-local-args distributed-config-path
"""
_MPI_SWITCHES_WITHOUT_MEANING = ("--allow-run-as-root", "--oversubscribe")
_MPI_VALUES_WITHOUT_MEANING = {"--mca": 2, "-mca": 2, "--bind-to": 1, "--map-by": 1}


def _ignoring_ipu_flags(command: Any) -> Any:
    for name in _WITHOUT_MEANING.split():
        command = click.option(f"--{name}", hidden=True, expose_value=False)(command)
    return click.option("--allow-run-as-root", is_flag=True, hidden=True, expose_value=False)(
        command
    )


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--num-instances", type=_COUNT, default=1, help="The number of processes.")
@click.option("--num-replicas", type=_COUNT, help="Replicas in all (default: one an instance).")
@click.option("--ipus-per-replica", type=_COUNT, default=1, help="Devices that a replica uses.")
@click.option("--executable-cache-path", help="A folder in which to keep compiled programs.")
@click.option("--only-output-from-instance", help="Show only these instances' output, as 0,2.")
@click.option("--print-topology", type=bool, default=False, help="Say which replicas go where.")
@click.option(
    "--mpi-global-args",
    "--mpi-local-args",
    "mpi",
    multiple=True,
    help="Of mpirun's flags, -x, --tag-output and --output-filename have an effect.",
)
@click.option("--host", "-H", help="Only this machine. Use torchrun for several.")
@click.option("--offline-mode", type=bool, default=False, help="Not supported.")
@click.option("-v", "--vv", "--verbose", "verbose", count=True, help="As --print-topology.")
@flags.ops
@flags.libraries
@_ignoring_ipu_flags
@click.argument("command", nargs=-1, required=True)
def main(
    num_instances: int,
    num_replicas: int | None,
    ipus_per_replica: int,
    executable_cache_path: str | None,
    only_output_from_instance: str | None,
    print_topology: bool,
    mpi: Sequence[str],
    host: str | None,
    offline_mode: bool,
    verbose: int,
    ops: Sequence[Path],
    libraries: Sequence[str],
    command: Sequence[str],
) -> None:
    """Run COMMAND as the instances of one job. Flags that only configure IPUs are accepted."""
    _refuse_what_cannot_be_done(host, offline_mode)
    replicas, spare = divmod(num_replicas or num_instances, num_instances)
    if spare:
        raise click.UsageError(
            f"--num-replicas {num_replicas} must be a multiple of --num-instances {num_instances}."
        )
    shared, tagged, folder = _read_mpi_arguments(mpi)
    shared |= environment(ops, libraries, os.environ | shared)
    if executable_cache_path:
        shared |= dict.fromkeys(("POPTORCH_CACHE_DIR", "POPART_CACHE_DIR"), executable_cache_path)
    variables = [
        shared | _instance_variables(rank, num_instances, replicas, ipus_per_replica)
        for rank in range(num_instances)
    ]
    for rank in range(num_instances if print_topology or verbose else 0):
        own = ", ".join(map(str, range(rank * replicas, (rank + 1) * replicas)))
        click.echo(f"Instance {rank} runs replica{'s' * (replicas > 1)} {own}", err=True)
    console = Console(_ranks(only_output_from_instance, num_instances), tagged, folder)
    try:
        sys.exit(launch(command, variables, console))
    except AbeleError as error:
        raise click.ClickException(str(error)) from None


def _refuse_what_cannot_be_done(host: str | None, offline_mode: bool) -> None:
    here = {"localhost", "127.0.0.1", socket.gethostname()}
    if host and not here.issuperset(name.strip() for name in host.split(",")):
        raise click.UsageError(
            f"poprun starts instances on this machine only, not on {host}. For several machines, "
            "run the same script under torchrun on each."
        )
    if offline_mode:
        raise click.UsageError(
            "--offline-mode is not supported. To compile without running, call compileAndExport."
        )


def _instance_variables(rank: int, instances: int, replicas: int, ipus: int) -> dict[str, str]:
    numbers = {
        "POPDIST_NUM_TOTAL_REPLICAS": replicas * instances,
        "POPDIST_NUM_LOCAL_REPLICAS": replicas,
        "POPDIST_NUM_IPUS_PER_REPLICA": ipus,
        "POPDIST_REPLICA_INDEX_OFFSET": replicas * rank,
        "POPDIST_LOCAL_INSTANCE_INDEX": rank,
        "OMPI_COMM_WORLD_SIZE": instances,
        "OMPI_COMM_WORLD_RANK": rank,
        "OMPI_COMM_WORLD_LOCAL_SIZE": instances,
        "OMPI_COMM_WORLD_LOCAL_RANK": rank,
    }
    return {name: str(number) for name, number in numbers.items()}


def _ranks(text: str | None, count: int) -> frozenset[int] | None:
    if text is None:
        return None
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and int(part) < count for part in parts):
        raise click.UsageError(
            f"--only-output-from-instance takes numbers from 0 to {count - 1}, not {text!r}."
        )
    return frozenset(map(int, parts))


def _read_mpi_arguments(texts: Sequence[str]) -> tuple[dict[str, str], bool, Path | None]:
    """The variables to set, whether to tag each line of output, and where to keep a copy."""
    variables, tagged, folder = {}, False, None
    words = iter(word for text in texts for word in shlex.split(text))
    for word in words:
        if word == "-x":
            name, given, value = _value_of(word, words).partition("=")
            if given or name in os.environ:
                variables[name] = value if given else os.environ[name]
        elif word == "--tag-output":
            tagged = True
        elif word.partition("=")[0] == "--output-filename":
            folder = Path(word.partition("=")[2] or _value_of(word, words))
        elif word in _MPI_VALUES_WITHOUT_MEANING:
            for _ in range(_MPI_VALUES_WITHOUT_MEANING[word]):
                _value_of(word, words)
        elif word not in _MPI_SWITCHES_WITHOUT_MEANING:
            click.echo(f"Warning: the MPI argument {word!r} has no effect here.", err=True)
    return variables, tagged, folder


def _value_of(flag: str, words: Iterator[str]) -> str:
    value = next(words, None)
    if value is None:
        raise click.UsageError(f"The MPI argument {flag} needs a value.")
    return value
