"""Recurrent layers whose time loop is one operator, so that a graph does not grow with time.

Only what depends on the previous step is in the loop. The products of the inputs and the gradients
of the weights are ordinary matrix products over all steps at once.

With T steps, B sequences and H hidden units, a state is [S, B, H], where S is 2 for an LSTM (hidden
and cell) and otherwise 1. A step saves these gates, side by side, for its gradient:

    lstm         input, forget, candidate, output
    gru          reset, update, the candidate's product with the hidden state, candidate
    tanh, relu   the new hidden state
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from abele.ops import define

aten = torch.ops.aten

_PRODUCTS = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


def _forward_results(cell: str, inputs: Tensor, initial: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    steps, (parts, batch, hidden) = len(inputs), initial.shape
    saved = hidden if _PRODUCTS[cell] == 1 else 4 * hidden
    return inputs.new_empty(parts, steps + 1, batch, hidden), inputs.new_empty(steps, batch, saved)


@define(
    "recurrent(str cell, Tensor inputs, Tensor initial, Tensor weight, Tensor? bias)"
    " -> (Tensor, Tensor)",
    _forward_results,
)
def recurrent(
    cell: str, inputs: Tensor, initial: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The states [S, T + 1, B, H], from `initial` onwards, and the gates that each step saved.

    A step adds `linear(hidden, weight, bias)` to its row of `inputs`, as the layers of torch.nn do.
    """
    states, gates = _forward_results(cell, inputs, initial)
    states[:, 0] = initial
    history = states.unbind(1)
    for step, (row, saved) in enumerate(zip(inputs, gates, strict=True)):
        before, after = history[step : step + 2]
        _advance(cell, row, functional.linear(before[0], weight, bias), before, saved, after)
    return states, gates


def _advance(
    cell: str, inputs: Tensor, products: Tensor, before: Tensor, gates: Tensor, after: Tensor
) -> None:
    size = before.shape[-1]
    if cell == "lstm":
        products += inputs
        i, f, g, o = torch.sigmoid(products, out=gates).chunk(4, 1)
        torch.tanh(products[:, 2 * size : 3 * size], out=g)
        memory = torch.addcmul(f * before[1], i, g, out=after[1])
        torch.mul(o, memory.tanh(), out=after[0])
    elif cell == "gru":
        r, z, recalled, n = gates.chunk(4, 1)
        torch.sigmoid((inputs + products)[:, : 2 * size], out=gates[:, : 2 * size])
        recalled.copy_(products[:, 2 * size :])
        torch.tanh(torch.addcmul(inputs[:, 2 * size :], r, recalled), out=n)
        torch.lerp(n, before[0], z, out=after[0])
    else:
        torch.add(inputs, products, out=gates)
        after[0] = gates.tanh_() if cell == "tanh" else gates.relu_()


def _backward_results(
    cell: str, d_hidden: Tensor, d_final: Tensor, states: Tensor, gates: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    return gates.new_empty(gates.shape), d_final.new_empty(d_final.shape)


@define(
    "recurrent_backward(str cell, Tensor d_hidden, Tensor d_final, Tensor states, Tensor gates,"
    " Tensor weight) -> (Tensor, Tensor)",
    _backward_results,
)
def recurrent_backward(
    cell: str, d_hidden: Tensor, d_final: Tensor, states: Tensor, gates: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the gates, before their activations, and of the initial state.

    `d_hidden` [T, B, H] is that of each step's hidden state, and `d_final` that of the last state.
    """
    d_gates, carry = _backward_results(cell, d_hidden, d_final, states, gates)
    carry.copy_(d_final)
    dh = carry[0]
    for step in reversed(range(len(gates))):
        dh += d_hidden[step]
        _retreat(cell, gates[step], states[:, step], states[:, step + 1], d_gates[step], carry)
        dh.addmm_(d_gates[step, :, : len(weight)], weight, beta=1 if cell == "gru" else 0)
    return d_gates, carry


def _retreat(
    cell: str, gates: Tensor, before: Tensor, after: Tensor, d_gates: Tensor, carry: Tensor
) -> None:
    """Fill `d_gates`, and take `carry` one step back, except for what the products add to it."""
    dh, sigmoid, tanh = carry[0], aten.sigmoid_backward, aten.tanh_backward
    if cell == "lstm":
        (i, f, g, o), squashed = gates.chunk(4, 1), after[1].tanh()
        dc = carry[1].add_(tanh(dh * o, squashed))
        parts = [sigmoid(dc * g, i), sigmoid(dc * before[1], f), tanh(dc * i, g)]
        parts.append(sigmoid(dh * squashed, o))
        dc *= f
    elif cell == "gru":
        r, z, recalled, n = gates.chunk(4, 1)
        dn = tanh(dh * (1 - z), n)
        parts = [sigmoid(dn * recalled, r), sigmoid(dh * (before[0] - n), z), dn * r, dn]
        dh *= z
    else:
        parts = [tanh(dh, gates) if cell == "tanh" else aten.threshold_backward(dh, gates, 0)]
    torch.cat(parts, 1, out=d_gates)


class _TimeLoop(torch.autograd.Function):
    """`recurrent` with a gradient. It gives each step's hidden state, and the whole last state."""

    @staticmethod
    def forward(
        ctx: Any, cell: str, inputs: Tensor, initial: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        states, gates = recurrent(cell, inputs, initial, weight, bias)
        ctx.cell = cell
        ctx.save_for_backward(states, gates, weight)
        return states[0, 1:].clone(), states[:, -1].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_hidden: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        states, gates, weight = ctx.saved_tensors
        d_gates, d_initial = recurrent_backward(ctx.cell, d_hidden, d_final, states, gates, weight)
        d_inputs, d_products = d_gates, d_gates.flatten(0, 1)
        if ctx.cell == "gru":
            r, z, _, n = d_gates.chunk(4, 2)
            d_inputs, d_products = torch.cat([r, z, n], 2), d_products[:, : len(weight)]
        d_weight = d_products.t() @ states[0, :-1].flatten(0, 1)
        d_bias = d_products.sum(0) if ctx.needs_input_grad[4] else None
        return None, d_inputs, d_initial, d_weight, d_bias


def _direction(
    cell: str, x: Tensor, initial: Sequence[Tensor], weights: Sequence[Tensor], has_biases: bool
) -> tuple[Tensor, Sequence[Tensor]]:
    """One direction of one layer: its outputs, and the parts of its last state."""
    input_weight, weight, *rest = weights
    input_bias, bias = rest[:2] if has_biases else (None, None)
    projection = rest[-1] if len(rest) % 2 else None
    if cell != "gru" and input_bias is not None and bias is not None:
        input_bias, bias = input_bias + bias, None
    inputs = functional.linear(x.contiguous(), input_weight, input_bias)
    if projection is None:
        outputs, final = _TimeLoop.apply(cell, inputs, torch.stack(list(initial)), weight, bias)
        return outputs, final.unbind()
    # The loop carries the hidden state from before its projection, which joins the weight.
    hidden, memory = initial
    inputs = torch.cat([inputs[:1] + functional.linear(hidden, weight), inputs[1:]])
    start = torch.stack([torch.zeros_like(memory), memory])
    outputs, final = _TimeLoop.apply(cell, inputs, start, weight @ projection, None)
    outputs = functional.linear(outputs, projection)
    return outputs, (outputs[-1], final[1])


def _layers(cell: str, *args: Any, **kwargs: Any) -> Any:
    """`torch.lstm` and its relatives, or NotImplemented for packed sequences and keywords."""
    if kwargs or len(args) != 9 or not isinstance(args[3], bool):
        return NotImplemented
    x, hx, weights, has_biases, layers, dropout, train, bidirectional, batch_first = args
    steps = x.transpose(0, 1) if batch_first else x
    initial, dtype = hx if cell == "lstm" else [hx], x.dtype
    if not steps.numel() or any(tensor.dtype != dtype for tensor in (*initial, *weights)):
        return NotImplemented
    wide = torch.promote_types(dtype, torch.float32)
    steps, weights = steps.to(wide), [weight.to(wide) for weight in weights]
    directions = 2 if bidirectional else 1
    each = len(weights) // (layers * directions)
    finals = []
    for layer in range(layers):
        if layer and train and dropout:
            steps = functional.dropout(steps, dropout)
        outputs = []
        for backwards in range(directions):
            index = layer * directions + backwards
            output, final = _direction(
                cell,
                steps.flip(0) if backwards else steps,
                [part[index].to(wide) for part in initial],
                weights[index * each : (index + 1) * each],
                has_biases,
            )
            outputs.append(output.flip(0) if backwards else output)
            finals.append(final)
        steps = torch.cat(outputs, 2) if bidirectional else outputs[0]
    result = steps.transpose(0, 1) if batch_first else steps
    return result.to(dtype), *(torch.stack(part).to(dtype) for part in zip(*finals, strict=True))


RECURRENT: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.lstm: partial(_layers, "lstm"),
    torch.gru: partial(_layers, "gru"),
    torch.rnn_tanh: partial(_layers, "tanh"),
    torch.rnn_relu: partial(_layers, "relu"),
}
"""What capture calls in place of each function. NotImplemented means to call the original."""
