"""Small random `nn.Module` models. Every block maps (batch, channels, length) to the like."""

import torch
from small_models import Lambda
from torch import nn
from torch.nn import functional

ACTIVATIONS = [
    nn.Tanh,
    nn.Sigmoid,
    nn.GELU,
    nn.Softplus,
    nn.Mish,
    nn.Hardswish,
    nn.PReLU,
    lambda: nn.GELU("tanh"),
    lambda: nn.Softmax(1),
    lambda: nn.LogSoftmax(2),
    lambda: nn.Sequential(Lambda(torch.clone), nn.ReLU(inplace=True)),
    lambda: nn.Sequential(Lambda(torch.clone), nn.SiLU(inplace=True)),
    lambda: nn.Sequential(Lambda(torch.clone), nn.LeakyReLU(0.2, inplace=True)),
]

VIEWS = [
    lambda x: x.transpose(1, 2),
    lambda x: x.flip(2),
    lambda x: x.roll(1, 1),
    lambda x: x.reshape(len(x), x.shape[2], x.shape[1]),
    lambda x: torch.cat([x[:, :, ::2], x[:, :, -1:]], 2),
    lambda x: torch.cat(x.split(2, 1)[::-1], 1),
    lambda x: torch.stack(x.unbind(1), 2),
    lambda x: x[:, :1].expand_as(x) * x,
    lambda x: x.unsqueeze(0).permute(1, 3, 0, 2).squeeze(2),
    lambda x: functional.pad(x, (1, 1), "reflect").unfold(2, 2, 1).mean(3),
    lambda x: x + x.diagonal(0, 1, 2).sum(1)[:, None, None],
    lambda x: x.tril(1) + x.mean(0),
    lambda x: x.cumsum(2) / x.shape[2],
    lambda x: x - x.logsumexp(1, keepdim=True),
    lambda x: torch.einsum("bcl,bdl->bcd", x.tanh(), x) / x.shape[2],
    lambda x: x[:, [1, 0, 1]],
]

CHANGES = [
    lambda y, x: y[:, 0].mul_(2),
    lambda y, x: y[:, :, 1:].add_(x[:, :, :-1]),
    lambda y, x: y.transpose(1, 2)[:, 0].copy_(x[:, :, -1].sin()),
    lambda y, x: y.view(len(y), -1)[:, ::3].zero_(),
    lambda y, x: y.masked_fill_(x > 0.37, 0.5),
    lambda y, x: y.clamp_(-0.81, 0.93),
    lambda y, x: y.narrow(1, 1, 1).addcmul_(x[:, :1], x[:, -1:], value=0.5),
    lambda y, x: y.index_add_(1, torch.tensor([0, 0]), x[:, :2]),
    lambda y, x: y[..., y.shape[2] // 2 :].neg_(),
    lambda y, x: y.diagonal(0, 1, 2).sub_(1),
    lambda y, x: y.__setitem__((slice(None), -1), x[:, 0] * 0.5),
]

CASTS = [
    lambda x: x * (x > 0.21).to(x.dtype),
    lambda x: x + (x > 0.11).sum(2, keepdim=True) % 3,
    lambda x: x * (torch.arange(x.shape[2]) // 2 + 1).to(torch.int16) / 2,
    lambda x: torch.where((x > -0.3) & ~(x > 0.7), x, 0.3 * x),
    lambda x: (x.double() * 1.5).to(x.dtype),
]

ROUNDINGS = [
    lambda x: x + (x.half() * 0.25).to(x.dtype),
    lambda x: x + (x.bfloat16().tanh() * 0.03125).to(x.dtype),
]


class Wired(nn.Module):
    """A layer, and a function of it and the input that says how it is called."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


class Centred(nn.Module):
    """Subtracts a moving average, which it keeps in a buffer."""

    def __init__(self, length):
        super().__init__()
        self.register_buffer("average", torch.zeros(length))

    def forward(self, x):
        y = x - self.average.clone()
        self.average.mul_(0.8).add_(x.detach().mean((0, 1)), alpha=0.2)
        return y


def changed_in_place(change):
    def function(x):
        y = x.clone(memory_format=torch.contiguous_format)
        change(y, x)
        return y

    return Lambda(function)


def random_layer(draw, channels, length):
    width, kernel = draw.choice([2, 3, 5, 8, 17]), draw.randint(1, 3)
    recurrent = draw.choice([nn.LSTM, nn.GRU, nn.RNN])
    both = draw.random() < 0.5
    makers = [
        lambda: nn.Linear(length, width, bias=both),
        lambda: nn.Linear(length, width).requires_grad_(False),
        lambda: nn.Conv1d(channels, width, kernel, padding=kernel, stride=draw.randint(1, 2)),
        lambda: nn.Conv1d(channels, channels, kernel, padding=2, dilation=2, groups=channels),
        lambda: nn.ConvTranspose1d(channels, width, kernel, bias=both),
        lambda: Wired(nn.Conv2d(1, 3, 3, padding=1), lambda f, x: f(x[:, None]).mean(1)),
        lambda: nn.BatchNorm1d(channels, eps=0.01, affine=both).train(draw.random() < 0.8),
        lambda: nn.LayerNorm(length, eps=0.01, elementwise_affine=both),
        lambda: nn.GroupNorm(draw.choice([1, channels]), channels, eps=0.01),
        lambda: nn.RMSNorm(length, eps=0.01),
        lambda: nn.AvgPool1d(2, 1, 1, count_include_pad=both),
        lambda: nn.Sequential(nn.Linear(length, 6), nn.MaxPool1d(2, draw.randint(1, 2))),
        lambda: nn.AdaptiveAvgPool1d(width),
        lambda: Centred(length),
        lambda: Wired(nn.Linear(length, length), lambda f, x: x + f(f(x).tanh())),
        lambda: Wired(
            recurrent(length, width, batch_first=True, bidirectional=both), lambda f, x: f(x)[0]
        ),
        lambda: Wired(
            nn.MultiheadAttention(length, 2 - length % 2, batch_first=True),
            lambda f, x: f(x, x, x, need_weights=both)[0],
        ),
    ]
    return draw.choice(makers)()


class RandomModel(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.shape = draw.randint(2, 4), draw.randint(2, 6), draw.randint(2, 9)
        self.embedding = nn.Embedding(7, self.shape[2]) if draw.random() < 0.25 else None
        self.rounds = False
        """Whether some values pass through half precision."""
        self.blocks, x = nn.Sequential(), torch.zeros(self.shape)
        for _ in range(draw.randint(2, 7)):
            self.blocks.append(self._block(draw, *x.shape[1:]))
            x = self.blocks[-1](x)
        self.head = nn.Linear(x[0].numel(), 3)
        self.classifies = draw.random() < 0.5
        self.loss = draw.choice(
            [nn.CrossEntropyLoss(label_smoothing=draw.choice([0, 0.1]))]
            if self.classifies
            else [nn.MSELoss(), nn.SmoothL1Loss(), nn.BCEWithLogitsLoss()]
        )

    def _block(self, draw, channels, length):
        kinds = ["layer", "activation", "view", "change", "cast", "rounding"]
        match draw.choices(kinds, [14, 5, 7, 6, 3, 1])[0]:
            case "layer":
                return random_layer(draw, channels, length)
            case "activation":
                return draw.choice(ACTIVATIONS)()
            case "view":
                return Lambda(draw.choice(VIEWS))
            case "change":
                return changed_in_place(draw.choice(CHANGES))
            case "cast":
                return Lambda(draw.choice(CASTS))
        self.rounds = True
        return Lambda(draw.choice(ROUNDINGS))

    def batch(self, micro_batches):
        rows, channels, length = self.shape[0] * micro_batches, *self.shape[1:]
        tokens, numbers = torch.randint(7, (rows, channels)), torch.randn(rows, channels, length)
        target = torch.randint(3, (rows,)) if self.classifies else torch.rand(rows, 3)
        return numbers if self.embedding is None else tokens, target

    def forward(self, x, target):
        y = self.head(self.blocks(x if self.embedding is None else self.embedding(x)).flatten(1))
        return y, self.loss(y, target)
