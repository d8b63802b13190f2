"""The description of what Python and native code share."""

import pytest

from abele.backends import native
from abele.backends.native import compilation
from abele.ir import interface
from abele.ir.program import Phase, Program


def test_a_field_that_does_not_exist_cannot_be_set():
    with pytest.raises(AttributeError):
        interface.Program(phases_count=1)


def test_code_that_was_built_for_another_interface_is_not_reused(monkeypatch):
    source = native.generate(Program((), (), (Phase(()),)))
    before = native.program_key(source)
    monkeypatch.setattr(compilation, "_headers", compilation._headers.__wrapped__)
    assert native.program_key(source) == before
    monkeypatch.setattr(interface, "SYNC_BYTES", 4096)
    assert native.program_key(source) != before
