"""Runs trainers in processes of their own, and reads what they say of themselves.

Importing a framework takes seconds, so a server imports it once and forks each life of a trainer.
"""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import support

import ettprobe

HERE = Path(__file__).parent
SERVER = [sys.executable, HERE / "life.py"]


class Server:
    def __init__(self, process):
        self.process = process

    def live(self, folder, trainer, *, code=0, probe=True, ranks=1, env=None, **options):
        """Runs `trainer(**options)` in `folder`, and returns what it printed."""
        folder.mkdir(exist_ok=True)
        request = {"folder": str(folder), "trainer": trainer, "options": options}
        request |= {"probe": probe, "ranks": ranks, "env": dict(env or {})}
        if ranks > 1:
            request["env"] |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(support.free_port())}
            request["env"] |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
        print(json.dumps(request), file=self.process.stdin, flush=True)
        codes = json.loads(self.process.stdout.readline())
        out, err = ((folder / name).read_text() for name in ("stdout", "stderr"))
        assert codes == [code] * ranks, err[-6000:]
        return subprocess.CompletedProcess(trainer, code, out, err)


@contextlib.contextmanager
def serving(module, folder, **env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with support.started([*SERVER, module], folder, env, **pipes) as process:
        yield Server(process)
        process.stdin.close()
        process.wait()


def launch(folder, module, trainer, *, code=0, launcher=SERVER, **options):
    """One life under `ettprobe run`, from the start of the interpreter."""
    command = [*launcher, module, trainer, json.dumps(options)]
    return support.call(support.probed(folder, *command), folder, code)


def report(folder):
    return ettprobe.report(folder / "run")


def told(folder, name):
    """Each value that the trainer noted under `name`, over all its lives."""
    lines = map(json.loads, (folder / "truth.jsonl").read_text().splitlines())
    return [value for key, value in lines if key == name]


def steps(report):
    return report.steps.kept, report.steps.lost


def resumes(report):
    return [(attempt.resumed_from, attempt.resume_source) for attempt in report.attempts]


def assert_eval_time(folder, passes):
    truth = told(folder, "eval")
    assert len(truth) == passes
    assert report(folder).seconds["eval"] == pytest.approx(sum(truth), rel=0.05)
