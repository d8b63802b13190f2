"""The workloads in JAX: each PyTorch layer translated, with images channels-last."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import workloads
from jax import lax
from torch import nn


def _linear(x, weight, bias):
    return x @ weight + bias


def _normalised(x, axes, weight, bias):
    mean = x.mean(axes, keepdims=True)
    variance = jnp.square(x - mean).mean(axes, keepdims=True)
    return (x - mean) * lax.rsqrt(variance + 1e-5) * weight + bias


def _convolution(layer, x, weight, bias=0.0):
    padding = [(size, size) for size in layer.padding]
    layout = ("NHWC", "HWIO", "NHWC")
    return bias + lax.conv_general_dilated(
        x, weight, layer.stride, padding, None, None, layout, layer.groups
    )


def _max_pool(layer, x):
    size, stride, pad = layer.kernel_size, layer.stride, (layer.padding,) * 2
    window, strides = (1, size, size, 1), (1, stride, stride, 1)
    return lax.reduce_window(x, -jnp.inf, lax.max, window, strides, ((0, 0), pad, pad, (0, 0)))


def _attention(layer, x, own, run):
    packed = _linear(x, *own).reshape(*x.shape[:2], 3, layer.num_heads, -1)
    query, key, value = packed.transpose(2, 0, 3, 1, 4)
    scores = jax.nn.softmax(query @ key.swapaxes(-1, -2) / query.shape[-1] ** 0.5)
    return run(layer.out_proj, (scores @ value).swapaxes(1, 2).reshape(x.shape))


def _lstm(layer, x, own):
    x = x.swapaxes(0, 1)
    for first in range(0, len(own), 4):
        from_input, from_state, bias, other_bias = own[first : first + 4]

        def cell(state, gates, from_state=from_state):
            enter, forget, new, out = jnp.split(gates + state[0] @ from_state, 4, -1)
            memory = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
            hidden = jax.nn.sigmoid(out) * jnp.tanh(memory)
            return (hidden, memory), hidden

        zeros = jnp.zeros((x.shape[1], layer.hidden_size))
        _, x = lax.scan(cell, (zeros, zeros), _linear(x, from_input, bias + other_bias))
    return x.swapaxes(0, 1)


def _apply(weights, layer, x):
    """`layer(x)`, with `weights` in place of the parameters whose ids are its keys."""
    own = [weights[id(weight)] for weight in layer.parameters(recurse=False)]
    run = partial(_apply, weights)
    match layer:
        case nn.Sequential():
            for part in layer:
                x = run(part, x)
            return x
        case nn.Identity():
            return x
        case nn.Linear():
            return _linear(x, *own)
        case nn.Conv2d():
            return _convolution(layer, x, *own)
        case nn.BatchNorm2d():
            return _normalised(x, (0, 1, 2), *own)
        case nn.LayerNorm():
            return _normalised(x, -1, *own)
        case nn.ReLU():
            return jax.nn.relu(x)
        case nn.ReLU6():
            return jax.nn.relu6(x)
        case nn.MaxPool2d():
            return _max_pool(layer, x)
        case nn.AdaptiveAvgPool2d():
            return x.mean((1, 2), keepdims=True)
        case nn.Flatten():
            return x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        case nn.Embedding():
            return own[0][x]
        case nn.MultiheadAttention():
            return _attention(layer, x, own, run)
        case nn.TransformerEncoderLayer():
            x = run(layer.norm1, x + run(layer.self_attn, x))
            wide = jax.nn.gelu(run(layer.linear1, x), approximate=False)
            return run(layer.norm2, x + run(layer.linear2, wide))
        case nn.LSTM():
            return _lstm(layer, x, own)
        case workloads.Encoder():
            return run(layer.head, run(layer.layers, run(layer.embedding, x)).mean(1))
        case workloads.Recurrent():
            return run(layer.head, run(layer.lstm, x)[:, -1])
        case workloads.Residual():
            return jax.nn.relu(run(layer.path, x) + run(layer.shortcut, x))
    raise TypeError(f"{type(layer).__name__} has no JAX translation.")


def _weights(network):
    weights = {}
    for layer in network.modules():
        for weight in layer.parameters(recurse=False):
            array = weight.detach().numpy()
            if array.ndim == 4:
                array = array.transpose(2, 3, 1, 0)
            elif not isinstance(layer, nn.Embedding):
                array = array.T
            weights[id(weight)] = jnp.asarray(array)
    return weights


def _sgd(settings, state, grads):
    return (jax.tree.map(lambda weight, grad: weight - settings["lr"] * grad, state[0], grads),)


def _adamw(settings, state, grads):
    weights, first, second, step = state
    (beta1, beta2), rate, step = settings["betas"], settings["lr"], step + 1
    first = jax.tree.map(lambda m, g: beta1 * m + (1 - beta1) * g, first, grads)
    second = jax.tree.map(lambda v, g: beta2 * v + (1 - beta2) * g * g, second, grads)

    def updated(weight, m, v):
        direction = m / (1 - beta1**step) / (jnp.sqrt(v / (1 - beta2**step)) + settings["eps"])
        return weight - rate * (direction + settings["weight_decay"] * weight)

    return jax.tree.map(updated, weights, first, second), first, second, step


def jax_call(workload: workloads.Workload, scan: bool) -> Callable[[], np.ndarray]:
    """One call's updates: in one `lax.scan`, or as one jitted step each."""
    model = workload.model()
    settings = workload.make_optimizer(model).defaults
    state = (_weights(model.network),)
    if workload.optimizer == "AdamW":
        state += (*(jax.tree.map(jnp.zeros_like, state[0]) for _ in range(2)), jnp.zeros(()))
    update = partial(_sgd if workload.optimizer == "SGD" else _adamw, settings)

    def loss(weights, x, labels):
        scores = jax.nn.log_softmax(_apply(weights, model.network, x))
        return -jnp.take_along_axis(scores, labels[:, None], 1).mean()

    def step(state, batch):
        value, grads = jax.value_and_grad(loss)(state[0], *batch)
        return update(state, grads), value

    x, labels = workload.batch()
    x = x.permute(0, 2, 3, 1) if x.dim() == 4 else x
    batches = [jnp.asarray(t.unflatten(0, (workload.iterations, -1)).numpy()) for t in (x, labels)]
    pieces = list(zip(*batches, strict=True))
    compiled = jax.jit(partial(lax.scan, step) if scan else step, donate_argnums=0)

    def call() -> np.ndarray:
        nonlocal state
        losses = []
        for piece in [batches] if scan else pieces:
            state, value = compiled(state, piece)
            losses.append(value)
        jax.block_until_ready(state)
        return np.hstack(losses)

    return call
