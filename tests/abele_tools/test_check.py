import json
import re
import sys
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

import poptorch
from abele_tools.check import Verdict, api, check
from abele_tools.cli import main

ROOT = Path(__file__).parents[2]
MARKS = {
    "works": Verdict.WORKS,
    "idle": Verdict.NO_EFFECT,
    "unsure": Verdict.UNSURE,
    "port": Verdict.PORT,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))
    return Path(name)


def verdicts(path, ops=()):
    """The most serious verdict on each line."""
    findings = sorted(check([Path(path)], ops)[0], key=lambda f: list(Verdict).index(f.verdict))
    return {(str(each.place.file), each.place.line): each.verdict for each in findings}


def assert_as_marked(text, ops=()):
    """Each line with a comment gets that verdict, and no other gets worse than `works`."""
    lines = write("program.py", text).read_text().splitlines()
    found = verdicts("program.py", ops)
    for number, line in enumerate(lines, 1):
        verdict, mark = found.get(("program.py", number)), line.partition("  # ")[2]
        assert verdict is MARKS[mark] if mark else verdict in (None, Verdict.WORKS), line


def test_the_names_of_poptorch_geometric_are_checked():
    assert_as_marked("""
        import poptorch_geometric as geometric  # works
        from poptorch_geometric.cluster_loader import FixedSizeClusterLoader  # works
        from poptorch_geometric.dataloader import create_fixed_batch_dataloader  # port
        import poptorch_geometric.pad  # port
        sizes = geometric.FixedSizeOptions(num_nodes=8)  # works
        sizes.to_hetero(["a"], [])  # works
        sizes.to_homo()  # port
        geometric.FixedSizeOptions(nodes=8)  # port
        geometric.OverSizeStrategy.Trim  # port
        loader = geometric.FixedSizeDataLoader([], drop_last=True)  # works
        loader.collate_fn([])
    """)


def test_poptorch_geometric_is_not_judged_without_pyg(monkeypatch):
    monkeypatch.delitem(sys.modules, "poptorch_geometric", raising=False)
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    write("program.py", "import poptorch_geometric\npoptorch_geometric.nothing()")
    [finding], _ = check([Path("program.py")])
    assert finding.verdict is Verdict.UNSURE
    assert "needs torch_geometric" in finding.text


def test_names_are_followed_through_imports_and_variables():
    assert_as_marked("""
        import poptorch as pt, popdist.poptorch  # works
        from poptorch.optim import AdamW as Adam  # works
        from poptorch import nothing  # port
        from popart import *
        import popxl.ops  # port
        from popart._internal import ir  # port
        import popdist.tensorflow  # port
        import horovod.torch as hvd  # works
        import horovod.tensorflow  # port
        import libpvti  # port
        try:
            import gcipuinfo  # unsure
        except ImportError:
            gcipuinfo = None
        hvd.allreduce(x, op=hvd.Sum)  # works
        hvd.DistributedOptimizer(x)  # port
        pt.OutputMode.All  # works
        pt.OutputMode.Some  # port
        pt.trainingModel(model, optimiser=x)  # port
        if hasattr(pt, "later"):
            pt.later()  # unsure
        options = pt.Options().deviceIterations(2)  # works
        options.Training.gradientAccumulation(options.random_seed)  # works
        options.Training.accumulate(2)  # port
        (options
            .randomSeed(0)  # works
            .enableStableNorm(True))  # idle
        popdist.poptorch.Options().logDir(".")  # idle
        options._Popart.set("outlineThreshold", 1)  # idle
        options._Popart.set("enableStochasticRounding", True)  # works
        options._Popart.set(key, True)  # unsure
        session_options = SessionOptions()  # works
        session_options.enableOutlining = False  # idle
        session_options.accumulationFactor = 2  # works
        session_options.enableMagic = True  # port

        def configure(options, pt):
            options.Precision.setPartialsType(half)  # idle
            options.enableOutlining = False  # idle
            options.anything(), pt.anything()
        """)


def test_code_in_forward_that_needs_values():
    assert_as_marked("""
        import torch, poptorch
        class Model(torch.nn.Module):
            def forward(self, x, scale=1, labels=None):
                h = self.layer(x)
                n = int(x.shape[0]) + x.size(1) + self.table.item() + int(scale)
                steps = torch.arange(scale).tolist()
                y = h.sum().item()  # port
                if h.max() > 0:  # port
                    pass
                if labels is not None and scale > 1 and len(x) > 2 and x.dim() == 2:
                    print(h.tolist())  # unsure
                if not poptorch.isRunningOnIpu():
                    print(h.tolist())
                keep = torch.abs(h) > 1
                h[keep] = 0
                h = torch.where(keep, h, 0)[:, 0]
                a = h[keep]  # port
                b = x[x > 0]  # port
                c = torch.nonzero(h)  # port
                assert torch.isfinite(h).all()  # port
                return float(h.mean())  # port

            def report(self, loss):
                return loss.item()
        """)


def test_custom_ops_and_their_libraries():
    write("ops/cube.cpp", "// Cube\n#include <popart/op.hpp>\n")
    ops = write(
        "ops.py", "from abele.custom_ops import register\nregister('org.unported', 'Cube')(f)"
    )
    program = """
        import ctypes, os, poptorch, torch
        from examples_utils import load_lib
        DOMAIN = "org.unported"
        path = os.path.join(here, "build/custom_ops.so")
        ctypes.cdll.LoadLibrary(path)  # port
        load_lib(here + "/ops/cube.cpp")  # port
        ctypes.CDLL("libc.so.6")
        poptorch.custom_op([x], "Cube", DOMAIN, 1, [x])  # port
        builder.customOp(opName="Cube", opVersion=1, domain="org.unported")  # port
        poptorch.custom_op([x], "ReplicatedAllGather", "ai.graphcore", 1, [x])  # works
        poptorch.custom_op([x], name, DOMAIN, 1, [x])  # unsure
        torch.library.custom_op("org_unported::Sinc", f, mutates_args=())
        poptorch.custom_op([x], "Sinc", DOMAIN, 1, [x])  # works
        """
    assert_as_marked(program)
    assert_as_marked(program.replace("# port", "# works"), [ops])
    assert verdicts("ops") == {("ops/cube.cpp", 2): Verdict.PORT}
    assert verdicts("ops", [ops]) == {("ops/cube.cpp", 2): Verdict.NO_EFFECT}


def test_an_ops_attributes_are_checked():
    assert_as_marked("""
        import poptorch
        from abele import custom_ops
        @custom_ops.register("org.own", "Scale")
        def scale(x, by, *, shift=0.0): ...
        poptorch.custom_op([x], "Scale", "org.own", 1, [x], {"by": 2, "shift": 1})  # works
        poptorch.custom_op([x], "Scale", "org.own", 1, [x], dict(by=2, size=1))  # port
        poptorch.custom_op([x], "Scale", "org.own", 1, [x])  # port
        poptorch.custom_op([x], "Scale", "org.own", 1, [x], computed())  # works
        builder.customOp("Scale", 1, "org.own", [x], {"by": 2, "__ipu_number": 1})  # works
        given = {"op": "sum", "mode": 1}
        poptorch.custom_op([x], "ReplicatedAllReduceTP", "ai.graphcore", 1, [x], given)  # port
        poptorch.custom_op([x, x], "CopyTensor", "ai.graphcore", 1, [x])  # port
        """)


def test_a_library_whose_ops_are_ported_needs_nothing():
    write("remap.cpp", "#include <popart/op.hpp>\n")
    assert_as_marked("""
        import ctypes, poptorch
        ctypes.CDLL("./remap.so")  # works
        ctypes.CDLL(f"{root}/build/remap_ops.so")  # unsure
        poptorch.custom_op([x], "RemapCE", "ai.graphcore", 1, [x], {"grain_size": 8})  # works
        """)
    assert verdicts(".")["remap.cpp", 1] is Verdict.NO_EFFECT


def test_an_executors_attributes_are_checked():
    assert_as_marked("""
        import poptorch
        class Model:
            def predict(self):
                self.head = 1
        model = poptorch.inferenceModel(Model())
        model.per_replica_params["w"] = 1  # works
        model.copyWeightsToHost(wait=True)  # port
        model.eval(), model.training, model.predict(), model.head
        model.copyWeightsToHst()  # unsure
        """)


def test_every_way_to_tensorflow_on_an_ipu_needs_a_port():
    assert_as_marked("""
        import tensorflow as tf
        from tensorflow.python import ipu  # port
        from tensorflow.compiler.plugin.poplar.ops import gen_ipu_ops  # port
        tf.python.ipu.config.IPUConfig()  # port
        tf.keras.ipu.PipelineStage(0)  # port
        tf.keras.Model()
        """)


def test_a_script_brings_its_own_modules_and_nothing_is_run():
    write("app/train.py", "import pva\nfrom nets import big\nopen('ran', 'w')")
    write("app/pva.py", "open('ran', 'w')")
    write("app/nets/big.py", "from ..nets.small import x")
    write("app/nets/small.py", "import popxl")
    write("app/unused.py", "import popxl")
    write("app/env/pyvenv.cfg", "")
    write("app/env/other.py", "import popxl")
    assert verdicts("app/train.py") == {("app/nets/small.py", 1): Verdict.PORT}
    assert set(verdicts("app")) == {("app/nets/small.py", 1), ("app/unused.py", 1)}
    assert not list(Path().rglob("ran"))


@pytest.mark.parametrize(
    "data",
    [
        "# é\n\nimport popxl\n".encode(),
        "# é\r\n\r\nimport popxl\r\n".encode("utf-8-sig"),
        "# coding: latin-1\nx = 'é'\nimport popxl".encode("latin-1"),
        b"\n\nprint 'old'\n",
    ],
)
def test_encodings_and_syntax_errors(data):
    Path("a fïle.py").write_bytes(data)
    assert verdicts(".") == {("a fïle.py", 3): Verdict.PORT}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.py", b"x = 1\0"),
        ("a.py", b"x = '\xff'"),
        ("a.py", b"x = " + b"(" * 999),
        ("a.ipynb", b"{"),
        ("a.ipynb", b"[1]"),
    ],
)
def test_a_file_that_cannot_be_read_is_reported(name, data):
    Path(name).write_bytes(data)
    assert verdicts(".") == {(name, 1): Verdict.PORT}


def test_the_command_on_a_notebook():
    cells = [
        ("markdown", "import popxl"),
        ("code", "%pip install \\\n  x\nimport poptorch\nif True:\n    !ls"),
        ("code", "%%bash\nimport popxl"),
        ("code", ["\n", "poptorch.Options().logDir('.')"]),
    ]
    notebook = {"cells": [{"cell_type": kind, "source": source} for kind, source in cells]}
    write("n.ipynb", json.dumps(notebook))
    done = CliRunner().invoke(main, ["check", "n.ipynb"])
    assert done.exit_code == 0
    assert "n.ipynb:cell 2:3: works: import poptorch\n" in done.output
    assert "n.ipynb:cell 4:2: no effect: poptorch.Options.logDir\n" in done.output
    write("old.py", "import popxl")
    done = CliRunner().invoke(main, ["check", "-q", "."])
    assert done.exit_code == 1
    assert done.output.startswith("old.py:1: needs a port: popxl")
    assert done.output.endswith(
        "Read 2 files. Works: 2, no effect: 1, unsure: 0, needs a port: 1.\n"
    )
    Path("empty").mkdir()
    assert CliRunner().invoke(main, ["check", "empty"]).exit_code == 2


def documented(page, heading, column):
    section = (ROOT / "docs" / page).read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    cells = [line.split("|")[column] for line in section.splitlines() if line.startswith("|")]
    return {name.rpartition(".")[2] for name in re.findall(r"`([\w.]+)", " ".join(cells))}


def test_it_agrees_with_the_manual_on_what_has_no_effect():
    idle = set(api.idle_members("poptorch"))
    for kind in (poptorch.SerialPhasedExecution, poptorch.ParallelPhasedExecution):
        members = {name: api.member(api.Thing("", kind), name) for name in dir(kind)}
        idle |= {name for name, member in members.items() if member and member.is_idle}
    partly = {"set", "useOfflineIpuTarget", "TensorLocations", "TensorLocationSettings"}
    assert documented("options.md", "Options that have no effect", 2) - partly <= idle
    assert not documented("options.md", "Options that have an effect", 1) & idle
    assert not documented("popart.md", "Options", 1) & api.idle_members("popart")


def test_it_knows_which_popart_keys_poptorch_reads():
    source = "".join(path.read_text() for path in (ROOT / "src/poptorch").rglob("*.py"))
    read = re.findall(r'(?:opart\.options|stored)(?:\.get\(|\[)\s*"([\w.]+)"', source)
    assert set(read) == api.POPART_KEYS_IN_USE
