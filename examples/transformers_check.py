"""Compare pretrained `transformers` models, wrapped as they are, with eager PyTorch.

    pip install transformers
    python examples/transformers_check.py [distilbert] [distilgpt2] [t5] [vit]

Each model is downloaded from the Hugging Face Hub. On each backend, the script checks inference, a
few training steps with dropout off, and `save_pretrained`. The first batch has no padding and the
later ones have some. Differences are relative to the largest value, or for weights to the largest
change that training made.
"""

import argparse
import copy
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import poptorch

MODELS = {
    "distilbert": ("distilbert/distilbert-base-uncased", "AutoModelForMaskedLM"),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "t5": ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
}
TEXTS = [
    "The white poplar grows quickly beside rivers and sheds its leaves in autumn.",
    "A compiler reads a whole program before it runs any part of it at all.",
]
TOKENS = 12
LENGTHS = [(12, 12), (12, 7), (5, 9)]
"""How many tokens of each text are not padding, in each batch."""
TOLERANCE = 1e-3

Batch = dict[str, Tensor]


def batches_for(name: str, model: Any) -> Iterator[Batch]:
    if model.main_input_name == "pixel_values":
        size = model.config.image_size
        for label in range(len(LENGTHS)):
            yield {"pixel_values": torch.randn(1, 3, size, size), "labels": torch.tensor([label])}
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(TEXTS, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    for lengths in LENGTHS:
        mask = torch.arange(TOKENS) < torch.tensor(lengths)[:, None]
        yield {
            "input_ids": ids.where(mask, tokenizer.pad_token_id or 0),
            "attention_mask": mask.long(),
            "labels": ids.where(mask, -100),
        }


def tensors_of(output: Any) -> list[Tensor]:
    """The tensors of a `ModelOutput`, with those of its cache."""
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, dict | tuple | transformers.Cache):
        parts = output.values() if isinstance(output, dict) else output
        return [tensor for part in parts for tensor in tensors_of(part)]
    return []


def gap(ours: list[Tensor], theirs: list[Tensor]) -> float:
    """The largest difference in any pair, which is NaN if there is one anywhere."""
    pairs = zip(ours, theirs, strict=True)
    return torch.stack([(a - b).abs().max() for a, b in pairs]).max().item()


def relative_gap(ours: list[Tensor], theirs: list[Tensor]) -> float:
    pairs = zip(ours, theirs, strict=True)
    return torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs]).max().item()


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    # Adam would turn the rounding error of a gradient that should be zero into a full step.
    return torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)


def train_eagerly(model: nn.Module, batches: list[Batch]) -> list[Tensor]:
    optimizer, losses = optimizer_for(model), []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
    return losses


def check(name: str, loader: Any, backends: list[str]) -> bool:
    torch.manual_seed(0)
    original = loader.from_pretrained(name, dtype=torch.float32).eval()  # Dropout is off.
    batches = list(batches_for(name, original))
    with torch.no_grad():
        outputs = [tensor for batch in batches for tensor in tensors_of(original(**batch))]
    trained = copy.deepcopy(original)
    losses = train_eagerly(trained, batches)
    weights = list(trained.parameters())
    change = gap(list(original.parameters()), weights)
    print(f"{name}: {len(outputs) // len(batches)} tensors in each result", flush=True)

    passed = True
    for backend in backends:
        os.environ["ABELE_BACKEND"] = backend
        model = copy.deepcopy(original)
        runner = poptorch.inferenceModel(model)
        ours = [tensor for batch in batches for tensor in tensors_of(runner(**batch))]
        gaps = {"outputs": relative_gap(ours, outputs)}
        runner.destroy()

        trainer = poptorch.trainingModel(model, optimizer=optimizer_for(model))
        gaps["losses"] = relative_gap([trainer(**batch).loss for batch in batches], losses)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            saved = loader.from_pretrained(folder)
            gaps["saved weights"] = gap(list(saved.parameters()), weights) / change
        trainer.destroy()

        good = all(value < TOLERANCE for value in gaps.values())
        good &= saved.config.architectures == [type(original).__name__]
        figures = ", ".join(f"{what} {value:.1e}" for what, value in gaps.items())
        verdict = "ok" if good else "FAILED"
        print(f"{name} on {backend}: {figures}: {verdict}", flush=True)
        passed &= good
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--backend", choices=["replay", "native"], help="both by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    transformers.logging.disable_progress_bar()
    backends = [arguments.backend] if arguments.backend else ["replay", "native"]
    chosen = [MODELS[model] for model in arguments.models or MODELS]
    results = [check(name, getattr(transformers, loader), backends) for name, loader in chosen]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
