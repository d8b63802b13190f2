"""Index arithmetic against Python's."""

import random
from itertools import product

from abele.backends.native.indexing import ZERO, Axis, counter, dot


def test_the_pieces_of_a_reshape_cancel():
    flat = counter(Axis(60))
    assert dot([flat // 20, flat // 4 % 5, flat % 4], [20, 4, 1]) == flat


def test_simplifying_keeps_values_and_bounds():
    choose = random.Random(0)
    for _ in range(300):
        axes = [Axis(choose.randint(2, 7)) for _ in range(2)]
        points = list(product(*(range(axis.extent) for axis in axes)))
        terms = [(counter(axis), [point[n] for point in points]) for n, axis in enumerate(axes)]
        for _ in range(6):
            (x, xs), (y, ys), n = choose.choice(terms), choose.choice(terms), choose.randint(1, 6)
            options = (
                (x * n + y, [a * n + b for a, b in zip(xs, ys, strict=True)]),
                (x - y - n, [a - b - n for a, b in zip(xs, ys, strict=True)]),
                (x // n, [a // n for a in xs]),
                (x % n, [a % n for a in xs]),
                (x.clamp(0, n), [min(max(a, 0), n) for a in xs]),
            )
            terms.append(choose.choice(options))
        index, values = terms[-1]
        for point, value in zip(points, values, strict=True):
            at = {axis: ZERO + number for axis, number in zip(axes, point, strict=True)}
            assert index.substitute(at) == ZERO + value
            assert index.bounds()[0] <= value <= index.bounds()[1]
