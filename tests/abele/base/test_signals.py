import faulthandler
import signal
import sys

import pytest
import torch
from small_models import Lambda, WithLoss

import poptorch
from abele.base.signals import signals_deferred


def test_a_handler_that_c_code_put_in_front_stays(tmp_path):
    heard = []
    before = signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
    with open(tmp_path / "log", "w") as log:
        faulthandler.register(signal.SIGUSR1, log, all_threads=False, chain=True)
        try:
            with signals_deferred():
                signal.raise_signal(signal.SIGUSR1)
                assert not heard
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, before)
    assert len(heard) == (tmp_path / "log").read_text().count("most recent call first") == 2


def test_ctrl_c_stops_the_users_own_code_in_a_capture_at_once():
    def forward(x):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("forward went on")

    with pytest.raises(KeyboardInterrupt):
        poptorch.inferenceModel(Lambda(forward))(torch.ones(1))


def test_ctrl_c_as_a_capture_enters_or_leaves_any_context_leaves_torch_as_it_was():
    places, x = set(), torch.ones(2)

    def interrupt_somewhere_new(frame, event, _):
        name, caller = frame.f_code.co_name, frame.f_back
        if name in ("__enter__", "__exit__") and event in ("call", "return"):
            place = name, event, caller.f_code, caller.f_lineno
            handler = signal.getsignal(signal.SIGINT)
            if place not in places and handler is not signal.default_int_handler:
                places.add(place)
                sys.setprofile(None)
                handler(signal.SIGINT, frame)

    while True:
        model = WithLoss(torch.nn.Linear(2, 2))
        trainer = poptorch.trainingModel(model)
        sys.setprofile(interrupt_somewhere_new)
        try:
            trainer.compile(x)
            break
        except KeyboardInterrupt:
            assert type(torch.ones(1)) is torch.Tensor and model(x)[1].isfinite()
            assert torch.is_grad_enabled() and not torch.compiler.is_compiling()
        finally:
            sys.setprofile(None)
    assert len(places) > 40
