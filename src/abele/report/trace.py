"""A profile in the JSON trace format that Perfetto and Chrome open."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from abele.report.profile import Profile, layer_of

_TRACKS = _COMPILATION, _CALLS, _LAYERS, _KERNELS = range(1, 5)
_TITLES = ("Compilation", "Calls", "Mean iteration: layers", "Mean iteration: kernels")

Event = dict[str, Any]


def render(profile: Profile) -> str:
    origin = profile.compilation[0].start
    events = [_title("process_name", 0, profile.name)]
    events += [_title("thread_name", *track) for track in zip(_TRACKS, _TITLES, strict=True)]
    for span in profile.compilation:
        events.append(_slice(_COMPILATION, span.name, span.start - origin, span.seconds))
    for name, start, seconds, iterations in (*profile.calls, *profile.stints):
        events.append(_slice(_CALLS, name, start - origin, seconds, iterations=iterations))
    if profile.stints:
        events += _mean_iteration(profile, profile.stints[-1].start - origin)
    events += _lanes(profile, origin)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def _mean_iteration(profile: Profile, clock: float) -> Iterator[Event]:
    """Each kernel's mean time, laid end to end in the program's order."""
    for layer, kernels in groupby(profile.kernels, layer_of):
        start = clock
        for kernel in kernels:
            seconds = profile.each(kernel.seconds)
            yield _slice(_KERNELS, kernel.name, clock, seconds, layer=layer, calls=kernel.calls)
            clock += seconds
        yield _slice(_LAYERS, layer, start, clock - start)


def _lanes(profile: Profile, origin: float) -> Iterator[Event]:
    """A track for each stage of a pipeline, or each group of replicas."""
    lanes = dict.fromkeys(turn.lane for turn in profile.turns)
    tracks = {lane: track for track, lane in enumerate(lanes, _TRACKS.stop)}
    for lane, track in tracks.items():
        yield _title("thread_name", track, lane)
    for lane, name, start, seconds in profile.turns:
        yield _slice(tracks[lane], name, start - origin, seconds)


def _title(kind: str, track: int, text: str) -> Event:
    return {"ph": "M", "name": kind, "pid": 1, "tid": track, "args": {"name": text}}


def _slice(track: int, name: str, start: float, seconds: float, **details: Any) -> Event:
    # Both ends are rounded to nanoseconds, so that neighbours never seem to overlap.
    begin, end = round(start * 1e9), round((start + seconds) * 1e9)
    times = {"ts": begin / 1e3, "dur": (end - begin) / 1e3}
    return {"ph": "X", "name": name, "pid": 1, "tid": track, **times, "args": details}
