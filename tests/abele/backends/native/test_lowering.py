"""Each family of operators, with its gradients, against eager PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from native_support import assert_matches_eager, run, with_gradients
from native_targets import HOST, building_for, parameters

from abele import ops

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")
random = torch.Generator().manual_seed(0)


def real(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=random).to(dtype).requires_grad_()


def positive(*shape):
    return (torch.rand(shape, generator=random) + 0.5).requires_grad_()


def whole(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=random, dtype=dtype)


def extremes(dtype=torch.float32):
    ordinary = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 1e-4, 30, -30, 100, -100, 7e4]
    return torch.tensor([*ordinary, math.inf, -math.inf, math.nan]).to(dtype)


def each(*functions):
    return lambda *arguments: [function(*arguments) for function in functions]


def hashed(key):
    x = torch.arange(70, dtype=torch.int32) * -1640531527 + key
    return (x ^ ((x >> 16) & 0xFFFF)) * 0x7FEB352D, x << 7, x.view(torch.float32).view(torch.int32)


def residual_block(x, weight, gain):
    y = F.batch_norm(F.conv2d(x, weight, padding=1), None, None, gain, gain, True)
    return F.max_pool2d(torch.cat([y.relu(), x], 1), 2).flatten(1)


def slope_of(function, x):
    return torch.autograd.grad(function(x).tanh().sum(), x, create_graph=True)[0]


SMOOTH = (torch.exp, torch.expm1, torch.tanh, torch.sigmoid, torch.erf, torch.sin, torch.cos)
OF_POSITIVES = (torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal, torch.log2)
ROUNDINGS = (torch.floor, torch.ceil, torch.trunc, torch.round, torch.sign, torch.abs)
ACTIVATIONS = (F.relu, F.gelu, F.silu, F.mish, F.elu, F.softplus, F.leaky_relu, F.hardswish)
COMPARISONS = (torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne)
TYPES = (torch.float16, torch.bfloat16, torch.int32, torch.int16, torch.int8, torch.bool)

CASES = {
    "smooth": (each(*SMOOTH), real(3, 19)),
    "of positives": (each(*OF_POSITIVES), positive(33)),
    "extremes": (each(*SMOOTH[:5], *OF_POSITIVES, *ROUNDINGS, F.relu, F.hardtanh), extremes()),
    "extremes of pairs": (
        each(
            torch.maximum,
            torch.minimum,
            torch.div,
            torch.copysign,
            torch.fmax,
            torch.xlogy,
            *COMPARISONS,
        ),
        *(extremes()[:, None], extremes()),
    ),
    "activations": (each(*ACTIVATIONS, lambda x: F.gelu(x, approximate="tanh")), real(37)),
    "gates": (
        lambda x, w: [F.glu(x), F.logsigmoid(x), F.prelu(x, w), F.softshrink(x), F.hardshrink(x)],
        *(real(3, 4, 18), real(4)),
    ),
    "angles": (each(torch.sin, torch.cos), torch.cat([real(99).detach() * 2000, extremes()])),
    "powers": (lambda x, y: [x**2, x**-0.5, x**1.7, 2**x, x**y], positive(21), real(21)),
    "broadcasts": (
        lambda x, y, z: [torch.addcdiv(x, y, z, value=2), torch.lerp(x, y, z), 1 - x * z],
        *(real(4, 1, 17), real(5, 1), positive()),
    ),
    "doubles": (lambda x: [x.exp().sum(0), x.softmax(1)], real(5, 9, dtype=torch.float64)),
    "halves": (lambda x, y: (x * y + x).tanh(), *(real(3, 23, dtype=torch.float16) for _ in "xy")),
    "conversions": (lambda x: [(x * 9).to(t).float() for t in TYPES], real(35).detach()),
    "stored narrow": (lambda x: [(x * 9).to(t).t() for t in TYPES], real(18, 35).detach()),
    "narrow extremes": (lambda x: [x.half(), x.bfloat16(), (x / 1e3).half()], extremes()),
    "wrapping": (lambda x: [x * 77 + 200, x >> 1, ~x], whole(0, 256, 50, dtype=torch.uint8)),
    "hash": (hashed, whole(0, 1 << 30, dtype=torch.int32)),
    "division of integers": (
        lambda x: [x // 7, x % 7, x.fmod(7), x.div(7, rounding_mode="trunc"), x / 7, x.int() // 3],
        whole(-50, 50, 40),
    ),
    "logic": (
        lambda a, b: [a & b, a ^ b, ~a | b, a + b, a > b, a.any(1), b.all(), a.sum(0)],
        *(whole(0, 2, 3, 20, dtype=torch.bool) for _ in "ab"),
    ),
    "choices": (
        lambda x: [x.masked_fill(x > 0, -9), x.clamp(-1, 0.5), x.triu(1), x.where(x < 0, 2 * x)],
        real(6, 18),
    ),
    "views": (
        lambda x: [x.permute(2, 0, 1).reshape(9, -1) + 1, x.flip(0, 2)[:, 1::2] * 2, x[1, :, -1]],
        real(3, 5, 6),
    ),
    "rearrangements": (
        lambda x: [x.repeat(2, 1, 3), x.roll((1, -2), (0, 2)), F.pixel_shuffle(x, 2)],
        real(4, 3, 5),
    ),
    "windows": (lambda x: [x.unfold(1, 3, 2) * 2, x.diagonal(1)], real(5, 9).detach()),
    "strided": (
        lambda x: ops.strided_scatter(x, -ops.strided(x, [2, 3], [1, 4], 2), [7, 2], 1),
        real(20).detach(),
    ),
    "joins": (
        lambda x, y: [torch.cat([x, y, x], 1), torch.stack([x, -x], -1), F.pad(y, (2, -1, 0, 1))],
        *(real(4, 5), real(4, 19)),
    ),
    "edges": (
        lambda x: [F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")],
        real(2, 3, 4, 5),
    ),
    "ranges": (lambda x: x + torch.arange(3, 60, 3) + torch.arange(0, 1.9, 0.1), real(19)),
    "sums": (
        lambda x: [x.sum(), x.sum(0), x.mean((0, 2)), x.sum(-1), x.norm(dim=1)],
        real(7, 5, 19),
    ),
    "long sums": (lambda x: [x.sum(0), x.mean(), x.t().sum(1)], positive(10007, 5)),
    "product": (lambda x: [x.prod(), x.prod(0), x.prod(1)], positive(3, 18).detach()),
    "moments": (lambda x: [x.var(1), *torch.std_mean(x, 0, correction=0)], real(6, 21)),
    "maxima": (lambda x: [x.amax(0), x.min(), *x.max(1), x.argmin(), x.logsumexp(1)], real(5, 21)),
    "ties": (lambda x: [x.argmax(1), x.argmin(0), x.amax(1)], whole(0, 3, 20, 20).float()),
    "maxima of extremes": (lambda x: [x.max(), x.argmax(), x[:-1].min()], extremes()),
    "softmax": (lambda x: [x.softmax(-1), x.log_softmax(1), x.softmax(0)], real(3, 5, 19)),
    "layer norm": (
        lambda x, w, b: F.layer_norm(x, (5, 7), w, b),
        real(70, 5, 7),
        real(5, 7),
        real(5, 7),
    ),
    "batch norm": (
        lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
        *(real(9, 5, 7, 6), real(5), real(5)),
    ),
    "large batch norm": (
        lambda x: F.batch_norm(x.permute(0, 3, 1, 2) + 100, None, None, training=True) / 100,
        real(9, 25, 25, 24),
    ),
    "weight norm": (lambda v, gain: torch._weight_norm(v, gain, 0), real(5, 3, 7), real(5, 1, 1)),
    "frozen batch norm": (
        lambda x, w, mean, var: F.batch_norm(x, mean, var, w),
        *(real(4, 18, 3), real(18), real(18).detach(), positive(18).detach()),
    ),
    "group norm": (lambda x, w, b: F.group_norm(x, 3, w, b), real(2, 6, 5, 7), real(6), real(6)),
    "cross-entropy": (
        lambda x, y, w: [
            F.cross_entropy(x, y, w, ignore_index=2),
            F.nll_loss(x, y, reduction="none"),
        ],
        *(real(9, 5), whole(0, 5, 9), positive(5).detach()),
    ),
    "cross-entropy of images": (F.cross_entropy, real(2, 4, 3, 5), whole(0, 4, 2, 3, 5)),
    "regression": (
        each(F.mse_loss, F.huber_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits),
        *(real(4, 9), positive(4, 9).detach()),
    ),
    "embedding": (lambda w, i: F.embedding(i, w, padding_idx=1), real(6, 19), whole(0, 6, 4, 5)),
    "gathers": (
        lambda x, i: [x.gather(1, i), x.index_select(0, i[0]), x[i - 4, i], x[:, i]],
        *(real(4, 6), whole(0, 4, 4, 3)),
    ),
    "scatters": (
        lambda x, i: [x.scatter_add(0, i, x), x.index_add(1, i[0], x), x.scatter(1, i, 3.0)],
        *(real(4, 4), whole(0, 4, 4, 4)),
    ),
    "max pooling": (
        lambda x: [F.max_pool2d(x, 2), *F.max_pool2d(x, 3, 2, 1, 1, True, True)],
        real(2, 3, 7, 8),
    ),
    "pooling of extremes": (
        lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
        extremes()[whole(14, 18, 1, 18, 6, 5)].clamp_max(0),
    ),
    "average pooling": (
        lambda x: [F.avg_pool2d(x, 3, 2, 1, True, False), F.adaptive_avg_pool2d(x, (2, 4))],
        real(2, 3, 6, 8),
    ),
    "upsampling": (lambda x: F.interpolate(x, scale_factor=2), real(2, 3, 4, 5)),
    "linear resizing": (
        lambda x: [
            F.interpolate(x, scale_factor=2, mode="bilinear"),
            F.interpolate(x, (3, 11), mode="bilinear"),
            F.interpolate(x, (1, 8), mode="bilinear", align_corners=True),
            F.interpolate(x[0], 7, mode="linear", align_corners=True),
            F.interpolate(x[None], (5, 4, 2), mode="trilinear"),
        ],
        real(2, 3, 4, 5),
    ),
    "maxima of tiles": (
        lambda x: [
            *F.adaptive_max_pool2d(x.round(), (2, 1), return_indices=True),
            *F.max_pool1d(x.flatten(2), 72, return_indices=True),
            F.adaptive_max_pool3d(x, (3, 2, 3)),
        ],
        real(2, 3, 8, 9),
    ),
    "convolutions of volumes": (
        lambda x, w, b: [
            F.conv3d(x, w, b, (2, 1, 2), (2, 1, 0), (2, 1, 1), groups=2),
            F.conv3d(x[:, :2], w),
            F.conv3d(x[:, :2], w[:, :1], groups=2),
            F.conv_transpose3d(x, w, b[:2], (2, 1, 1), (1, 0, 1), (1, 0, 0)),
        ],
        *(real(2, 4, 5, 4, 6), real(4, 2, 3, 2, 3), real(4)),
    ),
    "products": (
        lambda x, w, b: [F.linear(x, w, b).relu(), x[0] @ w.t(), x @ x.mT, w @ x[0, 0]],
        *(real(2, 7, 19), real(21, 19), real(21)),
    ),
    "half product": (torch.mm, real(5, 8, dtype=torch.bfloat16), real(8, 3, dtype=torch.bfloat16)),
    "narrow groups": (
        lambda x, w, b: [
            F.conv2d(x, w[:, :1], b, 2, 1, groups=20),
            F.conv2d(x, w, b, 1, 1, groups=5),
            F.conv2d(x[:, :3], w[:, :3], None, 2),
            F.conv1d(x[:, :, 0], w[:, :1, 0], b, groups=20),
            F.conv_transpose2d(x, w, b, 2, 1, 1, groups=5),
        ],
        *(real(2, 20, 5, 17), real(20, 4, 3, 3), real(20)),
    ),
    "convolutions": (
        lambda x, w, b: [F.conv2d(x, w, b, 2, 1, groups=2), F.conv_transpose2d(x, w, stride=2)],
        *(real(2, 4, 7, 6), real(4, 2, 3, 3), real(4)),
    ),
    "channels last": (residual_block, real(3, 5, 10, 10), real(19, 5, 3, 3), real(19)),
    "attention": (
        lambda q, k, mask: F.scaled_dot_product_attention(q.transpose(1, 2), k, k + 1, mask),
        *(real(2, 5, 3, 8), real(2, 3, 7, 8), real(5, 7).detach()),
    ),
    "tensor divisor": (lambda x, y: x // y + 1, whole(-9, 9, 12), whole(1, 5, 12)),
    "scans": (
        lambda x, i: [
            x.cumsum(1),
            x.detach().cumprod(0),
            i.cumsum(-1),
            (i > 0).cumsum(0),
            x[0, 0, 0].cumsum(0),
        ],
        *(real(3, 9, 4), whole(-9, 9, 2, 7)),
    ),
    "sorts": (
        lambda x: [*x.sort(), *x.double().sort(0, True), *x.topk(2), *x.topk(3, 0, False)],
        real(5, 40),
    ),
    "sorts with ties": (
        lambda x, i: [
            *x.repeat(2).sort(stable=True),
            *x.half().sort(stable=True, descending=True),
            *(y.argsort(stable=True, dim=0) for y in (i, i.char(), i > 0)),
        ],
        *(extremes(), whole(-3, 3, 30, 2)),
    ),
    "running totals of many lines": (
        lambda x, i: [
            *(y.cumsum(dim) for y in (x, i) for dim in (0, 1, 2)),
            *(x.detach().double().cumprod(dim) for dim in (1, 2)),
            torch.repeat_interleave(
                torch.stack([i[0, 0, 0], i.min(), 70 - i[0, 0, 0]]), output_size=70
            ),
        ],
        *(real(3, 5, 23), whole(0, 9, 3, 5, 23)),
    ),
    "the best few of many": (
        lambda x, odd, i: [
            *(*x.topk(1), *x.topk(7), *x.double().topk(12, largest=False)),
            *(y.topk(4, largest=top).values for y in (odd.repeat(3), i) for top in (False, True)),
        ],
        *(real(3, 100), extremes().flip(0), whole(-9, 9, 2, 50)),
    ),
    "reversed rows": (
        lambda x, i: [x.flip(1), x.flip(1) * x, i.flip(0) + 1, x.half().flip(1).exp()],
        *(real(3, 37), whole(-9, 9, 32, dtype=torch.int32)),
    ),
    "long rows gathered and scattered": (
        lambda x, i: [
            x.index_add(0, i[0], x[i[1]])[:9],
            x.index_put((i,), x[i.flip(0)], accumulate=True)[:9],
        ],
        *(real(900, 300), whole(0, 9, 2, 31)),
    ),
    "steps of long sequences": (
        lambda x: x.select_scatter(x[:, -1].tanh(), 1, 3)[:, 2:5] * x[:, :1],
        real(8, 1024, 40).detach(),
    ),
    "long sort": (lambda x: x.sort(stable=True), whole(-(1 << 40), 1 << 40, 2, 5000)),
    "searches": (
        lambda edges, x: [
            torch.searchsorted(edges, x),
            torch.searchsorted(edges, x, side="right", out_int32=True),
            torch.bucketize(x / 2, edges[0], right=True),
            *(x.nonzero_static(size=size) for size in (5, 30)),
        ],
        *(whole(-4, 4, 3, 6).sort().values, whole(-5, 5, 3, 8)),
    ),
    "norms": (lambda x: [x.norm(p, 1) for p in (0, 1, 3, 0.5, math.inf, -math.inf)], real(4, 9)),
    "chances": (
        lambda p, y: [
            F.binary_cross_entropy(p, y.detach()),
            F.binary_cross_entropy(p, y.detach(), y.detach(), reduction="none"),
            *(p.logit(), p.logit(0.3), p.logaddexp(y), torch.xlogy(2, p), p.detach().lgamma()),
        ],
        *(real(4, 9).detach().sigmoid().requires_grad_() for _ in "py"),
    ),
    "tests of extremes": (
        lambda x: [
            *(x.isposinf(), x.isneginf(), x.signbit(), x.count_nonzero(), x[:-3].nansum()),
            *(x.logaddexp(x[:, None]), x.logit(), x // x[:, None], torch._is_all_true(x > 0)),
        ],
        extremes(),
    ),
    "diagonals": (
        lambda x: [
            x.trace(),
            x.diag(1),
            x.diag_embed(-1, 0, 2),
            x.diagonal() * 2,
            x + torch.eye(4, 5),
        ],
        real(4, 5),
    ),
    "constants": (lambda x: x * torch.linspace(0, 1, 9) + torch.hann_window(9), real(9)),
    "large identity": (lambda x: x * torch.eye(300), real(300)),
    "with vectors": (
        lambda x, u, v: [torch.addr(x, u, v, alpha=2), u.addmv(x, v), u.addmv(x, v, beta=3)],
        *(real(4, 5), real(4), real(5)),
    ),
    "gamma": (
        lambda x, y: [x.lgamma(), x.digamma(), y.digamma(), (x.abs() + 1.5).mvlgamma(3)],
        positive(21),
        real(21, dtype=torch.float64),
    ),
    "poles of gamma": (torch.digamma, extremes()[torch.arange(18) != 9]),
    "reducing scatters": (
        lambda x, i: [
            x.scatter_reduce(0, i, x + 1, how, include_self=own)
            for how in ("sum", "mean", "amax", "amin")
            for own in (False, True)
        ],
        *(real(5, 3), whole(0, 4, 5, 3)),
    ),
    "folding and uneven pooling": (
        lambda x: [
            columns := F.unfold(x, (3, 2), (1, 2), (1, 0), (2, 1)),
            F.fold(columns.sin(), x.shape[2:], (3, 2), (1, 2), (1, 0), (2, 1)),
            F.fold(F.unfold(x[0], 6).sin(), x.shape[2:], 6),
            *(x.unfold(dim, 3, step) * 2 for dim, step in ((2, 2), (-1, 1), (3, 4))),
            *(F.adaptive_avg_pool2d(x, size) for size in ((3, 5), (9, 2), (7, 4))),
            F.adaptive_avg_pool3d(x, (3, 2, 4)),
        ],
        real(2, 4, 7, 19),
    ),
    "uneven resizing": (
        lambda x: [
            *(F.interpolate(x, size) for size in ((11, 4), (5, 13))),
            F.interpolate(x, scale_factor=1.5),
            F.interpolate(x, (11, 4), mode="bicubic"),
            F.interpolate(x, (6, 21), mode="bicubic", align_corners=True),
            F.interpolate(x, scale_factor=2, mode="bicubic"),
        ],
        real(2, 3, 6, 8),
    ),
    "shuffles": (
        lambda x: [
            F.pixel_unshuffle(x, 2),
            F.channel_shuffle(x, 2),
            *(x.rot90(turns, (3, 1)) for turns in (1, 2, -1)),
            torch.linalg.cross(x[:, :3], x[:1, 3:], dim=1),
        ],
        real(2, 6, 4, 8),
    ),
    "rarer indexing": (
        lambda x, i: [
            x.take(i - 2),
            x.put(torch.tensor([7, 2]), x[0, :2]),
            x.put(i, x.flatten()[:5], accumulate=True),
            x.detach().index_reduce(0, i, x.detach() + 1, "amax", include_self=False),
            torch.repeat_interleave(torch.stack([i[0], i[0] * 0, 5 - i[0]]), output_size=5),
        ],
        *(real(5, 3), whole(0, 4, 5)),
    ),
    "histograms and ranges": (
        lambda x, i: [
            x.histc(7, -1, 2.5),
            i.float().histc(6, 0, 5),
            *x.aminmax(),
            *i.aminmax(dim=0),
        ],
        *(extremes(), whole(0, 6, 40, 3)),
    ),
    "rarer formulas": (
        lambda x: [x.deg2rad(), x.rad2deg(), torch.special.entr(x), torch.special.xlog1py(x, -x)],
        extremes(),
    ),
    "distances": (lambda x: [F.pairwise_distance(x, x.flip(0), p) for p in (1, 2)], real(4, 9)),
    "experts": (
        lambda x, w: F.grouped_mm(x, w.mT, offs=torch.tensor([5, 5, 21, 24], dtype=torch.int32)),
        *(real(24, 8), real(4, 20, 8)),
    ),
    **{
        f"triangles of {dtype}": (
            lambda a, b: [
                *(
                    torch.linalg.cholesky(a @ a.mT + 4 * torch.eye(5), upper=up)
                    for up in (False, True)
                ),
                torch.linalg.cholesky_ex(a.detach() + 1).info,
                torch.linalg.solve_triangular(a + 5 * torch.eye(5), b, upper=False),
                torch.linalg.solve_triangular(a / 4, b, upper=True, unitriangular=True),
                torch.linalg.solve_triangular(a + 5 * torch.eye(5), b.mT, upper=True, left=False),
            ],
            *(real(3, 5, 5, dtype=dtype), real(2, 1, 5, 19, dtype=dtype)),
        )
        for dtype in (torch.float32, torch.float64)
    },
    "empty": (
        lambda x, y: [
            torch.cat([x, y, x[2:]]) + 1,
            *(y.sum(0), y * 2, y.T @ y),
            x.index_add(0, torch.arange(0), y),
        ],
        *(real(2, 3), real(0, 3)),
    ),
    "filling": (lambda x, i: x.index_fill(1, i, 2.0), real(4, 5), whole(-5, 5, 3)),
    "second derivatives of convolutions": (
        lambda x, w: [
            slope_of(lambda x: F.conv2d(x, w, None, 2, 1), x[..., :9, :8]),
            slope_of(lambda x: F.conv2d(x, w, None, 1, 2, (2, 1)), x),
            slope_of(lambda x: F.conv2d(x, w[:, :2], None, (3, 1), groups=2), x[..., :9]),
            slope_of(lambda x: F.conv_transpose2d(x, w, None, 2, 1), x[..., :5, :6]),
        ],
        *(real(3, 4, 34, 35), (real(4, 4, 3, 3).detach() / 6).requires_grad_()),
    ),
    "convolutions of doubles": (
        lambda x, w, b: [
            F.conv2d(x, w, b, (2, 1), 1, (1, 2), groups=2),
            F.conv_transpose2d(x, w, b[:2], 2, 1, 1),
            F.conv3d(x[:, :, None], w[:, :1, None], padding=1, groups=4),
            F.interpolate(x, (3, 11), mode="bilinear"),
        ],
        *(real(*shape, dtype=torch.float64) for shape in ((2, 4, 7, 6), (4, 2, 3, 3), (4,))),
    ),
    "attention of doubles": (
        lambda q, k, mask: [
            F.scaled_dot_product_attention(q, k, k + 1, mask.where(mask > 0, -math.inf), scale=0.3),
            F.scaled_dot_product_attention(q, k[:, :2], -k[:, :2], is_causal=True, enable_gqa=True),
        ],
        *(real(2, 4, n, 8, dtype=torch.float64) for n in (5, 7)),
        real(5, 7, dtype=torch.float64).detach().index_fill(0, torch.tensor(2), -1),
    ),
    "products with equal rows or columns": (
        lambda x, w, b: [
            F.linear(x[:1].expand(5, 19), w, b),
            torch.addmm(b, x, w[:1].t().expand(19, 21)),
            x[None, :1].expand(3, 4, 19) @ w.view(3, 19, 7),
            x[torch.arange(7) // 2] @ w.t(),
        ],
        *(real(7, 19), real(21, 19), real(21)),
    ),
    "zeros times extremes": (
        lambda x: [torch.zeros_like(x).t() @ x, x @ torch.zeros_like(x).t()],
        extremes().view(6, 3),
    ),
    "narrow products": (
        lambda x, y, b: [
            torch.addmm(b, x.t(), y).tanh(),
            y[:, :1] @ x[:1, :32],
            y @ y.t() * x[:, :1],
        ],
        *(real(40, 35), real(40, 5), real(5)),
    ),
    "a weight in several products": (
        lambda x, w, b: F.linear(F.linear(F.linear(x, w, b).tanh(), w).tanh(), w, b) * x,
        *(real(70, 20), (real(20, 20).detach() / 4).requires_grad_(), real(20)),
    ),
    "long sums for a small weight": (
        lambda x, y: [x.t() @ y, (x[:, 1:].t() @ y[:, 3:]) * 2],
        *(real(300, 40), real(300, 150)),
    ),
}

LEFT_TO_TORCH = {
    "median": (lambda x: (x + 1).median(1).values * 2, real(4, 5)),
    "inexact upsampling": (lambda x: F.interpolate(x, scale_factor=41), real(1, 2, 3)),
    "complex": (lambda x: [torch.fft.rfft(x + 1), torch.fft.rfft(x).abs()], real(3, 8).detach()),
    "a mean of nothing": (lambda x: x.mean(0), real(0, 3).detach()),
}


@pytest.fixture(scope="module", params=parameters(HOST, "clang-AVX2", "gcc-NEON"))
def outcomes(request):
    cases = CASES | LEFT_TO_TORCH
    prepared = [(with_gradients(function), arguments) for function, *arguments in cases.values()]
    with building_for(request.param):
        return dict(zip(cases, run(prepared), strict=True))


@pytest.mark.parametrize("name", CASES | LEFT_TO_TORCH)
def test_results_match_eager(outcomes, name):
    function, *arguments = (CASES | LEFT_TO_TORCH)[name]
    assert_matches_eager(outcomes[name].results, with_gradients(function), arguments)
    assert bool(outcomes[name].left_to_torch) == (name in LEFT_TO_TORCH), outcomes[
        name
    ].left_to_torch
