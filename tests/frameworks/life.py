"""`life.py MODULE TRAINER OPTIONS` runs a trainer. `life.py MODULE` forks one for each request."""

import contextlib
import gc
import hashlib
import importlib
import json
import os
import signal
import sys
import time
import traceback


class Fault(Exception):
    pass


def tell(name, value):
    """Notes a truth that the probe had no part in."""
    if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0":
        with open("truth.jsonl", "a") as file:
            print(json.dumps([name, value]), file=file)


@contextlib.contextmanager
def timing(name):
    start = time.monotonic()
    yield
    tell(name, time.monotonic() - start)


def tell_weights(tensors):
    import torch

    values = [tensor.detach().flatten().tolist() for tensor in (*tensors, torch.get_rng_state())]
    tell("weights", hashlib.sha256(repr(values).encode()).hexdigest())


def die(how):
    if how == "kill":
        time.sleep(1)  # a kill may lose the last half second of records
        os.kill(os.getpid(), signal.SIGKILL)
    raise Fault


def run_rank(module, request, rank):
    import ettprobe
    from ettprobe.journal import identity

    os.chdir(request["folder"])
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        path = f"{name}{rank or ''}"
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    os.environ.update(request["env"])
    os.environ[identity.LAUNCH_HOST_VARIABLE] = identity.host()  # so no monitor is started
    if request["ranks"] > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    with ettprobe.track(dir="run") if request["probe"] else contextlib.nullcontext():
        getattr(module, request["trainer"])(**request["options"])


def fork(module, request, rank):
    if pid := os.fork():
        return pid
    code = 0
    try:
        run_rank(module, request, rank)
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def load(name):
    """The collector would search a framework's objects again in each fork, and at the exit."""
    gc.disable()
    module = importlib.import_module(name)
    gc.freeze()
    gc.enable()
    return module


def serve(name):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    module = load(name)
    importlib.import_module("torch._dynamo")  # as each fork's first optimizer would
    for request in map(json.loads, sys.stdin):
        pids = [fork(module, request, rank) for rank in range(request["ranks"])]
        codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        print(json.dumps(codes), file=replies, flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        serve(sys.argv[1])
    else:
        getattr(load(sys.argv[1]), sys.argv[2])(**json.loads(sys.argv[3]))
