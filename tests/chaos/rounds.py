"""Runs a job through one plan, and checks the promises against the trainer's own log."""

import contextlib
import functools
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import types
from bisect import bisect
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import psutil
import support
from chaos import disks
from storage.conftest import Bucket, Host, _environment

import ettprobe
from ettprobe.analysis import Analysis

TRAINER = Path(__file__).with_name("trainer.py")
STEP_SECONDS = 0.02
LOSS_STEPS = 25  # the 0.5 s that a kill may lose; on a busy machine they take longer
PATIENCE_SECONDS = 240
TWO_RANKS = 'RANK=0 "$@" & a=$!; RANK=1 "$@" & wait $!; code=$?; wait $a; exit $((code | $?))'
_torch_only = threading.Lock()


class Exit(NamedTuple):
    storage_failed: bool
    launched: bool  # and the launcher lived to see the end
    seconds: float  # from the last step


def wait_for(what, condition, pause=0.04):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(pause)


@contextlib.contextmanager
def s3_server(folder):
    """Gives its port. This process's own client needs the keys too."""
    env = _environment(port := support.free_port())
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        mock.patch.dict(os.environ, support.environment(**env), clear=True),
        support.started(command, folder, **quiet),
        socket.socket() as probe,
    ):
        wait_for("the S3 server", lambda: probe.connect_ex(("127.0.0.1", port)) == 0)
        yield port


class _Store:
    _clients = threading.Lock()  # boto3 makes them from one shared session

    def __init__(self, port, outage):
        with self._clients:
            self.bucket = Bucket(port)
        self.bucket.client.create_bucket(Bucket=self.bucket.name)
        self.run, self.env = self.bucket.url, _environment(self.bucket.relay.port)
        self.fail = functools.partial(setattr, self.bucket.relay, "state", outage)
        self.recover = functools.partial(setattr, self.bucket.relay, "state", "up")


def command_of(plan, attempt, steps=10**9):
    command = [sys.executable, TRAINER, plan.engine, attempt, steps]
    return ["sh", "-c", TWO_RANKS, "sh", *command] if plan.ranks > 1 else command


def prepare(folder, plan):
    for name in ("there", "back"):
        os.mkfifo(folder / name)
    return {"RANK": 0, "WORLD_SIZE": plan.ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}


def read_log(folder, attempt, rank):
    """The rank's pid, and each step's number, end and digest."""
    path = folder / f"log-{attempt}-{rank}"
    pid, *lines = (path.read_text() if path.exists() else "").split("\n")[:-1] or [0]
    return int(pid), [(int(n), float(t), digest) for n, t, digest in map(str.split, lines)]


_references = {}


def reference(plan, steps):
    """The digest after each step of the same trainer, with no probe and no faults."""
    with _torch_only if plan.engine == "torch" else contextlib.nullcontext():
        known = _references.get(key := (plan.engine, plan.ranks), {})
        if len(known) < steps:
            with tempfile.TemporaryDirectory() as name:
                env = prepare(folder := Path(name), plan)
                support.call(command_of(plan, 0, 2 * steps), folder, STEP_SECONDS=0, **env)
                known = _references[key] = {n: digest for n, _, digest in read_log(folder, 0, 0)[1]}
        return known


def steps_of(attempt):
    return (attempt.steps.kept or 0) + (attempt.steps.lost or 0) if attempt else 0


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == "zombie" and psutil.Process(pid).num_threads() == 1
    except psutil.NoSuchProcess:
        return True


class Round:
    def __init__(self, folder, plan, s3_port=None):
        self.folder, self.plan, self._s3_port = folder, plan, s3_port
        self.faults = Counter()  # those that took effect
        self.losses, self.pauses = [], []  # in seconds
        self.exits = []  # each an Exit
        self._began = []  # each attempt, in Unix time
        self._safe = []  # by attempt: the steps that it must keep, or None for all but the last few

    def play(self):
        with contextlib.ExitStack() as stack:
            self._set_up(stack)
            for number, attempt in enumerate(self.plan.attempts):
                self._number = number
                self._live(stack, attempt)
            wait_for("the last process to end", self._is_deserted, 0.5)
            self._check_weights()
            self._check_ledger()
        return self

    def _set_up(self, stack):
        plan, folder = self.plan, self.folder
        self._host = Host(folder / "host")
        # Bound but not listening: the monitor can take it, and it is given to nobody else.
        reserved = stack.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        self._port = reserved.getsockname()[1]
        if plan.place == "s3":
            self._place = _Store(self._s3_port, ("down", "hung")[plan.seed % 2])
            stack.callback(self._place.bucket.relay.close)
        elif plan.place == "folder":
            self._place = types.SimpleNamespace(run=folder / "run", readable=folder / "run")
        else:
            make = disks.small if plan.place == "full" else disks.freezable
            self._place = stack.enter_context(make(folder))
        self._env = prepare(folder, plan) | self._host.env | getattr(self._place, "env", {})
        self._env |= {"ETTPROBE_DIR": self._place.run, "ETTPROBE_JOB": f"chaos-{plan.seed}"}
        self._env |= {"ETTPROBE_LISTEN": f"127.0.0.1:{self._port}", "STEP_SECONDS": STEP_SECONDS}
        self._env["TRACK"] = None if plan.launched else 1
        stack.callback(self._host.kill)

    def _live(self, stack, attempt):
        self._watched, self._failed_at = True, None
        self._began.append(time.time())
        if attempt.starts_failed:
            self._fail()
        launcher = [*support.ETTPROBE, "run", "--"] * self.plan.launched
        with open(self._output("out"), "w") as out, open(self._output("err"), "w") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            command = launcher + command_of(self.plan, self._number)
            self._job = stack.enter_context(
                support.started(command, self.folder, self._env, **streams)
            )
        for steps, act in attempt.acts:
            self._train(steps)
            if act != "end":
                getattr(self, "_" + act.replace(" ", "_"))()
        if attempt.ends_failed:
            self._let_it_bite()
        if attempt.ends_failed:
            self._safe.append(self._failed_at if self.plan.place != "s3" else None)
        else:
            caught_up = self._safe_steps() if self.plan.place == "frozen" else None
            self._safe.append(None if attempt.victim is None else caught_up)
        self._end(attempt)
        if attempt.ends_failed:  # only now: the job had to end without it
            self._place.recover()
        self._check_output(attempt)

    def _output(self, stream):
        return self.folder / f"{stream}-{self._number}"

    def _log(self, rank=0):
        return read_log(self.folder, self._number, rank)

    def _train(self, steps):
        """However things stand, the trainer goes on."""
        goal = len(self._log()[1]) + steps

        def has_trained():
            pid, log = self._log()
            assert not (pid and has_ended(pid)), "the trainer ended by itself"
            return len(log) >= goal

        wait_for("the trainer's steps", has_trained)

    def _fail(self):
        self._failed_at = self._safe_steps()
        self._place.fail()

    def _safe_steps(self):
        """The 0.5 s hold on a disk that keeps up, which a busy test's own FUSE server does not."""
        steps = len(self._log()[1])
        if self.plan.place != "frozen":
            return steps - LOSS_STEPS

        def written(pid):
            paths = self._place.readable.glob(f"journal/*-rank-{pid}-*.rows")
            return sum(path.read_bytes()[::18].count(1) for path in paths)

        pids = [self._log(rank)[0] for rank in range(self.plan.ranks)]
        wait_for("the disk to catch up", lambda: all(written(pid) >= steps for pid in pids))
        return steps

    def _let_it_bite(self):
        if self.plan.place == "full":
            path = self._output("err")
            wait_for("the warning", lambda: "No space left" in path.read_text(), 0.1)
        self._train(50 if self.plan.place == "s3" else 15)
        self.faults[self.plan.place] += 1

    def _recover(self):
        self._let_it_bite()
        self._place.recover()
        self._failed_at = None
        self._train(LOSS_STEPS)

    def _await_watcher(self):
        """A monitor that starts on a frozen folder comes up only at the thaw."""
        if self._watched and not (self.plan.place == "frozen" and self._failed_at is not None):
            wait_for("/metrics", lambda: support.scrape(self._port), 0.2)
            return True
        return False

    def _kill_watcher(self):
        self._await_watcher()
        self._watched = False
        if self.plan.launched:
            self._job.kill()
            self.faults["launcher killed"] += 1
            return
        for process in self._host.processes():
            with contextlib.suppress(psutil.Error):
                if "daemon" in " ".join(process.cmdline()):
                    process.kill()
        self.faults["monitor killed"] += 1

    def _flood(self):
        """Scrapes without pause, connections that say nothing, and some that talk nonsense."""
        answers, over, expected = [], threading.Event(), self._await_watcher()

        def pester(request):
            while not over.wait(0.005):
                with contextlib.suppress(OSError), self._connect() as connection:
                    connection.sendall(request)
                    if request.startswith(b"GET /metrics "):  # the others hang up unanswered
                        answers.append(connection.recv(20))

        requests = [b"GET /metrics HTTP/1.0\r\n\r\n"] * 6 + [b"GET / HTTP/1.0\r\n\r\n", b"\xff\n\n"]
        threads = [threading.Thread(target=pester, args=(one,)) for one in requests]
        with contextlib.ExitStack() as stack:
            for thread in threads:
                thread.start()
                stack.callback(thread.join)
            stack.callback(over.set)
            with contextlib.suppress(OSError):
                for _ in range(20):
                    stack.enter_context(self._connect())
            self._train(10)
            wait_for("answers in a flood", lambda: not expected or len(answers) >= 20)
        assert not expected or all(b" 200 " in answer for answer in answers), set(answers)
        self.faults["flood"] += bool(answers)

    def _connect(self):
        return socket.create_connection(("127.0.0.1", self._port), timeout=30)

    def _end(self, attempt):
        pids = [self._log(rank)[0] for rank in range(self.plan.ranks)]
        if attempt.victim is None:
            (self.folder / "stop").touch()
        else:
            os.kill(pids[attempt.victim], signal.SIGKILL)
            self.faults["rank killed"] += 1
        wait_for(
            "the job's end", lambda: self._job.poll() is not None and all(map(has_ended, pids))
        )
        launched = self.plan.launched and self._watched
        if launched or attempt.victim is None or self.plan.ranks > 1:  # else nothing of ours ends
            seconds = time.monotonic() - self._log()[1][-1][1]
            self.exits.append(Exit(attempt.ends_failed, launched, seconds))
        if self._watched or not self.plan.launched:
            killed = -signal.SIGKILL if self.plan.ranks == 1 else 128 + signal.SIGKILL
            assert self._job.returncode == (0 if attempt.victim is None else killed)

    def _check_output(self, attempt):
        done = self.plan.ranks * (attempt.victim is None)
        assert self._output("out").read_text().replace("\n", "") == "done" * done
        text = self._output("err").read_text()
        ours = [line for line in text.splitlines() if line.startswith("ettprobe: ")]
        assert not [line for line in ours if "failed, which" in line or "is off" in line], text
        if attempt.victim is None or self.plan.ranks == 1:  # else a peer has its own error
            assert len(ours) == len(text.splitlines()), text
        assert text.count("Traceback") <= 1 and ettprobe.__path__[0] not in text, text

    def _is_deserted(self):
        support.scrape(self._port)  # a monitor that was scraped waits for one more
        # Twice, as one look can miss a process that is just detaching itself.
        return not self._host.processes() and not self._host.processes()

    def _logs(self, attempt):
        return [read_log(self.folder, attempt, rank)[1] for rank in range(self.plan.ranks)]

    def _check_weights(self):
        logs = [log for number in range(len(self.plan.attempts)) for log in self._logs(number)]
        true = reference(self.plan, max(log[-1][0] for log in logs if log))
        for log in logs:
            assert all(digest == true[step] for step, _, digest in log), "the weights differ"
            self.pauses += [b[1] - a[1] for a, b in itertools.pairwise(log[1:])]

    def _check_ledger(self):
        if self.plan.place == "s3":
            run = self._place.bucket.download(self.folder / "copy")
        else:  # a copy outlasts the mount, for a round that fails
            run = shutil.copytree(self._place.readable, self.folder / "copy")
        assert not self._host.spooled()
        report = Analysis(run).report(time.time() + 1000)  # when silence has settled every outcome
        assert abs(sum(report.seconds.values()) - report.wall_seconds) < 1e-3
        assert report.runs_in_folder == 1
        found = {bisect(self._began, one.started_at + 0.05) - 1: one for one in report.attempts}
        assert len(found) == len(report.attempts), report.attempts
        unrecorded = sum(self._check_attempt(n, found.get(n)) for n in range(len(self._began)))
        for number, seen in found.items():
            self._check_resume(number, seen, found.get(number - 1))
        if not any(attempt.ends_failed for attempt in self.plan.attempts):
            last = self._logs(len(self._began) - 1)[0][-1][0]
            assert (report.state, len(report.failures)) == ("finished", len(found) - 1)
            # Steps that a kill took from the journal cannot be among its kept ones.
            assert last - unrecorded <= report.steps.kept <= last

    def _check_attempt(self, number, seen):
        """Gives how many of its steps the journal lacks."""
        logs, safe = self._logs(number), self._safe[number]
        recorded = steps_of(seen)
        logged, finished = len(logs[0]), self.plan.attempts[number].victim is None
        if finished and safe is None:
            assert (seen.outcome, recorded) == ("finished", logged), (number, seen, logged)
        else:
            least = logged - LOSS_STEPS if safe is None else safe
            assert least <= recorded <= max(map(len, logs)) + 1, (number, seen, logged)
            assert finished or not seen or seen.outcome == "failed", (number, seen)
        if safe is None and not finished:
            self.losses.append(logs[0][-1][1] - logs[0][max(min(recorded, logged), 1) - 1][1])
        return max(logged - recorded, 0)

    def _check_resume(self, number, seen, before):
        true = self._logs(number)[0][0][0] - 1
        reach = (before.resumed_from or 0) + steps_of(before) if before else 0
        # The torch trainer declares nothing, so a save that the journal lacks cannot be known.
        unknown = self.plan.engine == "torch" and reach <= true
        if not steps_of(seen):
            return
        if unknown and seen.resumed_from != true:
            assert seen.resume_source in ("assumed", "scratch"), (number, seen, true)
            assert seen.resumed_from <= reach, (number, seen, true)
        else:
            assert seen.resumed_from == true, (number, seen, true)
