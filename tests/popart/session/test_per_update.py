import numpy as np
import pytest


@pytest.mark.parametrize("count", [1, 4])
def test_a_moving_average_follows_each_update(linear, start, normal, count):
    builder, first = linear()
    average = builder.addInitializedInputTensor(np.zeros_like(first), "average")
    momentum = builder.addInputTensor("FLOAT", [1], "momentum")
    builder.customOp("ExpMovAvg", 1, "com.acme", ["w", average, momentum], {})
    options = {"accumulationFactor": count} if count > 1 else {}
    running, expected = start(builder, ["Gradient___w"], "ReduceSumSquare:0", **options), 0
    for _ in range(2):
        running.run({"x": normal(count, 2, 3), momentum: np.full([count, 1], 0.5, np.float32)})
        expected = (expected + running.weight("w")) / 2
        np.testing.assert_allclose(running.weight(average), expected, atol=1e-6)
