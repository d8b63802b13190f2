import logging
import os
import pickle
import re
import subprocess
import sys

import pytest
import torch

import poptorch


def test_the_environment_sets_the_level_and_the_backends_destination(tmp_path):
    code = (
        "import logging, poptorch\n"
        "for log in map(logging.getLogger, ['abele.part', 'poptorch::python']):\n"
        "    log.debug('hidden'); log.info('shown %s', '100%')"
    )
    variables = {"POPTORCH_LOG_LEVEL": "INFO", "POPTORCH_LOG_DEST": str(tmp_path / "log")}
    run = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True
    )
    line = r"\[\d\d:\d\d:\d\d\.\d{3}\] \[poptorch:%s\] \[info\] shown 100%%\n"
    assert re.fullmatch(line % ":python", run.stderr)
    assert re.fullmatch(line % "cpp", (tmp_path / "log").read_text())


@pytest.mark.parametrize(("level", "lines"), [("TRACE", 5), (1, 4), ("WARN", 2), ("OFF", 0)])
def test_a_level_hides_the_lines_below_it(level, lines, capfd):
    poptorch.setLogLevel(level)
    for python_level in (5, 10, 20, 30, 40):
        logging.getLogger("abele").log(python_level, "text")
    poptorch.setLogLevel("WARN")
    assert len(capfd.readouterr().err.splitlines()) == lines


@pytest.mark.parametrize("level", [5, "LOUD"])
def test_an_unknown_level_is_refused(level):
    with pytest.raises(ValueError, match="log level"):
        poptorch.setLogLevel(level)


def test_an_error_survives_pickling():
    error = pickle.loads(pickle.dumps(poptorch.createPoptorchError("why")))
    assert (error.message, str(error)) == ("why", "'poptorch_py_error': why")


def test_a_channels_spans_appear_in_torchs_profiler():
    channel = poptorch.profiling.Channel("mine")
    layer = channel.instrument(torch.nn.ReLU(), "forward")
    with torch.profiler.profile() as profile, channel.tracepoint("outer"):
        assert layer(torch.tensor(-1.0)) == 0
    assert {"mine.outer", "mine.forward"} <= {event.name for event in profile.events()}
