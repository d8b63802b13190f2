"""What a run streams in and out."""

import operator
from collections.abc import Iterable, Mapping

from popart.enums import AnchorReturnTypeId, ExchangeStrategy, ReplicatedStreamMode, TileSet
from popart.errors import popart_exception

_RETURN_TYPES = {kind.name.upper(): kind for kind in AnchorReturnTypeId}


class InputSettings:
    """How an input is streamed. Positional arguments are told apart by their types."""

    def __init__(
        self,
        *args: TileSet | ExchangeStrategy | ReplicatedStreamMode,
        tileSet: TileSet = TileSet.Compute,
        exchangeStrategy: ExchangeStrategy = ExchangeStrategy.JustInTime,
        replicatedStreamMode: ReplicatedStreamMode = ReplicatedStreamMode.Replicate,
    ) -> None:
        self._tiles, self._strategy, self._mode = tileSet, exchangeStrategy, replicatedStreamMode
        for argument in args:
            match argument:
                case TileSet():
                    self._tiles = argument
                case ExchangeStrategy():
                    self._strategy = argument
                case ReplicatedStreamMode():
                    self._mode = argument
                case _:
                    raise TypeError(f"{argument!r} is not a setting of an input.")

    def tileSet(self) -> TileSet:
        """Which tiles of an IPU would receive the input."""
        return self._tiles

    def exchangeStrategy(self) -> ExchangeStrategy:
        """When an IPU would fetch the input."""
        return self._strategy

    def replicatedStreamMode(self) -> ReplicatedStreamMode:
        """Whether each replica gets its own data."""
        return self._mode


class AnchorReturnType:
    """Which values of a tensor a run returns: "All", "Final", "Sum", or "EveryN" with a period."""

    def __init__(
        self,
        artString: str = "All",
        *args: int | TileSet | ExchangeStrategy,
        returnPeriod: int | None = None,
        tileSet: TileSet = TileSet.Compute,
        exchangeStrategy: ExchangeStrategy = ExchangeStrategy.JustInTime,
    ) -> None:
        if artString.upper() not in _RETURN_TYPES:
            raise popart_exception(f"Invalid anchor return type ID supplied: {artString}")
        self._id = _RETURN_TYPES[artString.upper()]
        self._tiles, self._strategy = tileSet, exchangeStrategy
        for argument in args:
            match argument:
                case TileSet():
                    self._tiles = argument
                case ExchangeStrategy():
                    self._strategy = argument
                case _:
                    returnPeriod = operator.index(argument)
        if self._id != AnchorReturnTypeId.EveryN and returnPeriod is not None:
            raise popart_exception(
                "A return period should not be supplied for this anchor return type"
            )
        if self._id == AnchorReturnTypeId.EveryN and returnPeriod is None:
            raise popart_exception("Must specify return period with option 'EVERYN'")
        if returnPeriod is not None and returnPeriod < 1:
            raise popart_exception("Anchor return period must be greater than zero")
        self._period = returnPeriod

    def id(self) -> AnchorReturnTypeId:
        """Which of the four return types this is."""
        return self._id

    def rp(self) -> int:
        """The period of an "EveryN" anchor."""
        if self._period is None:
            raise popart_exception(f"An anchor of type {self._id.name} has no return period.")
        return self._period

    def tileSet(self) -> TileSet:
        """Which tiles of an IPU would send the anchor."""
        return self._tiles

    def exchangeStrategy(self) -> ExchangeStrategy:
        """When an IPU would send the anchor."""
        return self._strategy

    def __repr__(self) -> str:
        period = f", {self._period}" if self._period else ""
        return f"AnchorReturnType({self._id.name!r}{period})"


class DataFlow:
    """How many batches one run takes, and which tensors (its anchors) it returns."""

    def __init__(
        self,
        batchesPerStep: int = 1,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Iterable[str] = (),
    ) -> None:
        if isinstance(anchorTensors, str):
            raise TypeError(f"DataFlow takes a list of anchors. Pass [{anchorTensors!r}].")
        if not isinstance(anchorTensors, Mapping):
            art = anchorReturnType or AnchorReturnType("All")
            anchorTensors = dict.fromkeys([*anchorTensors, *anchorIds], art)
        for id, art in anchorTensors.items():
            if not isinstance(id, str) or not isinstance(art, AnchorReturnType):
                raise TypeError(
                    f"DataFlow maps tensor ids to AnchorReturnType objects, not {id!r} to {art!r}."
                )
        self._anchors = dict(sorted(anchorTensors.items()))
        self.setBatchesPerStep(batchesPerStep)

    def setBatchesPerStep(self, batchesPerStep: int) -> None:
        """Change the number of batches, for sessions that are made afterwards."""
        if batchesPerStep < 1:
            raise popart_exception(f"batchesPerStep is {batchesPerStep}, but must be at least 1.")
        for art in self._anchors.values():
            period = art.rp() if art.id() == AnchorReturnTypeId.EveryN else 1
            if period > batchesPerStep:
                raise popart_exception("Return period must be <= to the number of batches per step")
            if batchesPerStep % period:
                raise popart_exception(
                    "Return period must be a factor of the number of batches per step"
                )
        self._batches = operator.index(batchesPerStep)

    def batchesPerStep(self) -> int:
        """How many batches one run takes. In training, each ends with an update."""
        return self._batches

    def anchors(self) -> list[str]:
        """The anchored ids, sorted."""
        return list(self._anchors)

    def nAnchors(self) -> int:
        """The number of anchors."""
        return len(self._anchors)

    def isAnchored(self, id: str) -> bool:
        """Whether a run returns the tensor `id`."""
        return id in self._anchors

    def art(self, id: str) -> AnchorReturnType:
        """The return type of an anchor."""
        if id not in self._anchors:
            raise popart_exception(f"Tensor {id!r} is not an anchor of this DataFlow.")
        return self._anchors[id]

    def __repr__(self) -> str:
        return f"DataFlow({self._batches}, {self._anchors})"
