"""What a reading touches must not grow with the run's history."""

import os
import tracemalloc

import pytest
from synthetic import EPOCH, Process, Rank

from ettprobe.analysis import Analysis
from ettprobe.journal import listing, location, reader
from ettprobe.journal.disk import DISK
from ettprobe.journal.reader import RunJournals
from ettprobe.ledger.chunks import BLOCK_STEPS

OLD = 200


@pytest.fixture
def old(tmp_path):
    ranks = [Rank(tmp_path, rank=rank, world_size=OLD).train(1) for rank in range(OLD)]
    Rank(tmp_path, 1000)
    return ranks


def spy(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or real(*args))
    return calls


@pytest.mark.parametrize("steps", [BLOCK_STEPS - 300, 6 * BLOCK_STEPS + 300])
def test_one_more_step_reads_only_the_latest_rows(tmp_path, steps):
    """In the longer run, the last day begins in the first block."""
    ranks = [Rank(tmp_path, rank=rank, world_size=4).train(steps) for rank in range(4)]
    follower = Analysis(tmp_path)
    follower.report(EPOCH + ranks[0].t)
    before = DISK.bytes_read
    now = max(rank.train(1).t for rank in ranks)
    assert follower.report(EPOCH + now, brief=True).steps.kept == steps + 1
    assert DISK.bytes_read - before < 5 * 3200 * 18


def test_old_journals_are_looked_at_in_turn(tmp_path, monkeypatch, old):
    journals = RunJournals(tmp_path)
    journals.refresh()
    looks = spy(monkeypatch, DISK, "size")
    journals.refresh()
    assert len(looks) == 2 * (reader.OLD_AT_A_TIME + reader.OLD_EACH_TIME + 1)
    old[77].end()
    for _ in range(OLD // reader.OLD_AT_A_TIME + 1):
        found = journals.refresh()
    assert [one.process.pid for one in found if one.last(reader.End)] == [old[77].pid]


def test_a_whole_attempt_that_arrives_late_shows_at_once(tmp_path, old):
    journals = RunJournals(tmp_path)
    journals.refresh()
    for rank in old:
        rank.end()
    assert sum(one.last(reader.End) is not None for one in journals.refresh()) == OLD


@pytest.mark.parametrize("skew", [3600, 1e12])
def test_a_clock_far_ahead_hides_no_other_hosts_steps(tmp_path, old, skew):
    Rank(tmp_path, 1000, host="b", skew=skew)
    live, journals = Rank(tmp_path, 1000), RunJournals(tmp_path)
    journals.refresh()
    for steps in range(1, 4):
        live.train(1)
        assert {one.path: one.row_count for one in journals.refresh()}[live.path] == steps


def test_a_host_whose_clock_is_far_behind_is_followed(tmp_path, old):
    journals = RunJournals(tmp_path)
    journals.refresh()
    live = Rank(tmp_path, 1000, host="b", skew=-3600)
    for steps in range(1, 4):
        live.train(1)
        assert {one.path: one.row_count for one in journals.refresh()}[live.path] == steps


def test_each_hosts_own_gauges_take_little_memory(tmp_path):
    for host in range(OLD):
        Process(tmp_path, role="monitor", host=str(host)).kind(f"GPU-{host}/power", "gauge")
    Rank(tmp_path).train(1)
    follower = Analysis(tmp_path)
    tracemalloc.start()
    try:
        follower.report(EPOCH + 1, brief=True)
        assert tracemalloc.get_traced_memory()[0] < OLD * 30_000
    finally:
        tracemalloc.stop()


class Clock:
    now = 100.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(listing, "time", clock := Clock())
    return clock


def settled(folder, clock):
    names = listing.Listing(folder)
    for _ in range(3):
        clock.now += 2
        names.names()
    return names


def test_a_large_folder_is_listed_again_as_soon_as_it_changes(tmp_path, monkeypatch, old, clock):
    os.utime(tmp_path / "journal", (1, 1))
    names = settled(tmp_path, clock)
    lists = spy(monkeypatch, location, "journal_names")
    assert (len(names.names()), lists) == (2 * OLD + 1, [])
    assert Rank(tmp_path).path.name in names.names()


def test_a_folder_whose_times_never_change_is_listed_soon(tmp_path, monkeypatch, old, clock):
    monkeypatch.setattr(listing.Listing, "_stamp", lambda self: 0)
    names, new = settled(tmp_path, clock), Rank(tmp_path).path.name
    clock.now += listing.TRUST_SECONDS
    assert new in names.names()


def test_a_change_within_one_tick_of_the_folders_time_is_seen(tmp_path, monkeypatch, old, clock):
    monkeypatch.setattr(listing.Listing, "_stamp", lambda self: 0)
    names = listing.Listing(tmp_path)
    for _ in range(4):
        clock.now += 0.3
        assert Rank(tmp_path).path.name in names.names()
