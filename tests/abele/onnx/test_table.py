from pathlib import Path

from abele.onnx import table


def test_the_manual_is_current():
    page = Path(__file__).parents[3] / "docs" / "onnx-ops.md"
    assert page.read_text() == table.page(), "Run: python -m abele.onnx.table > docs/onnx-ops.md"
