"""A scrape after one more step, on short and long histories, and a monitor of 8 ranks over time."""

import argparse
import ctypes
import gzip
import http.client
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from typing import NamedTuple

import psutil
from common import ETTPROBE, cluster, free_port

SCRAPES = 30
# What Prometheus 3 sends.
HEADERS = {
    "Accept": "application/openmetrics-text;version=1.0.0;escaping=allow-utf-8;q=0.6,*/*;q=0.2",
    "Accept-Encoding": "gzip",
}
RANKS = 'for r in $(seq 0 $(($WORLD_SIZE - 1))); do RANK=$r "$0" "$@" & done; wait'
# Takes its history at once, and then a step for each line in its named pipe.
ON_DEMAND = """
import os, sys, ettprobe
steps, resumed, go = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
with ettprobe.track():
    ettprobe.resumed_from(resumed)
    for step in ettprobe.batches(range(steps)):
        with ettprobe.step():
            ettprobe.count(tokens=4096)
        if step % 500 == 499:
            ettprobe.saved()
    if not go:
        sys.exit(1)
    with open(f"{go}{os.environ['RANK']}") as lines:
        for line in lines:
            with ettprobe.step():
                ettprobe.count(tokens=4096)
"""


class History(NamedTuple):
    steps: int  # of the attempt that is running
    ranks: int = 1
    failed: int = 0  # real attempts before it, of as many steps
    written: int = 0  # or attempts of 8 ranks and 5,000 steps, written by `cluster`


HISTORIES = {
    "10 steps": History(10),
    "1,000,000 steps, 2,000 saves": History(10**6),
    "the same in 20 attempts": History(50_000, failed=19),
    "10 steps after 1,000,000 steps of 8 ranks in 200 attempts": History(10, written=200),
    "8 ranks, 10 steps": History(10, ranks=8),
    "8 ranks, 1,000,000 steps": History(10**6, ranks=8),
}
STEADY = """
import time, ettprobe
with ettprobe.track():
    for step in ettprobe.batches(range(10**9)):
        with ettprobe.step():
            time.sleep(0.1)
            ettprobe.count(tokens=4096)
        if step % 500 == 499:
            ettprobe.saved()
"""


def scrape(port):
    """Its seconds, and the steps that it shows."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    began = time.perf_counter()
    connection.request("GET", "/metrics", headers=HEADERS)
    page = connection.getresponse().read()
    seconds = time.perf_counter() - began
    lines = gzip.decompress(page).decode().splitlines()
    counts = (line for line in lines if line.startswith("ettprobe_steps_total"))
    return seconds, float(next(counts, "0").split()[-1])


def cpu_seconds(pid):
    """Of all its threads. psutil counts only whole ticks of 10 ms."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


def after_a_step(folder, history):
    """The monitor's CPU time and the client's wait, in ms."""
    port, go = free_port(), f"{folder}/go"
    run = [*ETTPROBE, "run", "--dir", folder, "--listen", f"127.0.0.1:{port}", "--"]
    trainer = [sys.executable, "-c", ON_DEMAND, str(history.steps)]
    resumed = history.written * 5000
    if history.written:
        cluster.write(folder, 8, resumed, history.written)
    for _ in range(history.failed):
        subprocess.run([*run, *trainer, str(resumed), ""], capture_output=True)
        resumed += history.steps
    for rank in range(history.ranks):
        os.mkfifo(f"{go}{rank}")
    command = [*run, "sh", "-c", RANKS, *trainer, str(resumed), go]
    job = subprocess.Popen(command, env=_world(history.ranks), stderr=subprocess.DEVNULL)
    with job, ExitStack() as stack:
        pipes = [stack.enter_context(open(f"{go}{r}", "wb", 0)) for r in range(history.ranks)]
        time.sleep(2)
        while (before := scrape(port)[1]) < resumed + history.steps:
            time.sleep(0.5)
        times = []
        for more in range(1, SCRAPES + 1):
            for pipe in pipes:
                pipe.write(b"\n")
            time.sleep(0.25)
            cpu = cpu_seconds(job.pid)
            seconds, seen = scrape(port)
            assert seen == before + more
            times.append((cpu_seconds(job.pid) - cpu, seconds))
    return [statistics.median(column) * 1e3 for column in zip(*times, strict=True)]


def _world(ranks):
    return os.environ | {"WORLD_SIZE": str(ranks)}


def watch(folder, seconds, periods=3):
    """Scraped every 15 s. The monitor is the `ettprobe run` process and its two witnesses."""
    port = free_port()
    command = [*ETTPROBE, "run", "--dir", folder, "--listen", f"127.0.0.1:{port}", "--"]
    command += ["sh", "-c", RANKS, sys.executable, "-c", STEADY]
    quiet = {"start_new_session": True, "stderr": subprocess.DEVNULL}
    with psutil.Popen(command, env=_world(8), **quiet) as monitor:
        try:
            time.sleep(10)
            own = [monitor, *(child for child in monitor.children() if child.name() != "sh")]
            for period in range(1, periods + 1):
                before = sum(sum(one.cpu_times()[:2]) for one in own)
                for _ in range(seconds // 15):
                    scrape(port)
                    time.sleep(15)
                share = (sum(sum(one.cpu_times()[:2]) for one in own) - before) / seconds
                memory = sum(one.memory_info().rss for one in own) / 1e6
                print(f"8 ranks, {period * seconds} s in: {share:.2%} of a core, {memory:.0f} MB")
        finally:
            os.killpg(monitor.pid, 9)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--period", type=int, default=30, help="seconds, a multiple of 15")
    period = parser.parse_args().period
    for name, history in HISTORIES.items():
        with tempfile.TemporaryDirectory() as folder:
            cpu, wall = after_a_step(folder, history)
            print(f"a scrape, {name}: {cpu:.1f} ms of CPU, {wall:.1f} ms", flush=True)
    if period:
        with tempfile.TemporaryDirectory() as folder:
            watch(folder, period)


if __name__ == "__main__":
    main()
