"""`trainingModel`, `inferenceModel` and the executor that they return."""

import copy
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from poptorch import optim
from poptorch._arguments import Arguments, Signature, Template
from poptorch._attachment import Attachment
from poptorch._blocks import module_repr
from poptorch._errors import Error
from poptorch._executable import Executable, translated_errors
from poptorch._host import Mirror, Wrapping, unwrapping, wrapping_of
from poptorch._logging import logger
from poptorch._optimizer_reader import Reading, read_optimizer
from poptorch._option_log import log_options
from poptorch._strategies import PipelinedExecution, ShardedExecution
from poptorch.enums import MeanReductionStrategy, OutputMode
from poptorch.options import Options


def trainingModel(
    model: "nn.Module | PoplarExecutor",
    options: Options | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> "PoplarExecutor":
    """Wrap `model` so that each call also computes gradients and updates the weights.

    `forward` must compute a loss and return it. The default optimizer is SGD at a rate of 0.01.
    """
    module = model.model if isinstance(model, PoplarExecutor) else model
    if optimizer is None:
        optimizer = optim.SGD(module.parameters(), lr=0.01)
    return PoplarExecutor(module, options, training=True, optimizer=optimizer)


def inferenceModel(
    model: "nn.Module | PoplarExecutor", options: Options | None = None
) -> "PoplarExecutor":
    """Wrap `model` so that each call runs its `forward`, compiled."""
    module = model.model if isinstance(model, PoplarExecutor) else model
    return PoplarExecutor(module, options, training=False)


class PoplarExecutor:
    """A module that is compiled on its first call and keeps its own copy of the weights.

    Attributes that it does not have itself are read from the module.
    """

    def __init__(
        self,
        model: nn.Module,
        options: Options | None,
        training: bool,
        optimizer: torch.optim.Optimizer | None = None,
    ):
        if not isinstance(model, nn.Module):
            raise TypeError(f"The model must be a torch.nn.Module, but it is {model!r}.")
        self._user_model = model
        self._training = training
        self._options = _own_options(options, training)
        self._optimizer: torch.optim.Optimizer | None = None
        self._reading: Reading | None = None
        self._executable: Executable | None = None
        self._executable_inputs: Template | None = None
        self._lock = threading.RLock()
        self._attachment = Attachment(self._options)
        with unwrapping(model):
            self._model = copy.copy(model)
        self._signature = Signature(self._model.forward)
        # A trainer's own wrapping. For inference, that of the trainer whose weights it follows.
        self._wrapping = wrapping_of(model)
        self._pulls_seen = -1
        if optimizer is not None:
            self.setOptimizer(optimizer)
        if training:
            self._wrapping = Wrapping(model, self.destroy)

    @property
    def model(self) -> nn.Module:
        """The user's module when training, and a shallow copy of it for inference."""
        return self._user_model if self._training else self._model

    @property
    def options(self) -> Options:
        """The executor's own frozen copy of its options."""
        return self._options

    def __getattr__(self, name: str) -> Any:
        if "_user_model" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.model, name)

    def __repr__(self) -> str:
        return module_repr(self._user_model)

    def __getstate__(self) -> dict[str, Any]:
        if self._training or self.isCompiled():
            raise Error(
                "Only an inference executor that is not compiled can be pickled or copied. "
                "Use its .model, or save()."
            )
        return {"model": self._model, "options": self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PoplarExecutor.__init__(self, state["model"], state["options"], training=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model on a batch of `deviceIterations` x accumulation x replicas micro-batches."""
        if self._attachment.offline:
            raise AssertionError(
                "Trying to run a model on an offline device: the connection type is Never."
            )
        arguments = self._signature.bind(args, kwargs)
        with self._lock, translated_errors():
            executable = self._executable or self._compile(arguments)
            if not self._attachment.attached:
                self.attachToDevice()
            elif not self._training and self._wrapping is not None:
                self._follow_trainer()
            return executable.run(arguments)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile for arguments like these, without running or changing anything."""
        with self._lock, translated_errors():
            if self.isCompiled():
                logger.warning("Call to compile() ignored: the model is already compiled.")
            else:
                self._compile(self._signature.bind(args, kwargs))

    def isCompiled(self) -> bool:
        return self._executable is not None

    def destroy(self) -> None:
        """Bring training's results to the module, free the device and forget the compiled code."""
        with self._lock:
            if self._executable is None:
                return
            if self._attachment.attached:
                self.detachFromDevice()
            self._finalizer()
            self._executable = self._executable_inputs = None
            if self._training and self._wrapping is not None:
                self._wrapping.mirror = None
                self._wrapping.unwrap()

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Use the values that `optimizer` has now. Its moments stay, and nothing is recompiled."""
        if not self._training:
            raise Error("An inference model has no optimizer. Use poptorch.trainingModel.")
        with self._lock:
            reading = read_optimizer(optimizer)
            self._use_running_mean_if_half(optimizer, reading)
            if self._executable is not None:
                self._executable.set_optimizer(reading)
            self._optimizer, self._reading = optimizer, reading

    def copyWeightsToHost(self) -> None:
        """Copy the executor's weights and buffers into the module."""
        with self._lock:
            self._compiled().mirror.pull()
            if self._training and self._wrapping is not None:
                self._wrapping.pulls += 1

    def copyWeightsToHostIfNeeded(self) -> bool:
        """Do that if training has changed them since the last copy, and say whether it had."""
        return self._executable is not None and self._executable.mirror.refresh()

    def copyWeightsToDevice(self) -> None:
        """Replace the executor's weights and buffers by the module's."""
        with self._lock:
            self._compiled().mirror.push()
            if self._wrapping is not None:
                self._pulls_seen = self._wrapping.pulls

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load weights into the module, and into the executor if it is attached."""
        with self._lock:
            result = self._user_model.load_state_dict(state_dict, strict)
            if self._attachment.attached:
                self.copyWeightsToDevice()
            return result

    def isAttachedToDevice(self) -> bool:
        return self._attachment.attached

    def attachToDevice(self) -> None:
        """Take the devices that the model needs, and copy the module's weights to them."""
        with self._lock:
            self._attachment.acquire(self._compiled().devices)
            self._fill_devices()

    def detachFromDevice(self) -> None:
        """Free the devices. The weights, optimizer state and random state are kept."""
        with self._lock:
            self._compiled()
            if not self._attachment.attached:
                raise Error("Device is not attached")
            self.copyWeightsToHostIfNeeded()
            self._attachment.release()

    def _compiled(self) -> Executable:
        if self._executable is None:
            raise Error("Model has not been compiled or has been destroyed.")
        return self._executable

    def _fill_devices(self) -> None:
        try:
            self.copyWeightsToDevice()
        except BaseException:
            self._attachment.release()
            raise
        self._compiled().start_optimizer()

    def _compile(self, arguments: Arguments) -> Executable:
        log_options(self._options)
        if self._training and wrapping_of(self._user_model) is not self._wrapping:
            self._wrapping = Wrapping(self._user_model, self.destroy)
        template = Template(self._signature, arguments)
        executable = Executable(self._model, template, self._options, self._reading)
        with self._attachment.compiling(executable.devices):
            executable.session.prepare()
        self._executable, self._executable_inputs = executable, template
        self._finalizer = weakref.finalize(self, _let_go, executable, self._attachment)
        self._finalizer.atexit = False
        if self._training and self._wrapping is not None:
            self._wrapping.mirror = executable.mirror
            _pull_through(executable.mirror, weakref.ref(self))
        if self._attachment.attached:
            self._fill_devices()
        return executable

    def _follow_trainer(self) -> None:
        wrapping = wrapping_of(self._user_model) or self._wrapping
        assert wrapping is not None
        wrapping.refresh()
        if wrapping is not self._wrapping or wrapping.pulls != self._pulls_seen:
            self._wrapping = wrapping
            self.copyWeightsToDevice()

    def _use_running_mean_if_half(self, optimizer: torch.optim.Optimizer, reading: Reading) -> None:
        """A half-precision sum of gradients could overflow, where their running mean cannot."""
        strategy = self._options.Training.meanAccumulationAndReplicationReductionStrategy
        half = reading.accumulator_dtype == torch.float16
        combined = getattr(optimizer, "use_combined_accum", False)
        if not half or combined or strategy == MeanReductionStrategy.Running:
            return
        if self.isCompiled():
            raise ValueError(
                "A half-precision accum_type needs MeanReductionStrategy.Running, but the model "
                "is already compiled for another. Call destroy() first."
            )
        self._options = self._options.clone()
        training = self._options.Training
        training.setMeanAccumulationAndReplicationReductionStrategy(MeanReductionStrategy.Running)
        self._options._freeze()


def _pull_through(mirror: Mirror, executor: "weakref.ref[PoplarExecutor]") -> None:
    mirror.on_read = lambda: getattr(executor(), "copyWeightsToHost", None)


def _let_go(executable: Executable, attachment: Attachment) -> None:
    """End an executable's life, also when its executor was dropped without `destroy()`."""
    executable.mirror.refresh()
    executable.session.close()
    attachment.release()


def _own_options(options: Options | None, training: bool) -> Options:
    if options is None:
        options = Options()
    if not isinstance(options, Options):
        raise TypeError(f"options must be a poptorch.Options, but it is {options!r}.")
    if not training and options.Training.gradient_accumulation != 1:
        strategy = options._execution_strategy
        pipelined = isinstance(strategy, PipelinedExecution) and not isinstance(
            strategy, ShardedExecution
        )
        raise Error(
            "You must set poptorch.Options().Training.gradientAccumulation to 1 or leave it as its "
            "default value (1) when running a poptorch.inferenceModel()."
            + pipelined
            * " Use poptorch.Options().deviceIterations to process a sufficient number of batches "
            "each run for pipelined execution instead."
        )
    own = options.clone()
    options._freeze()
    if own.defaultOutputMode():
        own.outputMode(OutputMode.Final if training else OutputMode.All)
    own._freeze()
    return own
