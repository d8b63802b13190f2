import csv
import random
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import abele

pytestmark = pytest.mark.long

strictly = abele.compile(strict=True)


def eagerly(trainer):
    return trainer


class Steps:
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))

    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("validation", F.mse_loss(self.net(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.log_dict({"test": F.l1_loss(self.net(batch[0]), batch[1]), "index": float(batch_idx)})

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Regressor(Steps, lightning.LightningModule):
    pass


def loader():
    x = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=4)


def fit(c, kind=Regressor, package=lightning, resume=None, validate=True, **options):
    """An epoch has 12 batches."""
    quiet = {"enable_model_summary": False, "enable_progress_bar": False}
    logger = getattr(package, "pytorch", package).loggers.CSVLogger(".")
    settings = quiet | {"max_epochs": 4, "log_every_n_steps": 3, "logger": logger} | options
    trainer = c(package.Trainer(accelerator="cpu", **settings))
    trainer.fit(kind(), loader(), loader() if validate else [], ckpt_path=resume)
    return trainer


def logged(trainer):
    with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
        return [{k: float(x) for k, x in row.items() if x} for row in csv.DictReader(file)]


def assert_alike(eager, ours):
    def state(trainer):
        optimizer = trainer.optimizers[0]
        tensors = trainer.model.state_dict(), optimizer.state_dict()["state"]
        return *tensors, optimizer.param_groups[0]["lr"], trainer.callback_metrics, logged(trainer)

    torch.testing.assert_close(state(ours), state(eager), rtol=1e-4, atol=1e-5)
    for loop in "epoch_loop.automatic_optimization.optim_progress", "epoch_progress":
        assert ours.fit_loop.state_dict()[loop] == eager.fit_loop.state_dict()[loop]
    assert ours.global_step == eager.global_step


def fit_both(*args, **options):
    eager, ours = (fit(c, *args, **options) for c in (eagerly, strictly))
    assert_alike(eager, ours)
    return abele.explain(ours)


def test_fit_is_eagers(backend):
    steps = fit_both(gradient_clip_val=0.5, num_sanity_val_steps=0)
    assert steps["automatic_optimization.run"].compiled_calls >= 42, steps
    assert steps["strategy.validation_step"].compiled_calls >= 44, steps


def test_accumulation_and_a_progress_bar():
    steps = fit_both(accumulate_grad_batches=3, enable_progress_bar=True)
    assert steps["automatic_optimization.run"].compiled_calls >= 38, steps


def test_the_older_name_of_the_package():
    class Older(Steps, pytorch_lightning.LightningModule):
        pass

    steps = fit_both(Older, pytorch_lightning, validate=False)
    assert steps["automatic_optimization.run"].compiled_calls >= 42, steps


def test_manual_optimization():
    class Manual(Regressor):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()
            self.lr_schedulers().step()

    steps = fit_both(Manual, validate=False)
    assert steps["manual_optimization.run"].compiled_calls >= 40, steps


def test_callbacks_inside_the_step_see_every_call():
    class Watching(lightning.Callback):
        def __init__(self):
            self.seen = []

        def on_before_backward(self, trainer, module, loss):
            self.seen.append((trainer.current_epoch, trainer.global_step, loss.item()))

        def on_before_optimizer_step(self, trainer, module, optimizer):
            self.seen.append(module.net[0].weight.grad.norm())

    first, second = Watching(), Watching()
    eager = fit(eagerly, callbacks=[first], validate=False)
    assert_alike(eager, ours := fit(strictly, callbacks=[second], validate=False))
    assert len(first.seen) == 96
    torch.testing.assert_close(second.seen, first.seen)
    assert abele.explain(ours)["automatic_optimization.run"].compiled_calls >= 40


def test_a_checkpoint_resumes_with_and_without_abele():
    fit(strictly, max_epochs=1, validate=False).save_checkpoint("saved.ckpt")
    assert torch.load("saved.ckpt", weights_only=True)["optimizer_states"][0]["state"]
    steps = fit_both(resume="saved.ckpt", validate=False)
    assert steps["automatic_optimization.run"].compiled_calls >= 30, steps


def test_further_fits_use_the_same_variants():
    eager, ours = (fit(c, max_epochs=1, validate=False) for c in (eagerly, strictly))
    captures = []
    for _ in range(3):
        for trainer in eager, ours:
            trainer.fit_loop.max_epochs += 1
            trainer.fit(Regressor(), loader(), [])
        captures.append((step := abele.explain(ours)["automatic_optimization.run"]).captures)
    assert_alike(eager, ours)
    assert captures[0] == captures[2] and step.compiled_calls >= 42, step


def test_test_and_predict():
    eager, ours = (
        c(lightning.Trainer(accelerator="cpu", logger=False)) for c in (eagerly, strictly)
    )
    results = [
        (x.test(Regressor(), loader()), x.predict(Regressor(), loader())) for x in (ours, eager)
    ]
    torch.testing.assert_close(*results)
    steps = abele.explain(ours)
    assert all(steps[f"strategy.{x}_step"].compiled_calls >= 8 for x in ("test", "predict")), steps


def test_a_step_that_cannot_be_compiled_runs_eagerly_and_says_why():
    class Noisy(Regressor):
        def on_fit_start(self):
            random.seed(0)

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * random.random()

    with pytest.warns(abele.EagerWarning, match=r"random.*test_lightning\.py"):
        ours = fit(abele.compile, Noisy, max_epochs=1, validate=False)
    assert_alike(fit(eagerly, Noisy, max_epochs=1, validate=False), ours)


def test_a_collection_of_metrics_in_training_and_in_inference_mode():
    class Measured(Regressor):
        def __init__(self):
            super().__init__()
            kinds = torchmetrics.MeanSquaredError(), torchmetrics.R2Score()
            self.scores = torchmetrics.MetricCollection(list(kinds))

        def training_step(self, batch, batch_idx):
            self.scores(self.net(batch[0]), batch[1])
            self.log_dict(self.scores)
            return super().training_step(batch, batch_idx)

        def test_step(self, batch, batch_idx):
            self.scores.update(self.net(batch[0]), batch[1])
            self.log_dict(self.scores)

    eager, ours = (fit(c, Measured, validate=False, max_epochs=2) for c in (eagerly, strictly))
    assert_alike(eager, ours)
    for _ in range(2):
        torch.testing.assert_close(*(x.test(x.model, loader()) for x in (ours, eager)))
    steps = abele.explain(ours)
    assert all(step.compiled_calls >= 18 for step in steps.values()), steps


def test_a_name_that_is_first_logged_late_is_no_reason_to_warn():
    class Watching(Regressor):
        def on_before_optimizer_step(self, optimizer):
            self.log("norm", self.net[0].weight.grad.norm())

    steps = fit_both(Watching, validate=False, accumulate_grad_batches=2, max_epochs=2)
    assert steps["automatic_optimization.run"].compiled_calls >= 16, steps


def test_file_names_in_a_batch_make_no_variants():
    rows = [{0: x, 1: y, "path": f"{n}.png"} for n, (x, y) in enumerate(loader().dataset)]
    eager, ours = (
        c(lightning.Trainer(accelerator="cpu", logger=False)) for c in (eagerly, strictly)
    )
    results = [x.validate(Regressor(), DataLoader(rows, batch_size=2)) for x in (ours, eager)]
    torch.testing.assert_close(*results)
    assert abele.explain(ours)["strategy.validation_step"].compiled_calls >= 20
