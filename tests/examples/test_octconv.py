import hashlib
import importlib.util
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import poptorch

SOURCE = Path(__file__).parents[2] / "examples" / "octconv" / "octconv_example.py"


@pytest.fixture
def example(tmp_path):
    spec = importlib.util.spec_from_file_location("octconv_example", SOURCE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.URL = (tmp_path / "cifar.tar.gz").as_uri()
    return module


@pytest.fixture
def archive(example, tmp_path):
    """Dark images of class 0 and bright ones of class 1, at the example's address."""
    generator, path = np.random.default_rng(0), tmp_path / "cifar.tar.gz"
    with tarfile.open(path, "w:gz") as tar:
        for name in example.TRAIN_FILES + example.TEST_FILES:
            labels = np.arange(14)[:, None] % 2
            pixels = generator.integers(100, size=(14, 3072)) + 150 * labels
            np.hstack([labels, pixels]).astype(np.uint8).tofile(tmp_path / name)
            tar.add(tmp_path / name, f"{example.FOLDER}/{name}")
    example.SHA256 = hashlib.sha256(path.read_bytes()).hexdigest()
    return path


def test_the_convolution_follows_the_paper(example):
    conv = example.OctConv(4, 8, (0.5, 0.25), use_multi=True)
    high, low, path = torch.randn(1, 2, 8, 8), torch.randn(1, 2, 4, 4), conv.paths
    upsampled = path.low_to_high(low).repeat_interleave(2, 2).repeat_interleave(2, 3)
    expected = (
        path.high_to_high(high) + upsampled,
        path.low_to_low(low) + path.high_to_low(functional.avg_pool2d(high, 2)),
    )
    assert [x.shape[1:] for x in expected] == [(6, 8, 8), (2, 4, 4)]
    torch.testing.assert_close(poptorch.inferenceModel(conv)(high, low), expected)


def test_downloads_once_and_learns(example, archive, tmp_path, capsys):
    arguments = "--epochs 2 --batch-size 4 --device-iterations 2 --data-dir"
    example.main([*arguments.split(), str(tmp_path / "data")])
    output = capsys.readouterr().out
    assert output.count("Downloading") == 1
    assert "Accuracy on test set: 100.00%" in output


def test_a_bad_download_leaves_nothing(example, archive, tmp_path):
    archive.write_bytes(archive.read_bytes()[:-1])
    with pytest.raises(SystemExit, match="wrong checksum"):
        example.load(tmp_path / "data", example.TEST_FILES)
    archive.unlink()
    with pytest.raises(SystemExit, match="Cannot download"):
        example.load(tmp_path / "data", example.TEST_FILES)
    assert list((tmp_path / "data").iterdir()) == []


def test_a_damaged_file_is_named(example, tmp_path):
    (tmp_path / example.FOLDER).mkdir()
    (tmp_path / example.FOLDER / "test_batch.bin").write_bytes(bytes(3000))
    with pytest.raises(SystemExit, match=r"test_batch\.bin is missing or damaged"):
        example.load(tmp_path, example.TEST_FILES)


def test_profiling_needs_no_data(example, tmp_path):
    arguments = "--conv-mode vanilla --batch-size 2 --device-iterations 1 --profile-dir"
    example.main([*arguments.split(), str(tmp_path), "--data-dir", str(tmp_path / "data")])
    written = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*"))
    assert written == ["vanilla", "vanilla/profile.html", "vanilla/trace.json"]
