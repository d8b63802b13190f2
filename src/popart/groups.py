"""Groups of replicas, and weights that differ from group to group."""

from collections.abc import Sequence
from dataclasses import dataclass

from abele.onnx import spaced
from popart.enums import CommGroupType, VariableRetrievalMode
from popart.errors import popart_exception


@dataclass
class CommGroup:
    """A division of the replicas into groups of `replicaGroupSize`."""

    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0


class VariableSettings:
    """Gives each group of replicas its own copy of a weight.

    Made as `VariableSettings([commGroup] [, retrievalMode])`, or as
    `VariableSettings(stride, groupSize [, retrievalMode])` for members that are `stride` apart.
    """

    def __init__(
        self,
        *args: CommGroup | VariableRetrievalMode | int,
        sharedVariableDomain: CommGroup | None = None,
        retrievalMode: VariableRetrievalMode = VariableRetrievalMode.OnePerGroup,
    ) -> None:
        self._domain, self._mode = sharedVariableDomain or CommGroup(), retrievalMode
        numbers = []
        for argument in args:
            if isinstance(argument, CommGroup):
                self._domain = CommGroup(argument.type, argument.replicaGroupSize)
            elif isinstance(argument, VariableRetrievalMode):
                self._mode = argument
            else:
                numbers.append(int(argument))
        if len(numbers) not in (0, 2):
            raise TypeError(
                "VariableSettings takes a CommGroup, or both a stride and a group size."
            )
        self._stride = numbers[0] if numbers else None
        if numbers:
            kind = CommGroupType.Consecutive if numbers[0] == 1 else CommGroupType.Orthogonal
            self._domain = CommGroup(kind, numbers[1])
        self.verify()

    def verify(self) -> None:
        """Check that the groups are not empty."""
        sized = self._domain.type in (CommGroupType.Consecutive, CommGroupType.Orthogonal)
        if sized and (self._domain.replicaGroupSize < 1 or self._stride == 0):
            raise popart_exception(
                f"{self._domain.type.name} replica groups need a size and a stride of at least 1."
            )

    def getSharedVariableDomain(self) -> CommGroup:
        """The groups, as a `CommGroup`."""
        return self._domain

    def getRetrievalMode(self) -> VariableRetrievalMode:
        """Which copies `readWeights` returns."""
        return self._mode

    def getCommGroupType(self) -> CommGroupType:
        """How the replicas are divided."""
        return self._domain.type

    def getGroupSize(self) -> int:
        """The size that was given. `getRealGroupSize` covers the types that take none."""
        return self._domain.replicaGroupSize

    def isUsingCommGroup(self) -> bool:
        """Whether this was made from a `CommGroup` and not from a stride."""
        return self._stride is None

    def getStride(self, replicaCount: int = 0) -> int:
        """How far apart the members of a group are. Orthogonal groups need `replicaCount`."""
        if self._stride is not None:
            return self._stride
        if self._domain.type != CommGroupType.Orthogonal:
            return 1
        if not replicaCount:
            raise popart_exception("Pass the replica count to get an Orthogonal group's stride.")
        return self.getGroupCount(replicaCount)

    def getRealGroupSize(self, replicaCount: int) -> int:
        """How many of that many replicas share a copy."""
        sizes = {CommGroupType.All: replicaCount, CommGroupType.Ungrouped: 1}
        return sizes.get(self._domain.type, self._domain.replicaGroupSize)

    def getGroupCount(self, replicaCount: int) -> int:
        """How many copies that many replicas hold."""
        size = self.getRealGroupSize(replicaCount)
        if replicaCount % (size * (self._stride or 1)):
            raise popart_exception(
                f"{replicaCount} replicas cannot be divided into groups of {size}. "
                "Choose a group size (times its stride) that divides the replication factor."
            )
        return replicaCount // size

    def groups(self, replicaCount: int) -> list[list[int]]:
        """The members of each group."""
        size, stride = self.getRealGroupSize(replicaCount), self.getStride(replicaCount)
        firsts = map(self.getGroupRepresentative, range(self.getGroupCount(replicaCount)))
        return [list(range(first, first + size * stride, stride)) for first in firsts]

    def getGroupRepresentative(self, group: int) -> int:
        """The first member of a group."""
        if self._stride is not None:
            block, place = divmod(group, self._stride)
            return block * self._stride * self.getGroupSize() + place
        if self._domain.type == CommGroupType.Consecutive:
            return group * self.getGroupSize()
        return 0 if self._domain.type == CommGroupType.All else group

    def numReplicasReturningVariable(self, replicaCount: int) -> int:
        """How many copies `readWeights` returns."""
        if self._mode == VariableRetrievalMode.AllReplicas:
            return replicaCount
        return self.getGroupCount(replicaCount)

    def shapeOnHost(self, replica_shape: Sequence[int], replicaCount: int) -> list[int]:
        """The shape of the array that `readWeights` fills."""
        copies = self.numReplicasReturningVariable(replicaCount)
        return [copies, *replica_shape] if copies > 1 else list(replica_shape)

    def shapeOnReplica(self, full_shape: Sequence[int], replicaCount: int, name: str) -> list[int]:
        """The shape that ops see, given that of the initializer."""
        count = self.getGroupCount(replicaCount)
        if count == 1:
            return list(full_shape)
        if not full_shape or full_shape[0] != count:
            raise popart_exception(
                f"Weight {name!r} has shape {spaced(full_shape)}, but its {count} replica "
                f"groups each need a value. Give it a first dimension of {count}."
            )
        return list(full_shape[1:])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VariableSettings) and vars(self) == vars(other)


def encode(settings: VariableSettings) -> str:
    """`settings` as text for a model's metadata."""
    layout = (
        settings.getCommGroupType().name if settings.isUsingCommGroup() else settings.getStride()
    )
    return f"{layout} {settings.getGroupSize()} {settings.getRetrievalMode().name}"


def decode(text: str) -> VariableSettings:
    """The inverse of `encode`."""
    try:
        layout, size, mode = text.split()
        if layout.isdecimal():
            return VariableSettings(int(layout), int(size), VariableRetrievalMode[mode])
        group = CommGroup(CommGroupType[layout], int(size))
        return VariableSettings(group, VariableRetrievalMode[mode])
    except (KeyError, ValueError) as error:
        raise popart_exception(f"The model's variable settings {text!r} are damaged.") from error
