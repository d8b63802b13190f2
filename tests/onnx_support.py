"""Small ONNX models for tests, and ways to run them."""

import numpy as np
import onnx
import torch
from onnx import helper, parser

from abele.onnx import Interpreter, Mode, TensorType, from_numpy, write_tensor
from abele.runtime.session import Session
from abele.step import Forward, Input, Layout, Model, Output, capture_step

INFERENCE, TRAINING = Mode(), Mode(training=True)


def parse(text, opset=18, domains=()):
    """A model from ONNX's text syntax."""
    others = "".join(f', "{domain}": 1' for domain in ("ai.graphcore", *domains))
    return parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{others}]>\n{text}')


def one_node(op, inputs, *, opset=18, domain="", outputs=1, constants=(), **attributes):
    """A model of one node, and its feed. Inputs at the positions `constants` are initializers."""
    arrays = {f"x{at}": np.asarray(x) for at, x in enumerate(inputs) if x is not None}
    fixed = [write_tensor(f"x{at}", arrays.pop(f"x{at}")) for at in constants]
    feed = {name: from_numpy(array) for name, array in arrays.items()}
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    results = [f"y{at}" for at in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes)],
        "one_node",
        [helper.make_value_info(name, TensorType.of(x).to_proto()) for name, x in feed.items()],
        [onnx.ValueInfoProto(name=name) for name in results],
        fixed,
    )
    opsets = [helper.make_opsetid("", opset), *([helper.make_opsetid(domain, 1)] if domain else [])]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def run_eagerly(model, feed, mode=INFERENCE):
    interpreter = Interpreter(model)
    values = interpreter.run(feed, interpreter.outputs, mode)
    return [values[name] for name in interpreter.outputs]


def run_captured(model, feed, mode=INFERENCE):
    """The outputs as the engine computes them."""
    stacks = {name: x.unsqueeze(0) for name, x in feed.items()}
    return [stack[0] for stack in run_replicated(model, stacks, 1, mode)]


def run_replicated(model, feed, replicas, mode=INFERENCE):
    """The same, where each input and output has a leading dimension of replicas."""
    interpreter = Interpreter(model)

    def outputs(*inputs):
        values = interpreter.run(dict(zip(feed, inputs, strict=True)), interpreter.outputs, mode)
        return [values[name] for name in interpreter.outputs]

    return _run_step(outputs, list(feed.values()), replicas)


def compute(function, *inputs):
    """`function(*inputs)`, captured and run by the engine."""
    return [stack[0] for stack in _run_step(function, [x.unsqueeze(0) for x in inputs], 1)]


def _run_step(function, stacks, replicas):
    def forward(_, inputs):
        with torch.enable_grad():
            pairs = zip(inputs, stacks, strict=True)
            results = function(*(x.requires_grad_(like.requires_grad) for x, like in pairs))
        return Forward([Output(result) for result in results])

    model = Model(forward, {}, [Input(tuple(x.shape[1:]), x.dtype) for x in stacks])
    session = Session(capture_step(model, Layout(replicas=replicas)), progress=False)
    return [stack[0] for stack in session.run([x.detach().contiguous() for x in stacks])]


def run_in_onnx_runtime(model, feed):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return list(map(torch.from_numpy, session.run(None, {k: x.numpy() for k, x in feed.items()})))
