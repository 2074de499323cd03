"""A reader that follows a run keeps much from one reading to the next. None of it may go stale."""

import random
from unittest.mock import Mock

import pytest
from pytest import approx
from synthetic import EPOCH, LAG, Process, Rank, report

from ettprobe.analysis import Analysis
from ettprobe.ledger import attempts, book, chunks, fold
from ettprobe.ledger.windows import Period

BLOCK = 16


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(chunks, "BLOCK_STEPS", BLOCK)
    monkeypatch.setattr(fold, "BLOCK_STEPS", BLOCK)
    monkeypatch.setattr(chunks, "LOOKAHEAD_ROWS", 4)


def history(folder, chance):
    """Writes a run of several attempts bit by bit, and yields the time after each bit."""
    t, saved, late = 0.0, [None], []
    for _ in range(4):
        ranks = [Rank(folder, t, rank, 2, launch_seconds=3, job="7") for rank in (0, 1)]
        for act in ["load", *chance.choices(["train", "stall", "save", "load"], [3, 1, 3, 1], k=6)]:
            steps, pace = chance.choice([1, 7, 5 * BLOCK]), chance.choice([1, 40])
            name, written = chance.choice(saved), chance.random() < 0.6
            if act == "save":
                saved.append(name := f"{len(saved)}")
            for rank in ranks:
                if act == "train":
                    rank.count("tokens", steps).train(steps, pace, wait=0.25)
                elif act == "stall":
                    rank.train(1, 500)
                    late.append((rank, "stack", stack_fields(rank.steps - 1)))
                elif act == "load":
                    rank.load(name, 2)
                else:
                    rank.save(name, 2, written)
                    done = {"number": rank.saves, "ok": chance.random() < 0.7, "identity": name}
                    late += [(rank, "saved", done)] * (not written)
            if late and chance.random() < 0.4:
                rank, event, fields = late.pop(chance.randrange(len(late)))
                rank.event(event, **fields)
            yield ranks[0].t
        ending = chance.choice(["crash", "end", "silence"])
        for rank in ranks:
            if ending == "silence":  # its host's last records may come much later
                late.append((rank, "end", {"code": 0}))
            else:
                getattr(rank, ending)()
        yield ranks[0].t + 1
        yield (t := ranks[0].t + 200)
    for rank, event, fields in late:
        rank.event(event, **fields)
    yield t


def stack_fields(steps):
    return {"steps": steps, "samples": 20, "same": 1, "frames": [], "where": "env.py:7"}


@pytest.mark.parametrize("seed", range(3))
def test_each_reading_equals_a_fresh_one(tmp_path, seed):
    chance, follower = random.Random(seed), Analysis(tmp_path)
    for now in history(tmp_path, chance):
        wanted = {"brief": True}
        if chance.random() < 0.3:
            since = EPOCH + chance.uniform(0, now)
            wanted = {"period": Period(since, since + chance.uniform(0, now)), "detail": True}
        assert follower.report(EPOCH + now, **wanted) == report(tmp_path, now, **wanted)


def watched_history(folder, chance):
    """Two hosts under torchrun, with monitors. Yields the time, and whether it only trained."""
    t, saved, hosts = 0.0, [None], {"a": 0.0, "b": chance.uniform(-2, 2)}
    for attempt in range(5):
        if not attempt or chance.random() < 0.4:
            place = {"job": "7", "allocation": str(attempt), "allocated_at": EPOCH + t - 20}
            watchers = [
                Process(folder, t, role=role, host=host, skew=skew, launch=host + str(t), **place)
                for host, skew in hosts.items()
                for role in ("launcher", "monitor")
            ]
            launch = str(t)
        ranks = [
            Rank(folder, t + 1, rank, 2, host=host, skew=skew, launch=host + launch, **place)
            for rank, (host, skew) in enumerate(hosts.items())
        ]
        for rank, monitor in zip(ranks, watchers[1::2], strict=True):
            monitor.t = rank.t
            monitor.event("watching", pid=rank.pid)
            rank.event("device", type="cuda", name="NVIDIA H100 PCIe", uuid=str(rank.pid))
            rank.load(saved[-1], 2).count("flops", 1e14).train(1)
        yield ranks[0].t, False
        for act in chance.choices(["train", "save", "stand", "fault"], [6, 2, 1, 1], k=7):
            steps, pace = chance.choice([1, 3, BLOCK + 5]), chance.choice([1, 300])
            saved += [str(len(saved))] * (act == "save")
            for rank in ranks:
                if act == "train":
                    rank.train(steps, pace + chance.uniform(0, 0.01), wait=0.25)
                    rank.rows([(LAG, rank.t - 0.1, rank.t + 0.1)])
                elif act == "save":
                    rank.save(saved[-1], 2)
                elif act == "stand":
                    rank.t += 200  # only its monitor says that it lives
            for watcher in watchers:
                watcher.wait(ranks[0].t - watcher.t)
            if act == "fault":
                watchers[1].event("gpufault", uuid=str(ranks[0].pid), xid=79)
            yield ranks[0].t, act != "fault"
        for rank, monitor in zip(ranks, watchers[1::2], strict=True):
            monitor.event("exited", pid=rank.pid)
        yield (t := ranks[0].t + 30), False


@pytest.mark.parametrize("seed", range(3))
def test_steps_and_saves_regroup_nothing_and_change_no_figure(tmp_path, monkeypatch, seed):
    groupings, group = [], attempts.group
    monkeypatch.setattr(attempts, "group", lambda some: groupings.append(1) or group(some))
    follower, carried = Analysis(tmp_path), 0
    for now, only_trained in watched_history(tmp_path, random.Random(seed)):
        groupings.clear()
        followed = follower.report(EPOCH + now, brief=True)
        assert only_trained or groupings
        carried += len(followed.attempts) > 2 and not groupings
        assert followed == report(tmp_path, now, brief=True)
    assert len(followed.attempts) == 5
    assert carried >= 5


def test_a_running_job_that_falls_silent_fails_with_no_new_record(tmp_path):
    rank, follower = Rank(tmp_path).train(5), Analysis(tmp_path)
    states = [follower.report(EPOCH + rank.t + later).state for later in (0, 119, 121, 1)]
    assert states == ["running", "running", "failed", "running"]


def test_a_live_attempt_ends_with_the_figures_of_one_that_nobody_followed(tmp_path):
    rank, follower = Rank(tmp_path), Analysis(tmp_path)
    for step in range(3 * BLOCK):
        follower.report(EPOCH + rank.train(1, 1 + step % 5 / 10, wait=0.1).t)
    rank.end()
    assert follower.report(EPOCH + rank.t) == report(tmp_path)


def test_old_steps_are_kept_only_as_sums_and_a_window_still_finds_them(tmp_path):
    rank, follower, ledger = Rank(tmp_path), Analysis(tmp_path), book.Ledger()
    for step in range(40 * BLOCK):
        rank.count("tokens", step).train(1, 0.5)
    window = Period(EPOCH + 10, EPOCH + 100)
    for _ in range(2):
        inside = follower.report(EPOCH + rank.t, period=window)
        assert (inside.tokens.kept, inside.seconds["productive"]) == (
            sum(range(20, 200)),
            approx(90),
        )
        rank.train(1, 0.5)
    rank.end()
    (run,) = ledger.runs(follower.source.refresh(), EPOCH + rank.t)
    blocks = run.attempts[0].fold.blocks
    assert sum(len(block.work) == block.steps for block in blocks) == fold.KEPT_BLOCKS


@pytest.mark.parametrize("followed", [False, True])
def test_an_attempt_that_fell_silent_is_folded_as_one_that_ended(tmp_path, followed):
    rank, follower = Rank(tmp_path).train(4, 2).train(BLOCK - 5, 1), Analysis(tmp_path)
    if followed:
        follower.report(EPOCH + rank.t)
    lost = follower.report(EPOCH + rank.t + 200)
    assert (lost.state, lost.step_seconds.usual) == ("failed", 1)
    assert (lost.phases["warmup"], lost.seconds["lost"]) == (1, rank.t - 1)


def test_a_read_that_fails_once_loses_no_steps(tmp_path, monkeypatch):
    rank, follower = Rank(tmp_path).train(5), Analysis(tmp_path)
    follower.report(EPOCH + rank.t)
    rank.train(2)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="stale"):
        patch.setattr(fold, "read_chunk", Mock(side_effect=OSError("stale file handle")))
        follower.report(EPOCH + rank.t)
    assert follower.report(EPOCH + rank.t).steps.kept == 7
