"""Zig's Clang serves where there is no other compiler, and builds for Windows and macOS."""

import re
import shlex
import struct
from pathlib import Path

import pytest
import torch
from native_models import trained, trainer_for
from native_support import plan

from abele.backends import native
from abele.backends.native import toolchain, zig
from abele.backends.native.kernels import library
from abele.errors import CompilerError
from abele.jit import twister

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not zig.installed(), reason="The ziglang package is not installed."),
]

WINDOWS, MACOS = "x86_64-windows-gnu", "aarch64-macos"
# The oldest x86 leaves the most to the C library.
PROCESSORS = {WINDOWS: "x86_64", MACOS: "apple_m1"}

UNARY = """sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp exp2 expm1 log log2 log10
    log1p erf erfc lgamma sqrt floor ceil trunc round sigmoid"""
BINARY = "pow fmod remainder atan2 hypot floor_divide ldexp"


def every_function(x, y):
    results = [getattr(torch, name)(x) for name in UNARY.split()]
    results += [getattr(torch, name)(x, y) for name in BINARY.split()]
    return [*results, 2**x, 10**x, x.sin() * x.cos(), x.half(), x.bfloat16(), x.long() // y.long()]


@pytest.fixture(params=PROCESSORS)
def target(request, monkeypatch):
    flags = ["-target", request.param, f"-mcpu={PROCESSORS[request.param]}"]
    monkeypatch.setenv("CXX", shlex.join([*zig.installed(), *flags]))
    return request.param


def assert_is_a_library_for(target, path, export):
    data = path.read_bytes()
    if target == WINDOWS:
        (header,) = struct.unpack_from("<I", data, 0x3C)
        assert data[header : header + 6] == b"PE\0\0\x64\x86"
    else:
        assert struct.unpack_from("<IIII", data) == (0xFEEDFACF, 0x0100000C, 0, 6)
        assert b"/usr/lib/libSystem.B.dylib" in data and b"libc++" not in data
    assert export in data


def test_a_training_step_links_with_the_whole_kernel_library(target, monkeypatch):
    _, trainer, batch = trainer_for("transformer")
    trainer.compile(*batch)
    source = native.generate(trainer._executable.session.step.program)
    trainer.destroy()
    source.library_calls |= set(library._SOURCES)
    link = toolchain.link

    def link_if_nothing_runs_at_loading(arguments, *others):
        # Without the C library's start, Windows would skip the constructors of global objects.
        objects = [path for path in arguments if isinstance(path, Path) and path.suffix == ".o"]
        assert objects
        assert [path.name for path in objects if b"_GLOBAL__sub_I" in path.read_bytes()] == []
        link(arguments, *others)

    monkeypatch.setattr(toolchain, "link", link_if_nothing_runs_at_loading)
    assert_is_a_library_for(target, native.build(source), b"iterations")
    assert_is_a_library_for(
        target, native.build_file(Path(twister.__file__).with_suffix(".cpp")), b"bernoulli"
    )


def test_every_mathematical_function_links(target):
    # The compiler calls other functions for a scalar than for a vector.
    cases = [
        (every_function, [torch.ones(shape, dtype=dtype), torch.ones(shape, dtype=dtype)])
        for shape in ((), (33,))
        for dtype in (torch.float32, torch.float64)
    ]
    assert_is_a_library_for(target, native.build(native.generate(plan(cases)[0])), b"digest")


def test_a_function_that_the_system_lacks_does_not_link(target, tmp_path):
    """So the tests above show that the system has every function that the code calls."""
    (file := tmp_path / "file.cpp").write_text(
        '#include "runtime.h"\nextern "C" int sched_getcpu();\n'
        "ABELE_EXPORT int core() { return sched_getcpu(); }"
    )
    with pytest.raises(CompilerError, match=r"undefined symbol: _?sched_getcpu"):
        native.build_file(file)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("kernel32", "kernel32"), ("ntdll", "ntdllcrt"), ("ucrtbase", "ucrtbase-common")],
)
def test_windows_has_the_functions_that_are_imported_from_it(ours, theirs):
    """By MinGW's lists of what each of the system's libraries exports."""
    lists = Path(zig.installed()[0]).parent / "lib/libc/mingw/lib-common"
    # A name before == is MinGW's own, or ours.
    known, wanted = (
        set(re.findall(r"\w+", re.sub(r"\w+ *==", "", text)))
        for text in (
            (lists / f"{theirs}.def.in").read_text(),
            (zig._WINDOWS / f"{ours}.def").read_text().partition("EXPORTS")[2],
        )
    )
    assert wanted and wanted - known == set()


def test_with_no_compiler_on_the_path_the_extra_gives_native_code(monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert zig.parts(toolchain.compiler())
    model, trainer, batch = trainer_for("mlp")
    replayed = trainer(*batch), model.state_dict()
    trainer.destroy()
    monkeypatch.setenv("ABELE_BACKEND", "native")
    torch.testing.assert_close(trained("mlp"), replayed, rtol=1e-4, atol=1e-4)
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]
