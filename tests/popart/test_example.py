import re
import runpy
from pathlib import Path

import numpy as np
import onnxruntime

ROOT = Path(__file__).parents[2]


def test_the_example_learns_and_exports_standard_onnx(tmp_path, monkeypatch, capsys):
    path = tmp_path / "digits.onnx"
    monkeypatch.setattr("sys.argv", ["", "--epochs", "2", "--output", str(path)])
    runpy.run_path(str(ROOT / "examples" / "onnx_training.py"), run_name="__main__")
    assert float(re.search(r"([\d.]+)% of held-out", capsys.readouterr().out)[1]) > 90
    images = np.zeros((16, 1, 8, 8), np.float32)
    [probabilities] = onnxruntime.InferenceSession(path).run(None, {"images": images})
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)


def test_the_manuals_first_program_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "popart.md").read_text(), re.DOTALL)[
        1
    ]
    names = {}
    exec(code, names)
    losses = names["anchors"][names["loss"]]
    assert losses[-1] < losses[0] / 10
    onnxruntime.InferenceSession(tmp_path / "trained.onnx")
