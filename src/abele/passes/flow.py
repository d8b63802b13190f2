"""The cuts that run a loop or a branch: nodes that hold graphs of their own."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from abele.graph import calls, has_effect, inputs, outputs, stand_in, value
from abele.passes.segments import CutTarget, Planner
from abele.program import Cut, Place, Steps
from abele.runtime.frame import Frame

RunSteps = Callable[[Steps, Sequence[Place]], None]


class Loop(CutTarget):
    """Runs `body` `count` times.

    The node takes the carried values, the scanned stacks and what else the body reads. The body
    takes the index and the same, with one slice of each stack. It returns the new carried values,
    then values to stack, then `summed` values to add up; the node returns all three kinds.

    A `conditional` loop skips the trips for which a flag is false. That is the first carried value
    or, in the backward pass of such a loop, which runs in `reverse`, the first scanned one.
    """

    def __init__(
        self,
        body: fx.Graph,
        count: int,
        carried: int,
        scanned: int,
        summed: int = 0,
        conditional: bool = False,
        reverse: bool = False,
    ) -> None:
        super().__init__("loop")
        self.body, self.count, self.conditional, self.reverse = body, count, conditional, reverse
        self.carried, self.scanned = carried, scanned
        self.effect = any(map(has_effect, calls(body)))
        results = [value(node) for node in outputs(body)]
        self.stacked = len(results) - carried - summed
        self.like = [
            stand_in((count, *x.shape), x.dtype) if carried <= i < carried + self.stacked else x
            for i, x in enumerate(results)
        ]

    def plan(self, planner: Planner, reads: Sequence[int], writes: Sequence[int]) -> Cut:
        kept, own = self.carried, self.carried + self.scanned
        likes: list[Tensor] = [value(node) for node in inputs(self.body)]
        counter = planner.scratch(likes[0])
        slices = [planner.scratch(like) for like in likes[1 + kept : 1 + own]]
        parts = [planner.scratch(value(node)) for node in outputs(self.body)[kept:]]
        carried = writes[:kept]
        steps = planner.steps(
            self.body, [counter, *carried, *slices, *reads[own:]], [*carried, *parts]
        )
        count, stacked, reverse = self.count, self.stacked, self.reverse
        flag = kept if reverse else 0
        conditional = self.conditional

        def run(frame: Frame, places: Sequence[Place], run_steps: RunSteps) -> None:
            def views(*slots: Sequence[int]) -> dict[Place, list[Any]]:
                return {
                    place: [
                        [frame.piece(slot, place) for slot in row]
                        for row in zip(*slots, strict=True)
                    ]
                    for place in places
                }

            state, indices = views(carried, reads[:kept]), views([counter])
            scans, results = views(slices, reads[kept:own]), views(writes[kept:], parts)
            for place in places:
                for current, first in state[place]:
                    current.copy_(first)
                for whole, _ in results[place]:
                    whole.zero_()
            for index in reversed(range(count)) if reverse else range(count):
                for place in places:
                    indices[place][0][0].fill_(index)
                    for part, whole in scans[place]:
                        part.copy_(whole[index])
                going = [p for p in places if not conditional or (state[p] + scans[p])[flag][0]]
                if not going and not reverse:
                    break
                if going:
                    run_steps(steps, going)
                for place in going:
                    for whole, part in results[place][:stacked]:
                        whole[index].copy_(part)
                    for total, part in results[place][stacked:]:
                        total.add_(part)

        return Cut("loop", run)


class Branch(CutTarget):
    """Runs the first of two graphs where a flag is true and the second elsewhere.

    The node takes the flag, then each graph's arguments. If `joined` it returns the results of the
    graph that ran; otherwise those of both, with zeros for the other's.
    """

    def __init__(self, sides: Sequence[fx.Graph], joined: bool) -> None:
        super().__init__("branch")
        self.sides, self.joined = sides, joined
        self.effect = any(has_effect(node) for side in sides for node in calls(side))
        self.like = [value(node) for side in sides[: 2 - joined] for node in outputs(side)]

    def plan(self, planner: Planner, reads: Sequence[int], writes: Sequence[int]) -> Cut:
        first, second = self.sides
        taken, given = 1 + len(inputs(first)), len(outputs(first))
        then = planner.steps(first, reads[1:taken], writes[:given])
        otherwise = planner.steps(second, reads[taken:], writes if self.joined else writes[given:])
        cleared = () if self.joined else writes

        def run(frame: Frame, places: Sequence[Place], run_steps: RunSteps) -> None:
            flags = [bool(frame.piece(reads[0], place)) for place in places]
            for place in places:
                for slot in cleared:
                    frame.piece(slot, place).zero_()
            for steps, wanted in ((then, True), (otherwise, False)):
                chosen = [p for p, flag in zip(places, flags, strict=True) if flag == wanted]
                if chosen:
                    run_steps(steps, chosen)

        return Cut("branch", run)
