import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.helpers import ROOT


def job(*arguments):
    command = [sys.executable, "-m", "tests.training.fit.mesh_job", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
    assert "passed" in result.stdout
    return result.stderr


def test_four_devices_equal_one(tmp_path):
    assert "Traceback" not in job(tmp_path)


def test_two_hosts_equal_one_and_only_the_first_shows_progress(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda index: job(tmp_path, port, index), range(2))
    assert "9/9" in first
    assert "9/9" not in second
