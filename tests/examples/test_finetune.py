import runpy
import types
from pathlib import Path

import pytest
import torch

SOURCE = Path(__file__).parents[2] / "examples" / "finetune.py"


@pytest.fixture(scope="module")
def example():
    return types.SimpleNamespace(**runpy.run_path(str(SOURCE)))


class Classifier(torch.nn.Embedding):
    """Called like a `transformers` model."""

    def forward(self, input_ids, labels=None):
        logits = super().forward(input_ids).mean(1)
        loss = None if labels is None else torch.nn.functional.cross_entropy(logits, labels)
        return types.SimpleNamespace(loss=loss, logits=logits)


def test_training_learns_and_every_row_is_scored(example):
    ids = torch.randint(6, (43, 1))
    model, data = Classifier(6, 2), {"input_ids": ids, "labels": ids[:, 0] % 2}
    expected = (model(ids).logits.argmax(1) == data["labels"]).float().mean().item()
    assert example.accuracy(model, data, 8) == expected < 1
    example.train(model, data, batch_size=4, epochs=4, rate=0.3)
    assert example.accuracy(model, data, 8) == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'text,label\n"""Bon"", café",good\nno,bad\n'),
        ("a.csv", '\ufeff\r\nLabel, Text,id\r\ngood,"""Bon"", café",1\r\n,,\r\n bad ,no,2'),
        ("a.csv", 'text;label\n"""Bon"", café";good\nno;bad\n'),
        ("a.csv", '\ufeff\r\n"id";"Text";"Label"\r\n1,5;"""Bon"", café";good\r\n2,5;no;bad'),
        ("a.csv", 'text\tlabel\n"""Bon"", café"\tgood\nno\tbad\n'),
        ("a.TSV", 'text\tlabel\n"Bon", café\tgood\n\nno\tbad\n'),
    ],
)
def test_files_read_alike(example, tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert example.read_examples(tmp_path / name) == [('"Bon", café', "good"), ("no", "bad")]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_punctuation_in_the_texts_is_not_a_delimiter(example, tmp_path, delimiter):
    text = "a, 'b'; c\td, e; f".replace(delimiter, "")
    (tmp_path / "a.csv").write_text(f"text{delimiter}label\n" + f"{text}{delimiter}good\n" * 30)
    assert example.read_examples(tmp_path / "a.csv") == [(text, "good")] * 30


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "first row"), ("text|label\n", "first row"), ("text,label\n\na,b,c\n", "line 3")],
)
def test_a_bad_file_is_refused(example, tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        example.read_examples(tmp_path / "a.csv")
