import numpy as np
import pytest

import popart

Y, LOSS = "MatMul:0", "ReduceSumSquare:0"
ART = popart.AnchorReturnType


def by_hand(x, w, mean=False):
    """Every anchor of the linear model, for x of shape (batches, micro-batches, replicas, 2, 3)."""
    steps = []
    for batch in x.astype(np.float64):
        y = batch @ w
        grad = batch.swapaxes(-1, -2) @ (2 * y)
        new = w - 0.1 * (grad.mean((0, 1)) if mean else grad.sum((0, 1)))
        steps.append(
            {
                Y: y,
                f"Gradient___{Y}": 2 * y,
                "Gradient___x": 2 * y @ w.T,
                "Gradient___w": grad,
                "Accum___w": grad.cumsum(0),
                "UpdatedVar___w": np.broadcast_to(new, grad.shape),
                "w": np.broadcast_to(w if len(batch) > 1 else new, grad.shape),
            }
        )
        w = new
    return {id: np.stack([step[id] for step in steps]) for id in steps[0]}


def squeezed(array, leading):
    return array.reshape([n for n in array.shape[:leading] if n > 1] + list(array.shape[leading:]))


@pytest.mark.parametrize("layout", [(1, 1, 1), (4, 1, 1), (2, 3, 1), (2, 1, 2), (4, 2, 2)])
@pytest.mark.parametrize("kind", ["All", "Final", "Sum", "EveryN"])
def test_anchors_in_every_return_type(linear, start, normal, layout, kind):
    (builder, w), (batches, accumulation, replicas) = linear(), layout
    x, period = normal(*layout, 2, 3) / 4, min(batches, 2)
    expected = by_hand(x, w)
    art = ART(kind, period) if kind == "EveryN" else ART(kind)
    options = {"accumulationFactor": accumulation, "replicatedGraphCount": replicas}
    running = start(builder, dict.fromkeys(expected, art), LOSS, batches=batches, **options)
    for id, actual in running.run({"x": x}).items():
        whole = expected["UpdatedVar___w" if (id, kind) == ("w", "Final") else id]
        flat = whole.reshape(-1, *whole.shape[2:])
        wanted = {
            "All": squeezed(whole, 3),
            "Final": squeezed(flat[-1], 1),
            "Sum": squeezed(flat.sum(0), 1),
            "EveryN": squeezed(flat[period - 1 :: period].reshape(-1, *whole.shape[1:]), 3),
        }[kind]
        assert actual.shape == wanted.shape, id
        np.testing.assert_allclose(actual, wanted, atol=1e-5, err_msg=id)


@pytest.mark.parametrize("strategy", list(popart.MeanReductionStrategy))
def test_a_mean_over_micro_batches_and_replicas(linear, start, normal, backend, strategy):
    (builder, w), x = linear(), normal(2, 3, 2, 2, 3)
    running = start(
        builder,
        [Y],
        LOSS,
        popart.ConstSGD(0.1, loss_scaling=8),
        batches=2,
        accumulationFactor=3,
        replicatedGraphCount=2,
        accumulationAndReplicationReductionType=popart.ReductionType.Mean,
        meanAccumulationAndReplicationReductionStrategy=strategy,
    )
    expected = by_hand(x, w, mean=True)
    np.testing.assert_allclose(running.run({"x": x})[Y], expected[Y], atol=1e-5)
    np.testing.assert_allclose(running.weight("w"), expected["UpdatedVar___w"][-1, 0, 0], atol=1e-5)


def test_each_id_has_its_own_gradient_even_if_an_op_returns_its_input(start):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [1])
    same = builder.aiOnnx.identity([x])
    loss = builder.aiOnnx.add([builder.aiGraphcore.scale([same], 2), x])
    anchors = start(builder, [f"Gradient___{id}" for id in (x, same, loss)], loss)
    assert [a.item() for a in anchors.run({x: np.float32([1])}).values()] == [1, 2, 3]


@pytest.mark.parametrize("anchor", ["nothing", "Gradient___Relu:0", "Gradient___ArgMax:0"])
def test_an_anchor_must_exist(linear, start, anchor):
    builder, _ = linear()
    builder.aiOnnx.argmax([builder.aiOnnx.relu([Y])])
    with pytest.raises(
        popart.popart_exception, match=f"Anchor tensor `{anchor}' not in Ir"
    ) as info:
        start(builder, [anchor], LOSS)
    assert info.type is popart.popart_exception


def test_a_loss_must_be_one_number(linear, start):
    with pytest.raises(popart.popart_exception, match="must be a scalar tensor"):
        start(linear()[0], [], Y)


def test_calls_must_come_in_order(linear, normal):
    device = popart.DeviceManager().createCpuDevice()
    model = linear()[0].getModelProto()
    session = popart.TrainingSession(model, popart.DataFlow(1, []), LOSS, popart.SGD(), device)
    stepio = popart.PyStepIO({"x": normal(2, 3)}, {})
    with pytest.raises(popart.popart_runtime_error, match=r"prepare\(\) must be called before"):
        session.run(stepio)
    session.prepareDevice()
    with pytest.raises(popart.popart_runtime_error, match="Must call weightsFromHost"):
        session.run(stepio)


def test_weights_move_only_on_request(linear, start, normal):
    (builder, w), x = linear(), normal(2, 3)
    with pytest.raises(popart.popart_exception, match="constantWeights is set"):
        start(builder, [Y]).session.writeWeights(popart.PyWeightsIO({"w": -w}))
    running = start(builder, [Y], constantWeights=False)
    running.session.writeWeights(popart.PyWeightsIO({"w": -w}))
    np.testing.assert_allclose(running.run({"x": x})[Y], x @ w, atol=1e-6)
    running.session.weightsFromHost()
    np.testing.assert_allclose(running.run({"x": x})[Y], x @ -w, atol=1e-6)
    for wrong, message in [(w[:2], "has 6 elements"), (w.view(np.int32), "Type discrepancy")]:
        with pytest.raises(popart.popart_exception, match=message):
            running.session.writeWeights(popart.PyWeightsIO({"w": wrong}))


@pytest.mark.parametrize(
    ("settings", "groups"),
    [
        ((popart.CommGroup(popart.CommGroupType.Consecutive, 2),), [[0, 1], [2, 3]]),
        ((popart.CommGroup(popart.CommGroupType.Orthogonal, 2),), [[0, 2], [1, 3]]),
        ((popart.CommGroup(popart.CommGroupType.Ungrouped),), [[0], [1], [2], [3]]),
        ((2, 2), [[0, 2], [1, 3]]),
    ],
)
def test_each_replica_group_trains_its_own_weight(start, normal, settings, groups):
    first, data = normal(len(groups), 3), normal(4, 3)
    trained = np.stack(
        [w - 0.1 * data[members].sum(0) for w, members in zip(first, groups, strict=True)]
    )
    owners = [next(at for at, members in enumerate(groups) if r in members) for r in range(4)]
    modes = popart.VariableRetrievalMode
    for mode, expected in [(modes.OnePerGroup, trained), (modes.AllReplicas, trained[owners])]:
        builder = popart.Builder()
        w = builder.addInitializedInputTensor(first, popart.VariableSettings(*settings, mode))
        x = builder.addInputTensor("FLOAT", [3])
        assert builder.getTensorShape(w) == [3]
        running = start(builder, [], builder.aiOnnx.matmul([x, w]), replicatedGraphCount=4)
        running.run({x: data})
        np.testing.assert_allclose(running.weight(w, [len(expected)]), expected, atol=1e-6)


def test_a_broadcast_input_reaches_every_replica(start, normal):
    builder = popart.Builder()
    settings = popart.InputSettings(popart.ReplicatedStreamMode.Broadcast)
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [3]), settings)
    y, data = builder.aiGraphcore.replicatedallreduce([x]), normal(5, 3)
    result = start(builder, [y], batches=5, replicatedGraphCount=2).run({x: data})[y]
    np.testing.assert_array_equal(result, np.stack([2 * data] * 2, 1))


def test_a_seed_replays_the_stream_from_any_point(linear, start, normal):
    builder, _ = linear(dropout=True)
    first, second = (start(builder, ["Dropout:0"], LOSS, batches=8) for _ in range(2))
    x = {"x": normal(8, 2, 3) / 8}
    first.session.setRandomSeed(7)
    early = first.run(x)["Dropout:0"]
    seed, late = first.session.getRandomSeed(), first.run(x)["Dropout:0"]
    assert not np.array_equal(early, late)
    for value, expected in [(seed, late), (7, early)]:
        second.session.setRandomSeed(value)
        np.testing.assert_array_equal(second.run(x)["Dropout:0"], expected)


def test_the_random_state_reads_back(linear, start):
    session = start(linear(dropout=True)[0], [], LOSS, enableLoadAndOffloadRNGState=True).session
    words = [2**32 - 1 - n for n, _ in enumerate(session.getRNGState())]
    session.setRNGState(words)
    assert session.getRNGState() == words
    with pytest.raises(popart.popart_exception, match="received rngState of size"):
        session.setRNGState([*words, 0])


def test_synthetic_data_needs_no_arrays(linear, start):
    builder, w = linear()
    for mode in (popart.SyntheticDataMode.Zeros, popart.SyntheticDataMode.RandomNormal):
        running = start(builder, [Y], LOSS, syntheticDataMode=mode)
        assert not running.run()[Y].any()
        assert np.array_equal(running.weight("w"), w) == (mode == popart.SyntheticDataMode.Zeros)


def test_a_floating_point_check_stops_the_run_before_the_update(linear, start):
    builder, w = linear()
    running = start(builder, [], LOSS, enableFloatingPointChecks=True)
    with pytest.raises(popart.poplar_runtime_error, match="'MatMul:0' is not finite"):
        running.run({"x": np.float32([[3e38, 0, -3e38]] * 2)})
    np.testing.assert_array_equal(running.weight("w"), w)


def test_the_forward_only_program_trains_nothing(linear, start, normal):
    (builder, _), x = linear(), normal(3, 2, 3) / 4
    builder.virtualGraph(Y, 0)
    builder.virtualGraph(LOSS, 1)
    running = start(
        builder,
        [Y],
        LOSS,
        ipus=2,
        accumulationFactor=3,
        enablePipelining=True,
        virtualGraphMode=popart.VirtualGraphMode.Manual,
        createImplicitPipeliningFwdOnlyProgram=True,
    )
    anchors = running.run({"x": x})
    trained = running.weight("w")
    running.session.run("implicitPipeliningFwdOnly", popart.PyStepIO({"x": x}, anchors))
    np.testing.assert_allclose(anchors[Y], x @ trained, atol=1e-6)
    np.testing.assert_array_equal(running.weight("w"), trained)


def test_reports_describe_the_host(linear, start, normal):
    running = start(linear()[0], [Y], LOSS, instrumentWithHardwareCycleCounter=True)
    with pytest.raises(popart.popart_exception, match="Must call run"):
        running.session.getCycleCount()
    running.run({"x": normal(2, 3)})
    assert running.session.getCycleCount() > 0
    assert "replay" in running.session.getSummaryReport()
    assert running.session.getInfo("Gradient___w") == popart.TensorInfo("FLOAT", [3, 2])


def test_unsigned_anchors_are_summed_but_are_no_loss(start, backend):
    builder = popart.Builder()
    y = builder.aiOnnx.identity([builder.addInputTensor("UINT32", [1], "x")])
    assert (
        start(builder, {y: ART("Sum")}, batches=2).run({"x": np.uint32([2**31, 5])})[y] == 2**31 + 5
    )
    with pytest.raises(popart.popart_exception, match="has no gradient"):
        start(builder, [], y)
