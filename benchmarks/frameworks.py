"""`abele.compile` on frameworks' own loops, end to end, beside eager.

`distilbert` and `distilgpt2` download their pretrained models, so they run only when named.
"""

import argparse
import contextlib
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from arena import describe_machine, print_table
from torch import nn
from torch.nn import functional as F

import abele

Case = tuple[Any, Callable[[int, Callable[[], None]], Any]]
"""What was given to the compiler, and what runs a number of rounds, with a call after each."""


def repeated(subject: Any, work: Callable[[], Any]) -> Case:
    def run(rounds: int, done: Callable[[], None]) -> None:
        for _ in range(rounds):
            work()
            done()

    return subject, run


def sac(compiled: Callable, scale: int) -> Case:
    from stable_baselines3 import SAC

    options = {"batch_size": 64, "learning_starts": 10, "policy_kwargs": {"net_arch": [64, 64]}}
    model = compiled(SAC("MlpPolicy", "Pendulum-v1", seed=0, device="cpu", **options))
    return repeated(model, lambda: model.learn(50 * scale, reset_num_timesteps=False))


def ppo(compiled: Callable, scale: int) -> Case:
    from stable_baselines3 import PPO

    model = compiled(PPO("MlpPolicy", "CartPole-v1", n_steps=256, seed=0, device="cpu"))
    return repeated(model, lambda: model.learn(256 * scale, reset_num_timesteps=False))


def dqn(compiled: Callable, scale: int) -> Case:
    from stable_baselines3 import DQN

    model = compiled(DQN("MlpPolicy", "CartPole-v1", learning_starts=10, seed=0, device="cpu"))
    return repeated(model, lambda: model.learn(500 * scale, reset_num_timesteps=False))


def lightning_fit(compiled: Callable, scale: int) -> Case:
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

        def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
            self.log("loss", loss := F.cross_entropy(self.net(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    batches = [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(200 * scale)]
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = compiled(
        lightning.Trainer(accelerator="cpu", max_epochs=0, **dict.fromkeys(off, False))
    )

    def run(rounds: int, done: Callable[[], None]) -> None:
        ending = lightning.pytorch.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: done())
        trainer.callbacks.append(ending)
        trainer.fit_loop.max_epochs = rounds
        trainer.fit(Classifier(), loader)

    return trainer, run


def fine_tuning(compiled: Callable, model: Any, steps: int) -> Case:
    """Batches of 8 texts of 32 tokens, with the `Trainer`'s defaults."""
    import transformers

    rows = [{"input_ids": torch.randint(1, 1000, (32,)), "labels": n % 2} for n in range(8 * steps)]
    arguments = transformers.TrainingArguments(
        use_cpu=True, save_strategy="no", report_to=[], disable_tqdm=True
    )
    trainer = compiled(transformers.Trainer(model, arguments, train_dataset=rows))
    trainer.remove_callback(transformers.PrinterCallback)

    def run(rounds: int, done: Callable[[], None]) -> None:
        ending = transformers.TrainerCallback()
        ending.on_epoch_end = lambda *_, **__: done()
        trainer.add_callback(ending)
        arguments.num_train_epochs = rounds
        trainer.train()

    return trainer, run


def tiny_bert(compiled: Callable, scale: int) -> Case:
    import transformers

    config = transformers.DistilBertConfig(
        vocab_size=1000, dim=64, n_layers=2, n_heads=2, hidden_dim=256
    )
    model = transformers.DistilBertForSequenceClassification(config)
    return fine_tuning(compiled, model, 30 * scale)


def distilbert(compiled: Callable, scale: int) -> Case:
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased")
    return fine_tuning(compiled, model, 2 * scale)


def generation(compiled: Callable, model: Any, prompt: torch.Tensor, count: int) -> Case:
    options = {"max_new_tokens": count, "cache_implementation": "static", "eos_token_id": None}
    options |= {"attention_mask": torch.ones_like(prompt), "pad_token_id": 0}
    expected, fast = model.generate(prompt, **options), compiled(model)

    def work() -> None:
        if not torch.equal(fast.generate(prompt, **options), expected):
            sys.exit("The greedy tokens are not eager's")

    return repeated(fast, work)


def tiny_gpt(compiled: Callable, scale: int) -> Case:
    import transformers

    tokens = {"vocab_size": 1000, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2, **tokens)
    model = transformers.GPT2LMHeadModel(config).eval()
    return generation(compiled, model, torch.randint(1, 1000, (1, 8)), 64 * scale)


def distilgpt2(compiled: Callable, scale: int) -> Case:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    text = AutoTokenizer.from_pretrained(name)("The history of the river begins in the")
    prompt = torch.tensor([text.input_ids])
    return generation(compiled, AutoModelForCausalLM.from_pretrained(name), prompt, 32 * scale)


USUAL = sac, ppo, dqn, lightning_fit, tiny_bert, tiny_gpt
CASES = {case.__name__: case for case in (*USUAL, distilbert, distilgpt2)}
WARM_UP = 3


def calls(subject: Any) -> tuple[int, int]:
    """The compiled calls so far, and the eager ones."""
    found = abele.explain(subject)
    steps = list(found.values()) if isinstance(found, dict) else [found]
    return sum(x.compiled_calls for x in steps), sum(x.eager_calls for x in steps)


def timed(name: str, compiled: bool, scale: int, rounds: int) -> tuple[list[float], list[Any]]:
    """The seconds of each round, and the counts of calls at its end."""
    torch.manual_seed(0)
    subject, run = CASES[name](abele.compile(strict=True) if compiled else lambda x: x, scale)
    seconds, counts, start = [], [], time.perf_counter()

    def done() -> None:
        nonlocal start
        seconds.append(time.perf_counter() - start)
        counts.append(calls(subject) if compiled else None)
        start = time.perf_counter()

    run(rounds, done)
    return seconds, counts


def measure(name: str, scale: int, rounds: int) -> list[str]:
    theirs = min(timed(name, False, scale, 1 + rounds)[0][1:])
    seconds, counts = timed(name, True, scale, WARM_UP + rounds)
    warm_up, own = sum(seconds[:WARM_UP]), min(seconds[WARM_UP:])
    compiled, others = (x - y for x, y in zip(counts[-1], counts[WARM_UP - 1], strict=True))
    if compiled <= 10 * others:
        sys.exit(f"{name}: {others} calls were eager, and {compiled} compiled")
    return [name, f"{theirs:.3f}", f"{own:.3f}", f"{theirs / own:.2f}x", f"{warm_up:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CASES)}")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the work of a round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if min(options.scale, options.rounds) < 1:
        parser.error("--scale and --rounds must be at least 1")
    print(describe_machine())
    rows = [["Case", "Eager", "Abele", "Over eager", "Warm-up"]]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in options.names or [case.__name__ for case in USUAL]:
            rows.append(measure(name, options.scale, options.rounds))
            print(*rows[-1], flush=True)
    print_table(f"Seconds for the best round, and for the {WARM_UP} in which Abele compiles", rows)


if __name__ == "__main__":
    main()
