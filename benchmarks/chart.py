"""Draws the speed-ups that `train.py --json` saved: `chart.py RESULTS.json CHART.svg`."""

import json
import math
import sys
from html import escape
from pathlib import Path

LEFT, WIDTH, TOP, ROW = 110, 640, 48, 26


def draw(speed_ups: dict[str, float]) -> str:
    doublings = math.ceil(math.log2(max(2, *speed_ups.values())))
    bottom = TOP + ROW * len(speed_ups)

    def x(ratio: float) -> float:
        return LEFT + (WIDTH - LEFT - 50) * math.log2(max(ratio, 1)) / doublings

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" '
        f'width="{WIDTH}" font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="26" font-weight="bold">Training speed over the faster of eager PyTorch '
        "and torch.compile (log scale)</text>",
    ]
    for ratio in (2**power for power in range(doublings + 1)):
        parts.append(f'<path d="M{x(ratio):.0f} {TOP - 4}V{bottom}" stroke="#ddd"/>')
        parts.append(
            f'<text x="{x(ratio):.0f}" y="{bottom + 18}" text-anchor="middle">{ratio}x</text>'
        )
    for row, (name, ratio) in enumerate(speed_ups.items()):
        y = TOP + row * ROW
        parts.append(f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(name)}</text>')
        parts.append(
            f'<rect x="{LEFT}" y="{y}" width="{x(ratio) - LEFT:.0f}" height="18" fill="#2a7f62"/>'
        )
        parts.append(f'<text x="{x(ratio) + 6:.0f}" y="{y + 14}">{ratio:.1f}x</text>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    results, chart = map(Path, sys.argv[1:])
    chart.write_text(draw(json.loads(results.read_text())))
