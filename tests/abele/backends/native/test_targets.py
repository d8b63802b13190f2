"""GCC and Clang for each instruction set: the results, and the instructions of the inner loops."""

import math
import re
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from native_models import MODELS, trained
from native_support import run
from native_targets import ARM, HOST, X86, building_for, parameters

from abele.backends.native import fusion, toolchain
from abele.backends.native.kernels import library
from abele.jit import twister


@pytest.fixture
def shared(monkeypatch):
    """Three threads share even small work."""
    monkeypatch.setenv("ABELE_BACKEND", "native")
    monkeypatch.setattr(fusion, "_SHARED_LOOP", 2000)
    monkeypatch.setattr(fusion, "_SHARED_CALL", 2000)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


on_the_host = cache(trained)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("target", parameters(*ARM))
def test_training_gives_the_hosts_results(shared, target, name):
    with building_for(target):
        results = trained(name)
    tolerance = 4e-3 if name == "float16" else 2e-5
    torch.testing.assert_close(results, on_the_host(name), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("target", parameters(*ARM))
def test_training_in_float64_and_int64_gives_the_hosts_results(shared, target):
    def step(table, weight, seen, tokens, labels):
        scores = F.linear(F.embedding(tokens, table).tanh().flatten(1), weight)
        slopes = torch.autograd.grad(F.cross_entropy(scores, labels), [table, weight])
        return table - slopes[0], weight - slopes[1], seen * 3 + scores.argmax(1), tokens, labels

    weights = [torch.randn(size, dtype=torch.float64) for size in ((30, 7), (19, 63))]
    integers = torch.randint(1 << 60, (13,)), torch.randint(30, (13, 9)), torch.randint(19, (13,))
    cases = [(step, [*(x.requires_grad_() for x in weights), *integers])]
    with building_for(target):
        ((results, left),) = run(cases, updates=True)
    torch.testing.assert_close(results[:2], run(cases, updates=True)[0][0][:2], rtol=0, atol=1e-13)
    assert torch.equal(results[2], step(*cases[0][1])[2]) and not left


@pytest.mark.parametrize("target", parameters(HOST, *X86, *ARM))
def test_conversions_are_exact(target):
    halves = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16)
    ordered = halves[halves.isfinite()].float().unique()
    ties = (ordered[1:] + ordered[:-1]) / 2
    near = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])
    floats = torch.cat([near, torch.tensor([65519.9, 65520, -1e9, math.inf, math.nan])])
    # Processors differ in what they make of a number that no integer holds, as PyTorch does.
    wild = torch.tensor([-2.7, math.nan, 1e30, 100.9, -math.inf, -100.9, 3e9] * 5)
    signed = torch.arange(-128, 127, dtype=torch.int8)
    kinds = torch.int64, torch.int32, torch.int8, torch.uint8
    cases = [
        (lambda x, y: [x.float(), y.half(), y.bfloat16()], [halves, floats]),
        (lambda x: [x.to(kind).where(x.abs() < 128, 0) for kind in kinds], [wild]),
        (lambda x: [x.float(), x.long(), x < 0, x.byte().int(), x.abs(), x.amin()], [signed]),
    ]
    with building_for(target):
        outcomes = run(cases)
    for (function, arguments), (results, left) in zip(cases, outcomes, strict=True):
        torch.testing.assert_close(results, function(*arguments), rtol=0, atol=0, equal_nan=True)
        assert not left


@pytest.mark.parametrize("target", parameters(*X86))
def test_the_twister_draws_torchs_masks(target):
    if target in ARM:
        pytest.skip("Python calls the twister directly, so it cannot be emulated.")
    with building_for(target):
        assert "bernoulli" in twister._agreeing(twister._load(None))


def loops_in(assembly, function):
    """The instructions of each loop without branches, in the functions whose names match."""
    name, instructions, labels = "", [], {}
    for line in assembly.splitlines():
        line = re.sub(r"\s*(//|# ).*", "", line)
        if label := re.match(r"([\w.]+):", line):
            name = name if label[1].startswith(".") else label[1]
            labels[label[1]] = len(instructions)
        elif re.match(r"\t[a-z]", line):
            instructions.append(line.strip())
            if re.match(r"\t(j|b\.?[a-z]{0,2}\t|[ct]bn?z)", line):
                start = labels.get(line.split()[-1])
                if start is not None and re.search(function, name):
                    yield instructions[start:]
                labels.clear()


# The most instructions that a turn of the loop may take, and how many of them multiply.
TILES = {"SSE2": (64, 12), "AVX2": (25, 12), "AVX-512": (39, 24), "NEON": (38, 24)}
# x86 has so few registers for integers that a stride may be read from the stack.
SPILLS = r"\b(sp|x29)\b|(?=.*%[xyz]mm).*(%rsp|-\d+\(%rbp\))"


@pytest.mark.parametrize("target", parameters(*X86, *ARM))
def test_the_products_inner_loop_keeps_its_tile_in_registers(target, tmp_path):
    kind, file = target.split("-", 1)[1], tmp_path / "tile.s"
    most, products = TILES[kind]
    with building_for(target):
        job = [*library.FLAGS, "-S", library.DIRECTORY / "tile.cpp", "-o", file]
        toolchain.run([job], tmp_path, None)
    loops = loops_in(file.read_text(), f"tilesILi6ELi{products // 6}ELb0E")
    multiplies = re.compile("mulps" if kind == "SSE2" else r"fmla\tv\d+\.4s|vfmadd\d+ps").match
    loops = [loop for loop in loops if any(map(multiplies, loop))]
    assert loops
    for loop in loops:
        assert len(list(filter(multiplies, loop))) == products, loop
        assert len(loop) <= most, loop
        assert not [line for line in loop if re.search(SPILLS, line)]


@pytest.mark.parametrize("target", parameters("gcc-AVX-512", "clang-AVX-512"))
def test_pairs_of_bfloat16_take_one_instruction_and_stay_in_registers(target, tmp_path):
    if not target.endswith("AVX-512"):
        pytest.skip("Only AVX-512 has the instruction.")
    file, (most, products) = tmp_path / "bfloat16.s", TILES["AVX-512"]
    with building_for(target):
        source = library.DIRECTORY / "bfloat16.cpp"
        toolchain.run([[*library.FLAGS, "-mavx512bf16", "-S", source, "-o", file]], tmp_path, None)
    loops = [x for x in loops_in(file.read_text(), "tilesILi6ELi4ELb0E") if "vdpbf16ps" in str(x)]
    assert loops
    for loop in loops:
        assert sum(line.startswith("vdpbf16ps") for line in loop) == products, loop
        assert len(loop) <= most, loop
        assert not [line for line in loop if re.search(SPILLS, line)]
