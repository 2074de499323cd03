"""CPU time that each call adds to a step, beside the peers', background threads included.

Each sample is a new process under its tool's own launcher, and the cases take turns. A figure is
the median of the rounds, less that of the same loop with no tool.
"""

import argparse
import functools
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import ETTPROBE, free_port

SECONDS, BATCHES = 0.25, 5  # each longer than a tick of any background thread
TURN = 200  # steps
OPTIMIZERS = "torch.optim.optimizer"


def empty(steps):
    for _ in range(steps):
        pass


def prometheus(steps):
    from prometheus_client import CollectorRegistry, Counter, Histogram

    registry = CollectorRegistry()
    histogram = Histogram("step_seconds", "", registry=registry)
    counter = Counter("steps", "", registry=registry)
    for _ in range(steps):
        with histogram.time():
            pass
        counter.inc()


def step(steps):
    import ettprobe

    for _ in range(steps):
        with ettprobe.step():
            pass


def step_with_torch(steps):
    __import__("torch")
    step(steps)


def step_and_count(steps):
    import ettprobe

    for _ in range(steps):
        with ettprobe.step():
            ettprobe.count(tokens=4096)


def step_and_phase(steps):
    import ettprobe

    for _ in range(steps):
        with ettprobe.step(), ettprobe.phase("augment"):
            pass


def step_and_batches(steps):
    import ettprobe

    for _ in ettprobe.batches(range(steps)):
        with ettprobe.step():
            pass


@functools.cache
def trainer(hookable=True):
    """A forward and an update that do nothing, so that only the hooks on them cost anything."""
    import torch

    # A second copy of torch's module has hooks of its own, which no tool knows of.
    names = vars(sys.modules[OPTIMIZERS]) if hookable else unhooked_optimizers()

    class Idle(names["Optimizer"]):
        def step(self):
            pass

    weight = torch.ones(1, requires_grad=True)
    parts = torch.nn.Identity(), Idle([weight], {}), weight
    weight.sum().backward()
    return parts


def unhooked_optimizers():
    spec = sys.modules[OPTIMIZERS].__spec__
    copy = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    return vars(copy)


def update(steps):
    model, optimizer, batch = trainer()
    for _ in range(steps):
        model(batch)
        optimizer.step()


def unhooked_update(steps):
    model, optimizer, batch = trainer(hookable=False)
    for _ in range(steps):
        model(batch)
        optimizer.step()


@functools.cache
def started_traceml():
    import traceml_ai

    traceml_ai.init(mode="auto")
    return traceml_ai


def traced_update(steps):
    traceml = started_traceml()
    model, optimizer, batch = trainer()
    for _ in range(steps):
        with traceml.trace_step(model):
            model(batch)
            optimizer.step()


# name: the loop, its tool, its baseline, the peer that it is held against
PROMETHEUS, TRAINMETER = "prometheus_client: histogram and counter", "trainmeter: a detected step"
CASES = {
    "empty": (empty, None, None, None),
    "update": (update, None, None, None),
    PROMETHEUS: (prometheus, None, "empty", None),
    "with step()": (step, "ettprobe", "empty", PROMETHEUS),
    "with step(), all hooks on": (step_with_torch, "ettprobe", "empty", PROMETHEUS),
    "step() and count()": (step_and_count, "ettprobe", "empty", None),
    "step() and phase()": (step_and_phase, "ettprobe", "empty", None),
    "step() and batches()": (step_and_batches, "ettprobe", "empty", None),
    TRAINMETER: (update, "trainmeter", "update", None),
    "TraceML: trace_step": (traced_update, "traceml", "update", None),
    "a detected step": (update, "ettprobe", "update", TRAINMETER),
}


def timed(loop, steps):
    began = time.process_time()
    loop(steps)
    return (time.process_time() - began) / steps


def timed_beside_twin(loop, steps):
    """Less the same work without hooks. Short turns cancel the drift of the machine's speed.

    Background threads work by the clock, so they count for the share of the time that the hooked
    loop takes: with no twin, it would take its steps that much sooner.
    """
    began, hooked, twin = time.process_time(), 0.0, 0.0
    for _ in range(steps // TURN):
        start = time.thread_time()
        loop(TURN)
        middle = time.thread_time()
        unhooked_update(TURN)
        hooked, twin = hooked + middle - start, twin + time.thread_time() - middle
    background = time.process_time() - began - hooked - twin
    return (hooked - twin + background * hooked / (hooked + twin)) / steps


def sample(name):
    """Runs in the measured process."""
    loop = CASES[name][0]
    loop(1000)
    steps = min(int(SECONDS / timed(loop, 1000)), 10**6) // TURN * TURN
    method = timed_beside_twin if loop in (update, traced_update) else timed
    cost = statistics.median(method(loop, steps) for _ in range(BATCHES))
    Path("result.json").write_text(json.dumps([cost * 1e6, 2000 + BATCHES * steps]))


def launched(tool, script, *arguments):
    """The command that runs a script under that tool's launcher."""
    plain, scripts = [sys.executable, script, *arguments], Path(sys.executable).parent
    if tool == "traceml":
        ports = ["--aggregator-port", str(free_port()), "--master-port", str(free_port())]
        return [scripts / "traceml", "run", *ports, script, "--args", *arguments]
    return {
        None: plain,
        "ettprobe": [*ETTPROBE, "run", "--dir", "run", "--listen", "off", "--", *plain],
        "trainmeter": [scripts / "tm", "--no-web", "-q", "--", *plain],
    }[tool]


def measure(name):
    """Microseconds a step, and the bytes that our journal grew by in each."""
    tool = CASES[name][1]
    with tempfile.TemporaryDirectory() as folder:
        command = launched(tool, __file__, "--sample", name)
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        cost, steps = json.loads(Path(folder, "result.json").read_text())
        if tool != "ettprobe":
            return cost, None
        import ettprobe

        assert ettprobe.report(Path(folder, "run")).steps.kept == steps
        return cost, sum(file.stat().st_size for file in Path(folder).glob("run/*/*")) / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--detected", action="store_true", help="only beside trainmeter")
    parser.add_argument("--sample", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.sample:
        sample(arguments.sample)
        return
    cases = {n: case for n, case in CASES.items() if case[0] is update or not arguments.detected}
    rounds = [{name: measure(name) for name in cases} for _ in range(arguments.rounds)]
    costs = {name: [found[name][0] for found in rounds] for name in cases}
    added = {}
    for name, (_, _, baseline, peer) in cases.items():
        if baseline is None:
            continue
        own = [cost - statistics.median(costs[baseline]) for cost in costs[name]]
        added[name], size = statistics.median(own), rounds[0][name][1]
        line = f"{name:42} {added[name]:6.2f} us  ({min(own):.2f} to {max(own):.2f})"
        line += f"  {size:.0f} bytes" if size else ""
        print(line + (f"  {added[name] / added[peer]:.2f} of the peer's" if peer else ""))


if __name__ == "__main__":
    main()
