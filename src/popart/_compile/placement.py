"""Checks of a session's options and of where its ops are placed. Placement changes no result."""

from collections.abc import Mapping, Sequence

from onnx import NodeProto

from abele.onnx import TensorType
from popart._config.devices import DeviceInfo
from popart._config.options import SessionOptions
from popart._model.annotations import (
    PIPELINE_STAGE,
    SERIAL_FACTOR,
    SERIAL_MODE,
    VIRTUAL_GRAPH,
    attribute_of,
)
from popart.enums import DeviceType, ReductionType, VirtualGraphMode
from popart.errors import popart_exception, poplar_exception

_ENGINE_OPTION_GROUPS = (
    "autoReport",
    "debug",
    "exchange",
    "opt",
    "profiler",
    "streamCallbacks",
    "target",
)


def local_replicas(options: SessionOptions) -> int:
    return options.replicatedGraphCount if options.enableReplicatedGraphs else 1


def check_options(options: SessionOptions, device: DeviceInfo, training: bool) -> None:
    """Check that the options agree with each other, the device and the kind of session."""
    if min(options.replicatedGraphCount, options.accumulationFactor) < 1:
        raise popart_exception("replicatedGraphCount and accumulationFactor must be at least 1.")
    if options.accumulationFactor > 1 and not options.enableGradientAccumulation:
        raise popart_exception(
            "enableGradientAccumulation is false, but accumulationFactor > 1. Set both."
        )
    if options.enableGradientAccumulation and not training:
        raise popart_exception("Gradient Accumulation only available when training.")
    if options.accumulationAndReplicationReductionType == ReductionType.NoReduction:
        raise popart_exception("accumulationAndReplicationReductionType must be Sum or Mean.")
    if device.type != DeviceType.Cpu and device.numIpus % local_replicas(options):
        raise popart_exception(
            "For replicated graphs, the number of IPUs must be divisible by the replication "
            f"factor. There are {device.numIpus} for {local_replicas(options)} replicas."
        )
    if options.createImplicitPipeliningFwdOnlyProgram:
        _check_forward_only(options)
    if options.automaticLossScalingSettings.enabled and not training:
        raise popart_exception("Automatic loss scaling: Only compatible when doing training")


def check_engine_options(options: SessionOptions) -> None:
    """Engine options have no effect, but one from no known group is a mistake."""
    for key in options.engineOptions:
        if key.partition(".")[0] not in _ENGINE_OPTION_GROUPS:
            raise poplar_exception(f"Unrecognised option '{key}'")


def check_placement(
    nodes: Sequence[NodeProto],
    options: SessionOptions,
    device: DeviceInfo,
    batches: int,
    training: bool,
) -> None:
    """Check the virtual graphs and pipeline stages of the main graph's `nodes`."""
    mode = options.virtualGraphMode
    graphs = _numbers(nodes, VIRTUAL_GRAPH)
    if mode == VirtualGraphMode.Manual and (unplaced := _unmarked(nodes, graphs)):
        raise popart_exception(
            f"Either all ops in the main graph must have a virtual graph, or none. "
            f"{unplaced} have none."
        )
    if not options.enablePipelining:
        return
    ipus = device.numIpus // local_replicas(options)
    used = len(set(graphs.values())) if mode == VirtualGraphMode.Manual else ipus
    if mode == VirtualGraphMode.Off or used < 2:
        raise popart_exception(
            "Pipelining requires more than 1 IPU, and a virtualGraphMode other than Off."
        )
    stages = _numbers(nodes, PIPELINE_STAGE)
    if unstaged := _unmarked(nodes, stages):
        raise popart_exception(
            f"Only some ops have had their pipeline stage set. {unstaged} have none."
        )
    if mode == VirtualGraphMode.Manual:
        _check_stages(nodes, stages or graphs, graphs)
        _check_depth(len(set((stages or graphs).values())), options, batches, training)


def check_serialisation(nodes: Sequence[NodeProto], types: Mapping[str, TensorType]) -> None:
    """Check that each serialised MatMul can be split as it asks, though none ever is."""
    places = {"input_channels": (0, -2), "reducing_dim": (0, -1), "output_channels": (1, -1)}
    for node in nodes:
        mode, factor = attribute_of(node, SERIAL_MODE), attribute_of(node, SERIAL_FACTOR)
        name = mode.s.decode(errors="replace") if mode else ""
        if name in places and factor and factor.i and node.input[0] in types:
            operand, axis = places[name]
            size = int((1, *(types[node.input[operand]].shape or ()))[axis])
            if size % factor.i:
                raise popart_exception(
                    f"Invalid serialisation factor {factor.i} for {name.replace('_', ' ')} dim "
                    f"{size}. {name} dim should be a multiple of the serialisation factor"
                )


def _check_forward_only(options: SessionOptions) -> None:
    reasons = {
        "without implicit pipelining": not options.enablePipelining,
        "with explicit pipelining": options.enableExplicitMainLoops,
        "without gradient accumulation": not options.enableGradientAccumulation,
    }
    for reason, applies in reasons.items():
        if applies:
            raise popart_exception(
                f"Implicit pipelining forward-only program is not supported {reason}."
            )


def _numbers(nodes: Sequence[NodeProto], name: str) -> dict[str, int]:
    """The value of an attribute for each tensor whose node has it. Constants belong anywhere."""
    return {
        output: attribute.i
        for node in nodes
        if node.op_type != "Constant" and (attribute := attribute_of(node, name))
        for output in node.output
    }


def _unmarked(nodes: Sequence[NodeProto], numbers: Mapping[str, int]) -> list[str]:
    """If any node is marked, the first results of those that are not and that compute on data."""
    constants: set[str] = {""}
    unmarked = []
    for node in nodes:
        if node.op_type == "Shape" or constants.issuperset(node.input):
            constants.update(node.output)
        elif numbers and node.output and node.output[0] not in numbers:
            unmarked.append(node.output[0])
    return unmarked


def _check_stages(
    nodes: Sequence[NodeProto], stages: Mapping[str, int], graphs: Mapping[str, int]
) -> None:
    first_of_stage: dict[int, str] = {}
    for node in nodes:
        id = next(iter(node.output), "")
        if id not in stages:
            continue
        other = first_of_stage.setdefault(stages[id], id)
        if graphs.get(other) != graphs.get(id):
            raise popart_exception(
                f"Ops {other} and {id} have the same pipeline stage {stages[id]}, but different "
                f"virtual graph ids ({graphs.get(other)} and {graphs.get(id)})."
            )
        for source in node.input:
            if stages.get(source, stages[id]) > stages[id]:
                raise popart_exception(
                    f"Tensor {source} is consumed in an earlier pipeline stage than it is produced "
                    f"({stages[id]} and {stages[source]})."
                )


def _check_depth(stages: int, options: SessionOptions, batches: int, training: bool) -> None:
    needed = 2 * stages - 1 if training else stages
    name, depth = "batchesPerStep", batches
    if options.enableGradientAccumulation:
        name, depth = "gradient accumulation factor", options.accumulationFactor
    if depth < needed:
        raise popart_exception(
            f"For pipelining, depth ({name}) must be at least the number of stages, {needed}, "
            f"but is {depth}."
        )
