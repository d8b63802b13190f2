"""`replicaGrouping`: a parameter whose rows are the values of different groups of replicas."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from poptorch._config.option_store import member, whole_number
from poptorch._errors import Error
from poptorch._logging import logger
from poptorch.enums import CommGroupType, VariableRetrievalMode

Request = tuple[CommGroupType, int, VariableRetrievalMode]


class Grouping(NamedTuple):
    groups: tuple[tuple[int, ...], ...]
    """The replicas that sum their gradients."""
    rows: tuple[int, ...]
    """The row of the host's tensor that each replica uses."""

    def spread(self, tensor: Tensor) -> Tensor:
        """A row for each replica, from the host's rows."""
        return tensor[list(self.rows)]

    def collect(self, stack: Tensor) -> Tensor:
        """The host's rows, from the first replica that uses each."""
        return stack[[self.rows.index(row) for row in range(max(self.rows) + 1)]]


def groupings_of(
    module: nn.Module, requests: Mapping[str, Request], replicas: int
) -> dict[str, Grouping | None]:
    """The grouping of each parameter that `requests` names."""
    parameters = dict(module.named_parameters(remove_duplicate=False)) if requests else {}
    if unknown := sorted(requests.keys() - parameters.keys()):
        logger.warning(
            "per_replica_params names %s, but the model has no such parameter, so that has no "
            "effect. Use the names that named_parameters() gives.",
            ", ".join(unknown),
        )
    return {
        name: _grouping_of(name, parameters[name], replicas, *request)
        for name, request in requests.items()
        if name in parameters
    }


def _grouping_of(
    name: str,
    parameter: Tensor,
    replicas: int,
    comm_group_type: CommGroupType,
    shards: int,
    variable_retrieval_mode: VariableRetrievalMode,
) -> Grouping | None:
    """What `replicaGrouping` asks for, or None if all the replicas share the parameter."""
    kind = member("comm_group_type", comm_group_type, CommGroupType)
    retrieval = member("variable_retrieval_mode", variable_retrieval_mode, VariableRetrievalMode)
    if kind is CommGroupType.All:
        return None
    if parameter.dim() == 0:
        raise Error(f"Scalars cannot be passed as per-replica weights. Give {name} a row a group.")
    size = 1 if kind is CommGroupType.NoGrouping else whole_number("shards", shards)
    if replicas % size:
        raise Error(f"The {size} shards of {name} must divide the replication factor {replicas}.")
    count, everyone = replicas // size, tuple(range(replicas))
    rows = tuple(r % count if kind is CommGroupType.Orthogonal else r // size for r in everyone)
    groups = tuple(tuple(r for r in everyone if rows[r] == group) for group in range(count))
    if parameter.shape[0] == count:
        return Grouping(groups, rows)
    if retrieval is VariableRetrievalMode.AllReplicas and parameter.shape[0] == replicas:
        return Grouping(groups, everyone)
    raise Error(
        f"{name} has the shape {list(parameter.shape)}, but its first dimension must count the "
        f"{count} groups that {replicas} replicas form with {size} in each."
    )


def offer_grouping(parameter: Tensor, method: Callable[..., None]) -> None:
    """Give `parameter` itself the method `replicaGrouping`, which is left out when it is saved."""
    own = vars(parameter)
    own.update(replicaGrouping=method, __getstate__=partial(_saved_attributes, own))


def _saved_attributes(own: dict[str, Any]) -> dict[str, Any]:
    return {
        key: item for key, item in own.items() if key not in ("replicaGrouping", "__getstate__")
    }
