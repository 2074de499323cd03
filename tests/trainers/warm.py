"""Runs scripts in real processes, forked from one that has imported torch already."""

import atexit
import functools
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import support

import ettprobe
from ettprobe.journal import identity
from ettprobe.journal.events import End, Exited, Watching
from ettprobe.journal.reader import RunJournals
from ettprobe.journal.writer import Writer

_numbers = itertools.count()


@functools.cache
def _server():
    command = [sys.executable, Path(__file__).with_name("warm_server.py")]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, env=support.environment())
    atexit.register(server.communicate)
    return server


class Process:
    """`probe` is "run" for the start-up hook of `ettprobe run`, "track", or None."""

    def __init__(self, folder, *argv, probe="run", **env):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self._stem = self.folder / f"process{next(_numbers)}"
        self._probe = probe
        # So that no rank starts a monitor: `wait` records what one would have seen.
        env = {"ETTPROBE_LAUNCH_HOST": identity.host(), "ETTPROBE_STARTER": _server().pid, **env}
        if probe == "run":
            env["ETTPROBE_DIR"] = self.folder / "run"
        request = {
            "folder": str(folder),
            "stem": str(self._stem),
            "argv": list(map(str, argv)),
            "environment": support.environment(**env),
            "boot": probe == "run",
        }
        _server().stdin.write(json.dumps(request).encode() + b"\n")
        _server().stdin.flush()

    def wait(self, code=0):
        path = self._stem.with_suffix(".exit")
        support.wait_for(lambda: path.exists() or _server().poll() is not None, 400)
        pid, began, ended, status = json.loads(path.read_text())
        self.stdout = self._stem.with_suffix(".out").read_text()
        self.stderr = self._stem.with_suffix(".err").read_text()
        assert status == code, self.stdout[-2000:] + self.stderr[-6000:]
        if self._probe and status < 0:
            self._record_death(pid, began, ended)
        return self

    def _record_death(self, pid, began, ended):
        process = identity.describe("monitor", ettprobe.__version__, [])
        journal = Writer(self.folder / "run", process, pytest.fail)
        for event in (Watching(began, pid), Exited(ended, pid), End(ended)):
            journal.event(event)
        journal.start()
        journal.close()

    @functools.cached_property
    def report(self):
        return ettprobe.report(self.folder / "run")

    @property
    def said(self):
        """What the script printed as JSON on its last line."""
        return json.loads(self.stdout.splitlines()[-1])

    @property
    def ranks(self):
        journals = RunJournals(self.folder / "run").refresh()
        return [journal for journal in journals if journal.process.role == "rank"]

    def events(self, type):
        return [event for journal in self.ranks for event in journal.all(type)]


PRELUDE = """\
import copy, io, json, os, sys, time
import torch
from torch import nn
from torch.utils.data import DataLoader
import ettprobe

torch.manual_seed(0)

def build(kind=torch.optim.AdamW, **options):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    return model, kind(model.parameters(), lr=0.01, **options)

def train(model, optimizer, steps=1, batch=None):
    for _ in range(steps):
        model(torch.ones(2, 8) if batch is None else batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

def loader(batches, **options):
    return DataLoader(torch.randn(2 * batches, 8), batch_size=2, **options)

def say(value):
    print(json.dumps(value))

"""


def start(folder, source, *arguments, **options):
    """Starts a script, which can use the names in `PRELUDE`."""
    Path(folder).mkdir(exist_ok=True)
    path = support.script(folder, source)
    path.write_text(PRELUDE + path.read_text())
    return Process(folder, path, *arguments, **options)


def run(folder, source, *arguments, code=0, **options):
    return start(folder, source, *arguments, **options).wait(code)
