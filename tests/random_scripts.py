"""Writes random training scripts: a step made of pieces, then calls and changes from outside.

A script is Python source, so that a failing one can be read and cut down. Its arithmetic is smooth
and its branches are on exact values, so that rounding never decides a comparison.

Captures take nearly all the time. So most scripts are small: one layer, a few changes, and little
in the step but the pieces that use what those change.
"""

import copy
import math
import random
import re
from dataclasses import dataclass
from textwrap import indent

import torch
from torch import nn
from torch.nn import functional as F

SET_UP = """\
GAIN, TOTAL = 1.0, 0
class Settings:
    shift = 0.0
w.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), {middle}).to(DTYPE)
LAST = 3 if len(w.net) > 3 else 0
{copies}
w.optimizer = torch.optim.{optimizer}
w.schedule = torch.optim.lr_scheduler.{schedule}
w.settings, w.table, w.criterion = Settings(), {{"gains": [1.0]}}, F.mse_loss
w.offset, w.hidden, w.memory = fresh(4), fresh(4), fresh(5, 4)
w.calls, w.smooth, w.log, w.handles, w.kept, w.flag = 0, 0.0, [], [], [], False
def make():
    weight = 0.1
    def set_weight(value):
        nonlocal weight
        weight = value
    def step(x, y, k):
        global TOTAL
        nonlocal weight
{body}
    return step, set_weight
step, set_weight = make()
"""
COPIES = {
    "w.target": "w.target = copy.deepcopy(w.net)",
    "w.saved": "w.saved = copy.deepcopy(w.net.state_dict())",
}
MIDDLES = [
    "nn.Identity()",
    "nn.Dropout(0.25)",
    "nn.BatchNorm1d(4, eps=0.1)",
    "nn.LayerNorm(4, eps=0.1)",
    "nn.Linear(4, 4)",
]
OPTIMIZERS = [
    "SGD(w.net.parameters(), 0.03)",
    "SGD(w.net.parameters(), 0.02, momentum=0.8, foreach=True)",
    "Adam(w.net.parameters(), 0.01, eps=1e-2, amsgrad=True)",
    "AdamW(w.net.parameters(), 0.01, eps=1e-2, foreach=True)",
    "AdamW(w.net.parameters(), 0.01, eps=1e-2, fused=True)",
    "RMSprop(w.net.parameters(), 0.003, eps=1e-2)",
    "Adagrad(w.net.parameters(), 0.03, eps=1e-2)",
]
SCHEDULES = [
    "ExponentialLR(w.optimizer, 0.97)",
    "CosineAnnealingLR(w.optimizer, 200)",
    "LambdaLR(w.optimizer, lambda count: 1 / math.sqrt(1 + count))",
]
INPUTS = [
    "x = x * GAIN",
    "x = x * k",
    "x = x + w.offset",
    "x = x + w.hidden",
    "x = x + w.settings.shift",
    "x = x * w.table['gains'][-1]",
    "x = x + getattr(w, 'extra', 0)",
    "x = x + 0.1 * torch.randn_like(x)",
    "x = x + w.memory.mean(0)",
    "x = x / (1 + x.detach().square().mean().item())",
    "x = x * math.cos(w.calls / 9)",
    "x = -x if w.flag else x",
    "if not x.requires_grad:\n    x.mul_(0.9)",
]
LOSSES = [
    "loss = loss + weight * out.square().mean()",
    "loss = loss + 0.01 * sum(p.square().sum() for p in w.net.parameters())",
    "loss = loss + 0.1 * F.mse_loss(out, w.target(x).detach())",
    "loss = loss - 0.1 * torch.distributions.Normal(out, 1.0).log_prob(y).mean()",
    "loss = loss + 0.1 * F.cross_entropy(out, y.argmax(1))",
    "loss = loss + torch.autograd.grad(loss, w.net[LAST].bias, create_graph=True)[0].pow(2).mean()",
    "loss = loss * (1 + 0.1 * k)",
]
NO_UPDATE = "loss = loss.detach()"
UPDATE = "w.optimizer.zero_grad()\nloss.backward()\nw.optimizer.step()"
# A step that leaves a result with a gradient is followed by backward and the optimizer outside.
UPDATES = [
    UPDATE,
    f"{UPDATE}\nw.schedule.step()",
    "loss.backward()\nw.optimizer.step()\nw.optimizer.zero_grad()",
    "w.optimizer.zero_grad(set_to_none=False)\nloss.backward()\nw.optimizer.step()",
    UPDATE.replace("()\nw.o", "()\nnn.utils.clip_grad_norm_(w.net.parameters(), 0.5)\nw.o"),
    f"if torch.isfinite(loss):\n{indent(UPDATE, '    ')}",
    "loss.backward()\nif w.calls % 2 == 0:\n    w.optimizer.step()\n    w.optimizer.zero_grad()",
    NO_UPDATE,
    "",
]
WRITES = [
    "w.log.append(loss.item())",
    "w.log.append(loss.detach())",
    "w.smooth = 0.9 * w.smooth + 0.1 * float(loss.detach())",
    "w.hidden = out.detach().mean(0).tanh()",
    "w.offset.mul_(0.95)",
    "w.memory[0] = out.detach()[0].tanh()",
    "w.table['last'] = (w.calls, loss.detach())",
    "w.flag = False",
    "TOTAL += len(x)",
    "weight *= 0.95",
    "print(w.calls, len(x))",
    "w.target[0].weight.data.lerp_(w.net[0].weight.data, 0.1)",
]
BRANCHES = [
    "if y[0, 0] > 0:\n    loss = loss * 0.5",
    "if w.calls % 3 == 0:\n    loss = loss * 0.5",
    "if k > 0.75:\n    loss = loss * 0.5",
    "loss = loss + 0.1 * out[:2][y[:2, 0] > 0].square().sum()",
]
OPAQUE = ["loss = loss * random.uniform(0.5, 1)", "loss = loss * float(y.detach().numpy().max())"]
RESULTS = [
    "loss.detach()",
    "loss.item()",
    "out.detach(), w.calls",
    "{'loss': loss.item(), 'k': k, 'offset': w.offset}",
    "None",
]
OUTSIDE = "w.optimizer.zero_grad(); result.backward(); w.optimizer.step()"

# `{u}` is a fresh number between 0.5 and 1.
CHANGES = [
    "GAIN = {u}",
    "TOTAL = 0",
    "set_weight({u} / 4)",
    "Settings.shift = {u}",
    "w.settings.shift = {u}",
    "w.settings = Settings()",
    "w.table['gains'].append({u})",
    "w.table = {{'gains': [{u}]}}",
    "w.extra = {u}",
    "w.extra = fresh(4)",
    "vars(w).pop('extra', None)",
    "w.flag = not w.flag",
    "w.criterion = F.smooth_l1_loss",
    "w.calls += 7",
    "w.smooth = 0",
    "w.log = []",
    "w.log.clear()",
    "w.net.train(not w.net.training)",
    "w.net[2].train(not w.net[2].training)",
    "w.net[2].p = {u} / 2",
    "w.net[0].weight.requires_grad_(not w.net[0].weight.requires_grad)",
    "w.net[1] = nn.Sigmoid()",
    "w.net[0] = nn.Linear(4, 4).to(DTYPE)",
    "if w.net[LAST].weight.requires_grad: w.net[0].weight = w.net[LAST].weight",
    "w.net[0].weight.data = fresh(4, 4) / 2",
    "w.net[LAST].bias.data = w.net[LAST].bias.data.clone()",
    "w.net[LAST].weight.data.mul_({u})",
    "w.net[0].weight.detach().numpy()[1] = {u}",
    "w.target[LAST].weight.detach().numpy()[:] *= {u}",
    "w.offset.numpy()[0] = {u}",
    "w.offset = fresh(4)",
    "w.offset = fresh(1)",
    "w.offset = w.hidden",
    "w.offset = w.memory[1]",
    "w.hidden = fresh(8)[::2]",
    "w.net.load_state_dict(w.saved)",
    "w.target.load_state_dict(w.net.state_dict())",
    "w.target = copy.deepcopy(w.net)",
    "w.optimizer.load_state_dict(copy.deepcopy(w.optimizer.state_dict()))",
    "w.optimizer.param_groups[0]['lr'] *= {u}",
    "w.optimizer.param_groups[0]['weight_decay'] = {u} / 10",
    "w.optimizer.zero_grad()",
    "w.optimizer.zero_grad(set_to_none=False)",
    "w.net[LAST].bias.grad = fresh(4)",
    "w.kept.append(w.net[LAST].bias.grad)",
    "w.schedule.step()",
    "w.optimizer.zero_grad(); w.net(fresh(3, 4)).mean().backward(); w.optimizer.step()",
    "w.handles.append(w.net[0].register_forward_hook(lambda _, __, out: out * {u}))",
    "w.handles.append(w.net.register_forward_pre_hook(lambda _, x: x[0] + GAIN))",
    "w.handles.append(w.net[LAST].bias.register_hook(lambda grad: grad * {u}))",
    "w.handles.append(w.optimizer.register_step_post_hook(lambda *_: w.log.append(0)))",
    "torch.manual_seed(7)",
]
UNHOOK = "w.handles and w.handles.pop().remove()"
ARGUMENTS = [
    "x, y = fresh(5, 4), fresh(5, 4)",
    "x, y = fresh(3, 4), fresh(3, 4)",
    "x, y = fresh(4, 5).t(), fresh(5, 4)",
    "x, y = fresh(10, 4)[::2], fresh(1, 4).expand(5, 4)",
    "x, y = fresh(5, 8).chunk(2, 1)",
    "x = y = fresh(5, 4)",
    "y = fresh(6, 4); x, y = y[1:], y[:5]",
    "x, y = w.memory, fresh(5, 4)",
    "x, y = fresh(5, 4).requires_grad_(), fresh(5, 4)",
]
NUMBERS = ["0.5", "1", "{u}", "{u}", "torch.tensor({u}, dtype=DTYPE)"]
# A change that has the word on the left matters to the pieces that have the word on the right.
USES = {"set_weight": "weight *", "ettings": "w.settings", "extra": "extra", "seed": "randn"}
USES |= {word: word for word in ("GAIN", "TOTAL", "w.table", "w.flag", "w.calls", "w.smooth")}
USES |= {word: word for word in ("w.log", "w.offset", "w.hidden", "w.memory", "w.target")}
TRAINING = r"optimizer|schedule|grad|\.data|weight = |net\[0\] = |state_dict"
LARGE_SHARE = 0.03
START, SETTLE = "  # Until it runs compiled.", "  # Until it runs compiled, at most three times."


@dataclass(frozen=True)
class Script:
    dtype: torch.dtype
    set_up: str
    events: list[str]
    compilable: bool

    def __str__(self):
        return "\n".join([f"DTYPE = {self.dtype}", self.set_up, *self.events])

    def start(self, world):
        """Run the set-up, and return the script's globals."""
        space = {"w": world, "DTYPE": self.dtype, "torch": torch, "nn": nn, "F": F}
        space |= {"copy": copy, "math": math, "random": random, "__name__": "script"}
        space["fresh"] = lambda *shape: torch.randn(shape, dtype=self.dtype)
        exec(self.set_up, space)
        return space


def random_script(seed):
    rng = random.Random(seed)
    large = rng.random() < LARGE_SHARE
    update, opaque = rng.choice(UPDATES), rng.random() < 0.05
    events = _events(rng, "" if update else f"; {OUTSIDE}", large)
    text = "\n".join(events)
    if update and not large and not re.search(TRAINING, text) and rng.random() < 0.6:
        update = NO_UPDATE
    # Until backward has run, the tensors that it reads must stay as they are.
    writes = [line for line in WRITES if update or "w.memory" not in line]
    pieces = INPUTS + LOSSES + BRANCHES + writes
    chosen = rng.sample(pieces, 9 if large else 1)
    for word, use in USES.items():
        if word in text:
            chosen.append(rng.choice([piece for piece in pieces if use in piece]))

    def chosen_from(group):
        return [piece for piece in dict.fromkeys(chosen) if piece in group]

    counts = any("w.calls" in piece for piece in [*chosen, update]) or rng.random() < 0.1
    lines = [*["w.calls += 1"] * counts, *chosen_from(INPUTS)]
    lines += ["out = w.net(x)", "loss = w.criterion(out, y)", *chosen_from(LOSSES + BRANCHES)]
    lines += [*rng.sample(OPAQUE, opaque), update, *chosen_from(writes)]
    lines += [f"return {rng.choice(RESULTS) if update else 'loss'}"]
    body = indent("\n".join(filter(None, lines)), " " * 8)
    middle = rng.choice(MIDDLES) if large or rng.random() < 0.1 else MIDDLES[0]
    if not large and ".train(" in text:
        middle = rng.choice(MIDDLES[1:3])
    elif not large and "].p = " in text:
        middle = MIDDLES[1]
    stateful = large or "state_dict(copy" in text or rng.random() < (0.5 if "lr" in text else 0.12)
    set_up = SET_UP.format(
        middle=middle + ", nn.Linear(4, 4)" * (large or "weight = w.net" in text),
        copies="\n".join(line for name, line in COPIES.items() if name in text + body),
        optimizer=rng.choice(OPTIMIZERS[1:]) if stateful else OPTIMIZERS[0],
        schedule=rng.choice(SCHEDULES),
        body=body,
    )
    # A backward pass outside the step cannot check a mask's count.
    compilable = not opaque and bool(update or BRANCHES[-1] not in chosen)
    return Script(rng.choice([torch.float32, torch.float64]), set_up, events, compilable)


def _events(rng, after_call, large):
    arguments, each_time = ARGUMENTS[0], []
    number = rng.choice(NUMBERS) if large or rng.random() < 0.1 else NUMBERS[0]
    events = []

    def call(note=SETTLE):
        line = f"{arguments}; result = w.step(x, y, {number}){after_call}{note}"
        events.append("\n".join([*each_time, line]))

    call(START)
    for _ in range(4 if large else rng.choice([1, 1, 1, 2])):
        kind = rng.random()
        if kind < 0.15:
            arguments = rng.choice(ARGUMENTS[1:])
        elif kind < 0.2:
            number = rng.choice(NUMBERS)
        elif kind < 0.28:
            each_time = rng.sample([c for c in CHANGES if "handles" not in c], not each_time)
        elif kind < 0.32:
            events.append("w.step(fresh(5, 4), fresh(7, 4), 0.5)  # Fails.")
        else:
            hooked = any("handles.append" in event for event in events) and rng.random() < 0.4
            events += [UNHOOK] if hooked else rng.sample(CHANGES, rng.randint(1, 3 if large else 2))
        call(rng.choice(["", SETTLE, SETTLE]) if large else SETTLE)
        if large or each_time:
            call("")
    return [event.format(u=round(rng.uniform(0.5, 1), 3)) for event in events]
