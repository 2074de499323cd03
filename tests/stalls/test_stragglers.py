"""Hand-written journals, in which each rank's own time is known."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from synthetic import EPOCH, STEP, Process, Rank, report

from ettprobe.diagnosis.stragglers import _joined, exposed_communication
from ettprobe.journal.reader import RunJournals
from ettprobe.ledger import book, chunks
from ettprobe.ledger.paces import SLICES, Spread
from ettprobe.ledger.timeline import lay_out
from ettprobe.record.paces import next_sample

COLLECTIVE = 0.05


def job(folder, size, steps, busy, wait=lambda rank, step: 0.0, collecting=None):
    """Lock-step: each step ends when its slowest rank has come through the collective."""
    ranks = [Rank(folder, rank=rank, world_size=size, host=f"h{rank}") for rank in range(size)]
    rows, t = [[] for _ in ranks], 0.0
    for step in range(steps):
        own = [(wait(rank, step), busy(rank, step)) for rank in range(size)]
        end = t + max(map(sum, own)) + COLLECTIVE
        for number, (rank, (waited, worked)) in enumerate(zip(ranks, own, strict=True)):
            rows[number] += [(16, t, t + waited)] * bool(waited) + [(STEP, t, end)]
            if next_sample(step) == step:
                blocked = end - t - waited - worked
                rows[number].append((rank.kind("sample/blocked", "count"), step, blocked))
                if collecting:
                    rows[number].append((rank.kind("sample/gc", "count"), step, collecting(number)))
        t = end
    for rank, own in zip(ranks, rows, strict=True):
        rank.t = t
        rank.rows(own).wait(0).end()
    return ranks


def named(folder):
    return [(one.rank, one.kind) for one in report(folder).stragglers]


jobs = given(st.integers(2, 9), st.integers(40, 300), st.floats(0, 0.05), st.integers(0, 999))


@jobs
@settings(max_examples=25)
def test_a_rank_a_tenth_slower_is_found(tmp_path_factory, size, steps, noise, seed):
    dice, folder = random.Random(seed), tmp_path_factory.mktemp("job")
    slow, kind = dice.randrange(size), dice.choice(["compute", "data"])
    lengths = [dice.uniform(0.7, 1.3) for _ in range(steps)]  # as all ranks' batches vary

    def extra(rank, step, when):
        return 0.1 * lengths[step] * (rank == slow and kind == when)

    def busy(rank, step):
        return lengths[step] * dice.gauss(1, noise) + extra(rank, step, "compute")

    job(folder, size, steps, busy, lambda rank, step: 0.01 + extra(rank, step, "data"))
    assert named(folder) == [(slow, kind)]


@jobs
@settings(max_examples=25)
def test_even_ranks_raise_no_alarm(tmp_path_factory, size, steps, noise, seed):
    dice, folder = random.Random(seed), tmp_path_factory.mktemp("job")
    hiccup = dice.randrange(size), dice.randrange(steps)
    speeds = [dice.uniform(1, 1.02) for _ in range(size)]

    def busy(rank, step):
        return speeds[rank] * dice.lognormvariate(0, 6 * noise) + 30 * ((rank, step) == hiccup)

    job(folder, size, steps, busy, lambda rank, step: dice.expovariate(10))
    assert named(folder) == []


@given(st.integers(2, 6), st.sampled_from([1, 2, 8, 32, 0]), st.booleans(), st.integers(0, 999))
@settings(max_examples=25)
def test_ranks_that_are_slow_by_turns_raise_none(tmp_path_factory, size, turn, loader, seed):
    dice, folder = random.Random(seed), tmp_path_factory.mktemp("job")
    steps = max(turn * size, 50) + dice.randrange(200)
    slow = [step // turn % size if turn else dice.randrange(size) for step in range(steps)]

    def extra(rank, step):
        return 0.5 * (rank == slow[step])

    if loader:
        job(folder, size, steps, lambda rank, step: 1.0, extra)
    else:
        job(folder, size, steps, lambda rank, step: 1.0 + extra(rank, step))
    assert named(folder) == []


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_few_long_pauses_do_not_hide_it(tmp_path, size):
    pauses = {(0, 7): 1.5, (0, 30): 1.0, (size - 1, 19): 1.0}
    job(tmp_path, size, 40, lambda r, step: 1 + 0.1 * (r == 1) + pauses.get((r, step), 0))
    (slow,) = report(tmp_path).stragglers
    assert (slow.rank, slow.seconds) == (1, approx(4.0, rel=0.05))


def test_starved_ranks_that_differ_a_little_raise_none(tmp_path):
    job(tmp_path, 2, 80, lambda r, step: 1 + 0.1 * r, lambda r, step: 5.1 - 0.1 * r)
    assert named(tmp_path) == []


def test_the_cost_over_several_blocks(tmp_path):
    steps = chunks.BLOCK_STEPS + 4000
    job(tmp_path, 3, steps, lambda rank, step: 1.0 + 0.2 * (rank == 2 and step >= 8000))
    result = report(tmp_path)
    (slow,) = result.stragglers
    assert (slow.rank, slow.host, slow.reason) == (2, "h2", None)
    assert slow.seconds == approx(0.2 * (steps - 8000), rel=0.02)
    now = EPOCH + 1e7
    (run,) = book.Ledger().runs(RunJournals(tmp_path).refresh(), now)
    assert exposed_communication(lay_out(run, now)) == approx(COLLECTIVE * steps, rel=0.02)
    assert not any("sample" in name for name in run.attempts[0].fold.count_names())


def test_two_slow_ranks_share_one_cost(tmp_path):
    job(tmp_path, 8, 60, lambda rank, step: 1.25 if rank in (0, 5) else 1.0)
    found = [(one.rank, one.seconds, one.slower_by) for one in report(tmp_path).stragglers]
    assert found == [(rank, approx(7.5), approx(0.25)) for rank in (0, 5)]


@pytest.mark.parametrize(("seconds", "reason"), [(0.18, "garbage collection"), (0.02, None)])
def test_garbage_collection(tmp_path, seconds, reason):
    job(tmp_path, 2, 40, lambda r, step: 1 + 0.2 * r, collecting=lambda r: 0.01 + seconds * r)
    assert [one.reason for one in report(tmp_path).stragglers] == [reason]


@pytest.mark.parametrize(
    ("bits", "reason"), [(0x44, "GPU throttling (hardware thermal)"), (0x4, None)]
)
def test_throttling_that_the_others_do_not_share(tmp_path, bits, reason):
    for number, rank in enumerate(job(tmp_path, 2, 40, lambda rank, step: 1 + 0.2 * rank)):
        rank.event("device", type="cuda", name="H100", uuid=f"gpu{number}")
        monitor = Process(tmp_path, role="monitor", host=f"h{number}")
        kind = monitor.kind(f"gpu{number}/throttle_reasons", "gauge")
        monitor.rows([(kind, 0.0, 0x4), (kind, 5.0, bits if number else 0x4)]).wait(50)
    assert [one.reason for one in report(tmp_path).stragglers] == [reason]


def test_measured_steps_are_few_and_in_no_rhythm():
    chosen = [step for step in range(1000, 65_000) if next_sample(step) == step]
    assert len(chosen) == approx(64_000 / 32, abs=2)
    for period in (2, 3, 8, 10, 32):
        shares = [sum(step % period == phase for step in chosen) for phase in range(period)]
        assert min(shares) > 0.5 * len(chosen) / period
    assert all(step <= next_sample(step) < step + 64 for step in range(2000))


@pytest.mark.parametrize("seed", range(20))
def test_blocks_with_any_ranks_and_slices_join_as_one(seed):
    chance, spreads = np.random.default_rng(seed), []
    for width in chance.integers(1, SLICES + 1, chance.integers(1, 9)):
        ranks = chance.permutation(6)[: chance.integers(2, 7)]
        seconds, variance = chance.random((2, len(ranks)))
        spreads.append(Spread(ranks, seconds, chance.random((len(ranks), width)), variance))
    columns = [(one.ranks, column) for one in spreads for column in one.slices.T]
    slices, seconds = np.zeros((6, SLICES)), np.zeros(6)
    for index, (ranks, column) in enumerate(columns):
        slices[ranks, index * SLICES // len(columns)] += column
    for one in spreads:
        seconds[one.ranks] += one.seconds
    found = _joined(spreads)
    assert found[0].tolist() == np.flatnonzero(seconds).tolist()
    assert (found[1], found[2]) == (approx(seconds[found[0]]), approx(slices[found[0]]))
