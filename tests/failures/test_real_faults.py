"""Real two-rank jobs, in which rank 1 meets a real fault."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import support
from failures.log_samples import explain
from health.conftest import driver, stub_libraries  # noqa: F401
from trainers import warm

import ettprobe
from ettprobe.analysis import report_of
from ettprobe.journal import identity
from ettprobe.journal.events import End, Exited, Spawned
from ettprobe.journal.writer import Writer
from ettprobe.monitor.host import HostWatch

JOB = Path(__file__).with_name("faulty_job.py")
RAISED = (
    "host_oom",
    "dataloader_worker_killed",
    "storage",
    "corrupt_checkpoint",
    "nan",
    "user_error",
)
SIGNALS = {"killed": signal.SIGKILL, "hangup": signal.SIGHUP, "unknown": signal.SIGSEGV}


def start(folder, fault):
    job = {"WORLD_SIZE": 2, "ETTPROBE_JOB": "job"}
    return [warm.Process(folder, JOB, fault, RANK=rank, **job) for rank in (0, 1)]


def journal(folder, role):
    writer = Writer(folder / "run", identity.describe(role, ettprobe.__version__, []), pytest.fail)
    writer.start()
    return writer


def note_exit(folder, rank):
    """Its real status, as torchrun's agent records it."""
    pid, began, ended, status = json.loads(rank._stem.with_suffix(".exit").read_text())
    agent = journal(folder, "agent")
    for event in (Spawned(began, pid), Exited(ended, pid, status), End(ended)):
        agent.event(event)
    assert agent.close()


def verdict(folder, **wanted):
    [failure] = report_of(folder / "run", **wanted).failures
    assert [(one.cause, one.ranks) for one in failure.symptoms] in (
        [("peer_lost", [0])],
        [("collective_timeout", [0])],
    )
    return failure


@pytest.mark.parametrize("cause", RAISED)
def test_an_exception(tmp_path, cause):
    zero, one = (rank.wait(1) for rank in start(tmp_path, cause))
    failure = verdict(tmp_path)
    assert (failure.cause, failure.rank, failure.host) == (cause, 1, identity.host())
    from_logs = explain(zero.stderr + one.stderr)
    assert (from_logs.cause, from_logs.rank) == (cause, 1)


@pytest.mark.parametrize("cause", SIGNALS)
def test_a_signal(tmp_path, cause):
    zero, one = start(tmp_path, cause)
    note_exit(tmp_path, one.wait(-SIGNALS[cause]))
    zero.wait(1)
    failure = verdict(tmp_path)
    assert (failure.cause, failure.rank) == (cause, 1)


def test_a_gloo_timeout_is_the_fault_of_the_rank_that_never_came(tmp_path):
    os.mkfifo(tmp_path / "release")
    zero, one = start(tmp_path, "collective_timeout")
    zero.wait(1)
    (tmp_path / "release").write_text("x")
    one.wait(-signal.SIGTERM)
    failure = verdict(tmp_path)
    assert (failure.cause, failure.rank) == ("collective_timeout", 1)
    assert failure.frames[-1].endswith("in collective_timeout")


def test_the_log_of_a_real_torchrun_that_restarts(tmp_path):
    rank = """
        [ $RANK = 0 ] && exec sleep 300
        for i in 1 2 3 4; do echo "step $i loss 0.5" >&2; done
        kill -$((TORCHELASTIC_RESTART_COUNT ? 9 : 11)) $BASHPID
    """
    source = "from torch.distributed import run; run.main()"
    arguments = (*support.torchrun(2, restarts=1)[3:], "--no-python", "bash", "-c", rank)
    found = explain(warm.run(tmp_path, source, *arguments, code=1, probe=None).stderr)
    assert (found.cause, found.rank, [one.cause for one in found.earlier]) == (
        *("killed", 1),
        ["unknown"],
    )
    assert found.host == socket.getfqdn()


# No torch: a rank that says which GPU it has, and waits for the test to let it fail.
PLAIN = """
import os, sys, time
import ettprobe
from ettprobe.journal.events import Device
from ettprobe.record import current

with ettprobe.track():
    current.recorder.journal.event(Device(time.monotonic(), "cuda", "NVIDIA H200", sys.argv[1]))
    while not os.path.exists("fail"):
        with ettprobe.step():
            time.sleep(0.05)
    exec(sys.argv[2])
"""


def journals(folder, role):
    return "".join(path.read_text() for path in folder.glob(f"run/journal/*-{role}-*.jsonl"))


def test_a_segfault_has_its_stack(tmp_path):
    fault = "import ctypes; ctypes.string_at(0)"
    command = support.probed(tmp_path, sys.executable, "-c", PLAIN, "u", fault)
    with support.started(command, tmp_path, stderr=subprocess.DEVNULL) as job:
        support.wait_for(lambda: '"event":"watching"' in journals(tmp_path, "monitor"))
        (tmp_path / "fail").touch()
        assert job.wait() == -signal.SIGSEGV
    [failure] = ettprobe.report(tmp_path / "run").failures
    assert (failure.cause, failure.message) == ("unknown", "ended by SIGSEGV")
    assert failure.evidence[1].source == "stack" and failure.frames[-1].endswith("in string_at")


def test_an_xid_from_the_driver_names_the_cause(tmp_path, driver):  # noqa: F811
    fault = "raise RuntimeError('CUDA error: unspecified launch failure')"
    command = support.probed(tmp_path, sys.executable, "-c", PLAIN, driver.uuid(2), fault)
    with support.started(command, tmp_path, driver.env(), stderr=subprocess.DEVNULL) as job:
        support.wait_for(lambda: '"event":"gpu"' in journals(tmp_path, "monitor"))
        driver.xid(2, 48)
        support.wait_for(lambda: '"xid":48' in journals(tmp_path, "monitor"))
        (tmp_path / "fail").touch()
        assert job.wait() == 1
    [failure] = ettprobe.report(tmp_path / "run").failures
    assert (failure.cause, failure.rank, failure.domains) == ("gpu_ecc", 0, ["hardware"])


def test_a_kill_that_the_cgroup_counted_is_an_oom_kill(tmp_path):
    """The kill is real. The cgroup is a folder, in which the rank counts its own death."""
    events = tmp_path / "sys/fs/cgroup/memory.events"
    for path, text in ((events, "oom_kill 0"), (tmp_path / "proc/self/cgroup", "0::/")):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    monitor = journal(tmp_path, "monitor")
    watch = HostWatch(monitor, tmp_path)
    watch.start()
    support.wait_for(lambda: watch.rounds)
    (tmp_path / "fail").touch()
    fault = f"open('{events}', 'w').write('oom_kill 1'); os.kill(os.getpid(), 9)"
    support.call(support.probed(tmp_path, sys.executable, "-c", PLAIN, "u", fault), tmp_path, -9)
    support.wait_for(lambda: "hostcount" in journals(tmp_path, "monitor"))
    watch.close()
    assert monitor.close()
    assert [failure.cause for failure in ettprobe.report(tmp_path / "run").failures] == ["host_oom"]
