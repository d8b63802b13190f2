"""Everything that making a session works out: the engine's program, its streams and its weights."""

import copy
import reprlib
from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from abele import step
from abele.onnx import TensorType, torch_dtype
from abele.runtime import training
from abele.runtime.session import Session
from abele.step import names, optim
from abele.step.tensor_ids import MOMENT_PREFIXES, moment_id
from popart import reserved
from popart._compile import placement, randomness, recomputation, rules
from popart._compile.forward import Trace, subjects
from popart._compile.network import Network
from popart._compile.runner import Runner
from popart._compile.weights import HostWeights
from popart._config.dataflow import AnchorReturnType, DataFlow
from popart._config.devices import DeviceInfo
from popart._config.optimizers import Optimizer
from popart._config.options import SessionOptions
from popart._config.patterns import Patterns
from popart._model import files
from popart.enums import MeanReductionStrategy, ReductionType
from popart.errors import popart_exception, popart_runtime_error, translated
from popart.log import getLogger
from popart.tensorinfo import InputShapeInfo

_SCALING_STATE = {
    "lossScaleExponent": names.SCALE_EXPONENT,
    "lossScaleUpdateCount": names.SCALE_AGE,
}


class Plan:
    """A captured model and the engine that runs it. Making one raises every error of the model."""

    @translated()
    def __init__(
        self,
        source: files.Source,
        dataflow: DataFlow,
        device: DeviceInfo,
        shapes: InputShapeInfo | None,
        patterns: Patterns | None,
        options: SessionOptions | None,
        loss: str | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        if not isinstance(dataflow, DataFlow) or not isinstance(device, DeviceInfo):
            raise TypeError("A session needs a DataFlow, and a device from the DeviceManager.")
        self.dataflow, self.optimizer = copy.copy(dataflow), copy.deepcopy(optimizer)
        self.options, self.patterns = copy.deepcopy(
            (options or SessionOptions(), patterns or Patterns())
        )
        self.loss, self.is_training = loss, optimizer is not None
        model = files.read_model(source)
        placement.check_options(self.options, device, self.is_training)
        self.layout = _layout(self.options, dataflow)
        wanted = [*subjects(dataflow.anchors()), *([loss] if loss else [])]
        self.network = Network(model, wanted, shapes or InputShapeInfo(), self.layout.all_replicas)
        placement.check_placement(
            self.network.nodes, self.options, device, self.layout.iterations, self.is_training
        )
        self._check_something_is_computed()
        self.variables = self.network.variables(self._changeable())
        self.scalars = self._scalars()
        anchors = {id: dataflow.art(id) for id in dataflow.anchors()}
        self.main, self.computed = self._capture(anchors, self._compiled_optimizer())
        """`computed` has the type of each tensor of the model that the program needs."""
        self.network.log_nodes(self.computed)
        placement.check_serialisation(self.network.nodes, self.computed)
        self.engine = self.main.engine
        self.weights = self._initial_weights()

    @cached_property
    def types(self) -> dict[str, TensorType]:
        """The type of every tensor that has an id, on one replica."""
        types = {
            id: TensorType(self.network.interpreter.narrow(each.dtype), each.shape)
            for id, each in self.computed.items()
        }
        types |= {reserved.GRADIENT + id: types[id] for id in self.engine.step.trained}
        for id, held in self.weights.held.items():
            if held.slot and id not in types:
                types[id] = TensorType.of(self.engine.read(held.slot)[0])
        for each in self.main.transfers.anchors:
            types[each.id] = TensorType(
                torch_dtype(np_dtype_to_tensor_dtype(each.dtype)), each.shape
            )
        return types

    def forward_only(self) -> Runner:
        """The forward pass alone, with the weights and random state as they are now."""
        runner = self._forward_only
        for slot in map(names.variable, self.variables):
            stack = self.engine.read(slot)
            runner.engine.write(slot, stack[: len(runner.engine.read(slot))])
        randomness.copy(self.engine, runner.engine)
        return runner

    def without_recomputation(self) -> step.Step:
        """The program that gives the same results and keeps every activation."""
        anchors = {id: self.dataflow.art(id) for id in self.dataflow.anchors()}
        return self._trace(anchors, self.engine.step.optimizer, set()).capture(self.layout)

    def replace_optimizer(self, new: Optimizer) -> None:
        assert self.optimizer is not None
        if reason := self.optimizer.difference(new):
            raise popart_runtime_error(f"New optimizer is not a valid replacement. {reason}")
        self.optimizer = copy.deepcopy(new)
        self.scalars.update(self._scalars())
        training.set_hypers(self.engine, rules.hypers(new), new.getLossScalingVal())

    @cached_property
    def _forward_only(self) -> Runner:
        anchors = {
            id: self.dataflow.art(id) for id in self.dataflow.anchors() if id in self.computed
        }
        return self._capture(anchors, None)[0]

    def _check_something_is_computed(self) -> None:
        known = self.network.interpreter.names
        if self.is_training and self.loss not in known:
            raise popart_exception(f"Could not find the loss tensor '{self.loss}' in the model.")
        if not self.is_training and not self.dataflow.nAnchors():
            raise popart_exception("User must specify an anchor tensor when doing inference.")
        if not (self.is_training or self.network.nodes) and known.issuperset(
            self.dataflow.anchors()
        ):
            raise popart_exception(
                "All operations in the main graph were pruned, nothing to compute"
            )

    def _scalars(self) -> dict[str, np.generic]:
        """The anchors that are numbers of the optimizer, which the host already knows."""
        if self.optimizer is None:
            return {}
        found = rules.scalars(self.optimizer, self.layout.summands)
        return {
            id: (np.float16 if found[id][1] else np.float32)(found[id][0])
            for id in self.dataflow.anchors()
            if id in found and id not in self.network.needed
        }

    def _compiled_optimizer(self) -> optim.Optimizer | None:
        if self.optimizer is None:
            return None
        clipped = (id for clip in self.optimizer.clips for id in clip.weightIds or ())
        named = {*self.optimizer.specific, *clipped}
        if unknown := sorted(named - self.network.interpreter.initializers.keys()):
            getLogger("session").warn(f"The optimizer names {unknown}, which are not weights.")
        return rules.compiled(self.optimizer, self.network.weights(self.variables), self.options)

    def _changeable(self) -> Collection[str]:
        if self.optimizer is not None:
            return self.network.parameters(self.optimizer.specific)
        return () if self.options.constantWeights else self.network.interpreter.initializers

    def _capture(
        self, anchors: Mapping[str, AnchorReturnType], optimizer: optim.Optimizer | None
    ) -> tuple[Runner, dict[str, TensorType]]:
        automatic = self.options.autoRecomputation
        cuts = recomputation.checkpoints(self.network.nodes, automatic) if optimizer else set()
        trace = self._trace(anchors, optimizer, cuts)
        engine = Session(trace.capture(self.layout))
        runner = Runner(
            engine, self.network, anchors, self.scalars, self.options.enablePrefetchDatastreams
        )
        return runner, trace.types

    def _trace(
        self,
        anchors: Mapping[str, AnchorReturnType],
        optimizer: optim.Optimizer | None,
        checkpoints: set[str],
    ) -> Trace:
        computed = {id: art for id, art in anchors.items() if id not in self.scalars}
        return Trace(
            self.network,
            self.variables,
            computed,
            self.options,
            self.patterns,
            self.loss,
            optimizer,
            checkpoints,
        )

    def _initial_weights(self) -> HostWeights:
        """Give the engine its first state: the model's, or a fresh one where the model has none."""
        engine = self.engine
        weights = HostWeights(
            self.network, engine, {id: names.variable(id) for id in self.variables}
        )
        weights.to_device()
        if self.optimizer is None or engine.step.optimizer is None:
            return weights
        training.set_hypers(
            engine, rules.hypers(self.optimizer), self.optimizer.getLossScalingVal()
        )
        training.reset_moments(engine)
        if self.options.disableOptimizerStateTensorStreams:
            return weights
        moments = {
            moment_id(engine.step.optimizer.rules[id], moment, id): (slot, id)
            for id in engine.step.trained
            for moment, slot in training.moment_slots(engine, id).items()
        }
        _check_saved_moments(weights.held, moments, engine.step.trained)
        for id, (slot, owner) in moments.items():
            weights.add_state(id, slot, owner)
        for id, slot in _SCALING_STATE.items():
            if engine.holds(slot):
                weights.add_state(id, slot, None)
        return weights


def _check_saved_moments(
    initializers: Collection[str], kept: Collection[str], trained: Collection[str]
) -> None:
    """Warn of a checkpoint from which this optimizer cannot simply carry on."""
    possible = {prefix + id for prefix in MOMENT_PREFIXES for id in trained}
    saved = possible.intersection(initializers)
    if saved and saved != set(kept):
        getLogger("session").warn(
            "The model holds the state of another optimizer, or of other weights. These start "
            f"afresh: {reprlib.repr(sorted(set(kept) - saved))}. These are not used: "
            f"{reprlib.repr(sorted(saved - set(kept)))}. The rest are loaded by name."
        )


def _layout(options: SessionOptions, dataflow: DataFlow) -> step.Layout:
    replicas = placement.local_replicas(options)
    everyone = options.getGlobalReplicationFactor()
    offset = options.globalReplicaOffset if options.enableDistributedReplicatedGraphs else 0
    if everyone % replicas or offset % replicas or not 0 <= offset < everyone:
        raise popart_exception(
            f"globalReplicationFactor {everyone} and the smaller globalReplicaOffset {offset} must "
            f"be multiples of the {replicas} replicas that each process has."
        )
    strategy = options.meanAccumulationAndReplicationReductionStrategy
    return step.Layout(
        dataflow.batchesPerStep(),
        options.getAccumulationFactor(),
        replicas,
        mean=options.accumulationAndReplicationReductionType == ReductionType.Mean,
        running_mean=strategy == MeanReductionStrategy.Running,
        process=offset // replicas,
        processes=everyone // replicas,
    )
