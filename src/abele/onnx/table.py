"""The manual's page of supported ops. `python -m abele.onnx.table` prints it."""

from collections import defaultdict
from textwrap import fill

from onnx import defs

from abele.onnx import functions
from abele.onnx.registry import GRAPHCORE, ONNX, Op, find_op, registered_ops

_INTRODUCTION = """\
# ONNX ops

The ops that a model may use. A model with others gets one error that lists them all, before
anything compiles. `python -m abele.onnx.table > docs/onnx-ops.md` regenerates this page.

## Rules for every op

- **Compiled shapes are static.** The inputs under "Static inputs" should come from constants,
  shapes or initializers, and an initializer that feeds one stays constant. If one comes from the
  model's input data, the op [runs uncompiled](#shapes-that-depend-on-data).
- **Gradients** flow through every float input, except Clip's bounds, Pad's value, the class weights
  of a loss, running statistics and RoiAlign's regions.
- **Element types** are bool, integers of 8 to 64 bits, float16, bfloat16, float, double and the
  E4M3 and E5M2 float8 types. Strings and types narrower than a byte are refused. A `UINT64` of 2^63
  or more is an error in arithmetic.
- **Random ops** follow the session's seed. Their `seed` attributes have no effect.
- **Loop** needs a constant trip count to pass gradients. If it has one and its condition stops it
  early, the remaining rows of its scan outputs are zero. A loop whose shapes depend on the
  iteration is unrolled.
- **If** may have a branch that cannot run on the session's shapes. Taking it is an error of that
  run.
- **Sequences and optionals** work inside a model, but not as its inputs or results.
- A model's own functions run like any other node. A node of another domain runs the
  [custom op](custom-ops.md) of that domain and name.

`python benchmarks/onnx_models.py` checks that a ResNet-18 and all-MiniLM-L6-v2 give ONNX Runtime's
outputs within 1e-4, and that training lowers a loss for each. ONNX's own node tests run in
`tests/abele/onnx/test_node_cases.py`, which lists those that fail, with reasons.

## Shapes that depend on data

These nodes run uncompiled, op by op on the CPU: one whose static input comes from data, such as the
`NonZero` that `y[y < 0] = 0` is exported as; an `If` whose branches give different shapes; and a
`Loop` whose trip count comes from data, if it has scan outputs or is unrolled. So do the nodes
after them, up to each tensor whose shape is fixed again. The rest of the model is compiled.

- A shape is fixed if ONNX's shape inference finds it, or if the model declares it, in numbers or in
  the names of its inputs' dimensions. Data that contradicts a declaration is an error of that run.
- An anchor or a loss must have a fixed shape.
- Gradients pass through: the backward pass runs these nodes again. So they may not draw random
  numbers, print, update an initializer or join replicas.

## Opset 11 and below

These opsets are PopART's, and keep its behaviour. Later ones follow the standard.

| | Opset 11 and below | Opset 12 and later |
|---|---|---|
| 64-bit integer results | 32 bits; a value that does not fit is an error | 64 bits |
| Round | Halves go away from zero | Halves go to the even neighbour |
| Reduce ops with `axes=[]` | Reduce nothing | Reduce everything |
| ConvTranspose with `output_shape` | The end loses the odd element | The start does |
| Nearest Resize at opset 10 | Rounds down, as PyTorch; ONNX Runtime rounds up to shrink | - |
| Scan with an untyped body | Slices keep the scanned axis | Slices drop it |
| Dropout | Active in a training session | Active if `training_mode` is true |
"""


def page() -> str:
    """The page, as Markdown."""
    newest = defs.onnx_opset_version()
    written: defaultdict[tuple[str, str], list[Op]] = defaultdict(list)
    for op in registered_ops():
        written[op.domain, op.name].append(op)
    schemas = sorted((s for s in defs.get_all_schemas() if not s.domain), key=lambda s: s.name)
    others = [schema for schema in schemas if not find_op(ONNX, schema.name, newest)]
    composed = [schema.name for schema in others if functions.has_body(schema, newest)]
    missing = [schema.name for schema in others if schema.name not in composed]
    rows = [_row(ops) for (domain, _), ops in written.items() if domain == ONNX]
    sections = [
        _INTRODUCTION,
        f"## ai.onnx, up to opset {newest}\n",
        "\n".join(["| Op | From opset | Static inputs |", "|---|---|---|", *rows, ""]),
        _paragraph("These run as the standard's own functions of other ops", composed),
        _paragraph("These are not supported", missing),
        "## ai.graphcore\n",
        _paragraph("The domain's ops are", [name for at, name in written if at == GRAPHCORE]),
    ]
    return "\n".join(sections)


def _row(versions: list[Op]) -> str:
    latest = versions[-1]
    history = defs.get_all_schemas_with_history()
    schemas = [schema for schema in history if (schema.domain, schema.name) == ("", latest.name)]
    first = min((schema.since_version for schema in schemas), default=1)
    inputs = max(schemas, key=lambda schema: schema.since_version).inputs if schemas else []
    static = [f"`{each.name}`" for at, each in enumerate(inputs) if at in latest.static_inputs]
    return f"| {latest.name} | {max(first, versions[0].since)} | {', '.join(static)} |"


def _paragraph(opening: str, names: list[str]) -> str:
    return fill(f"{opening}: {', '.join(names)}.", 100) + "\n"


if __name__ == "__main__":
    print(page(), end="")
