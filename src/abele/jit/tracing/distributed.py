"""Follows `torch.distributed`: `all_reduce`, `DistributedDataParallel` and a process's place.

The capture makes each collective for real, since the peers are waiting for it. In the program it is
a cut, so every check that comes before it has passed when it is made.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from abele.base import torch_private
from abele.ir.frame import Frame
from abele.ir.program import Cut
from abele.ir.slots import Place
from abele.jit import collectives, data_parallel
from abele.jit.data_parallel import Collective
from abele.jit.tracing.heap import Heap
from abele.jit.tracing.showing import with_keywords
from abele.jit.wrappers import call_data_parallel
from abele.passes.segments import CutTarget, Planner

BACKWARD_INSIDE = "Put the backward pass inside the compiled function, or use torch.no_grad."


class _Exchange(CutTarget):
    effect = True

    def __init__(self, number: int, collective: Collective) -> None:
        super().__init__("collective")
        self._make = partial(collectives.attempt, number, collective)

    def plan(self, planner: Planner, reads: Sequence[int], writes: Sequence[int]) -> Cut:
        def run(frame: Frame, places: Sequence[Place], _: Any) -> None:
            self._make(frame.piece(reads[0], places[0]), frame.piece(writes[0], places[0]))

        return Cut(self.__name__, run)


class Distributed:
    def __init__(self, heap: Heap) -> None:
        self._heap, self._attempt, self._recorder = heap, heap.attempt, heap.recorder
        self._models: list[Any] = []
        self.count = 0
        """The collectives so far."""
        self._error: Exception | None = None
        """What kept one from being made. It ends the capture, even if the step catches it."""
        stand_ins: dict[Any, Callable[..., Any]] = {DistributedDataParallel.forward: self._forward}
        if dist.is_available():
            stand_ins[dist.all_reduce] = self._all_reduce
            for question in dist.get_rank, dist.get_world_size, dist.is_initialized:
                stand_ins[question] = partial(self._ask, question)
        self.stand_ins = {id(function): new for function, new in stand_ins.items()}

    @contextmanager
    def following(self) -> Iterator[None]:
        """A context around the step."""
        try:
            yield
        finally:
            with self._attempt.aside():
                unfinished = any(map(data_parallel.awaits_gradients, self._models))
                for model in self._models:
                    data_parallel.reset(model)
        if self._error is not None:
            raise self._error
        if unfinished:
            cause = "Some parameters of DistributedDataParallel get no gradient in the call"
            self._attempt.refuse(cause, BACKWARD_INSIDE)

    def _exchange(self, collective: Collective, source: Tensor) -> Tensor:
        recorder = self._recorder
        if self._attempt.refusal:  # A `finally` block, say, is running before its time.
            self._attempt.refuse("A collective follows a refusal")
        if recorder.draws_late:
            self._attempt.refuse("A collective follows a draw that depends on a tensor's values")
        try:
            if self._error is not None:
                raise self._error
            recorder.evaluate_guards()  # Eager would not get this far after an error.
            values = recorder.evaluate(source)
            with recorder.paused():
                out = torch.empty(values.shape, dtype=values.dtype)
                collectives.attempt(self.count, collective, values, out)
        except Exception as error:
            self._error = error
            raise
        target, self.count = _Exchange(self.count, collective), self.count + 1
        self._heap.afterwards.append((collectives.confirm, (), {}))
        return recorder.call_known(target, source, out)

    def _ask(self, question: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The checks ask again."""
        heap, given = self._heap, (*args, *kwargs.values())
        with self._attempt.aside():
            call = partial(with_keywords, question, tuple(kwargs))
            if None in (names := list(map(heap.expression, given))):
                self._attempt.refuse(f"{question.__name__} is given a new object")
            expression = heap.checks.call(call, *map(str, names))
            return heap.meet(call(*given), expression, f"{question.__name__}()", replace=False)

    def _all_reduce(
        self, tensor: Tensor, op: Any = None, group: Any = None, async_op: bool = False
    ) -> None:
        heap, refuse = self._heap, self._attempt.refuse
        with self._attempt.aside():
            heap.use(tensor)
            op = dist.ReduceOp.SUM if op is None else op
            if async_op or tensor.is_complex() or not isinstance(op, dist.ReduceOp.RedOpType):
                refuse("all_reduce is asynchronous, complex or scaled", "Use its plain form.")
            if not tensor.is_contiguous():
                refuse("all_reduce is given a tensor that is not contiguous", "Make it so.")
            if group is not None:
                if (known := heap.find(group)) is None or dist.get_rank(group) < 0:
                    refuse("all_reduce is given a new group, or one without this process")
                heap.checks.require(f"{known.name} is {heap.checks.constant(group)}", known.label)
            with torch.no_grad():
                total = self._exchange(partial(data_parallel.reduce, op, group), tensor)
                tensor.data.copy_(total)

    def _forward(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        heap, attempt, checks = self._heap, self._attempt, self._heap.checks
        with attempt.aside():
            if (known := heap.find(model)) is None:
                attempt.refuse("A DistributedDataParallel is made")
            obstacle = data_parallel.obstacle(model)
            heap.meet(obstacle, checks.call(data_parallel.obstacle, known.name), known.label)
            if obstacle:
                attempt.refuse(f"DistributedDataParallel uses {obstacle}", "Do without that.")
            group = checks.constant(model.process_group)
            checks.require(f"{known.name}.process_group is {group}", known.label)
            # An unfinished forward pass of an earlier call is left to an eager one.
            if torch.is_grad_enabled() and model not in self._models:
                awaiting = checks.call(data_parallel.awaits_gradients, known.name)
                if heap.meet(data_parallel.awaits_gradients(model), awaiting, known.label):
                    attempt.refuse("An earlier forward pass awaits its gradients", BACKWARD_INSIDE)
                self._models.append(model)
                heap.afterwards.append((data_parallel.reset, (model,), {}))
                torch_private.reset_reducer(model)
            reducer = data_parallel.Reducer(
                model, self._exchange, attempt.aside, self._recorder.paused
            )
        return call_data_parallel(model, reducer.broadcast, reducer.expect, args, kwargs)
