"""Fine-tune a pretrained `transformers` model to classify text.

    pip install transformers
    python examples/finetune.py reviews.csv --output classifier

The file is CSV with commas, semicolons or tabs, or TSV without quoting if its name ends in .tsv.
Its first row names the columns `text` and `label`. Without a file, the script makes toy sentences
from a template: they show that training works, and say nothing about accuracy on real text.
"""

import argparse
import csv
import itertools
import math
import random
import sys
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import StackDataset

import poptorch

MOST_UPDATES_A_CALL = 8

Example = tuple[str, str]
Batch = dict[str, Tensor]


def delimiter_of(path: Path) -> str:
    """Only the first row is asked, since the punctuation of the texts would mislead."""
    with path.open(encoding="utf-8-sig") as file:
        header = next(filter(str.strip, file), "")
    try:
        return csv.Sniffer().sniff(header, ",;\t").delimiter
    except csv.Error:
        raise ValueError(
            "the first row must name the columns text and label, separated by commas, "
            f"semicolons or tabs, but it is {header.strip()!r}"
        ) from None


def read_examples(path: Path) -> list[Example]:
    tabs = path.suffix.lower() == ".tsv"
    with path.open(encoding="utf-8-sig", newline="") as file:
        # In TSV a quotation mark is ordinary text.
        reader = (
            csv.reader(file, "excel-tab", quoting=csv.QUOTE_NONE)
            if tabs
            else csv.reader(file, delimiter=delimiter_of(path), strict=True)
        )
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    rows = [(line, row) for line, row in rows if any(row)]
    header = [name.lower() for name in rows[0][1]] if rows else []
    if not {"text", "label"} <= set(header):
        raise ValueError(f"the first row must name the columns text and label, but it is {header}")
    text, label = header.index("text"), header.index("label")
    for line, row in rows[1:]:
        if len(row) != len(header) or not row[label]:
            raise ValueError(f"line {line} must have {len(header)} cells, with a label")
    return [(row[text], row[label]) for _, row in rows[1:]]


def toy_examples() -> list[Example]:
    things = ["film", "meal", "hotel", "concert", "book", "journey"]
    verbs = ["was", "turned out to be"]
    words = {
        "positive": "wonderful superb delightful excellent charming lovely great brilliant",
        "negative": "dreadful awful tedious terrible dismal horrible poor disappointing",
    }
    return [
        (f"The {thing} {verb} {word}.", label)
        for label, choices in words.items()
        for thing, verb, word in itertools.product(things, verbs, choices.split())
    ]


def train(model: nn.Module, data: Batch, batch_size: int, epochs: int, rate: float) -> None:
    updates = min(MOST_UPDATES_A_CALL, len(data["labels"]) // batch_size)
    options = poptorch.Options().deviceIterations(updates).outputMode(poptorch.OutputMode.Sum)
    loader = poptorch.DataLoader(options, StackDataset(**data), batch_size, shuffle=True)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=rate, max_grad_norm=1.0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, epochs * len(loader))
    trainer = poptorch.trainingModel(model.train(), options, optimizer)
    for epoch in range(1, epochs + 1):
        total = 0.0
        for batch in loader:
            total += trainer(**batch).loss.item()
            schedule.step()
            trainer.setOptimizer(optimizer)
        print(f"Epoch {epoch}/{epochs}  loss {total / (updates * len(loader)):.4f}", flush=True)
    trainer.destroy()


def accuracy(model: nn.Module, data: Batch, batch_size: int) -> float:
    """Every call needs the same shapes, so the last batch is filled up with the first rows."""
    runner, labels = poptorch.inferenceModel(model.eval()), data["labels"]
    inputs = {name: tensor for name, tensor in data.items() if name != "labels"}
    rows = torch.arange(math.ceil(len(labels) / batch_size) * batch_size) % len(labels)
    scores = [
        runner(**{name: tensor[part] for name, tensor in inputs.items()}).logits
        for part in rows.split(batch_size)
    ]
    runner.destroy()
    return (torch.cat(scores)[: len(labels)].argmax(1) == labels).float().mean().item()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", type=Path, help="a CSV or TSV file")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--max-tokens", type=int, default=128, help="longer texts are cut")
    parser.add_argument("--output", type=Path, help="a folder for the model and its tokenizer")
    arguments = parser.parse_args()
    if min(arguments.epochs, arguments.batch_size, arguments.max_tokens) < 1:
        parser.error("--epochs, --batch-size and --max-tokens must be at least 1")
    if arguments.output and arguments.output.is_file():
        parser.error(f"--output must be a folder, but {arguments.output} is a file")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    try:
        examples = read_examples(arguments.data) if arguments.data else toy_examples()
    except UnicodeDecodeError:
        sys.exit(f'Cannot read {arguments.data}: it is not UTF-8. Save it as "CSV UTF-8".')
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"Cannot read {arguments.data}: {error}")
    random.Random(0).shuffle(examples)
    names, held_out = sorted({label for _, label in examples}), math.ceil(len(examples) / 5)
    if len(names) < 2 or len(examples) - held_out < arguments.batch_size:
        sys.exit(
            "Training needs two labels or more, and a batch of rows after a fifth is held out."
        )
    source = arguments.data or "a template (toy data)"
    print(f"{len(examples)} examples from {source}, of which {held_out} are held out")
    counts = Counter(label for _, label in examples)  # A misspelt label shows as a rare one.
    print("Labels:", ", ".join(f"{name!r} ({counts[name]})" for name in names))

    import transformers  # This takes seconds, so mistakes in the arguments are reported first.

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        arguments.model,
        id2label=dict(enumerate(names)),
        label2id={name: number for number, name in enumerate(names)},
        dtype=torch.float32,
    )
    if tokenizer.pad_token is None:
        tokenizer.pad_token, model.config.pad_token_id = tokenizer.eos_token, tokenizer.eos_token_id
    # Shapes are static, so all texts are padded to one length.
    encoded = tokenizer(
        [text for text, _ in examples],
        padding=True,
        truncation=True,
        max_length=arguments.max_tokens,
        return_tensors="pt",
    )
    data = {**encoded, "labels": torch.tensor([names.index(label) for _, label in examples])}
    test = {name: tensor[:held_out] for name, tensor in data.items()}
    rest = {name: tensor[held_out:] for name, tensor in data.items()}

    size = arguments.batch_size
    print(f"Held-out accuracy before: {accuracy(model, test, size):.1%}", flush=True)
    train(model, rest, size, arguments.epochs, arguments.learning_rate)
    print(f"Held-out accuracy after: {accuracy(model, test, size):.1%}")
    if arguments.output:
        model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)
        print(f"Saved in {arguments.output}")


if __name__ == "__main__":
    main()
