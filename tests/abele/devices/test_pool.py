import contextlib
import gc
import os
import random
import signal
import subprocess
import sys
import threading

import pytest
import torch
from click.testing import CliRunner
from waiting import eventually, is_running

from abele import devices
from abele.errors import AbeleError
from abele_tools import cli


@pytest.fixture(autouse=True)
def pool(tmp_path, monkeypatch):
    monkeypatch.setenv("ABELE_POOL_DIR", str(tmp_path / "pool"))
    monkeypatch.setenv("ABELE_DEVICES", "4")


@pytest.fixture
def start():
    """Starts a Python program that has `devices` imported, and kills it after the test."""
    with contextlib.ExitStack() as stack:

        def start(code, *args, **environment):
            command = [sys.executable, "-uc", f"from abele import devices\n{code}", *map(str, args)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen(command, env=os.environ | environment, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def hold(start, arguments, **environment):
    process = start(f"lease = devices.acquire({arguments}); print(); input()", **environment)
    assert process.stdout.readline()
    return process


def busy():
    return [device for device, holder in enumerate(devices.holders()) if holder]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", ["cpu"] * 64),
        ("0", []),
        (" 2\r", ["cpu", "cpu"]),
        ("cuda, CUDA:1,cuda:1,", ["cuda:0", "cuda:1", "cuda:1"]),
    ],
)
def test_the_variable_is_a_count_or_a_list(text, names, monkeypatch):
    monkeypatch.setenv("ABELE_DEVICES", text)
    assert (devices.device_names(), devices.pool_size()) == (names, len(names))


@pytest.mark.parametrize("text", ["-1", "two", "0,1", "cuda:x", ",", "99999999999"])
def test_a_bad_variable_is_named(text, monkeypatch):
    monkeypatch.setenv("ABELE_DEVICES", text)
    with pytest.raises(AbeleError, match="ABELE_DEVICES is"):
        devices.pool_size()


def test_leases_take_the_lowest_free_devices_all_or_nothing():
    middle = devices.acquire(1, first_id=1)
    pair = devices.acquire(2)
    assert (pair.ids, pair.torch_devices) == ((0, 2), (torch.device("cpu"),) * 2)
    with pytest.raises(devices.DevicesUnavailable, match="this process"):
        devices.acquire(2)
    assert busy() == [0, 1, 2]
    middle.release()
    with devices.acquire(1) as again:
        middle.release()
        assert (again.ids, busy()) == ((1,), [0, 1, 2])
    del pair
    assert busy() == []


@pytest.mark.parametrize("arguments", [(5, None), (1, 4), (2, 3)])
def test_nobody_waits_for_devices_that_do_not_exist(arguments):
    with pytest.raises(devices.DevicesUnavailable, match="the pool has only 4"):
        devices.acquire(*arguments, wait=True)


def test_garbage_is_collected_before_an_own_lease_counts_as_busy():
    gc.disable()
    try:
        cycle = [devices.acquire(4)]
        cycle.append(cycle)
        del cycle
        assert devices.acquire(1).ids == (0,)
    finally:
        gc.enable()


def test_waiting_for_an_own_lease_is_an_error(start):
    hold(start, "1")
    with devices.acquire(2), pytest.raises(devices.DevicesUnavailable, match="never end"):
        devices.acquire(3, wait=True)


def test_a_thread_can_wait_for_another_threads_lease():
    held, got = devices.acquire(4), []
    waiter = threading.Thread(
        target=lambda: got.append(devices.acquire(1, wait=True, on_wait=lambda _: held.release()))
    )
    waiter.start()
    waiter.join()
    assert got[0].ids == (0,)


def test_the_holder_is_named_and_its_death_frees_the_device(start):
    holder = hold(start, "2, 1")
    with pytest.raises(devices.DevicesUnavailable, match=rf"pid {holder.pid} \(.*acquire.*1, 2"):
        devices.acquire(2, first_id=1)
    rows = [row.split()[:3] for row in CliRunner().invoke(cli.main, "devices").output.splitlines()]
    assert rows[1:] == [["0", "cpu", "free"], ["1-2", "cpu", str(holder.pid)], ["3", "cpu", "free"]]
    assert devices.acquire(4, wait=True, on_wait=lambda _: holder.kill()).ids == (0, 1, 2, 3)


def test_a_waiter_can_be_interrupted(start):
    with devices.acquire(1):
        waiter = start(
            "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
            "try: devices.acquire(4, wait=True, on_wait=print)\n"
            "except KeyboardInterrupt: print('interrupted'); input()"
        )
        assert str(os.getpid()) in waiter.stdout.readline()
        waiter.send_signal(signal.SIGINT)
        assert "interrupted\n" in iter(waiter.stdout.readline, "")
        assert busy() == [0]


def test_a_forked_child_neither_keeps_nor_frees_its_parents_devices(start):
    parent = start(
        "import os\n"
        "lease = devices.acquire(1)\n"
        "if os.fork() == 0: lease.release(); print(os.getpid(), devices.holders()[0].pid)\n"
        "input()"
    )
    child, holder = map(int, parent.stdout.readline().split())
    assert holder == devices.holders()[0].pid == parent.pid
    parent.kill()
    parent.wait()
    assert is_running(child) and busy() == []
    os.kill(child, signal.SIGKILL)


def test_a_gpu_is_the_same_device_under_any_numbering(start, monkeypatch):
    hold(start, "1", ABELE_DEVICES="cuda:0", CUDA_VISIBLE_DEVICES="1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("ABELE_DEVICES", "cuda:0,cuda:1,cpu")
    assert busy() == [1]


def test_a_gpu_that_is_absent_is_named(monkeypatch):
    monkeypatch.setenv("ABELE_DEVICES", "cuda:99")
    with pytest.raises(devices.DevicesUnavailable, match="lists cuda:99"):
        _ = devices.acquire(1).torch_devices


def test_a_lease_of_several_gpus_says_that_one_is_used(monkeypatch, caplog):
    monkeypatch.setenv("ABELE_DEVICES", "cuda:0,cuda:0,cuda:1,cuda:2")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    shared, separate = devices.acquire(2), devices.acquire(2)
    assert len(shared.torch_devices) == 2 and not caplog.text
    assert separate.torch_devices == separate.torch_devices
    assert caplog.text.count("leases, cuda:1. To use the others") == 1


def test_the_pool_is_private_unless_its_folder_is_shared(tmp_path, monkeypatch):
    devices.holders()
    assert (tmp_path / "pool/cpu.lock").stat().st_mode & 0o777 == 0o600
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o1777)
    monkeypatch.setenv("ABELE_POOL_DIR", str(tmp_path / "shared"))
    devices.holders()
    assert (tmp_path / "shared/cpu.lock").stat().st_mode & 0o777 == 0o666


def test_an_unusable_folder_is_a_clear_error(tmp_path):
    (tmp_path / "pool").write_text("a file")
    result = CliRunner().invoke(cli.main, "devices")
    assert result.exit_code == 1 and "Set ABELE_POOL_DIR" in result.output


CONTENDER = """
import os, random, signal, sys, time
log = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND)
random.seed(sys.argv[2])
def note(event, lease):
    os.write(log, f"{event} {os.getpid()} {' '.join(map(str, lease.ids))}\\n".encode())
for _ in range(10):
    with devices.acquire(*random.choice([(1,), (1, 0), (1, 1), (2,)]), wait=True) as lease:
        note("took", lease)
        time.sleep(random.random() / 100)
        note("kept", lease)
        if random.random() < 0.1:
            os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(random.random() / 100)
"""


def test_eight_processes_contend_for_two_devices_while_holders_are_killed(start, tmp_path):
    log = tmp_path / "log"
    log.touch()
    seeds = iter(range(100))
    running = [start(CONTENDER, log, next(seeds), ABELE_DEVICES="2") for _ in range(8)]
    for victim in random.Random(0).sample(running, 4):
        eventually(lambda victim=victim: f"took {victim.pid} " in log.read_text())
        victim.kill()
        running.append(start(CONTENDER, log, next(seeds), ABELE_DEVICES="2"))
    assert {process.wait(120) for process in running} == {0, -signal.SIGKILL}

    holder_of = {}
    for event, pid, *held in map(str.split, log.read_text().splitlines()):
        if event == "took":
            holder_of |= dict.fromkeys(held, pid)
        else:
            assert {holder_of[device] for device in held} == {pid}, "two holders at once"
    assert busy() == []
