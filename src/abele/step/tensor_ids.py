"""PopART's ids for gradients and moments, which the anchors and files of every front end use."""

from abele.step import optim

GRADIENT = "Gradient___"

_COMBINED = "Accl___"
_PREFIXES = {
    "first": "Accl1___",
    "square": "Accl1___",
    "second": "Accl2___",
    "mean": "Accl2___",
    "velocity": "Accl3___",
    "step": "Step___",
}
MOMENT_PREFIXES = frozenset([_COMBINED, *_PREFIXES.values()])


def moment_id(rule: optim.Rule, moment: str, weight: str) -> str:
    if isinstance(rule, optim.Momentum):
        return (_COMBINED if rule.combined else _PREFIXES["first"]) + weight
    return _PREFIXES[moment] + weight
