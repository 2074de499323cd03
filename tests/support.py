"""What the tests share: real processes under the probe, free ports and scrapes."""

import contextlib
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap
import time
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parent.parent
ETTPROBE = [sys.executable, "-m", "ettprobe"]


def lacking(reason):
    """Skips the test on a user's machine, and fails it in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need(program):
    return shutil.which(program) or lacking(f"{program} is not installed")


def need_package(name):
    """Without importing it."""
    if importlib.util.find_spec(name) is None:
        lacking(f"{name} is not installed")


def need_module(name):
    need_package(name)
    return importlib.import_module(name)


def environment(**more):
    """Strict, so that a fault of the probe fails the test."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("ETTPROBE_")}
    env.update(ETTPROBE_STRICT="1", ETTPROBE_LISTEN="off", OMP_NUM_THREADS="1")
    env.update(GLOO_SOCKET_IFNAME="lo", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    env.update(more)
    return {name: str(value) for name, value in env.items() if value is not None}


def script(folder, source, name="train.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source))
    return path


def probed(folder, *command, flags=()):
    """The command line that runs `command` under the probe, recording to `folder`/run."""
    return [*ETTPROBE, "run", "--dir", str(Path(folder, "run")), *flags, "--", *map(str, command)]


def torchrun(ranks, restarts=0):
    return [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        f"--max-restarts={restarts}",
    ]


def call(command, folder, code=0, **env):
    """Runs to the end in `folder`, and checks the exit code unless `code` is None."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=environment(**env),
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        timeout=500,
    )
    assert code is None or done.returncode == code, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def train(folder, source, *arguments, code=0, flags=(), **env):
    """Runs a trainer under `ettprobe run` and returns the folder's report."""
    import ettprobe

    command = probed(folder, sys.executable, script(folder, source), *arguments, flags=flags)
    call(command, folder, code, **env)
    return ettprobe.report(Path(folder, "run"))


@contextlib.contextmanager
def started(command, folder, env=None, **options):
    """A process in a group of its own, which is killed at the end."""
    options.setdefault("start_new_session", True)
    process = subprocess.Popen(
        list(map(str, command)), cwd=folder, env=environment(**(env or {})), text=True, **options
    )
    with process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, 9)


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def read_json(folder, name="truth.json"):
    return json.loads(Path(folder, name).read_text())


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def scrape(port):
    """The samples by name and label values other than `run`, or None while nothing listens."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        text = opener.open(f"http://127.0.0.1:{port}/metrics", timeout=20).read().decode()
    except OSError:
        return None
    return {
        (sample.name, *(v for k, v in sample.labels.items() if k != "run")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
