import numpy as np
import pytest
import torch

import popart

LOSS = "ReduceSumSquare:0"
L2 = {"weight_decay_mode": popart.WeightDecayMode.L2Regularization}
SEPARATE = {"accumulatorAndMomentum": popart.SGDAccumulatorAndMomentum.Separate}
MOMENTUM = {"defaultMomentum": 0.5, "defaultVelocityScaling": 4}
Mode = popart.AdaptiveMode


def variable(**values):
    return {name: (value, False) for name, value in values.items()}


@pytest.mark.parametrize(
    ("kind", "values", "form", "peer", "arguments"),
    [
        (popart.SGD, {}, {}, torch.optim.SGD, {}),
        (popart.SGD, MOMENTUM, {}, torch.optim.SGD, {"momentum": 0.5}),
        (popart.SGD, MOMENTUM, SEPARATE, torch.optim.SGD, {"momentum": 0.5}),
        (
            popart.SGD,
            MOMENTUM | {"nesterov": 1},
            {},
            torch.optim.SGD,
            {"momentum": 0.5, "nesterov": True},
        ),
        (popart.Adam, {}, {}, torch.optim.AdamW, {"eps": 1e-6}),
        (popart.Adam, {}, L2, torch.optim.Adam, {"eps": 1e-6}),
        (popart.Adam, {}, L2 | {"scaled_optimizer_state": True}, torch.optim.Adam, {"eps": 1e-6}),
        (popart.Adam, {}, L2 | {"mode": popart.AdamMode.AdaMax}, torch.optim.Adamax, {"eps": 1e-6}),
        (popart.Adaptive, {}, L2, torch.optim.RMSprop, {"eps": 1e-6}),
        (
            popart.Adaptive,
            {"defaultMomentum": 0.5},
            L2 | {"mode": Mode.CenteredRMSProp},
            torch.optim.RMSprop,
            {"eps": 1e-6, "centered": True, "momentum": 0.5},
        ),
        (popart.Adaptive, {}, L2 | {"mode": Mode.AdaGrad}, torch.optim.Adagrad, {"eps": 1e-6}),
        (popart.Adaptive, {}, L2 | {"mode": Mode.AdaDelta}, torch.optim.Adadelta, {"rho": 0.99}),
    ],
)
def test_training_matches_torch_as_the_rate_and_scale_change(
    linear, start, normal, kind, values, form, peer, arguments
):
    def optimizer(rate, scale):
        changing = variable(defaultLearningRate=rate, defaultWeightDecay=0.1, lossScaling=scale)
        return kind(changing | variable(**values), **form)

    builder, first = linear()
    running = start(builder, [], LOSS, optimizer(0.02, 10), batches=3)
    w = torch.tensor(first, requires_grad=True)
    reference = peer([w], lr=0.02, weight_decay=0.1, **arguments)
    for rate, scale in [(0.02, 10), (0.005, 3)]:
        x = normal(3, 2, 3)
        running.session.updateOptimizerFromHost(optimizer(rate, scale))
        running.run({"x": x})
        reference.param_groups[0]["lr"] = rate
        for batch in torch.tensor(x):
            reference.zero_grad()
            (batch @ w).square().sum().backward()
            reference.step()
    np.testing.assert_allclose(running.weight("w"), w.detach(), atol=2e-6)


def test_scaled_state_carries_the_loss_scale(linear, start, normal):
    x, moments = {"x": normal(2, 3)}, []
    for scaled in (False, True):
        optimizer = popart.Adam(variable(lossScaling=8), scaled_optimizer_state=scaled)
        moments.append(start(linear()[0], ["Accl1___w", "Accl2___w"], LOSS, optimizer).run(x))
    np.testing.assert_allclose(moments[1]["Accl1___w"], 8 * moments[0]["Accl1___w"])
    np.testing.assert_allclose(moments[1]["Accl2___w"], 64 * moments[0]["Accl2___w"])


def test_specific_values_clipping_and_anchored_scalars(start):
    builder = popart.Builder()
    a, b = (builder.addInitializedInputTensor(np.zeros(1, np.float32), name) for name in "ab")
    loss = builder.aiGraphcore.scaledadd([a, b], 3, 4)
    optimizer = popart.SGD(
        variable(defaultLearningRate=1), [popart.ClipNormSettings.clipAllWeights(1)]
    )
    optimizer.insertSpecific(b, variable(learningRate=0.5))
    ids = ["scaledLearningRate0___default___FLOAT", "scaledLearningRate0___specific___b"]
    running = start(builder, ids, loss, optimizer)
    assert [rate.item() for rate in running.run().values()] == [1, 0.5]
    np.testing.assert_allclose([running.weight(a), running.weight(b)], [[-0.6], [-0.4]], 1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: popart.SGD({"rate": (1, True)}), "Invalid SGD key"),
        (lambda: popart.ConstSGD(-1), "Negative learning rate"),
        (lambda: popart.ConstSGD(0), "Constant, zero learning rate in SGD"),
        (lambda: popart.Adam(variable(lossScaling=0)), "Loss scaling cannot be 0"),
        (lambda: popart.Adaptive(variable(defaultEps=0)), "Non-positive eps"),
        (lambda: popart.SGD(variable(nesterov=1, defaultDampening=0.1)), "Nesterov"),
    ],
)
def test_bad_values_are_refused(make, message):
    with pytest.raises(popart.popart_exception, match=message):
        make()


def test_a_replacement_may_change_only_what_is_not_constant(linear, start):
    session = start(linear()[0], [], LOSS, popart.ConstSGD(0.1)).session
    for new in (popart.ConstSGD(0.2), popart.Adam(), popart.SGD(variable(defaultLearningRate=0.1))):
        with pytest.raises(popart.popart_exception, match="not a valid replacement"):
            session.updateOptimizerFromHost(new)


def test_nesterov_momentum_cannot_be_turned_on_later(linear, start):
    off, on = (popart.SGD(variable(defaultMomentum=0.9, nesterov=flag)) for flag in (0, 1))
    with pytest.raises(popart.popart_exception, match="Nesterov momentum is compiled in"):
        start(linear()[0], [], LOSS, off).session.updateOptimizerFromHost(on)


@pytest.mark.parametrize(
    "form", [{"mode": "Lamb"}, {"mode": Mode.AdaGrad}, {"weight_decay_mode": 0}]
)
def test_a_mode_of_the_wrong_type_is_not_taken_for_another(form):
    with pytest.raises(TypeError, match=r"mode of Adam must be a popart\."):
        popart.Adam(**form)


def test_values_for_an_unknown_weight_get_a_warning(linear, start, capsys):
    optimizer = popart.SGD()
    optimizer.insertSpecific("v", variable(learningRate=1))
    start(linear()[0], [], LOSS, optimizer)
    assert "names ['v']" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("edge", "period", "scales"),
    [(1, 1, [2, 4, 8, 16]), (1, 2, [2, 4, 4, 8]), (0, 1, [2, 1, 0.5, 0.25])],
)
def test_automatic_loss_scaling_moves_the_scale_but_not_the_weights(
    linear, start, normal, edge, period, scales
):
    builder, x = linear(np.float16)[0], {"x": (normal(4, 2, 2, 2, 3) / 4).astype(np.float16)}
    optimizer = popart.SGD(variable(lossScaling=2))
    settings = popart.AutomaticLossScalingSettings(True, binEdgeLocation=edge, updatePeriod=period)
    layout = {"batches": 4, "accumulationFactor": 2, "replicatedGraphCount": 2}
    plain = start(builder, [], LOSS, optimizer, **layout)
    ids = ["Accum___autoLossScaleStats", "finalLossScale"]
    scaled = start(builder, ids, LOSS, optimizer, automaticLossScalingSettings=settings, **layout)
    plain.run(x)
    counts, used = scaled.run(x).values()
    assert used[:, 1, 1].tolist() == scales
    assert counts[3, :, 0].sum(-1).tolist() == [10, 20]
    np.testing.assert_allclose(scaled.weight("w"), plain.weight("w"), atol=1e-3)


@pytest.mark.parametrize("size", [0, 1])
def test_an_update_that_overflows_is_skipped_and_halves_the_scale(linear, start, backend, size):
    (builder, w), optimizer = linear(np.float16), popart.Adam(variable(lossScaling=2**18))
    settings = popart.AutomaticLossScalingSettings(True, updatePeriod=100)
    ids = ["Step___w", "finalLossScale"]
    running = start(builder, ids, LOSS, optimizer, batches=3, automaticLossScalingSettings=settings)
    steps, scales = running.run({"x": np.full((3, 2, 3), size, np.float16)}).values()
    assert (steps.tolist(), scales.tolist()) == ([0, 0, 0], [2**18, 2**17, 2**16])
    np.testing.assert_array_equal(running.weight("w"), w)


def test_double_weights_train_with_single_precision_state(linear, start, normal):
    x, weights = normal(2, 3), []
    for dtype in (np.float32, np.float64):
        running = start(linear(dtype)[0], [], LOSS, popart.Adam())
        running.run({"x": x.astype(dtype)})
        weights.append(running.weight("w"))
    assert weights[1].dtype == np.float64
    np.testing.assert_allclose(*weights, atol=1e-6)


def test_a_numerics_report_compares_two_runs(linear, start, normal, tmp_path):
    builder, x = linear()[0], normal(2, 3)
    for name, rate in [("a", 0.1), ("b", 0.2)]:
        running = start(builder, [], LOSS, popart.ConstSGD(rate))
        running.run({"x": x})
        running.session.modelToHost(tmp_path / name)
    first = builder.getModelProto()
    report = popart.NumericsReport(first, tmp_path / "a", first, tmp_path / "b")
    assert report.getRelativeErrors() == {"w": pytest.approx(0.5, 1e-4)}
    assert report.fullReport() == "w: relative error 0.5"


def test_a_bare_learning_rate_is_refused_with_the_form_to_use():
    with pytest.raises(TypeError, match=r"\{'defaultLearningRate': \(0.01, True\)\}, not 0.01"):
        popart.SGD(0.01)
