"""Recurrent layers. The usual forms run as fused kernels, and the rest as a loop over a cell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from abele.functional import control
from abele.onnx.ops.common import choice
from abele.onnx.ops.control import Trip
from abele.onnx.ops.indexing import reverse_sequence
from abele.onnx.registry import Floats, graphcore_op, onnx_op
from abele.ops.recurrent import RECURRENT
from abele.rules.half import at_least_float

Activation = Callable[[Tensor], Tensor]

_SATURATING = 1e9

# Each activation, and the defaults of the parameters that it takes: alpha, then beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (torch.relu, ()),
    "tanh": (torch.tanh, ()),
    "sigmoid": (torch.sigmoid, ()),
    "softsign": (F.softsign, ()),
    "softplus": (F.softplus, ()),
    "softmax": (partial(torch.softmax, dim=-1), ()),
    "gelu": (partial(F.gelu, approximate="tanh"), ()),
    "swish": (F.silu, ()),
    "elu": (F.elu, (1.0,)),
    "leakyrelu": (F.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: torch.where(x > alpha, x, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * torch.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1), (0.2, 0.5)),
}


@dataclass(frozen=True)
class _Direction:
    """The weights and activations for one direction, with the gates in ONNX's order."""

    input_weight: Tensor
    state_weight: Tensor
    input_bias: Tensor
    state_bias: Tensor
    peepholes: Tensor | None
    activations: list[Activation]
    variant: int
    """GRU's `linear_before_reset`, or LSTM's `input_forget`."""


def _rnn_cell(d: _Direction, x: Tensor, state: list[Tensor]) -> list[Tensor]:
    return [d.activations[0](x + F.linear(state[0], d.state_weight, d.state_bias))]


def _gru_cell(d: _Direction, x: Tensor, state: list[Tensor]) -> list[Tensor]:
    (h,), (gate, candidate), size = state, d.activations, state[0].shape[1]
    weights, biases, parts = (
        d.state_weight.split(2 * size),
        d.state_bias.split(2 * size),
        x.split(2 * size, 1),
    )
    update, reset = (
        gate(each) for each in (parts[0] + F.linear(h, weights[0], biases[0])).chunk(2, 1)
    )
    if d.variant:
        remembered = reset * F.linear(h, weights[1], biases[1])
    else:
        remembered = F.linear(reset * h, weights[1], biases[1])
    return [(1 - update) * candidate(parts[1] + remembered) + update * h]


def _lstm_cell(d: _Direction, x: Tensor, state: list[Tensor]) -> list[Tensor]:
    (h, c), (gate, candidate, squash) = state, d.activations
    into, out, forget, new = (x + F.linear(h, d.state_weight, d.state_bias)).chunk(4, 1)
    if d.peepholes is not None:
        into, forget = into + d.peepholes[0] * c, forget + d.peepholes[2] * c
    c = (1 - gate(into) if d.variant else gate(forget)) * c + gate(into) * candidate(new)
    out = out if d.peepholes is None else out + d.peepholes[1] * c
    return [gate(out) * squash(c), c]


@dataclass(frozen=True)
class _Kind:
    """What tells RNN, GRU and LSTM apart."""

    cell: Callable[[_Direction, Tensor, list[Tensor]], list[Tensor]]
    activations: tuple[str, ...]
    states: int
    fused: Callable[..., tuple[Tensor, ...]]
    fused_variant: int
    torch_gates: tuple[int, ...]
    """Where ONNX keeps each of torch's gates."""


_KINDS = {
    "RNN": _Kind(_rnn_cell, ("tanh",), 1, torch.rnn_tanh, 0, (0,)),
    "GRU": _Kind(_gru_cell, ("sigmoid", "tanh"), 1, torch.gru, 1, (1, 0, 2)),
    "LSTM": _Kind(_lstm_cell, ("sigmoid", "tanh", "tanh"), 2, torch.lstm, 0, (0, 2, 3, 1)),
}


def _layer(
    kind: _Kind,
    x: Tensor,
    input_weights: Tensor,
    state_weights: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[str] | None = None,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
    input_forget: int = 0,
) -> tuple[Tensor, ...]:
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    reversals, size = choice(ways, direction, "direction"), state_weights.shape[-1]
    if hidden_size not in (None, size):
        raise ValueError(f"has hidden_size {hidden_size}, which does not match its weights' {size}")
    names = _activation_names(kind, activations, len(reversals))
    functions = _activations(names, activation_alpha, activation_beta)
    dtype, x = x.dtype, at_least_float(x.transpose(0, 1) if layout else x)
    if biases is None:
        biases = x.new_zeros(len(reversals), 2 * state_weights.shape[1])
    initial = [
        x.new_zeros(len(reversals), x.shape[1], size) if each is None else each.transpose(0, layout)
        for each in (initial_h, initial_c)[: kind.states]
    ]
    count, variant, runs = len(kind.activations), linear_before_reset or input_forget, []
    for at, backwards in enumerate(reversals):
        own = slice(at * count, (at + 1) * count)
        weights = (input_weights[at], state_weights[at], *biases[at].chunk(2))
        w, r, wb, rb = (each.to(x.dtype) for each in weights)
        holes = None if peepholes is None else peepholes[at].reshape(3, size)
        one = _Direction(w, r, wb, rb, holes, _clipped(functions[own], clip), variant)
        usual = (tuple(names[own]), variant, clip) == (kind.activations, kind.fused_variant, None)
        run = _run_fused if usual and holes is None and x.numel() else _run_cell
        state = [each[at].to(x.dtype) for each in initial]
        y, *state = run(kind, one, _reversed(x, lengths) if backwards else x, state, lengths)
        if lengths is not None:  # An empty sequence ends in zeros, as in ONNX Runtime.
            state = [torch.where(lengths.long().reshape(-1, 1) > 0, each, 0) for each in state]
        runs.append([_reversed(y, lengths) if backwards else y, *state])
    outputs, *finals = zip(*runs, strict=True)
    y = torch.stack(outputs, 1).to(dtype)
    stacked = [torch.stack(each, layout).to(dtype) for each in finals]
    return y.permute(2, 0, 1, 3) if layout else y, *stacked


for _name, _kind in _KINDS.items():
    onnx_op(_name)(partial(_layer, _kind))


@graphcore_op("LSTM")
def lstm(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    output_full_sequence: int = 1,
) -> tuple[Tensor, Tensor]:
    def in_onnx_order(gates: Tensor) -> Tensor:
        forget, into, candidate, out = gates
        return torch.cat([into, out, forget, candidate])[None]

    w, r = in_onnx_order(weights.mT).split([x.shape[2], weights.shape[2]], 2)
    biases = None if bias is None else F.pad(in_onnx_order(bias), (0, bias.numel()))
    initial_h, initial_c = (None, None) if state is None else state.split(1)
    y, h, c = _layer(_KINDS["LSTM"], x, w, r, biases, lengths, initial_h, initial_c)
    return y[:, 0] if output_full_sequence else h[0], c[0]


def _activation_names(kind: _Kind, given: Sequence[str] | None, directions: int) -> list[str]:
    usual = list(kind.activations) * directions
    if given is not None and len(given) not in (len(usual), 2 * len(kind.activations)):
        raise ValueError(
            f"only supports {len(kind.activations)} activation(s) for each direction, "
            f"but has {len(given)} for {directions}"
        )
    return usual if given is None else [name.lower() for name in given]


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> list[Activation]:
    supplies = iter(alphas), iter(betas)

    def build(name: str) -> Activation:
        function, defaults = choice(_ACTIVATIONS, name, "activation")
        values = [next(supply, value) for supply, value in zip(supplies, defaults, strict=False)]
        return lambda x: function(x, *values)

    return [build(name) for name in names]


def _clipped(activations: list[Activation], clip: float | None) -> list[Activation]:
    """With the gates' inputs bounded. As in ONNX Runtime, that of LSTM's third is left alone."""

    def bounded(function: Activation) -> Activation:
        return function if clip is None else lambda x: function(x.clamp(-clip, clip))

    return [*map(bounded, activations[:2]), *activations[2:]]


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    return x.flip(0) if lengths is None else reverse_sequence(x, lengths)


def _run_fused(
    kind: _Kind, d: _Direction, x: Tensor, state: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    if lengths is not None:
        return _run_fused_with_lengths(kind, d, x, state, lengths.long())
    weights = [
        torch.cat([each.chunk(len(kind.torch_gates))[gate] for gate in kind.torch_gates])
        for each in (d.input_weight, d.state_weight, d.input_bias, d.state_bias)
    ]
    start = [each[None] for each in state] if kind.states > 1 else state[0][None]
    # With biases; one layer; no dropout; training; one direction; time first.
    y, *final = RECURRENT[kind.fused](x, start, weights, True, 1, 0.0, True, False, False)
    return [y, *(each[0] for each in final)]


def _run_fused_with_lengths(
    kind: _Kind, d: _Direction, x: Tensor, state: list[Tensor], lengths: Tensor
) -> list[Tensor]:
    """Run every sequence to the end, and discard what comes after its length."""
    running = (torch.arange(len(x))[:, None] < lengths).unsqueeze(2)
    x, size = torch.where(running, x, 0), state[0].shape[1]
    if kind.states > 1:
        # One more feature shuts the input gate and opens the forget gate, so the cell holds still.
        holding = x.new_tensor([-_SATURATING, 0, _SATURATING, 0]).repeat_interleave(size)
        d = replace(d, input_weight=torch.cat([d.input_weight, holding[:, None]], 1))
        x = torch.cat([x, (~running).to(x.dtype)], 2)
    y, _, *cell = _run_fused(kind, d, x, state, None)
    last = torch.cat([state[0][None], y]).gather(0, lengths[:, None].expand(1, -1, size))[0]
    return [torch.where(running, y, 0), last, *cell]


def _run_cell(
    kind: _Kind, d: _Direction, x: Tensor, state: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    def step(time: Tensor, old: list[Tensor], parts: list[Tensor]) -> Trip:
        new = kind.cell(d, parts[0], old)
        if lengths is None:
            return new, new[:1]
        running = (time < lengths).unsqueeze(1)
        kept = [torch.where(running, *pair) for pair in zip(new, old, strict=True)]
        return kept, [torch.where(running, new[0], 0)]

    projected = F.linear(x, d.input_weight, d.input_bias)
    final, (y,) = control.loop(len(x), step, state, [projected])
    return [y, *final]
