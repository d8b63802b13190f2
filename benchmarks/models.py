"""Published architectures with random weights: training, inference, lower precision and decoding.

The image models need `timm`, and are left out without it. OpenVINO is a peer if it is installed.
"""

import argparse
import importlib.util
import os
import statistics
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from arena import Call, Entry, Result, compete, describe_machine, print_table
from torch import Tensor, nn

IMAGES = {
    "resnet-18": "resnet18",
    "resnext-50": "resnext50_32x4d",
    "regnety-800mf": "regnety_008",
    "mobilenet-v3": "mobilenetv3_large_100",
    "efficientnet-b0": "efficientnet_b0",
    "convnext-atto": "convnext_atto",
    "deit-tiny": "deit_tiny_patch16_224",
}
"""With their names in timm."""
TEXTS = ("bert-small", "distilgpt2")
FIVE_MILLION = ("mobilenet-v3", "efficientnet-b0", "deit-tiny")
ROUNDED = ("mobilenet-v3", "convnext-atto", "deit-tiny", "bert-small")
"""The models that are run at lower precision, unless others are named."""
BATCH, TOKENS, NEW_TOKENS = 4, 128, 32
WARM_CALLS = 16
"""Five of an executor's first calls compare its weights with the module's. Few later ones do."""


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        # With no mask, GPT-2 looks for packed sequences, which cannot be exported to ONNX.
        return self.model(tokens, attention_mask=torch.ones_like(tokens)).logits


class WithLoss(nn.Module):
    def __init__(self, network: nn.Module, autocast: bool) -> None:
        super().__init__()
        self.network, self.autocast = network, autocast

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            logits = self.network(x)
        return nn.functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


def language_model(name: str) -> Any:
    import transformers

    if name == "distilgpt2":
        plain = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_layer=6, use_cache=False, **plain)
        )
    sizes = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8}
    plain = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(intermediate_size=2048, **sizes, **plain)
    return transformers.BertForSequenceClassification(config)


def network(name: str) -> nn.Module:
    torch.manual_seed(0)
    if name in TEXTS:
        return Logits(language_model(name))
    import timm

    model = timm.create_model(IMAGES[name])
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):  # Zeros would let a peer drop whole branches.
            nn.init.uniform_(layer.weight, 0.5, 1)
    return model


def batch(name: str, size: int) -> tuple[Tensor, Tensor]:
    random = torch.Generator().manual_seed(1)
    if name in IMAGES:
        return torch.randn(size, 3, 224, 224, generator=random), torch.arange(size)
    tokens = torch.randint(1, 30_000, (size, TOKENS), generator=random)
    return tokens, tokens.roll(-1, 1) if name == "distilgpt2" else torch.arange(size) % 2


def native(cache: str, source: str | None = None) -> Any:
    """`poptorch` on native code, with a cache that outlives the process, from `source` if given."""
    os.environ.update(ABELE_BACKEND="native", ABELE_CACHE_DIR=cache)
    sys.path[:0] = [source] if source else []
    import poptorch

    return poptorch


def two_losses(step: Call) -> Call:
    """`step`, whose first call makes two updates, so that its result depends on the gradients."""
    started = False

    def call() -> Tensor:
        nonlocal started
        count, started = 1 if started else 2, True
        return torch.stack([step().detach().float().reshape(()).clone() for _ in range(count)])

    return call


def eager_training(name: str) -> Call:
    model, (x, labels) = WithLoss(network(name), False), batch(name, BATCH)
    if name in IMAGES:
        model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, fused=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = model(x, labels)
        loss.backward()
        optimizer.step()
        return loss

    return two_losses(step)


def training(name: str, cache: str, source: str | None = None, precision: str = "") -> Call:
    poptorch = native(cache, source)
    model, (x, labels) = WithLoss(network(name), precision == "autocast"), batch(name, BATCH)
    if precision == "half":
        model, x = model.half(), x.half() if x.is_floating_point() else x
    options = poptorch.Options().showCompilationProgressBar(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    return two_losses(partial(poptorch.trainingModel(model, options, optimizer), x, labels))


def inference(name: str, cache: str) -> Call:
    poptorch = native(cache)
    options = poptorch.Options().showCompilationProgressBar(False)
    call = partial(poptorch.inferenceModel(network(name).eval(), options), batch(name, 1)[0])
    for _ in range(WARM_CALLS):
        call()
    return call


def onnx_runtime(path: str, x: np.ndarray) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, {"x": x})[0]


def openvino(path: str, x: np.ndarray) -> Call:
    sys.modules["openvino_telemetry"] = None  # Without this package, it sends no reports.
    import openvino

    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    options["INFERENCE_NUM_THREADS"] = str(torch.get_num_threads())
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)[0]


def decoding(cache: str | None, count: int) -> Call:
    torch.manual_seed(0)
    model, prompt = language_model("distilgpt2").eval(), batch("distilgpt2", 1)[0][:, :8]
    options = {"max_new_tokens": count, "cache_implementation": "static", "use_cache": True}
    options |= {"attention_mask": torch.ones_like(prompt), "eos_token_id": None, "pad_token_id": 0}
    if cache:
        native(cache)
        import abele

        model = abele.compile(model, strict=True)
        model.generate(prompt, **options)
    return partial(model.generate, prompt, **options)


def reading(size: int) -> Call:
    """Passes over as many floats as a model has, of which the faster sets the limit."""
    memory, row = torch.ones(size // 1024, 1024), torch.ones(1024)
    return lambda: memory.mv(row)[0]


def summing(size: int) -> Call:
    return torch.ones(size).sum


def check(name: str, results: Mapping[str, Result], expected: Any, tolerance: float) -> None:
    for contender, result in results.items():
        error = np.abs(result.first_value - expected).max() / np.abs(expected).max()
        if not error <= tolerance:
            sys.exit(f"{name}: {contender} is off by {error:.1e} of the largest result")


def shares_of_limit(measured: dict[str, dict[str, float]], trains: bool) -> list[str]:
    """Abele's rate in each model's products, over the best rate of one large product."""
    import limits  # It loads poptorch, which a baseline's process must take from elsewhere.

    rate, shares = limits.measure_limits().flops, []
    for name, times in measured.items():
        run = eager_training(name) if trains else partial(network(name).eval(), batch(name, 1)[0])
        flops = limits.count_products(run) / (2 if trains else 1)  # A first call makes two updates.
        shares.append(f"{flops / rate / (times['Abele'] / 1e3):.0%}")
    return [f"Share of {rate / 1e9:.0f} GFLOP/s", *shares, ""]


def report(
    title: str,
    measured: dict[str, dict[str, float]],
    over: dict[str, list[str]],
    last_column: Sequence[str] = (),
) -> None:
    """Print times, and for each contender in `over` its speed over the best of those listed."""
    if not measured:
        return
    rows = [[name, *(f"{x:,.1f}" for x in times.values())] for name, times in measured.items()]
    heading = ["Model", *next(iter(measured.values()))]
    rows.append(["Geometric mean", *[""] * (len(heading) - 1)])
    for label, (ours, *peers) in over.items():
        ratios = [min(times[peer] for peer in peers) / times[ours] for times in measured.values()]
        heading.append(label)
        for row, ratio in zip(rows, [*ratios, statistics.geometric_mean(ratios)], strict=True):
            row.append(f"{ratio:.2f}x")
    for row, cell in zip([heading, *rows], last_column, strict=False):
        row.append(cell)
    print_table(title, [heading, *rows])
    sys.stdout.flush()


class Parts:
    def __init__(self, arguments: argparse.Namespace, folder: str) -> None:
        self.named, self.rounds, self.folder = arguments.names, arguments.rounds, folder
        self.sources = {"Abele": None}
        self.sources |= {"Baseline": arguments.baseline} if arguments.baseline else {}

    def train(self) -> None:
        measured = {}
        for name in self._names([*IMAGES, *TEXTS]):
            entries: dict[str, Entry] = {"Eager": partial(eager_training, name)}
            for label, source in self.sources.items():
                entries[label] = partial(training, name, self._cache(), source)
            results = compete(entries, self.rounds, 0.1)
            check(name, results, results["Eager"].first_value, 5e-3)
            measured[name] = _milliseconds(results)
        peers = ["Eager", *list(self.sources)[1:]]
        over = {f"Over {peer.lower()}": ["Abele", peer] for peer in peers}
        shares = shares_of_limit(measured, trains=True)
        report(f"Milliseconds per update of {BATCH} samples", measured, over, shares)

    def infer(self) -> None:
        peers = {"ONNX Runtime": onnx_runtime}
        peers |= {"OpenVINO": openvino} if importlib.util.find_spec("openvino") else {}
        measured, path = {}, os.path.join(self.folder, "model.onnx")
        for name in self._names([*IMAGES, *TEXTS]):
            model, x = network(name).eval(), batch(name, 1)[0]
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                expected = model(x).numpy()
                torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=False)
            entries = {label: partial(peer, path, x.numpy()) for label, peer in peers.items()}
            entries["Abele"] = partial(inference, name, self._cache())
            results = compete(entries, self.rounds, 0.15)
            check(name, results, expected, 1e-3)
            measured[name] = _milliseconds(results)
        over = {"Over the faster": ["Abele", *peers]}
        shares = shares_of_limit(measured, trains=False)
        report("Milliseconds for one sample", measured, over, shares)

    def precision(self) -> None:
        measured, kinds = {}, ("float32", "autocast", "half")
        for name in self._names(ROUNDED):
            entries = {kind: partial(training, name, self._cache(), None, kind) for kind in kinds}
            results = compete(entries, self.rounds, 0.1)
            check(name, results, results["float32"].first_value, 5e-2)
            measured[name] = _milliseconds(results)
        over = {f"{kind} over float32": [kind, "float32"] for kind in kinds[1:]}
        report("Milliseconds per update at lower precision", measured, over)

    def decode(self) -> None:
        with torch.device("meta"):
            model = language_model("distilgpt2")
        size = model.num_parameters() - model.transformer.wpe.weight.numel()
        entries = {
            "Eager": partial(decoding, None, NEW_TOKENS),
            "Abele": partial(decoding, self._cache(), NEW_TOKENS),
            "product": partial(reading, size),
            "sum": partial(summing, size),
        }
        results = compete(entries, self.rounds, 0.1)
        check("distilgpt2", {"Abele": results["Abele"]}, results["Eager"].first_value, 0)
        times = {key: results[key].seconds * 1e3 / NEW_TOKENS for key in ("Eager", "Abele")}
        times["Reading the weights"] = min(results[key].seconds for key in ("product", "sum")) * 1e3
        over = {"Over eager": ["Abele", "Eager"], "Of the limit": ["Abele", "Reading the weights"]}
        report("Milliseconds per token of `generate`", {"distilgpt2": times}, over)

    def first(self) -> None:
        measured: dict[str, dict[str, float]] = {}
        for name in self._names(FIVE_MILLION):
            for label, source in self.sources.items():
                entry = partial(training, name, self._cache(), source)
                for _ in range(2):
                    kept = set(Path(self._cache()).rglob("*.o"))
                    for program in Path(self._cache()).rglob("*.so"):
                        program.unlink()
                    seconds = compete({label: entry}, 0, 0)[label].first_seconds
                    if kept == set(Path(self._cache()).rglob("*.o")):
                        break  # No part of the library had to be compiled.
                measured.setdefault(name, {})[label] = seconds
        over = {"Over baseline": ["Abele", "Baseline"]} if len(self.sources) > 1 else {}
        report("Seconds to two native updates, with the kernel library cached", measured, over)

    def _names(self, usual: Sequence[str]) -> list[str]:
        has_timm = importlib.util.find_spec("timm")
        return self.named or [name for name in usual if has_timm or name in TEXTS]

    def _cache(self) -> str:
        return os.path.join(self.folder, "cache")


def _milliseconds(results: Mapping[str, Result]) -> dict[str, float]:
    return {contender: result.seconds * 1e3 for contender, result in results.items()}


def main() -> None:
    parts = ["train", "infer", "precision", "decode", "first"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join([*IMAGES, *TEXTS])}")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--baseline", metavar="SRC", help="another version's src folder, as a peer")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*IMAGES, *TEXTS}:
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        for part in arguments.parts:
            getattr(Parts(arguments, folder), part)()


if __name__ == "__main__":
    main()
