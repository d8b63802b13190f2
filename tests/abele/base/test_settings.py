"""The environment, as people and containers leave it."""

import pwd

import pytest

from abele.backends.native import toolchain
from abele.base import settings, system


@pytest.mark.parametrize(
    "text, flags",
    [
        ("{}", []),
        ("'{}' -O1", ["-O1"]),
        ('"{}" g++ "-march=x86-64" -DA="b c"', ["-march=x86-64", "-DA=b c"]),
    ],
)
def test_the_options_in_cxx_are_those_that_the_compiler_gets(monkeypatch, tmp_path, text, flags):
    (program := tmp_path / "a -b c").touch(0o755)
    monkeypatch.setenv("CXX", text.format(program))
    command = toolchain.compiler()
    assert command[0] == str(program)
    assert toolchain.chosen_flags() == command[len(command) - len(flags) :] == flags
    assert "-march=x86-64" not in flags or not toolchain.target_flags()


def test_a_user_with_no_home_has_a_private_cache(monkeypatch, tmp_path):
    for name in ("HOME", "XDG_CACHE_HOME", "ABELE_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setattr(system, "users_folder", tmp_path.joinpath)
    assert settings.cache_dir() == tmp_path / "abele-cache"
