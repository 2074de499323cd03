"""Trains each named case in a fork of its own, and writes what it knows of it as JSON.

    flop_trainer.py FOLDER CASE[@BACK_END]...

With the back end `FlopCounterMode`, a case runs one step under torch's own counter.
"""

import gc
import hashlib
import json
import multiprocessing
import os
import sys
import traceback
from pathlib import Path

import flop_cases_compiled  # noqa: F401
import torch
from flop_cases import CASES, Case
from torch._dynamo.utils import counters


def at(value, step):
    return value(step) if callable(value) else value


def train(name, backend):
    torch.manual_seed(0)
    Case.compiled = backend not in ("", "FlopCounterMode")
    case = CASES[name]()
    forward = case.forward or case.model
    if Case.compiled:
        forward = torch.compile(forward, backend=backend)
    optimizer = (case.optimizer or (lambda p: torch.optim.SGD(p, 0.01)))(case.model.parameters())

    def step(index):
        for batch in case.batches(index) if callable(case.batches) else [case.batches]:
            forward(*batch).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    if backend == "FlopCounterMode":
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            step(0)
        return {"counted": counter.get_total_flops()}
    for index in range(case.steps):
        if case.between:
            case.between(index)
        step(index)
    return describe(case)


def describe(case):
    local = (p.to_local() if hasattr(p, "to_local") else p for p in case.model.parameters())
    state = [torch.get_rng_state(), *(p.detach().double() for p in local)]
    return {
        "model": [at(case.flops, step) for step in range(case.steps)],
        "recompute": case.recompute,
        "optimizer": case.optimizer_flops,
        "masked": case.masked,
        "uncounted": case.uncounted,
        "parameters": sum(parameter.numel() for parameter in case.model.parameters()),
        "state": hashlib.sha256(b"".join(part.numpy().tobytes() for part in state)).hexdigest(),
        "compiles": [counters["frames"]["total"], *sorted(counters["stats"].items())],
        "cache_hits": counters["inductor"]["fxgraph_cache_hit"],
    }


def run(folder, label):
    try:
        outcome = train(*label.partition("@")[::2])
    except Exception:
        outcome = {"error": traceback.format_exc()}
    Path(folder, f"{label}.json").write_text(json.dumps({**outcome, "pid": os.getpid()}))


def main(folder, *labels):
    if any(label.startswith("hf_") for label in labels):
        import flop_cases_hf  # noqa: F401
    # What every fork would import by itself.
    for backend in ("aot_eager", "inductor"):
        if any(backend in label for label in labels):
            trained = torch.ones(2, 2, requires_grad=True)
            torch.compile(torch.mm, backend=backend)(trained, torch.ones(2, 2))
    torch.compiler.reset()
    counters.clear()
    gc.freeze()
    for label in labels:
        child = multiprocessing.get_context("fork").Process(target=run, args=(folder, label))
        child.start()
        child.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
