"""`abele run` and `poprun --ops`, in real processes. Most of the programs here need no torch."""

import os
import runpy
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from abele_tools import poplar
from abele_tools.run import horovod, imports, make

ABELE = [sys.executable, "-P", "-c", "from abele_tools.cli import main; main()"]
POPRUN = [sys.executable, "-P", "-c", "from abele_tools.poprun import main; main()"]
EXCHANGES = str(Path(__file__).with_name("exchanges.py"))
POPLAR_SOURCE = "#include <popart/op.hpp>\n"
MAKEFILE = (
    "all:\n\tmkdir -p build\n\tg++ -shared cube.cpp \\\n\t -lpopart -o build/kernels.so\n"
    "notes:\n\ttouch notes\n"
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    place = tmp_path / "a fólder"
    place.mkdir()
    monkeypatch.chdir(place)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    Path("ops.py").touch()
    return place


def write(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))


def run(*arguments, command=(*ABELE, "run"), status=0):
    done = subprocess.run([*command, *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def put_on_path(monkeypatch, name):
    monkeypatch.setenv("PYTHONPATH", os.path.abspath(name), prepend=os.pathsep)


@pytest.mark.parametrize("program", [["sub/show.py"], ["-m", "sub.show"]])
def test_a_program_starts_as_under_python(folder, program):
    write(
        "sub/show.py", "import sys; print(sys.argv, sys.path[0], __name__, 'torch' in sys.modules)"
    )
    arguments = [*program, "--ops", "a b", "--", "-m", "--help"]
    assert (
        run("--ops", "ops.py", *arguments).stdout
        == run(*arguments, command=[sys.executable]).stdout
    )


def test_the_exit_status_and_signals_are_the_programs(folder):
    write("end.py", "raise SystemExit(7)")
    run("end.py", status=7)
    write("wait.py", "import time; print(flush=True); time.sleep(60)")
    with subprocess.Popen([*ABELE, "run", "wait.py"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == -signal.SIGTERM


def test_only_poplar_libraries_are_replaced(folder):
    write("ops.py", "def later(register):\n    register('com.acme', 'LeakyRelu')\nprint('loaded')")
    write("cube/Makefile", MAKEFILE)
    write("broken_ops.so", "not a library")
    write(
        "program.py",
        """
        import ctypes, os, pathlib, pickle, sys
        for name in sys.argv[1:]:
            path = pathlib.Path(name)
            checks = {os.path.exists(name), os.path.isfile(name), path.exists(), path.is_file()}
            try:
                assert not hasattr(ctypes.cdll.LoadLibrary(name), "function")
                print(name, "loads", *checks)
            except OSError:
                print(name, "fails", *checks)
        assert ctypes.CDLL(None).abs(-3) == 3
        assert pickle.loads(pickle.dumps(os.path.exists)) is os.path.exists
        """,
    )
    replaced = ["build/custom_ops.so", "./libleaky_relu.so", "cube/build/kernels.so", "./odd.so"]
    others = ["jpeg/libturbojpeg.so", "cube/build/other.so", "./loops.so", "./custom_ops.txt"]
    done = run(
        "--ops=ops.py", "--library=odd.so", "program.py", *replaced, *others, "./broken_ops.so"
    )
    assert done.stdout.splitlines() == [
        "loaded",
        *(f"{name} loads True" for name in replaced),
        *(f"{name} fails False" for name in others),
        "./broken_ops.so fails True",
    ]
    assert done.stderr.splitlines() == [
        f"[abele] {folder / name} is missing: ops.py stands in for it." for name in replaced
    ]
    # Without --ops, only Poplar sources show that a library is for Poplar.
    done = run("program.py", replaced[0], replaced[2])
    assert done.stdout == f"{replaced[0]} fails False\n{replaced[2]} loads True\n"


def test_a_library_that_needs_poplar_is_replaced(folder):
    write("empty.cpp")
    build = ["c++", "-shared", "-nostdlib", "empty.cpp", "-L.", "-Wl,--no-as-needed", "-o"]
    for dependency in ("popart", "other"):
        run(f"lib{dependency}.so", command=build)
        run(f"uses_{dependency}.so", f"-l{dependency}", command=build)
        os.remove(f"lib{dependency}.so")
    write("load.py", "import ctypes, sys; ctypes.CDLL(sys.argv[1])")
    assert "needs Poplar: ops.py" in run("--ops=ops.py", "load.py", "./uses_popart.so").stderr
    assert "libother.so" in run("--ops=ops.py", "load.py", "./uses_other.so", status=1).stderr
    assert "OSError" in run("--ops=ops.py", "load.py", "libcudnn_ops.so", status=1).stderr
    assert poplar.is_linked(Path("uses_popart.so"))
    assert not poplar.is_linked(Path("uses_other.so"))


def test_poplar_sources_are_not_compiled(folder):
    write("remap.cpp", '#include "remap.hpp"\n')
    write("remap.hpp", POPLAR_SOURCE)
    write("plain.cpp", "#include <vector>\n")
    write("version.cpp", POPLAR_SOURCE + 'm.def("sdk_version_hash", &hash);')
    write("cppimport/importer.py", "is_build_needed = build_safely = load_module = lambda *_: True")
    write(
        "examples_utils/load_lib_utils/load_lib_utils.py", "def load_lib(path):\n    return 'built'"
    )
    write(
        "program.py",
        """
        import ctypes, sysconfig
        from cppimport.importer import build_safely, is_build_needed, load_module
        from examples_utils.load_lib_utils.load_lib_utils import load_lib
        for name in ("remap.cpp", "plain.cpp"):
            data = {"filepath": name, "ext_path": f"out/{len(name)}{name[0]}.so"}
            print(is_build_needed(data), build_safely(name, data), load_lib(name) == "built")
        ctypes.CDLL("out/9r.so")
        load_module({"filepath": "version.cpp", "ext_path": "version.so", "fullname": "version"})
        import version
        assert version.sdk_version_hash() and not hasattr(version, "other")
        assert sysconfig.get_config_vars()["SO"] == sysconfig.get_config_var("EXT_SUFFIX")
        """,
    )
    assert run("program.py").stdout == "False None False\nTrue True True\n"


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_is_skipped_only_if_all_its_work_is_for_poplar(folder):
    write("cube/Makefile", MAKEFILE)
    write(
        "program.py",
        """
        from subprocess import run
        run("make", cwd="cube", shell=True, check=True)
        run(["make", "notes"], cwd="cube", check=True)
        run("cd cube && rm -r notes build && make && make notes", shell=True, check=True)
        """,
    )
    assert run("program.py").stderr.count("only Poplar code") == 2
    assert sorted(os.listdir("cube")) == ["Makefile", "build", "notes"]
    assert make.stand_in(["make", "-C", "cube"], {})
    assert not make.stand_in("make && ls", {"cwd": "cube", "shell": True})
    os.remove("cube/notes")
    assert not make.stand_in(["make", "all", "notes"], {"cwd": "cube"})


def test_children_are_served_and_the_users_sitecustomize_runs(folder, monkeypatch):
    write("site/sitecustomize.py", "OWN = True")
    put_on_path(monkeypatch, "site")
    write(
        "program.py",
        """
        import ctypes, multiprocessing, os, subprocess, sys
        import horovod, sitecustomize
        ctypes.CDLL(os.path.join(os.path.dirname(__file__), "custom_ops.so"))
        print(__name__, sitecustomize.OWN, flush=True)
        if __name__ == "__main__" and not sys.argv[1:]:
            worker = multiprocessing.get_context("spawn").Process()
            worker.start()
            worker.join()
            child = [sys.executable, __file__, "child"]
            subprocess.run(child, cwd="/", check=True)
            _, own = os.environ["PYTHONPATH"].split(os.pathsep, 1)
            subprocess.run(child, env={**os.environ, "PYTHONPATH": own}, check=True)
        """,
    )
    names = ["__main__", "__mp_main__", "__main__", "__main__"]
    assert run("--ops=ops.py", "program.py").stdout == "".join(f"{name} True\n" for name in names)


def test_a_real_horovod_wins(folder, monkeypatch):
    write("site/horovod/__init__.py")
    put_on_path(monkeypatch, "site")
    write("program.py", "import horovod.torch as hvd; print(hvd.REAL)")
    assert "No module named 'horovod.torch'" in run("program.py", status=1).stderr
    write("site/horovod/torch.py", "REAL = 1")
    assert run("program.py").stdout == "1\n"


def test_a_fault_in_the_ops_is_not_taken_for_a_missing_library(folder):
    write("more/ops.py", "import beside")
    write("more/beside.py", "raise OSError('no table')")
    write("program.py", "import ctypes\ntry: ctypes.CDLL('./custom_ops.so')\nexcept OSError: pass")
    assert (
        "could not be loaded: no table" in run("--ops=more/ops.py", "program.py", status=1).stderr
    )


def test_horovod_alone(capsys, monkeypatch):

    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    imports.supply_horovod()
    try:
        hvd = runpy.run_path(EXCHANGES)["hvd"]
    finally:
        for name in ("horovod", "horovod.torch"):
            sys.modules.pop(name, None)
    assert capsys.readouterr().out == "0 of 1 agrees\n"
    with pytest.raises(AttributeError, match=r"no 'DistributedOptimizer' here.*allreduce"):
        hvd.DistributedOptimizer  # noqa: B018
    with pytest.raises(ValueError, match="not both"):
        horovod.allreduce(None, average=True, op=hvd.Sum)
    with pytest.raises(ValueError, match="root_rank is 1"):
        horovod.broadcast(None, 1)


def test_poprun_supplies_ops_and_horovod(folder):
    write(
        "ops.py",
        """
        from abele import custom_ops
        custom_ops.register("com.acme", "Cube")(lambda x: x**3)
        """,
    )
    write(
        "program.py",
        """
        import multiprocessing, runpy, sys
        import horovod.torch as hvd
        import torch
        hvd.init()

        class Model(torch.nn.Module):
            def forward(self, x):
                return poptorch.custom_op([x], self.op, "com.acme", 1, [x])[0]

        if __name__ == "__main__":
            import poptorch
            torch.ops.load_library("custom_ops.so")
            if hvd.rank() == 0:  # Its worker must not join the job.
                worker = multiprocessing.get_context("spawn").Process()
                worker.start()
                worker.join()
                assert worker.exitcode == 0
            runpy.run_path(sys.argv[1])
            Model.op = "Cube"
            assert poptorch.inferenceModel(Model())(torch.tensor([2.0])).item() == 8
            Model.op = "Square"
            try:
                poptorch.inferenceModel(Model())(torch.tensor([2.0]))
            except poptorch.Error as error:
                print(error)
        """,
    )
    job = ["--num-instances=2", "--ops=ops.py", sys.executable, "program.py", EXCHANGES]
    done = run(*job, command=POPRUN)
    assert "0 of 2 agrees" in done.stdout
    assert "1 of 2 agrees" in done.stdout
    assert done.stdout.count("com.acme.Square is not registered") == 2
