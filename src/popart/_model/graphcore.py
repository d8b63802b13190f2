"""`builder.aiGraphcore`: Graphcore's own ops."""

from collections.abc import Callable, Sequence
from typing import Any

from popart._model.annotations import COMM_GROUP
from popart._model.checks import check_counts, check_shape, check_window
from popart._model.losses import Ids, Losses
from popart._model.opsets import integer, real, subgraph, tensor_ids
from popart.debug import Debug, DebugContext, as_context
from popart.enums import CollectiveOperator, DataType, InitType, ScatterReduction
from popart.errors import popart_exception
from popart.groups import CommGroup
from popart.tensorinfo import onnx_code

Ints = Sequence[int]

_ANY = 1 << 31


def _plain(op_type: str, inputs: int, meaning: str) -> Callable[..., str]:
    """The method for an op that has no attributes."""

    def method(self: "AiGraphcore", args: Ids, debugContext: Debug = "") -> str:
        return self._one(op_type, args, inputs, debugContext)

    method.__name__, method.__doc__ = op_type.lower(), meaning
    return method


def _ints(values: Ints | None) -> list[int] | None:
    return None if values is None else list(map(integer, values))


class AiGraphcore(Losses):
    """The ops of the ai.graphcore domain. Each takes a list of input ids, and returns ids."""

    nop = _plain("Nop", 1, "x.")
    detach = _plain("Detach", 1, "x, with no gradient.")
    gelu = _plain("Gelu", 1, "GELU in its tanh approximation.")
    geluerf = _plain("GeluErf", 1, "Exact GELU.")
    swish = _plain("Swish", 1, "x * sigmoid(x).")
    expm1 = _plain("Expm1", 1, "exp(x) - 1.")
    log1p = _plain("Log1p", 1, "log(1 + x).")
    atan2 = _plain("Atan2", 2, "The angle of the point (b, a).")
    round = _plain("Round", 1, "The nearest integer, with halves away from zero.")
    nearbyint = _plain("NearbyInt", 1, "The nearest integer, with halves to even.")
    fmod = _plain("Fmod", 2, "The remainder of a / b, with the sign of a.")
    remainder = _plain("Remainder", 2, "The remainder of a / b, with the sign of b.")
    bitwisenot = _plain("BitwiseNot", 1, "~x.")
    bitwiseand = _plain("BitwiseAnd", 2, "a & b.")
    bitwiseor = _plain("BitwiseOr", 2, "a | b.")
    bitwisexor = _plain("BitwiseXor", 2, "a ^ b.")
    bitwisexnor = _plain("BitwiseXnor", 2, "~(a ^ b).")
    copyvarupdate = _plain("CopyVarUpdate", 2, "Store b in the initializer a, and return it.")
    splineweighting = _plain("SplineWeighting", 4, "Weigh x by weight, basis and index.")

    def tensorremap(self, args: Ids, remap_type: int = 0, debugContext: Debug = "") -> str:
        """x."""
        return self._one("TensorRemap", args, 1, debugContext, remap_type=int(remap_type))

    def scale(self, args: Ids, scale: float, debugContext: Debug = "") -> str:
        """scale * x."""
        return self._one("Scale", args, 1, debugContext, scale=real(scale))

    def scaledadd(
        self, args: Ids, scale0: float = 1.0, scale1: float = 1.0, debugContext: Debug = ""
    ) -> str:
        """scale0 * a + scale1 * b. A third and fourth input replace the scales."""
        scales = {"scale0": real(scale0), "scale1": real(scale1)}
        return self._one("ScaledAdd", args, (2, 4), debugContext, **scales)

    def incrementmod(
        self, args: Ids, increment: float, modulus: float, debugContext: Debug = ""
    ) -> str:
        """(x + increment) mod modulus."""
        numbers = {"increment": real(increment), "modulus": real(modulus)}
        return self._one("IncrementMod", args, 1, debugContext, **numbers)

    def reshape(self, args: str | Ids, shape: Ints, debugContext: Debug = "") -> str:
        """Reshape, with the shape as an attribute."""
        ids = [args] if isinstance(args, str) else args
        return self._one("Reshape", ids, 1, debugContext, shape=_ints(shape))

    def slice(
        self, args: Ids, ends: Ints, starts: Ints, axes: Ints = (), debugContext: Debug = ""
    ) -> str:
        """Slice, with the bounds as attributes."""
        bounds = {"ends": _ints(ends), "starts": _ints(starts), "axes": _ints(axes) or None}
        return self._one("Slice", args, 1, debugContext, **bounds)

    def reverse(self, args: Ids, dimensions: Ints, debugContext: Debug = "") -> str:
        """x, flipped along `dimensions`."""
        return self._one("Reverse", args, 1, debugContext, dimensions=_ints(dimensions))

    def subsample(self, args: Ids, strides: Ints, debugContext: Debug = "") -> str:
        """x[::strides[0], ::strides[1], ...]."""
        if 0 in strides:
            raise popart_exception(f"Strides invalid. 0 stride at index {list(strides).index(0)}")
        return self._one("Subsample", args, 1, debugContext, strides=_ints(strides))

    def depthtospace(
        self, args: Ids, blocksize: int, mode: str = "DCR", debugContext: Debug = ""
    ) -> str:
        """DepthToSpace of opset 11, in any opset."""
        return self._one("DepthToSpace", args, 1, debugContext, blocksize=blocksize, mode=mode)

    def init(
        self,
        shape: Ints,
        data_type: DataType | int,
        init_type: InitType | int,
        batch_axis: int | Debug = -1,
        debugContext: Debug = "",
    ) -> str:
        """A new tensor of zeros."""
        if isinstance(batch_axis, str | DebugContext):
            debugContext = batch_axis
        check_shape(shape)
        types = {"data_type": onnx_code(DataType(int(data_type))), "init_type": int(init_type)}
        return self._one("Init", [], 0, debugContext, shape=_ints(shape), **types)

    def groupnormalization(
        self, args: Ids, num_groups: int, epsilon: float = 1e-5, debugContext: Debug = ""
    ) -> list[str]:
        """From x, scale and bias: the result, the groups' means and their inverse deviations."""
        attributes = {"num_groups": num_groups, "epsilon": real(epsilon)}
        return self._add("GroupNormalization", args, 3, 3, debugContext, **attributes)

    def batchnormalization(
        self,
        args: Ids,
        num_outputs: int,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        debugContext: Debug = "",
    ) -> list[str]:
        """BatchNormalization whose running variance is unbiased, as PyTorch's is."""
        check_counts("BatchNormalization", "outputs", num_outputs, 1, 5)
        attributes = {"epsilon": real(epsilon), "momentum": real(momentum)}
        return self._add("BatchNormalization", args, 5, num_outputs, debugContext, **attributes)

    def lstm(self, args: Ids, outputFullSequence: int = 1, debugContext: Debug = "") -> list[str]:
        """From x, weights [, bias, initial state, lengths]: the output and the last cell state."""
        whole = int(outputFullSequence)
        return self._add("LSTM", args, (2, 5), 2, debugContext, output_full_sequence=whole)

    def multiconv(
        self,
        args: Sequence[Ids],
        dilations: Sequence[Ints] = (),
        inDilations: Sequence[Ints] = (),
        pads: Sequence[Ints] = (),
        outPads: Sequence[Ints] = (),
        strides: Sequence[Ints] = (),
        availableMemoryProportions: Sequence[float] = (),
        partialsTypes: Sequence[str] = (),
        planType: str | None = None,
        perConvReservedTiles: int | None = None,
        cycleBackOff: float | None = None,
        enableConvDithering: Sequence[int] = (),
        debugContext: Debug = "",
    ) -> list[str]:
        """A convolution for each `[x, w]` or `[x, w, bias]`. The last options only tune."""
        geometry = {
            "dilations": dilations,
            "inDilations": inDilations,
            "pads": pads,
            "outPads": outPads,
            "strides": strides,
        }
        tuning = {
            "availableMemoryProportions": availableMemoryProportions,
            "partialsTypes": partialsTypes,
            "enableConvDithering": enableConvDithering,
        }
        for name, sets in {**geometry, **tuning}.items():
            if len(sets) not in (0, len(args)):
                raise popart_exception(
                    f"MultiConv: number of {name} parameter sets ({len(sets)}) "
                    f"does not match the number of input sets ({len(args)})"
                )
        inputs = []
        for index, conv in enumerate(map(tensor_ids, args)):
            own = {name: _ints(sets[index]) for name, sets in geometry.items() if len(sets)}
            inputs += self._conv_inputs(conv, own)
        flat = {
            k: _ints([n for each in sets for n in each]) or None for k, sets in geometry.items()
        }
        return self._add("MultiConv", inputs, (3, _ANY), len(args), debugContext, **flat)

    def dynamicslice(
        self, args: Ids, axes: Ints, sizes: Ints, noOverlap: int = 0, debugContext: Debug = ""
    ) -> str:
        """From x and offsets: the window of `sizes` that starts at the offsets along `axes`."""
        return self._window("DynamicSlice", args, (2, 3), axes, sizes, debugContext)

    def dynamicupdate(
        self, args: Ids, axes: Ints, sizes: Ints, noOverlap: int = 0, debugContext: Debug = ""
    ) -> str:
        """From x, offsets and a window: x with the window replaced."""
        return self._window("DynamicUpdate", args, 3, axes, sizes, debugContext)

    def dynamicadd(self, args: Ids, axes: Ints, sizes: Ints, debugContext: Debug = "") -> str:
        """From x, offsets and a window: x with the window added in."""
        return self._window("DynamicAdd", args, 3, axes, sizes, debugContext)

    def dynamiczero(self, args: Ids, axes: Ints, sizes: Ints, debugContext: Debug = "") -> str:
        """From x and offsets: x with zeros in the window."""
        return self._window("DynamicZero", args, 2, axes, sizes, debugContext)

    def sequenceslice(self, args: Ids, zeroUnused: int = 0, debugContext: Debug = "") -> str:
        """From source, target, counts and offsets in each: the target with those rows copied."""
        return self._one("SequenceSlice", args, 5, debugContext, zeroUnused=int(zeroUnused))

    def packedDataBlock(
        self,
        args: Ids,
        maxSequenceLengths: Ints,
        resultSize: int,
        callbackBatchSize: int,
        callback: Any,
        debugContext: Debug = "",
    ) -> str:
        """Unpack sequences, run the subgraph `callback` on batches, and pack the results."""
        return self._one(
            "PackedDataBlock",
            args,
            (5, _ANY),
            debugContext,
            maxSequenceLengths=_ints(maxSequenceLengths),
            resultSize=resultSize,
            callbackBatchSize=callbackBatchSize,
            callback=subgraph(callback),
        )

    def call(
        self,
        args: Ids,
        num_outputs: int,
        callee: Any,
        debugName: Debug = "",
        debugContext: Debug = "",
    ) -> list[str]:
        """The outputs of the subgraph `callee`."""
        graph, context = subgraph(callee), as_context(debugName or debugContext)
        weights = {tensor.name for tensor in graph.initializer}
        inputs = [each for each in graph.input if each.name not in weights]
        for what, given, expected in [
            ("inputs", len(args), inputs),
            ("outputs", num_outputs, graph.output),
        ]:
            if given != len(expected):
                raise popart_exception(
                    f"For CallOp '{context.name}', number of {what} ({given}) "
                    f"does not match that of the callee subgraph ({len(expected)})"
                )
        return self._add("Call", args, len(args), num_outputs, context, callee=graph)

    def shapeddropout(
        self, args: Ids, shape: Ints, ratio: float = 0.5, debugContext: Debug = ""
    ) -> str:
        """Dropout with a mask of `shape`, which is broadcast."""
        return self._one(
            "ShapedDropout", args, 1, debugContext, shape=_ints(shape), ratio=real(ratio)
        )

    def sort(
        self,
        args: Ids,
        axis: int = -1,
        descending: int = 0,
        stable: int = 0,
        debugContext: Debug = "",
    ) -> list[str]:
        """The sorted values and their indices."""
        order = {"axis": axis, "descending": int(descending), "stable": int(stable)}
        return self._add("Sort", args, 1, 2, debugContext, **order)

    def bucketize(self, args: Ids, right: int = 0, debugContext: Debug = "") -> str:
        """From x and boundaries: the bucket of each element."""
        return self._one("Bucketize", args, 2, debugContext, right=int(right))

    def reducemedian(
        self, args: Ids, axes: Ints | None = None, keepdims: int = 1, debugContext: Debug = ""
    ) -> list[str]:
        """The lower median, and its index within the flattened `axes`."""
        attributes = {"axes": _ints(axes), "keepdims": int(keepdims)}
        return self._add("ReduceMedian", args, 1, 2, debugContext, **attributes)

    def scatterreduce(
        self,
        args: Ids,
        axis_size: int,
        axis: int = -1,
        reduction: ScatterReduction = ScatterReduction.Sum,
        enable_index_broadcast: int = 1,
        debugContext: Debug = "",
    ) -> str:
        """From values, indices [, initial values]: the values combined at their indices."""
        return self.groupedscatterreduce(
            args, axis_size, axis, reduction, 1, enable_index_broadcast, debugContext
        )

    def groupedscatterreduce(
        self,
        args: Ids,
        axis_size: int,
        axis: int = -1,
        reduction: ScatterReduction = ScatterReduction.Sum,
        group_size: int = 1,
        enable_index_broadcast: int = 1,
        debugContext: Debug = "",
    ) -> str:
        """`scatterreduce` for each slice of a leading dimension of `group_size`."""
        return self._one(
            "ScatterReduce",
            args,
            (2, 3),
            debugContext,
            axis_size=axis_size,
            axis=axis,
            reduction=reduction.name.replace("NoReduction", "None").lower(),
            group_size=group_size,
            enable_index_broadcast=int(enable_index_broadcast),
        )

    def groupedgather(
        self, args: Ids, axis: int = 0, group_size: int = 1, debugContext: Debug = ""
    ) -> str:
        """Gather for each slice of a leading dimension of `group_size`."""
        return self._one("GroupedGather", args, 2, debugContext, axis=axis, group_size=group_size)

    def normalize_image(self, args: Ids, scale: float = 1.0, debugContext: Debug = "") -> str:
        """(image * scale - offsets) * scales, padded from three channels to four."""
        return self._one("NormalizeImage", args, 3, debugContext, scale=real(scale))

    def splinebasis(self, args: Ids, degree: int, debugContext: Debug = "") -> list[str]:
        """From coordinates, kernel sizes and which are open: B-spline bases and weight indices."""
        return self._add("SplineBasis", args, 3, 2, debugContext, degree=degree)

    def replicatedallreduce(
        self,
        args: Ids,
        collectiveOperator: CollectiveOperator | None = None,
        commGroup: CommGroup | None = None,
        debugContext: Debug = "",
    ) -> str:
        """x combined over a group of replicas: by default, summed over all of them."""
        return self._collective(
            "ReplicatedAllReduce", args, collectiveOperator, commGroup, debugContext
        )

    def replicatedreducescatter(
        self,
        args: Ids,
        collectiveOperator: CollectiveOperator | None = None,
        commGroup: CommGroup | None = None,
        debugContext: Debug = "",
    ) -> str:
        """This replica's share of the flattened `replicatedallreduce`."""
        return self._collective(
            "ReplicatedReduceScatter", args, collectiveOperator, commGroup, debugContext
        )

    def ctcbeamsearchdecoder(
        self,
        args: Ids,
        blank: int = 0,
        beam_width: int = 100,
        top_paths: int = 1,
        debug_context: Debug = "",
    ) -> list[str]:
        """From log-probabilities and lengths: the best paths' scores, lengths and labels."""
        search = {"blank": blank, "beam_width": beam_width, "top_paths": top_paths}
        return self._add("CtcBeamSearchDecoder", args, 2, 3, debug_context, **search)

    def abort(self, args: Ids, debugContext: Debug = "") -> None:
        """Stop the run: always, or with an input, if that is not zero."""
        self._add("Abort", args, (0, 1), 0, debugContext)

    def printtensor(
        self,
        args: Ids,
        print_gradient: int = 1,
        debugContext: Debug = "",
        title: str = "",
        summariseThreshold: int = 1000,
        edgeItems: int = 3,
        maxLineWidth: int = 75,
        digits: int = 8,
        floatFormat: int = 0,
        separator: str = " ",
        openBracket: str = "[",
        closeBracket: str = "]",
    ) -> str:
        """x, which is printed to stderr each time it is computed."""
        return self._one(
            "PrintTensor",
            args,
            1,
            debugContext,
            print_gradient=int(print_gradient),
            title=title or None,
            summariseThreshold=summariseThreshold,
            edgeItems=edgeItems,
            maxLineWidth=maxLineWidth,
            digits=digits,
            floatFormat=int(floatFormat),
            separator=separator,
            openBracket=openBracket,
            closeBracket=closeBracket,
        )

    def _conv_inputs(self, ids: list[str], geometry: dict[str, list[int] | None]) -> list[str]:
        if len(ids) < 2:
            raise popart_exception(
                "Each convolution must have at least two inputs - data and weights"
            )
        if len(ids) > 3:
            raise popart_exception(
                "Each convolution can have at most three inputs - data, weights, and bias"
            )
        if not geometry.get("inDilations"):
            check_window(self._draft, ids, geometry, is_conv=True)
        return [*ids, ""][:3]

    def _window(
        self,
        op_type: str,
        args: Ids,
        inputs: int | tuple[int, int],
        axes: Ints,
        sizes: Ints,
        debug: Debug,
    ) -> str:
        return self._one(op_type, args, inputs, debug, axes=_ints(axes), sizes=_ints(sizes))

    def _collective(
        self,
        op_type: str,
        args: Ids,
        operator: CollectiveOperator | None,
        group: CommGroup | None,
        debug: Debug,
    ) -> str:
        members = {COMM_GROUP: group and [int(group.type), group.replicaGroupSize]}
        return self._one(
            op_type, args, 1, debug, collectiveOperator=operator and operator.name, **members
        )
