"""Our FLOP counts beside FlopCounterMode's and the closed forms, and what counting costs.

    python benchmarks/flop_counts.py [counts] [inductor] [cost]

The models and their closed forms are those of tests/flops.
"""

import os
import sys
import tempfile
import time
import timeit
from pathlib import Path

TESTS = Path(__file__).parent.parent / "tests"
sys.path[:0] = [str(TESTS), str(TESTS / "flops")]

MODELS = ["hf_gpt2", "hf_llama", "hf_bert", "hf_t5", "hf_vit", "hf_mixtral"]


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def ours(outcome):
    if "error" in outcome:
        return "raises"
    return f"{sum(outcome['counted'].each('flops/model')) / sum(outcome['model']):.3f}"


def counts(folder):
    """Each counter's figure over the true model FLOPs."""
    import flop_runs
    from flop_cases import BASIC

    names = BASIC + MODELS
    probed = flop_runs.train(folder / "ours", names)
    labels = [f"{name}@FlopCounterMode" for name in names]
    torchs = flop_runs.train(folder / "theirs", labels, probe=False)
    header("Case", "Model FLOPs of a step", "ettprobe", "FlopCounterMode")
    for name, label in zip(names, labels, strict=True):
        truth, counted = probed[name]["model"][0], torchs[label].get("counted")
        theirs = "raises" if counted is None else f"{counted / truth:.3f}"
        row(f"`{name}`", f"{truth:,}", ours(probed[name]), theirs)


def inductor(folder):
    """The run with the probe compiles from nothing, and the one without finds its cache."""
    import flop_runs

    header("Compiled with Inductor", "ettprobe", "Same weights", "Same compiles")
    for name in MODELS:
        label, cache = f"{name}@inductor", {"TORCHINDUCTOR_CACHE_DIR": folder / "cache"}
        probed = flop_runs.train(folder / name, [label], **cache)[label]
        plain = flop_runs.train(folder / f"{name}-plain", [label], probe=False, **cache)[label]
        same = ("yes" if probed[part] == plain[part] else "no" for part in ("state", "compiles"))
        row(f"`{name}`", ours(probed), *same)


def best(function, calls):
    """Microseconds a call, in the quickest of many rounds."""
    return min(timeit.repeat(function, number=calls, repeat=40)) / calls * 1e6


def cost(folder):
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch

    import ettprobe
    from ettprobe.flops import kernels

    x, counted = torch.ones(2, 2), []
    weight = torch.nn.Parameter(torch.ones(2, 2))

    def product():
        return torch.mm(x, x)

    def switch():
        kernels.watch_all()
        kernels.watch(())

    header("Cost", "Microseconds")
    bare = best(product, 200)
    with ettprobe.track(folder / "idle", listen="off"):
        for _ in range(10):
            with ettprobe.step():
                pass
        row("Putting all kernels in and taking them out", f"{best(switch, 1):.0f}")

    with ettprobe.track(folder / "eager", listen="off"):
        optimizer = torch.optim.SGD([weight], 0.0)
        for step in range(8):
            if step < 2:
                counted.append(best(product, 200) - bare)
            (x @ weight).sum().backward()
            optimizer.step()
        row("A call in a counted step", f"{min(counted):.1f}")
        row("A call that goes into an outline", f"{best(product, 200) - bare:.1f}")

    compiled = torch.compile(lambda a: a @ a, backend="aot_eager")
    compiled(x)
    alone, watched = [], []
    for turn in range(8):  # in turns, since the machine's speed drifts by more than the difference
        alone.append(best(lambda: compiled(x), 50))
        with ettprobe.track(folder / f"compiled{turn}", listen="off"):
            watched.append(best(lambda: compiled(x), 50))
    row("A run of a compiled graph", f"{min(watched) - min(alone):.1f}")
    long_run(folder, min(counted) / 1e6)


def long_run(folder, call_seconds, steps=20_000):
    """Adds up what counting takes in a real run, whose clock is too noisy to show 0.1%."""
    import torch
    from flop_cases_more import gpt, words

    import ettprobe
    from ettprobe.flops import kernels
    from ettprobe.record import current

    def timed(function):
        def call():
            began = time.thread_time()
            result = function()
            spent.append(time.thread_time() - began)
            return result

        return call

    model, ids, spent = gpt(128), words(8, 64), []
    with ettprobe.track(folder / "long", listen="off"):
        optimizer, meter = torch.optim.SGD(model.parameters(), 1e-6), current.recorder.meter
        meter.start, meter.finish = timed(meter.start), timed(meter.finish)
        calls, began = kernels.calls, time.thread_time()
        for _ in range(steps):
            model(ids).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        calls, seconds = kernels.calls - calls, time.thread_time() - began
    share = (sum(spent) + calls * call_seconds) / seconds
    print(
        f"\nCounting took at most {share:.3%} of {steps} steps of {seconds / steps * 1e3:.0f} ms."
    )


if __name__ == "__main__":
    parts = {"counts": counts, "inductor": inductor, "cost": cost}
    with tempfile.TemporaryDirectory() as scratch:
        for part in sys.argv[1:] or parts:
            parts[part](Path(scratch, part))
