"""Seeded random training steps: a tangle of operators, its gradients, and an update."""

import random
from math import prod

import torch
import torch.nn.functional as F

SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 24, 32, 48, 67, 128, 300)
LARGEST = 40_000


class Maker:
    """Makes the same choices each time it is run. State is asked for as it is needed."""

    def __init__(self, seed, state):
        self.random, self.state, self.used = random.Random(seed), state, 0
        self.generator = torch.Generator().manual_seed(seed)

    def tensor(self, *shape):
        if self.used == len(self.state):
            self.state.append(torch.randn(shape, generator=self.generator).requires_grad_())
        self.used += 1
        return self.state[self.used - 1]

    def size(self, most=300):
        return self.random.choice([size for size in SIZES if size <= most])

    def dim(self, x):
        return self.random.randrange(x.dim())

    def dims(self, x):
        return self.random.sample(range(x.dim()), self.random.randint(1, x.dim()))

    def partner(self, x, pool):
        """Something that broadcasts with `x`."""
        alike = [y for y in pool if y.numel() == x.numel()]
        if self.random.random() < 0.6:
            return self.random.choice(alike).reshape(x.shape)
        return self.tensor(*(self.random.choice((1, size)) for size in x.shape))

    def unary(self, x, pool):
        functions = (torch.tanh, torch.sigmoid, F.gelu, F.silu, torch.neg, lambda x: x * 0.5 + 1)
        return self.random.choice(functions)(x)

    def binary(self, x, pool):
        y = self.partner(x, pool)
        return self.random.choice((torch.add, torch.sub, lambda x, y: x * y.tanh()))(x, y)

    def mask(self, x, pool):
        chosen = (torch.arange(x.numel(), dtype=torch.int32) * 7 % 5 < 2).view(x.shape)
        return torch.where(chosen, x, self.partner(x, pool))

    def reduce(self, x, pool):
        function = self.random.choice((torch.mean, torch.logsumexp))
        return function(x, self.dims(x), True)

    def centre(self, x, pool):
        return x - x.mean(self.dims(x), True)

    def softmax(self, x, pool):
        return self.random.choice((torch.softmax, torch.log_softmax))(x, self.dim(x))

    def permute(self, x, pool):
        return x.permute(self.random.sample(range(x.dim()), x.dim()))

    def reshape(self, x, pool):
        shape, left = [], x.numel()
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([size for size in SIZES if left % size == 0]))
            left //= shape[-1]
        return x.reshape(self.random.sample([*shape, left], len(shape) + 1))

    def cut(self, x, pool):
        dim = self.dim(x)
        start = self.random.randrange(x.shape[dim] // 2 + 1)
        if x.dim() > 1 and self.random.random() < 0.3:
            return x.select(dim, start)
        return x[(slice(None),) * dim + (slice(start, None, self.random.randint(1, 2)),)]

    def rearrange(self, x, pool):
        dim = self.dim(x)
        return x.flip(dim) if self.random.random() < 0.5 else x.roll(3, dim)

    def join(self, x, pool):
        join = torch.cat if x.dim() > 3 else self.random.choice((torch.cat, torch.stack))
        return join([x, self.partner(x, pool).expand(x.shape)], self.dim(x))

    def overwrite(self, x, pool):
        result, dim = x.clone(), self.dim(x)
        result.narrow(dim, 0, (x.shape[dim] + 1) // 2).mul_(-0.5)
        return result

    def cast(self, x, pool):
        """Only state is rounded, since a computed value near a tie could round either way."""
        if self.random.random() < 0.4:
            return (x.double() * self.partner(x, pool).tanh()).float()
        exact = self.tensor(*x.shape).detach() * 4
        dtype = self.random.choice((torch.half, torch.bfloat16, torch.int8, torch.long, torch.bool))
        return x + exact.to(dtype).to(self.random.choice((torch.float32, dtype))) / 4

    def repeat_argument(self, x, pool):
        dim = self.dim(x)
        return self.random.choice(
            (
                lambda: torch.addcmul(x, *[x.tanh()] * 2),
                lambda: torch.lerp(x, x, 0.3) + x,
                lambda: torch.cat([x, x], dim),
                lambda: x.flip(dim) - x,
            )
        )()

    def alias(self, x):
        """A view of `x` or a copy of it, often by a call that could give either."""
        dim, pool = self.dim(x), [x]
        return self.random.choice(
            (
                lambda: self.permute(x, pool),
                lambda: self.reshape(x, pool),
                lambda: self.cut(x, pool),
                lambda: x.diagonal(0, 0, -1) if x.dim() > 1 else x,
                lambda: x.expand(2, *x.shape)[1],
                lambda: x.unfold(dim, min(x.shape[dim], 3), 1).select(dim, -1),
                x.contiguous,
                x.float,
                lambda: x.double().float(),
                lambda: x.to(torch.float32, copy=True),
            )
        )()

    def change(self, x, other):
        """Change `x` in place. `other` may share its memory."""
        self.random.choice(
            (
                lambda: x.mul_(-0.5),
                lambda: x.add_(x, alpha=0.25),
                lambda: x.sub_(other.mean()),
                lambda: x.copy_(x.flip(-1)),
                lambda: x.add_(x.double().cos()),
                lambda: x[-1].fill_(0.5),
                lambda: x.masked_fill_(torch.arange(x.shape[-1]) % 3 == 1, 0.25),
                lambda: x.view(torch.int32).bitwise_xor_(-(2**31)),
            )
        )()

    def tangle(self, tensors, length):
        """`tensors` and new aliases of them, after changes through any of these."""
        tensors = list(tensors)
        for _ in range(length):
            x, other = self.random.choices(tensors, k=2)
            if self.random.random() < 0.5:
                tensors.append(self.alias(x))
            else:
                self.change(x, other)
        return tensors

    def change_aliases(self, x, pool):
        whole, *aliases = self.tangle([x.clone()] * 2, 8)
        return whole + self.random.choice(aliases).mean()

    def gather(self, x, pool):
        dim = self.dim(x)
        picks = [self.random.randrange(x.shape[dim]) for _ in range(self.size(x.shape[dim]))]
        return x.index_select(dim, torch.tensor(picks))

    def linear(self, x, pool):
        width = self.size(max(LARGEST // x.shape[-1], 1))
        weight, scale = self.tensor(width, x.shape[-1]), x.shape[-1] ** -0.5
        if self.random.random() < 0.3:
            return (x @ weight.t()).tanh() * scale @ weight / width**0.5
        return F.linear(x * scale, weight, self.random.choice((None, self.tensor(width))))

    def normalise(self, x, pool):
        if x.dim() > 1 and x.numel() > x.shape[1] and self.random.random() < 0.5:
            gain = self.tensor(x.shape[1])
            y = F.batch_norm(x, None, None, gain, gain, True, eps=0.5)
            # Eager's gradient is wrong for some strides, so it is given a contiguous one.
            return y.flatten().view(x.shape)
        return F.layer_norm(x, x.shape[-1:], self.tensor(x.shape[-1]), eps=0.5)

    def convolve(self, x, pool):
        if x.dim() != 4 or x.shape[1] > 67:
            return x
        weight = self.tensor(self.size(32), x.shape[1], *[self.random.choice((1, 3))] * 2)
        return F.conv2d(x / prod(weight.shape[1:]) ** 0.5, weight, None, self.size(2), 1)

    def pool(self, x, pool):
        if x.dim() != 4:
            return x
        return F.avg_pool2d(x, self.random.choice((2, 3)), self.size(2), 1, self.size(2) == 2)

    def in_torch(self, x, pool):
        return x.logcumsumexp(-1)

    def step(self, length):
        """The new state, then some other results."""
        shape = [self.size(128) for _ in range(self.random.randint(1, 4))]
        while prod(shape) > LARGEST:
            shape[shape.index(max(shape))] = self.size(8)
        pool = [self.tensor(*shape)]
        for name in self.random.choices(OPERATORS, k=length):
            x = self.random.choice(pool[-3:] if self.random.random() < 0.8 else pool)
            result = getattr(self, name)(x, pool)
            pool += [result] * (result.numel() <= 2 * LARGEST)
        loss = sum(x.tanh().square().sum() / x.numel() ** 0.5 for x in pool[-3:])
        gradients = torch.autograd.grad(loss, self.state, materialize_grads=True)
        updated = [self.update(*pair, pool) for pair in zip(self.state, gradients, strict=True)]
        return [*updated, loss, *self.random.choices(pool, k=2)]

    def update(self, weight, gradient, pool):
        other = self.random.choice([x for x in pool + self.state if x.numel() == weight.numel()])
        other = other.reshape(weight.shape)
        return self.random.choice(
            (weight - gradient, weight - gradient, other, other.flip(-1) + gradient * weight)
        )


OPERATORS = (
    *("unary", "binary", "linear", "permute", "reshape", "normalise", "convolve") * 2,
    *("mask", "reduce", "centre", "softmax", "cut", "rearrange", "join", "overwrite"),
    *("gather", "pool", "in_torch", "cast", "repeat_argument", "change_aliases", "change_aliases"),
)


def random_step(seed, length=10):
    """A function from state to new state and results, and a state for it."""
    state = []
    Maker(seed, state).step(length)
    return lambda *tensors: Maker(seed, list(tensors)).step(length), state
