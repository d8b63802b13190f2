"""A profile as one HTML file that needs nothing else."""

from collections import Counter
from itertools import groupby
from math import ceil
from pathlib import Path

import abele
from abele.report import markup, memory
from abele.report.markup import Amount, Html, count, duration, section, share, size, some, tag
from abele.report.profile import Profile, Span, Total, layer_of

_MOST_BARS, _MOST_COLUMNS = 12, 120
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def render(profile: Profile) -> str:
    head = tag(
        "head",
        Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        Html(f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        tag("title", f"{profile.name}: Abele profile"),
        tag("style", _asset("page.css")),
    )
    sections = [_memory_chart(profile), _memory_table(profile)]
    if profile.timed.iterations:
        sections.insert(0, _history(profile))
    if profile.timed.iterations and profile.kernels:
        sections = [*_time_charts(profile), *sections[:-1], *_time_tables(profile), sections[-1]]
    body = tag("main", _header(profile), _figures(profile), *sections)
    script = tag("script", _asset("page.js"))
    return "<!doctype html>\n" + tag("html", head, tag("body", body, script), lang="en")


def _asset(name: str) -> Html:
    return Html(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def _header(profile: Profile) -> Html:
    facts = [*profile.subject.facts, some(profile.call_count, "call")]
    product = tag("p", f"Abele {abele.__version__} profile", class_="product")
    return tag("header", product, tag("h1", profile.name), tag("p", " · ".join(facts)))


def _figures(profile: Profile) -> Html:
    timed = profile.timed
    iteration = duration(profile.each(timed.seconds)).text if timed.iterations else "Not run"
    in_kernels = share(sum(kernel.seconds for kernel in profile.kernels), timed.seconds).text
    mean = f"Mean of {timed.iterations:,}" if timed.iterations else ""
    mean += f", with {in_kernels} in kernels" if profile.kernels else ""
    where = some(profile.threads, "CPU thread") if profile.device == "cpu" else profile.device
    stages = [f"{span.name} {duration(span.seconds).text}" for span in profile.compilation]
    compiling = duration(sum(span.seconds for span in profile.compilation))
    held = size(sum(block.bytes for block in profile.memory))
    return tag(
        "dl",
        markup.figure("One iteration", iteration, mean),
        markup.figure("Backend", profile.backend, where),
        markup.figure("Compilation", compiling.text, " · ".join(stages)),
        markup.figure("Memory", held.text, "During a call"),
    )


def _time_charts(profile: Profile) -> list[Html]:
    by_layer = profile.totals(layer_of)
    by_kernel = profile.totals(lambda kernel: kernel.name)
    note = "In one iteration, with any backward pass."
    fused = "A + joins fused operators." if profile.backend == "native" else "One operator each."
    return [
        section("Time by layer", note, _largest(by_layer, f"{profile.backend} paths")),
        section(
            "Time by kernel", f"In one iteration. {fused}", _largest(by_kernel, profile.backend)
        ),
    ]


def _largest(totals: list[Total], colour: str) -> Html:
    rows = [(total.name, duration(total.seconds)) for total in totals]
    if len(rows) > _MOST_BARS:
        rest = totals[_MOST_BARS - 1 :]
        rows[_MOST_BARS - 1 :] = [(f"{len(rest)} others", duration(sum(x.seconds for x in rest)))]
    return markup.bars(rows, colour)


def _history(profile: Profile) -> Html:
    stints = [stint for stint in profile.stints if stint.iterations]
    width = ceil(len(stints) / _MOST_COLUMNS)
    items, done = [], 0
    for (backend, _), group in groupby(enumerate(stints), lambda x: (x[1].name, x[0] // width)):
        merged = _summed([stint for _, stint in group])
        label = f"From iteration {done + 1:,}, {backend}"
        items.append((label, duration(merged.seconds / merged.iterations), backend))
        done += merged.iterations
    keys = [tag("span", name, class_=f"key {name}") for name in dict.fromkeys(x[2] for x in items)]
    chart = markup.columns(items, "Iteration 1", f"{done:,}")
    return section("Time an iteration, over the run", _between_calls(profile), chart, *keys)


def _summed(spans: list[Span]) -> Span:
    seconds, iterations = sum(x.seconds for x in spans), sum(x.iterations for x in spans)
    return spans[0]._replace(seconds=seconds, iterations=iterations)


def _between_calls(profile: Profile) -> str:
    calls = profile.calls[1:]  # The files are first written after the first call.
    if len(calls) < 2:
        return "The first iterations include warming up."
    whole = calls[-1].start + calls[-1].seconds - calls[0].start
    outside = share(whole - sum(call.seconds for call in calls), whole)
    return f"{outside.text} of the time passed between calls, in {profile.subject.between_calls}."


def _time_tables(profile: Profile) -> list[Html]:
    whole = profile.each(sum(kernel.seconds for kernel in profile.kernels))

    def times(seconds: float) -> tuple[Amount, Amount]:
        return duration(seconds), share(seconds, whole)

    layers = ((x.name, count(x.kernels), *times(x.seconds)) for x in profile.totals(layer_of))
    ranked = sorted(enumerate(profile.kernels, 1), key=lambda item: -item[1].seconds)
    kernels = (
        (count(order), x.name, layer_of(x), count(x.calls), *times(profile.each(x.seconds)))
        for order, x in ranked
    )
    return [
        section(
            "Layers",
            "Times are for one iteration. Click a heading to sort.",
            markup.table(("Layer", "Kernels", "Time", "Share"), layers),
        ),
        section(
            "Kernels",
            "Times are for one iteration, and runs for all that were timed.",
            markup.table(("Order", "Kernel", "Layer", "Runs", "Time", "Share"), kernels),
        ),
    ]


def _memory_chart(profile: Profile) -> Html:
    sizes: Counter[str] = Counter()
    for block in profile.memory:
        sizes[block.kind] += block.bytes
    rows = [(kind, size(sizes[kind])) for kind in memory.KINDS if sizes[kind]]
    note = "Activations include temporaries, and gradients that do not outlast a call."
    return section("Memory", note, markup.bars(rows, "memory"))


def _memory_table(profile: Profile) -> Html:
    blocks = sorted(profile.memory, key=lambda block: -block.bytes)
    rows = ((x.name, x.kind, x.type, size(x.bytes)) for x in blocks)
    note = "Sizes cover any replicas, and a whole call's inputs and outputs."
    return section("Tensors", note, markup.table(("Name", "Kind", "Type", "Size"), rows))
