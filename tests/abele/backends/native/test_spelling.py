"""The C++ means the same on every system, and only include/target/ asks which one it is on."""

import ast
import re
from pathlib import Path

import pytest

import abele

ROOT = Path(abele.__file__).parent
WRITTEN = sorted(path for ending in ("h", "cpp") for path in ROOT.rglob(f"*.{ending}"))
GENERATORS = sorted([*(ROOT / "backends/native").rglob("*.py"), ROOT / "ir/interface.py"])
# All have 32 bits on Windows. A suffix that starts a text follows a number in an f-string.
NARROW = re.compile(
    r"\blong\b|(?:\b\d[\dxa-f']*|^)(?:u?l|lu)\b|\b__builtin_(?:clz|ctz|popcount)l\b", re.I
)


def code_in(path):
    return re.sub(r"//.*", "", path.read_text())


def texts_in(path):
    """The strings of a module, without its documentation and its errors."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    prose = {node.value for node in nodes if isinstance(node, ast.Expr)}
    prose |= {part for node in nodes if isinstance(node, ast.Raise) for part in ast.walk(node)}
    constants = (node for node in nodes if isinstance(node, ast.Constant) and node not in prose)
    return [node.value for node in constants if isinstance(node.value, str)]


@pytest.mark.parametrize("text", ["unsigned long x", "1L << 40", "x / 8ul", "0xffUL", "ul"])
def test_the_pattern_finds_narrow_types(text):
    assert NARROW.search(text)


def test_no_written_code_uses_long():
    assert len(WRITTEN) > 30
    assert [path.name for path in WRITTEN if NARROW.search(code_in(path))] == []


def test_no_generated_code_uses_long():
    texts = [text for path in GENERATORS for text in texts_in(path)]
    assert "i64" in texts
    assert [text for text in texts if NARROW.search(text)] == []


def test_only_the_target_headers_have_conditions():
    # The header for users' operators stands alone.
    ours = [path for path in WRITTEN if not {"target", "custom_ops"} & set(path.parts[-4:])]
    assert [path.name for path in ours if re.search(r"#\s*if", code_in(path))] == []
