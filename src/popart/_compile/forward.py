"""A network and its anchors as the function that the engine captures."""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from onnx import NodeProto
from torch import Tensor

from abele import capture, step
from abele.onnx import Mode, TensorType
from abele.step import Forward, Keep, Output, optim
from abele.step.tensor_ids import moment_id
from popart import reserved
from popart._compile.network import Network
from popart._config.dataflow import AnchorReturnType
from popart._config.options import SessionOptions
from popart._config.patterns import Patterns
from popart._model.annotations import stage_of
from popart.enums import AnchorReturnTypeId, GradientTensorTrackingMethod, SyntheticDataMode
from popart.errors import popart_exception

LOSS_SCALE, SCALE_COUNTS = "finalLossScale", "Accum___autoLossScaleStats"

_KEEP = {AnchorReturnTypeId.Final: Keep.LAST, AnchorReturnTypeId.Sum: Keep.SUM}
_PREFIXES = (reserved.GRADIENT, reserved.UPDATED, reserved.ACCUMULATOR, reserved.RESTORED)
_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity", "Concat", "Slice")
_SYNTHETIC: dict[SyntheticDataMode, step.Distribution] = {
    SyntheticDataMode.Zeros: "zeros",
    SyntheticDataMode.RandomNormal: "normal",
    SyntheticDataMode.RandomUniform: "uniform",
}


def subjects(anchors: Sequence[str]) -> Iterator[str]:
    """The ids of the model's own tensors that `anchors` may be about."""
    for id in anchors:
        yield id
        yield from (id.removeprefix(prefix) for prefix in _PREFIXES if id.startswith(prefix))


def not_a_tensor(id: str, reason: str) -> popart_exception:
    return popart_exception(f"Anchor tensor `{id}' not in Ir Tensors. {reason}")


@dataclass
class Trace:
    """Runs a network once during capture, and notes what a session needs to know of its tensors."""

    network: Network
    variables: Mapping[str, step.Variable]
    anchors: Mapping[str, AnchorReturnType]
    options: SessionOptions
    patterns: Patterns
    loss: str | None = None
    """Given for the forward pass of training, even if there is no `optimizer` to follow it."""
    optimizer: optim.Optimizer | None = None
    checkpoints: Set[str] = frozenset()
    """The results of the nodes before which recomputation cuts the forward pass."""

    def __post_init__(self) -> None:
        self.types: dict[str, TensorType] = {}
        self._reached: set[str] = set()
        self._floats: dict[str, Tensor] = {}
        self._node = NodeProto()
        names = self.network.interpreter.names
        self._watched = {
            id.removeprefix(reserved.GRADIENT)
            for id in self.anchors
            if id not in names and id.startswith(reserved.GRADIENT)
        }
        self._is_synthetic = self.options.syntheticDataMode != SyntheticDataMode.Off

    def capture(self, layout: step.Layout) -> step.Step:
        """The program for a run. Its outputs are the anchors, in order."""
        inputs = [] if self._is_synthetic else list(self.network.inputs.values())
        model = step.Model(self._forward, self.variables, inputs)
        captured = step.capture_step(model, layout, self.optimizer)
        for id in sorted(self._watched - self._reached):
            raise not_a_tensor(reserved.GRADIENT + id, f"The loss has no gradient for '{id}'.")
        return captured

    def _forward(self, variables: Mapping[str, Tensor], inputs: Sequence[Tensor]) -> Forward:
        network = self.network
        if self._is_synthetic:
            kind = _SYNTHETIC[self.options.syntheticDataMode]
            inputs = [step.synthetic(item, kind) for item in network.inputs.values()]
        mode = Mode(
            training=self.loss is not None,
            strided_groups=self.options.groupNormStridedChannelGrouping,
            fuse_softmax_loss=self.patterns.SoftMaxGradDirect,
            unfused=frozenset(self._watched),
        )
        tensors = {**variables, **dict(zip(network.inputs, inputs, strict=True))}
        values = network.interpreter.run(tensors, network.wanted, mode, self._define, self._enter)
        outputs = [
            Output(self._source(id, art, values, variables), _KEEP.get(art.id(), Keep.ALL))
            for id, art in self.anchors.items()
        ]
        if self.loss is None or self.optimizer is None:
            return Forward(outputs)
        if values[self.loss].numel() != 1:
            raise popart_exception(f"Loss tensor, '{self.loss}', must be a scalar tensor")
        if not values[self.loss].is_floating_point():
            raise popart_exception(f"Loss tensor, '{self.loss}', has no gradient. Make it a float.")
        tracked = self._tracked(values) if self.optimizer.auto_scale else []
        return Forward(outputs, values[self.loss], tracked)

    def _enter(self, node: NodeProto) -> AbstractContextManager[None]:
        self._node = node
        if not self.checkpoints.isdisjoint(node.output):
            capture.checkpoint()
        if self.options.enablePipelining and (stage := stage_of(node)) is not None:
            capture.enter_stage(stage)
        return capture.scope(node.name or next(iter(node.output), node.op_type))

    def _define(self, id: str, tensor: Tensor) -> Tensor:
        self.types[id] = TensorType.of(tensor)
        if not tensor.is_floating_point():
            return tensor
        if self.options.enableFloatingPointChecks:
            sources = [self._floats[name] for name in self._node.input if name in self._floats]
            if sources:
                message = f"Floating point exception: tensor '{id}' is not finite."
                tensor = step.checked_finite(tensor, sources, message)
            self._floats[id] = tensor
        if id in self._watched and self.optimizer is not None:
            # An op may return its input, but each id has a gradient of its own.
            tensor = tensor.clone().requires_grad_()
            tensor.register_hook(lambda grad: None if grad is None else self._reached.add(id))
        return tensor

    def _source(
        self,
        id: str,
        art: AnchorReturnType,
        values: Mapping[str, Tensor],
        variables: Mapping[str, Tensor],
    ) -> step.Source:
        weights = self.optimizer.rules if self.optimizer else {}
        if id in weights:
            is_before = (
                self.options.getAccumulationFactor() > 1 and art.id() != AnchorReturnTypeId.Final
            )
            return variables[id] if is_before else step.Updated(id)
        if id in self.network.interpreter.updated and id in variables:
            return variables[id]
        if (
            self.optimizer is not None
            and (source := self._made_by_training(id, values)) is not None
        ):
            return source
        if id not in values:
            raise not_a_tensor(
                id, "Anchor a tensor of the main graph or, in training, its gradient."
            )
        return values[id]

    def _made_by_training(self, id: str, values: Mapping[str, Tensor]) -> step.Source | None:
        assert self.optimizer is not None
        if self.optimizer.auto_scale and id in (LOSS_SCALE, SCALE_COUNTS):
            return step.Scaling.SCALE if id == LOSS_SCALE else step.Scaling.COUNTS
        prefix, _, subject = id.partition("___")
        rule = self.optimizer.rules.get(subject)
        match prefix + "___":
            case reserved.GRADIENT if subject in self._watched and subject in values:
                return step.Gradient(values[subject])
            case reserved.RESTORED if subject in values:
                return values[subject]
            case reserved.UPDATED if rule:
                return step.Updated(subject)
            case reserved.ACCUMULATOR if rule:
                return step.Accumulated(subject)
        if rule is None:
            return None
        with capture.current().paused():
            moments = {moment_id(rule, each, subject): each for each in optim.moments_of(rule)}
        return step.Updated(subject, moments[id]) if id in moments else None

    def _tracked(self, values: Mapping[str, Tensor]) -> list[Tensor]:
        """The tensors whose gradients steer automatic loss scaling."""
        settings, nodes = self.options.automaticLossScalingSettings, self.network.nodes
        match settings.gradientTensorTrackingMethod:
            case GradientTensorTrackingMethod.GradientsOfUserSpecifiedTensors:
                ids = list(settings.toTrackTensors or ())
            case GradientTensorTrackingMethod.ConvAndMatmulGradients:
                ids = [id for node in nodes if node.op_type in _PRODUCTS for id in node.input[:2]]
            case _:
                ids = [
                    id for node in nodes if node.op_type not in _VIEWS for id in node.input if id
                ]
        if unknown := sorted(set(ids) - values.keys()):
            raise popart_exception(f"toTrackTensors names {unknown}, which training does not use.")
        tensors = [values[id] for id in dict.fromkeys(ids)]
        tracked = [x for x in tensors if x.dtype == torch.float16 and x.requires_grad]
        if not tracked:
            raise popart_exception(
                "[AutomaticLossScale transform] "
                "No tracked gradient tensors of type fp16 were found."
            )
        return tracked
