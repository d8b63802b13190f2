import gc
import json
import os
import shutil
import subprocess
import time
from html.parser import HTMLParser
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

import abele
import popart
import poptorch
from abele.backends import auto
from abele.capture import trace
from abele.report import markup, memory, requested_folder

AWKWARD = "<b onclick='x'>&\"</script>"


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 16), nn.ReLU())
        self.add_module(AWKWARD, nn.Linear(16, 4))

    def forward(self, x):
        return poptorch.identity_loss(super().forward(x).square(), "mean")


def train(folder, calls=3, model=None):
    model = model or Model()
    options = poptorch.Options().deviceIterations(5).enableProfiling(folder)
    options.Training.gradientAccumulation(2)
    trainer = poptorch.trainingModel(model, options, poptorch.optim.AdamW(model.parameters()))
    for _ in range(calls):
        trainer(torch.ones(30, 8))
    return trainer


def profile_of(executor):
    return executor._executable.session.profiler.profile()


def slices(path, track):
    events = json.loads(path.read_text())["traceEvents"]
    names = {x["args"]["name"]: x["tid"] for x in events if x["name"] == "thread_name"}
    return [x for x in events if x["ph"] == "X" and x["tid"] == names[track]]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data)


def test_files(tmp_path, backend):
    train(tmp_path).destroy()
    page = Page((tmp_path / "training" / "profile.html").read_text())
    assert {AWKWARD, "update", backend, "Optimizer state"} <= set(page.texts)
    assert "b" not in page.tags
    assert page.tags.count("script") == 1
    assert page.attributes.isdisjoint({"src", "href", "onclick"})

    path = tmp_path / "training" / "trace.json"
    calls = [x for x in slices(path, "Calls") if x["name"] != backend]
    assert [(x["name"], x["args"]["iterations"]) for x in calls] == [
        (f"Call {number}", 5) for number in (1, 2, 3)
    ]
    stages = [x["name"] for x in slices(path, "Compilation")]
    assert stages == ["Capture", "Native code"][: 1 + (backend == "native")]
    assert AWKWARD in {x["name"] for x in slices(path, "Mean iteration: layers")}
    for before, after in pairwise(slices(path, "Mean iteration: kernels")):
        assert before["ts"] + before["dur"] == pytest.approx(after["ts"], abs=1e-4)


def test_counts_and_memory(tmp_path, backend):
    profile = profile_of(train(tmp_path))
    timed = profile.timed.iterations
    assert 0 < timed < 15
    assert {x.calls for x in profile.kernels} == {timed, 2 * timed}
    assert 0 < sum(x.seconds for x in profile.kernels) <= profile.timed.seconds
    sizes = {kind: sum(x.bytes for x in profile.memory if x.kind == kind) for kind in memory.KINDS}
    weights = 4 * sum(weight.numel() for weight in Model().parameters())
    assert sizes[memory.WEIGHTS] == sizes[memory.ACCUMULATORS] == weights
    assert 2 * weights <= sizes[memory.OPTIMIZER] < 2 * weights + 200
    assert sizes[memory.STREAMS] == 4 * (30 * 8 + 1)
    assert sizes[memory.ACTIVATIONS] >= 4 * 3 * 16


def test_time_goes_to_the_layer_that_took_it(tmp_path, backend):
    library = torch.library.Library("test_profiles", "FRAGMENT")
    name = library.define(f"slow_{backend}(Tensor x) -> Tensor")
    library.impl(name, lambda x: time.sleep(0.01) or x + 1, "CPU")

    class Slow(nn.Module):
        def forward(self, x):
            return poptorch.custom_op([x], name, "test.profiles", 1, [x])[0]

    options = poptorch.Options().enableProfiling(tmp_path)
    executor = poptorch.inferenceModel(nn.Sequential(nn.Tanh(), Slow()), options)
    executor(torch.ones(2))
    slow = [(x.name, x.scope, x.calls) for x in profile_of(executor).kernels if x.seconds >= 0.01]
    assert (name, "1", 1) in slow


def test_results_are_the_same_and_nothing_is_timed_unasked(tmp_path, backend, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()), torch.randn(3, 4)
    plain = poptorch.inferenceModel(model)
    expected = plain(x)
    assert plain._executable.session.chooser.executable().profile() == []
    assert list(tmp_path.iterdir()) == []
    assert torch.equal(
        poptorch.inferenceModel(model, poptorch.Options().enableProfiling())(x), expected
    )
    assert (tmp_path / "inference" / "profile.html").is_file()


def test_a_change_of_backend(tmp_path, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "auto")
    monkeypatch.setattr(auto, "WORTH_COMPILING", 1e9)
    monkeypatch.setattr(auto.native, "probably_cached", lambda program: False)
    trainer = train(tmp_path, calls=1)
    trainer._executable.session.chooser.code()
    trainer(torch.ones(30, 8))
    profile = profile_of(trainer)
    assert [x.name for x in profile.stints][4:6] == ["replay", "native"]
    assert (profile.backend, profile.timed.iterations <= 5) == ("native", True)


def test_a_dropped_executor_finishes_its_profile(tmp_path):
    executor = poptorch.inferenceModel(
        nn.Linear(2, 2), poptorch.Options().enableProfiling(tmp_path)
    )
    executor.compile(torch.ones(2))
    del executor
    gc.collect()
    assert "Not run" in Page((tmp_path / "inference" / "profile.html").read_text()).texts


def test_folders_that_cannot_be_written(tmp_path, caplog):
    (tmp_path / "file").touch()
    with pytest.raises(poptorch.Error, match="Cannot make the folder"):
        train(tmp_path / "file")
    trainer = train(tmp_path / "gone")
    shutil.rmtree(tmp_path / "gone")
    trainer.destroy()
    assert "Cannot write the profile" in caplog.text


def test_destinations(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert requested_folder("a", {"autoReport.directory": "x", "autoReport.all": "false"}) is None
    assert requested_folder("a", {"autoReport.all": "true"}) == tmp_path / "a"
    assert requested_folder("a", {}, ".") == tmp_path / "a-2"
    assert requested_folder("../b", {}, "x") == tmp_path / "x" / "_b"
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"autoReport.outputGraphProfile": true}\r\n')
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    assert requested_folder("a", {"autoReport.directory": "y"}) == tmp_path / "y" / "a-rank1"
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "3")
    assert requested_folder("a", {"autoReport.directory": "y"}) == tmp_path / "y" / "a-rank3"


def test_bad_engine_options(monkeypatch):
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", "autoReport.all=true")
    with pytest.raises(poptorch.Error, match="Set it to a JSON object"):
        poptorch.inferenceModel(nn.ReLU())(torch.ones(1))


def test_popart(tmp_path, monkeypatch):
    options = {"autoReport.all": "true", "autoReport.directory": str(tmp_path)}
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", json.dumps(options))
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2])
    flow = popart.DataFlow(1, [builder.aiOnnx.tanh([x])])
    device = popart.DeviceManager().createCpuDevice()
    session = popart.InferenceSession(builder.getModelProto(), flow, device)
    session.prepareDevice()
    session.run(popart.PyStepIO({x: np.ones(2, np.float32)}, session.initAnchorArrays()))
    kernels = slices(tmp_path / "inference" / "trace.json", "Mean iteration: kernels")
    assert "tanh" in [x["name"] for x in kernels]


def test_a_compiled_step(tmp_path, backend, monkeypatch):
    def trained(calls):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(8, 16), nn.ReLU())
        net.add_module(AWKWARD, nn.Linear(16, 4))
        optimizer = torch.optim.Adam(net.parameters())

        def step(x):
            optimizer.zero_grad()
            (loss := net(x).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        step.__qualname__ = "step"
        step, x = abele.compile(step, strict=True), torch.randn(3, 8)
        return torch.cat([torch.stack([step(x) for _ in range(calls)]), step.repeat(6, x)])

    monkeypatch.chdir(tmp_path)
    expected = trained(7)
    assert list(tmp_path.iterdir()) == []
    monkeypatch.setenv("ABELE_PROFILE", "profiles")
    assert torch.equal(trained(7), expected)
    gc.collect()
    page = Page((tmp_path / "profiles/step/profile.html").read_text())
    names = {f"net.{AWKWARD}", "net.0.weight", "exp_avg of net.0.bias", "argument 0"}
    assert names | {"update", backend, "Optimizer state", "Gradients"} <= set(page.texts)
    assert "b" not in page.tags
    calls = [x for path in tmp_path.glob("profiles/*/trace.json") for x in slices(path, "Calls")]
    assert sum(x["args"]["iterations"] for x in calls if x["name"] != backend) == 11
    stages = [x["name"] for x in slices(tmp_path / "profiles/step/trace.json", "Compilation")]
    assert stages == ["Capture", "Native code"][: 1 + (backend == "native")]
    path = tmp_path / "profiles/step/trace.json"
    timed = [x for x in slices(path, "Calls") if x["name"] == backend][1:]
    assert {x["args"]["calls"] for x in slices(path, "Mean iteration: kernels")} == {len(timed)}


def test_each_variant_and_backward_pass_has_a_profile(tmp_path, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "replay")
    monkeypatch.setenv("ABELE_PROFILE", str(tmp_path))
    net = abele.compile(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), strict=True)
    for rows in 1, 1, 1, 3, 3, 3, 5:
        net(torch.ones(rows, 2)).sum().backward()
    poptorch.inferenceModel(nn.Tanh())(torch.ones(1))
    folders = {"Sequential", "Sequential-2", "Sequential-backward", "Sequential-backward-2"}
    assert {x.parent.name for x in tmp_path.glob("*/profile.html")} == folders | {"inference"}
    layers = slices(tmp_path / "Sequential-backward/trace.json", "Mean iteration: layers")
    assert {"0", "1"} <= {x["name"] for x in layers}


def test_peak_memory_counts_a_view_with_its_base():
    graph = trace(lambda x: (x.exp().t().sin().cos() + x).sum(), torch.ones(10, 10))
    assert memory.peak_bytes(graph) == 2 * 400


def test_units():
    assert [markup.size(n).text for n in (0, 1023, 1024, 5 << 40)] == [
        *("0 B", "1023 B", "1.00 KiB", "5,120 GiB")
    ]
    assert [markup.duration(n).text for n in (2e-8, 0.0123, 150)] == ["0.02 µs", "12.3 ms", "150 s"]


CLICKS = """<script>
const box = document.querySelectorAll(".table")[2], seen = [];
const names = () => [...box.querySelectorAll("tr:not([hidden]) td:first-child")];
box.querySelector("input").value = "weights AND";
box.querySelector("input").dispatchEvent(new Event("input"));
for (const column of [3, 3]) {
  box.querySelectorAll("th button")[column].click();
  seen.push(names().map((cell) => cell.textContent));
}
document.documentElement.textContent = JSON.stringify(seen);
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_tables_sort_and_filter_in_a_browser(tmp_path):
    train(tmp_path).destroy()
    page = tmp_path / "training" / "profile.html"
    page.write_text(page.read_text() + CLICKS)
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --dump-dom"
    flags += " --disable-component-update --disable-sync" + " --no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'user'}", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    by_size = ["0.weight", f"{AWKWARD}.weight", "0.bias", f"{AWKWARD}.bias"]
    assert json.loads("".join(Page(shown).texts)) == [by_size, by_size[::-1]]
