"""A plain PyTorch training loop with PopTorch's batching, and its optimizers written by hand."""

import copy
import math

import torch

import poptorch


class ByHand:
    """PopTorch's update rules, one tensor at a time, with no code shared with the engine."""

    def __init__(self, optimizer, parameters):
        self.optimizer = optimizer
        self.twin = dict(zip(map(id, parameters[0]), parameters[1], strict=True))
        self.state = {}
        self.t = 0

    def step(self):
        self.t += 1
        pairs = [
            (self.twin[id(weight)], group)
            for group in self.optimizer.param_groups
            for weight in group["params"]
            if self.twin[id(weight)].grad is not None
        ]
        limit = getattr(self.optimizer, "max_grad_norm", math.inf)
        norm = math.sqrt(sum(float(w.grad.square().sum()) for w, _ in pairs))
        with torch.no_grad():
            for w, group in pairs:
                g = w.grad * (limit / norm if norm > limit else 1)
                g = -g if group.get("maximize") else g
                state = self.state.setdefault(id(w), {})
                w -= getattr(self, type(self.optimizer).__name__)(w, g, state, group)

    def SGD(self, w, g, state, group):
        h = g + group["weight_decay"] * w
        v = state["v"] = group["momentum"] * state.get("v", 0) + (1 - group["dampening"]) * h
        return group["lr"] * (h + group["momentum"] * v if group["nesterov"] else v)

    def _adam(self, g, state, group, corrected=True):
        b1, b2 = group["betas"]
        m = state["m"] = b1 * state.get("m", 0) + (1 - b1) * g
        v = state["v"] = b2 * state.get("v", 0) + (1 - b2) * g * g
        if corrected:
            m, v = m / (1 - b1**self.t), v / (1 - b2**self.t)
        return m / (v.sqrt() + group["eps"])

    def Adam(self, w, g, state, group):
        return group["lr"] * self._adam(g + group["weight_decay"] * w, state, group)

    def AdamW(self, w, g, state, group):
        return group["lr"] * (self._adam(g, state, group) + group["weight_decay"] * w)

    def LAMB(self, w, g, state, group):
        u = self._adam(g, state, group, self.optimizer.bias_correction) + group["weight_decay"] * w
        wanted = min(float(w.norm()), group["max_weight_norm"])
        return group["lr"] * u * (wanted / float(u.norm()) if wanted and u.norm() else 1)

    def RMSprop(self, w, g, state, group):
        tf, alpha = getattr(self.optimizer, "use_tf_variant", False), group["alpha"]
        g = g + group["weight_decay"] * w
        q = state["s"] = alpha * state.get("s", 1 if tf else 0) + (1 - alpha) * g * g
        if group["centered"]:
            state["c"] = alpha * state.get("c", 0) + (1 - alpha) * g
            q = q - state["c"] ** 2
        x = group["lr"] * g / (q + group["eps"]).sqrt() if tf else g / (q.sqrt() + group["eps"])
        state["b"] = group["momentum"] * state.get("b", 0) + x
        return state["b"] if tf else group["lr"] * state["b"]


class PlainLoop:
    """Trains a copy of `model`, whose `forward` returns a tuple that ends with the loss."""

    def __init__(self, model, optimizer, iterations=1, accumulation=1, replicas=1, mean=True):
        self.model = copy.deepcopy(model)
        self.optimizer = ByHand(
            optimizer, (list(model.parameters()), list(self.model.parameters()))
        )
        self.layout, self.mean = (iterations, accumulation, replicas), mean
        self.buffers = [[b.clone() for b in self.model.buffers()] for _ in range(replicas)]

    def __call__(self, *batch):
        """Each output, with the dimensions (micro-batch, replica, *its own)."""
        iterations, accumulation, replicas = self.layout
        pieces = zip(*(x.chunk(math.prod(self.layout)) for x in batch), strict=True)
        outputs = []
        for _ in range(iterations):
            self.model.zero_grad()
            for _ in range(accumulation):
                for own in self.buffers:
                    copy_all(self.model.buffers(), own)
                    outputs.append(self.model(*next(pieces)))
                    (outputs[-1][-1] / (accumulation * replicas if self.mean else 1)).backward()
                    copy_all(own, self.model.buffers())
            self.optimizer.step()
        copy_all(self.model.buffers(), self.buffers[0])
        columns = zip(*outputs, strict=True)
        return [torch.stack(column).detach().unflatten(0, (-1, replicas)) for column in columns]


def copy_all(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def options_for(iterations=1, accumulation=1, replicas=1, mean=True):
    options = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
    options.Training.gradientAccumulation(accumulation)
    reduction = poptorch.ReductionType.Mean if mean else poptorch.ReductionType.Sum
    options.Training.accumulationAndReplicationReductionType(reduction)
    return options


def assert_same_weights(model, expected, **tolerances):
    tolerances = tolerances or {"rtol": 1e-4, "atol": 2e-5}
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), **tolerances)
