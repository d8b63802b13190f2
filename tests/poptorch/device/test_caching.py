import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import poptorch

LATER = """
import sys, torch, poptorch
torch.manual_seed(1)
model, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
executor = poptorch.inferenceModel(model, poptorch.Options().enableExecutableCaching(sys.argv[1]))
torch.testing.assert_close(executor(x), model(x))
print(executor._executable.session.backend)
"""


def run(folder, rows=2):
    model, x = nn.Linear(4, 3), torch.randn(rows, 4)
    executor = poptorch.inferenceModel(model, poptorch.Options().enableExecutableCaching(folder))
    torch.testing.assert_close(executor(x), model(x))
    return executor._executable.session.backend


def test_one_file_for_each_program_whatever_its_weights(tmp_path):
    for rows, files in [(2, 1), (2, 1), (3, 2)]:
        run(tmp_path / "new", rows)
        assert len(list((tmp_path / "new").iterdir())) == files


def test_a_later_process_needs_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "auto")
    assert run(tmp_path / "executables") == "native"
    bare = os.environ | {"CXX": str(tmp_path / "absent"), "ABELE_CACHE_DIR": str(tmp_path / "new")}
    command = [sys.executable, "-c", LATER, tmp_path / "executables"]
    done = subprocess.run(command, env=bare, capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("native\n", "")


def test_an_entry_gains_code_and_keeps_it(tmp_path, monkeypatch):
    sizes = []
    for backend in ("replay", "native", "replay"):
        monkeypatch.setenv("ABELE_BACKEND", backend)
        assert run(tmp_path) == backend
        sizes += [path.stat().st_size for path in tmp_path.iterdir()]
    assert sizes[0] < sizes[1] == sizes[2]


def test_a_damaged_entry_is_replaced(tmp_path, backend):
    run(tmp_path)
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-5] + b"wrong")
    run(tmp_path)
    assert entry.read_bytes() == whole


def test_a_folder_that_cannot_be_written_is_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    run(tmp_path / "file" / "cache")
    assert "was not cached" in caplog.text


@pytest.mark.parametrize("mode", ["auto", "native"])
def test_a_seeded_run_has_the_same_bits_with_and_without(tmp_path, monkeypatch, mode):
    class Model(nn.Linear):
        def forward(self, x):
            y = nn.functional.dropout(super().forward(x)).tanh()
            return poptorch.identity_loss(y, "mean")

    def losses(folder):
        options = poptorch.Options().randomSeed(3).enableExecutableCaching(folder)
        trainer = poptorch.trainingModel(Model(32, 16), options)
        return [trainer(torch.randn(8, 32)).item() for _ in range(5)]

    monkeypatch.setenv("ABELE_BACKEND", mode)
    assert losses(None) == losses(tmp_path) == losses(tmp_path)
