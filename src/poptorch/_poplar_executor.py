"""`trainingModel`, `inferenceModel` and the executor that they return."""

import copy
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abele.base.container import FileName
from abele.base.signals import signals_deferred
from abele.errors import AbeleError
from poptorch import optim
from poptorch._device import timing
from poptorch._device.attachment import Attachment
from poptorch._device.batching import layout_of
from poptorch._device.option_log import log_options
from poptorch._device.own_options import own_options, suited_to_accumulator
from poptorch._errors import Error, translated, translated_errors
from poptorch._executor.changes import HostChanges
from poptorch._executor.executable import Executable
from poptorch._executor.export import Export, Snapshot, write_export
from poptorch._executor.host import Wrapping, plain_torch, unwrapping, wrapping_of
from poptorch._executor.hugging_face import NotOnTheClass, warning_if_eager
from poptorch._logging import logger
from poptorch._optimizer.link import OptimizerLink
from poptorch._optimizer.reader import read_optimizer
from poptorch._trace.arguments import Arguments, Signature, Template
from poptorch._trace.grouping import Grouping, Request, groupings_of, offer_grouping
from poptorch._trace.stand_ins import restored_on_failure
from poptorch.enums import CommGroupType, ConnectionType, VariableRetrievalMode
from poptorch.ops._blocks import module_repr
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
    return PoplarExecutor(module, options, training=True, optimizer=optimizer)


def inferenceModel(
    model: "nn.Module | PoplarExecutor", options: Options | None = None
) -> "PoplarExecutor":
    """Wrap `model` so that each call runs its `forward`, compiled."""
    module = model.model if isinstance(model, PoplarExecutor) else model
    return PoplarExecutor(module, options, training=False)


def load(
    filename: FileName, edit_opts_fn: Callable[[Options], object] | None = None
) -> "PoplarExecutor":
    """A compiled executor that goes on exactly as the one that was saved would have.

    `edit_opts_fn` may change its options first. The file holds a pickle and machine code, either
    of which can do anything, so load only files that you trust.
    """
    export = Export(filename)
    saved = export.snapshot()
    options = saved.options.clone()
    if options.connection_type == ConnectionType.Never:
        options.connectionType(ConnectionType.Always)
    if edit_opts_fn is not None:
        edit_opts_fn(options)
    executor = PoplarExecutor(saved.model, options, export.training, saved.optimizer)
    executor._resume(export, saved)
    return executor


class PoplarExecutor:
    """A module that is compiled on its first call and keeps its own copy of the weights.

    Attributes that it does not have itself are read from the module.
    """

    per_replica_params: dict[str, Request]
    """The arguments of `replicaGrouping` for parameters, by name. Compilation reads it."""
    forward = NotOnTheClass()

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
        self._options = own_options(options, training)
        self._link: OptimizerLink | None = None
        self._executable: Executable | None = None
        self._executable_inputs: Template | None = None
        self._changes: HostChanges | None = None
        self.per_replica_params = {}
        self._loaded_groupings: dict[str, Grouping | None] = {}
        self._export: Export | None = None
        """A file whose code the next compilation may use."""
        self._lock = threading.RLock()
        self._attachment = Attachment(self._options)
        with unwrapping(model):
            self._model = copy.copy(model)
        self._signature = Signature(self._model.forward)
        # A trainer's own wrapping. For inference, that of the trainer whose weights it follows.
        self._wrapping = wrapping_of(model)
        self._copies_seen = -1
        if training:
            optimizer = optimizer or optim.SGD(model.parameters(), lr=0.01)
            self._link = OptimizerLink(optimizer, self._options.relax_optimizer_checks, self._lock)
            self._options = suited_to_accumulator(self._options, optimizer, compiled=False)
            self._wrapping = Wrapping(model, self.destroy)

    @property
    def model(self) -> nn.Module:
        """The user's module when training, and a shallow copy of it for inference."""
        return self._user_model if self._training else self._model

    @property
    def options(self) -> Options:
        """The executor's own frozen copy of its options."""
        return self._options

    @property
    def _optimizer(self) -> torch.optim.Optimizer | None:
        return self._link.optimizer if self._link else None

    @property
    def rng_state(self) -> list[int] | None:
        """The seed and the generator's position. Assigning a saved list replays the numbers."""
        with self._lock:
            return self._compiled().random.shown()

    @rng_state.setter
    def rng_state(self, state: Sequence[int]) -> None:
        with self._lock:
            random = self._compiled().random
            random.replace(state)
            if self._attachment.attached:
                random.push()

    def __getattr__(self, name: str) -> Any:
        if "_user_model" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.model, name)
        if isinstance(found, nn.Parameter):
            offer_grouping(found, partial(_group_replicas, weakref.ref(self), name))
        elif name in ("train", "eval") and self._changes is not None:
            self._changes.mode_asked = self.model
        elif name == "generate":
            return warning_if_eager(found)
        return found

    def __repr__(self) -> str:
        return module_repr(self._user_model)

    def __getstate__(self) -> dict[str, Any]:
        if self._training or self.isCompiled():
            raise Error(
                "Only an inference executor that is not compiled can be pickled or copied. "
                "Use its .model, or save()."
            )
        return {
            "model": self._model,
            "options": self._options,
            "groupings": self.per_replica_params,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        PoplarExecutor.__init__(self, state["model"], state["options"], training=False)
        self.per_replica_params = dict(state.get("groupings") or {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model on a batch of iterations x accumulation x replicas micro-batches."""
        if self._attachment.offline:
            raise AssertionError(
                "Trying to run a model on an offline device: the connection type is Never."
            )
        arguments = self._signature.bind(args, kwargs)
        try:
            if executable := self._executable:  # In a forked child, the lock may never be free.
                executable.session.check_process()
            with self._lock:
                executable = self._executable or self._compile(arguments)
                if not self._attachment.attached:
                    self.attachToDevice()
                elif not self._training and self._wrapping is not None:
                    self._follow_trainer()
                if executable.changes_inputs:
                    executable = self._suited_to_sharing(executable, arguments)
                if changes := self._changes:
                    changes.look(self._wrapping)
                return executable.run(arguments)
        except AbeleError as error:
            raise translated(error) from None

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile for arguments like these, without running or changing anything."""
        with self._lock, translated_errors():
            if self.isCompiled():
                logger.warning("Call to compile() ignored: the model is already compiled.")
            else:
                self._compile(self._signature.bind(args, kwargs))

    def isCompiled(self) -> bool:
        """Whether the model has been compiled, and not destroyed since."""
        return self._executable is not None

    def destroy(self) -> None:
        """Bring training's results to the module, free the device and forget the compiled code."""
        with self._lock, signals_deferred():
            if self._executable is None:
                return
            if self._attachment.attached:
                self.detachFromDevice()
            self._finalizer()
            self._executable = self._executable_inputs = self._changes = None
            if self._training and self._wrapping is not None:
                self._wrapping.end()

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Use the values that `optimizer` has now. Its moments stay, and nothing is recompiled."""
        if self._link is None:
            raise Error("An inference model has no optimizer. Use poptorch.trainingModel.")
        with self._lock:
            reading = read_optimizer(optimizer)
            self._options = suited_to_accumulator(self._options, optimizer, self.isCompiled())
            self._link.set(optimizer, reading)
            if self._executable is not None:
                self._executable.take_loaded_state()

    def copyWeightsToHost(self) -> None:
        """Copy the executor's weights and buffers into the module, if it is attached."""
        with self._lock:
            host_weights = self._compiled().host_weights
            if self._attachment.attached:
                host_weights.pull()

    def copyWeightsToHostIfNeeded(self) -> bool:
        """Do that if training has changed them since the last copy, and say whether it had."""
        return self._executable is not None and self._executable.host_weights.refresh()

    def copyWeightsToDevice(self) -> None:
        """Replace the executor's weights and buffers by the module's."""
        with self._lock:
            self._compiled().host_weights.push()
            self._note_push()
            if self._changes is not None:
                self._changes.copies_by_hand = True

    def copyNamedBuffersToDevice(self) -> None:
        """Do that for just the buffers that `Options.updatableNamedBuffers` lists."""
        with self._lock:
            self._compiled().push_named_buffers()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load weights into the module, and into the executor if it is attached."""
        with self._lock:
            result = self._user_model.load_state_dict(state_dict, strict)
            if self._attachment.attached:
                self.copyWeightsToDevice()
            return result

    def isAttachedToDevice(self) -> bool:
        """Whether the executor holds its devices."""
        return self._attachment.attached

    def attachToDevice(self) -> None:
        """Take the devices that the model needs, and copy the module's weights to them."""
        with self._lock, self._released_on_failure(self._compiled()):
            self._attachment.acquire(self._compiled().devices)
            self._fill_devices()

    def detachFromDevice(self) -> None:
        """Free the devices. The weights, optimizer state and random state are kept."""
        with self._lock, signals_deferred():
            self._compiled()
            if not self._attachment.attached:
                raise Error("Device is not attached")
            self._compiled().detach()
            self._attachment.release()

    def save(
        self, filename: FileName, export_model: bool = True, save_rng_state: bool = True
    ) -> None:
        """Write the native code to a file and, with `export_model`, all that `load` needs."""
        with self._lock:
            executable, snapshot = self._compiled(), None
            if export_model:
                if not self._training and self._wrapping is not None and self._attachment.attached:
                    self._follow_trainer()
                snapshot = Snapshot.take(self._model, executable, self._link, save_rng_state)
            write_export(filename, executable, snapshot)

    def compileAndExport(
        self, filename: FileName, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        """`save`, after compiling for these arguments or checking that it was done for such."""
        with self._lock:
            if self._executable is None:
                self.compile(*args, **kwargs)
            else:
                self._executable.template.tensors(self._signature.bind(args, kwargs))
            self.save(filename, export_model)

    def loadExecutable(self, filename: FileName) -> None:
        """Compile with the native code of a trusted file, keeping the weights and options."""
        with self._lock, translated_errors():
            if self.isCompiled():
                raise Error(
                    "The model is already compiled. Call destroy() before loadExecutable()."
                )
            export = Export(filename)
            export.check_kind(self._training)
            arguments = export.arguments()
            bound = arguments and self._signature.bind(*arguments)
            self._export = export
            if bound is not None:
                self._compile(bound)

    def getTensorNames(self) -> list[str]:
        """The long names that `Options.anchorTensor` accepts for this model."""
        if self._executable is None:
            raise AssertionError("The model must be compiled before its tensors have names.")
        return self._executable.anchors.names(self._executable.session.step.trained)

    def getAnchoredTensor(self, short_name: str) -> Tensor:
        """What an anchored tensor held in the latest call."""
        values = self._executable.anchors.values if self._executable else {}
        if short_name not in values:
            raise AssertionError(
                f"No anchor named {short_name!r} has been filled. Add it with "
                "Options.anchorTensor(), and run the model."
            )
        return values[short_name]

    def getPerfCounters(self) -> timing.Counters:
        """When the latest call began and ended each transfer, in `time.perf_counter` seconds."""
        return self._executable.counters() if self._executable else timing.counters(None, [0], [0])

    def getHostIpuLatency(self) -> timing.Latency:
        """The least, greatest and mean seconds spent on checking and handing over the inputs."""
        return self._latency("input", "input_complete")

    def getComputeLatency(self) -> timing.Latency:
        """The same for the time from then until the results were ready."""
        return self._latency("input_complete", "output")

    def getIpuHostLatency(self) -> timing.Latency:
        """The same for putting the results together."""
        return self._latency("output", "output_complete")

    def getLatency(self) -> timing.Latency:
        """The same for the whole call."""
        return self._latency("input", "output_complete")

    def compilationTime(self) -> timedelta:
        """How long compilation kept the caller waiting, which a background build does not."""
        if not self.isCompiled():
            raise Error("Please compile the model before obtaining compilation time.")
        if not self._options.show_compilation_progress_bar:
            raise Error("Please set showCompilationProgressBar option to obtain compilation time.")
        return self._compilation_time

    def cycleCount(self) -> int:
        """The nanoseconds for which the latest call computed. There are no IPU cycles to count."""
        if not self._options.log_cycle_count:
            raise Error(
                "Cycle count logging is disabled. Turn it on with Options.logCycleCount(True)."
            )
        if self._executable is None or self._executable.clock is None:
            raise Error("Please run the model at least once before obtaining cycle count.")
        clock = timing.Clock(*self._executable.clock)
        return clock.output - clock.input_complete

    def _latency(self, start: str, end: str) -> timing.Latency:
        clock = self._executable.transfers() if self._executable else None
        return timing.latency(clock, start, end)

    def _compiled(self) -> Executable:
        if self._executable is None:
            raise Error("Model has not been compiled or has been destroyed.")
        return self._executable

    def _compile(
        self, arguments: Arguments, saved: Snapshot | None = None, ties: Mapping[int, int] = {}
    ) -> Executable:
        with restored_on_failure(self._model, self._user_model):
            return self._build(Template(self._signature, arguments, ties), saved)

    def _suited_to_sharing(self, old: Executable, arguments: Arguments) -> Executable:
        """Compile again if an input that `forward` changes is now, or no longer, passed twice."""
        if (ties := old.ties_for(arguments)) == old.template.ties:
            return old
        variables, random = old.changed_variables(), (old.random.words(), old.random.chosen)
        self.destroy()
        new = self._compile(arguments, ties=ties)
        if not self._attachment.attached:
            self.attachToDevice()
        new.random.replace(*random)
        new.random.push()
        new.restore_variables(variables)
        return new

    def _build(self, template: Template, saved: Snapshot | None) -> Executable:
        start = time.perf_counter()
        log_options(self._options)
        if self._training and wrapping_of(self._user_model) is not self._wrapping:
            self._wrapping = Wrapping(self._user_model, self.destroy)
        replicas = layout_of(self._options).all_replicas
        asked = groupings_of(self._model, self.per_replica_params or {}, replicas)
        groupings = self._loaded_groupings | asked
        executable = Executable(
            self._model, self._user_model, template, self._options, self._link, groupings
        )
        if self._export is not None:
            self._export.give_code(executable.session)
        if saved is not None:
            saved.restore_position(executable)
        with self._released_on_failure(executable):
            with self._attachment.compiling(executable.devices):
                executable.prepare()
            with signals_deferred():
                self._adopt(executable)
                self._compilation_time = timedelta(seconds=time.perf_counter() - start)
                if self._attachment.attached:
                    self._fill_devices()
        return executable

    def _adopt(self, executable: Executable) -> None:
        self._executable, self._executable_inputs = executable, executable.template
        self._export = None
        own = self._wrapping if self._training else None
        self._finalizer = weakref.finalize(self, _let_go, executable, self._attachment, own)
        self._finalizer.atexit = False
        executable.start()
        self._changes = HostChanges(self._user_model, executable, self._link)
        if own is not None:
            executor = weakref.ref(self)
            own.host_weights = executable.host_weights
            own.host_weights.on_read = lambda: getattr(executor(), "copyWeightsToHost", None)
            own.host_weights.on_copy = own.count_copy

    def _resume(self, export: Export, saved: Snapshot) -> None:
        self._export, self._loaded_groupings = export, saved.groupings
        if self._link is not None and saved.optimizer_values is not None:
            self._link.resume(saved.optimizer_values, saved.moments)
        with translated_errors():
            executable = self._compile(self._signature.bind(*saved.arguments), saved)
        executable.restore_variables(saved.variables)

    @contextmanager
    def _released_on_failure(self, executable: Executable) -> Iterator[None]:
        """Never be left holding devices that do not have the state."""
        try:
            yield
        except BaseException:
            if not executable.attached:
                self._attachment.release()
            raise

    @signals_deferred()
    def _fill_devices(self) -> None:
        self._compiled().attach(self._attachment.torch_devices[0])
        self._note_push()

    def _note_push(self) -> None:
        if self._wrapping is not None:
            self._copies_seen = self._wrapping.copies

    def _follow_trainer(self) -> None:
        wrapping = wrapping_of(self._user_model) or self._wrapping
        assert wrapping is not None
        wrapping.refresh()
        if wrapping is not self._wrapping or wrapping.copies != self._copies_seen:
            self._wrapping = wrapping
            self.copyWeightsToDevice()


def _group_replicas(
    reference: "weakref.ref[PoplarExecutor]",
    name: str,
    comm_group_type: CommGroupType,
    shards: int,
    variable_retrieval_mode: VariableRetrievalMode,
) -> None:
    """`executor.W.replicaGrouping`: give each group of `shards` replicas its own row of `W`."""
    executor = reference()
    if executor is None or executor.isCompiled():
        raise Error("replicaGrouping must be called on an executor that is not compiled yet.")
    request = {name: (comm_group_type, shards, variable_retrieval_mode)}
    groupings_of(executor.model, request, layout_of(executor.options).all_replicas)
    executor.per_replica_params |= request


def _let_go(executable: Executable, attachment: Attachment, wrapping: Wrapping | None) -> None:
    """End an executable's life, also when its executor was dropped without `destroy()`."""
    try:
        with plain_torch():
            executable.close()
    finally:
        attachment.release()
    if wrapping is not None:
        wrapping.host_weights = None
