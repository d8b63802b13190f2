import pytest
import torch

from abele.ops.printing import Style, formatted, printed


@pytest.mark.parametrize(
    ("values", "style", "text"),
    [
        ([6, 9, 12], Style(), "[ 6  9 12]"),
        (2.5, Style(digits=3), "2.50"),
        ([0.4, 0.25], Style(), "[0.4000000 0.2500000]"),
        ([120.5, -3.0], Style(digits=5), "[120.50  -3.00]"),
        ([1.0, 1e-9], Style(digits=3), "[1.00e+00 1.00e-09]"),
        ([1.0, 1e-9], Style(digits=3, notation="fixed"), "[1.00 0.00]"),
        ([1.5, 1e-9], Style(digits=4, notation="none"), "[  1.5 1e-09]"),
        ([float("nan"), float("inf"), 1.0], Style(digits=2), "[nan inf 1.0]"),
        ([True, False], Style(), "[ True False]"),
        ([], Style(), "[]"),
        (
            [[1, 2], [3, 4]],
            Style(separator="; ", opening="(", closing=")"),
            "(\n (1; 2)\n (3; 4)\n)",
        ),
        ([[[1]], [[2]]], Style(), "[\n [\n  [1]\n ]\n [\n  [2]\n ]\n]"),
        (list(range(9)), Style(threshold=8, edge_items=2), "[0 1 ... 7 8]"),
        (list(range(5)), Style(threshold=0, edge_items=1, line_width=0), "[0 1 2 3 4]"),
        ([[1], [2], [3]], Style(threshold=2, edge_items=1), "[\n [1]\n ...\n [3]\n]"),
        ([10, 20, 30], Style(line_width=8, separator=", "), "[10, 20,\n  30]"),
    ],
)
def test_layout(values, style, text):
    assert formatted(torch.tensor(values), style) == text


@pytest.mark.parametrize(
    ("title", "lines"), [("dx", ["x: [1.0]", "dx: [3.0]"]), (None, ["x: [1.0]"])]
)
def test_a_gradient_is_printed_if_it_has_a_title(capsys, title, lines):
    x = torch.ones(1, requires_grad=True)
    (3 * printed(x, "x", Style(digits=2), title)).sum().backward()
    assert capsys.readouterr().err.splitlines() == lines
    assert x.grad.item() == 3


def test_an_unknown_notation_is_refused():
    with pytest.raises(ValueError, match="float format"):
        printed(torch.ones(1), "", Style(notation="roman"))
