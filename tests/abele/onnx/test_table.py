import re
from pathlib import Path

import onnx
import pytest

from abele.onnx import table


def test_the_manual_is_current():
    page = Path(__file__).parents[3] / "docs" / "onnx-ops.md"
    if onnx.defs.onnx_opset_version() < int(re.search(r"up to opset (\d+)", page.read_text())[1]):
        pytest.skip("The page was written with a newer onnx.")
    assert page.read_text() == table.page(), "Run: python -m abele.onnx.table > docs/onnx-ops.md"
