"""Writes that are killed, fail or meet each other."""

import concurrent.futures
import errno
import fcntl
import os
import pathlib
import random
import resource
import signal
import stat
import subprocess
import sys
import time

import numpy as np
import pytest

import luxpy as lux

ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.safetensors"


def litter(path):
    return [entry for entry in path.parent.iterdir() if entry != path]


def failing(error):
    def fail(*args):
        raise error

    return fail


# One interpreter forks all the writers, as starting one is slow. NumPy trees start no JAX back end.
WRITERS = """
import itertools, os, signal, sys, time
import numpy as np, luxpy as lux
for line in sys.stdin:
    if (pid := os.fork()) == 0:
        for step in itertools.count(1):
            lux.save(sys.argv[1], {"step": step, "x": np.full(500_000, step)})
    time.sleep(float(line))
    os.kill(pid, signal.SIGKILL)
    print(os.waitpid(pid, 0)[1], flush=True)
"""


def test_kill_9_leaves_a_good_file_and_litter_does_not_build_up(path):
    lux.save(path, {"step": 0, "x": np.zeros(500_000, int)})
    rng, caught_writing, steps = random.Random(0), 0, set()
    command = [sys.executable, "-W", "ignore", "-c", WRITERS, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
        for attempt in range(300):
            print(rng.uniform(0, 0.05 + attempt / 200), file=process.stdin, flush=True)
            assert int(process.stdout.readline()) == signal.SIGKILL
            tree = lux.load(path)
            assert (tree["x"] == tree["step"]).all()
            assert len(litter(path)) <= 1
            caught_writing += len(litter(path))
            steps.add(tree["step"])
            if caught_writing >= 15 and len(steps) > 2 and litter(path):
                break
    assert caught_writing >= 15
    lux.save(path.with_name("other"), 0)
    assert litter(path) == [path.with_name("other")]


@pytest.mark.parametrize("limit", [0, 100, 50_000])
def test_a_full_disk_leaves_the_old_file(path, limit):
    lux.save(path, "old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        with pytest.raises(lux.CheckpointError, match="free space") as caught:
            lux.save(path, np.ones(limit // 4))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert caught.value.errno == errno.EFBIG
    assert (lux.load(path), litter(path)) == ("old", [])


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_late_failure_leaves_the_old_file(path, monkeypatch, call, error):
    lux.save(path, "old")
    monkeypatch.setattr(os, call, failing(error))
    with pytest.raises(lux.CheckpointError if isinstance(error, OSError) else KeyboardInterrupt):
        lux.save(path, "new")
    assert (lux.load(path), litter(path)) == ("old", [])


def test_the_file_is_synced_before_it_is_in_place_and_the_folders_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "runs" / "a", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), path.exists())))
    lux.save(path, np.ones(3))
    expected = [(path, False), (path.parent, True), (tmp_path, True)]
    assert [(status.st_ino, there) for status, there in synced] == [(p.stat().st_ino, there) for p, there in expected]
    assert synced[0][0].st_size == path.stat().st_size


def test_writers_at_the_same_time_do_not_disturb_each_other(path):
    def work(worker):
        for _ in range(20):
            lux.save(path, np.full(20_000, worker))
            assert len(set(lux.load(path).tolist())) == 1

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert not litter(path)


@pytest.mark.parametrize("has_locks", [True, False])
def test_another_hosts_partial_file_goes_only_once_it_is_old(path, monkeypatch, has_locks):
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", failing(OSError(errno.ENOSYS, "Function not implemented")))
    fresh, old = (path.with_name(f".luxpy-{'0' * 8}-{digit * 16}.partial") for digit in "12")
    users = path.with_name("notes.partial")
    for file in (fresh, old, users):
        file.touch()
    for file in (old, users):
        os.utime(file, (0, time.time() - 3600))
    lux.save(path, 1)
    assert set(litter(path)) == {fresh, users}


def test_a_symlink_stays_and_its_target_changes(path):
    target = path.parent / "store" / "real"
    path.symlink_to("store/real")
    for value in (1, 2):
        lux.save(path, value)
        assert path.is_symlink()
        assert lux.load(target) == value


def test_permissions_follow_the_umask_and_then_the_old_file(path):
    before = os.umask(0o027)
    try:
        lux.save(path, 1)
    finally:
        os.umask(before)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o606)
    lux.save(path, 2)
    assert stat.S_IMODE(path.stat().st_mode) == 0o606


def test_a_read_only_file_is_not_replaced(path, monkeypatch):
    lux.save(path, 1)
    path.chmod(0o444)
    if os.geteuid() == 0:  # root may write anything
        monkeypatch.setattr(os, "access", lambda *args: False)
    with pytest.raises(PermissionError, match="read-only") as caught:
        lux.save(path, 2)
    assert isinstance(caught.value, lux.CheckpointError)
    assert lux.load(path) == 1


def test_paths_as_users_write_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name, place in [("bare", "bare"), ("a/b/é.x", "a/b/é.x"), ("~/c", "home/c"), ("n" * 255, "n" * 255)]:
        lux.save(name, name)
        assert lux.load(name) == lux.load(tmp_path / place) == name


def test_paths_that_cannot_be_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    for name in (tmp_path, "pipe", "pipe/a"):
        with pytest.raises(lux.CheckpointError, match=r"not a regular file|Not a directory"):
            lux.save(name, 1)
    for name in ("", "runs/", "scheme://bucket/a", {"weight": 1}):
        with pytest.raises(lux.ArgumentError, match="save expects"):
            lux.save(name, "a.safetensors")
    assert os.listdir() == ["pipe"]


MEMORY = """
import re, sys
import jax, jax.numpy as jnp, luxpy as lux

def megabytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

tree = jax.block_until_ready([jnp.ones(2**25), jnp.ones(2**23, jnp.complex64)])
before = megabytes("VmRSS")
lux.save(sys.argv[1], tree)
print(megabytes("VmHWM") - before)
again = lux.load(sys.argv[1], tree)
print(megabytes("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_saving_needs_no_copy_and_loading_only_its_result(path):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", MEMORY, path], env=environment, cwd=ROOT)
    saving, loading = (float(megabytes) / 192 for megabytes in output.split())
    path.unlink()
    assert saving < 0.2
    assert loading < 1.2
