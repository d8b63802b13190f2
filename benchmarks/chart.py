"""Draws the speed-ups that `steps.py --json` and `train.py --json` saved, as one chart."""

import argparse
import json
import math
from html import escape
from pathlib import Path

LEFT, WIDTH, TOP, ROW = 110, 640, 40, 22
HEADINGS = {"steps": "PyTorch steps under abele.compile", "train": "PopTorch programs"}
COLOURS = {"steps": "#2a7f62", "train": "#3b6ea5"}


def draw(groups: dict[str, dict[str, float]]) -> str:
    """`groups` holds each workload's speed-up, under the name of the script that measured it."""
    doublings = math.ceil(math.log2(max(2, *(max(group.values()) for group in groups.values()))))
    bottom = TOP + ROW * sum(1 + len(group) for group in groups.values())

    def x(ratio: float) -> float:
        return LEFT + (WIDTH - LEFT - 50) * math.log2(max(ratio, 1)) / doublings

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" '
        f'width="{WIDTH}" font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="26" font-weight="bold">Speed over the faster of eager PyTorch '
        "and torch.compile (log scale)</text>",
    ]
    for ratio in (2**power for power in range(doublings + 1)):
        parts.append(f'<path d="M{x(ratio):.0f} {TOP - 4}V{bottom}" stroke="#ddd"/>')
        parts.append(
            f'<text x="{x(ratio):.0f}" y="{bottom + 18}" text-anchor="middle">{ratio}x</text>'
        )
    y = TOP
    for script, speed_ups in groups.items():
        fill = f'fill="{COLOURS[script]}"'
        parts.append(
            f'<text x="{LEFT + 4}" y="{y + 14}" font-weight="bold" {fill}>{HEADINGS[script]}</text>'
        )
        for name, ratio in speed_ups.items():
            y += ROW
            parts += [
                f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{LEFT}" y="{y}" width="{x(ratio) - LEFT:.0f}" height="16" {fill}/>',
                f'<text x="{x(ratio) + 6:.0f}" y="{y + 13}">{ratio:.1f}x</text>',
            ]
        y += ROW
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for script in HEADINGS:
        parser.add_argument(f"--{script}", type=Path, help=f"the file of {script}.py --json")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    options = vars(parser.parse_args())
    groups = {key: json.loads(options[key].read_text()) for key in HEADINGS if options[key]}
    if not groups or not all(groups.values()):
        parser.error("give --steps, --train or both, each with at least one result")
    options["chart"].write_text(draw(groups))


if __name__ == "__main__":
    main()
