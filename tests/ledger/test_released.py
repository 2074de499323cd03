"""A journal that a release wrote opens, whole, in every later one."""

import json
from pathlib import Path

from pytest import approx

import ettprobe

RELEASED = Path(__file__).with_name("released")
# Advice may get better. What was measured may not change.
WORDING = {"verdict", "findings", "evidence", "next", "remedy"}


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else [("len", len(value)), *enumerate(value)]
    inner = (leaves(item, (*path, key)) for key, item in items if key not in WORDING)
    return {path: leaf for found in inner for path, leaf in found.items()}


def test_format_1():
    """From `make demo`: 200 steps on two ranks. Rank 1 was killed after 95, with a save at 70."""
    report = ettprobe.report(RELEASED / "format-1")
    assert (report.state, report.ranks_seen, report.warnings) == ("finished", 2, [])
    assert (report.steps.kept, report.steps.lost, report.checkpoints) == (200, 25, 3)
    assert [(failure.rank, failure.cause) for failure in report.failures] == [(1, "killed")]
    assert (report.attempts[1].resumed_from, report.flops.model) == (70, 2175585484800)
    figures = report.wall_seconds, report.ett, report.goodput.model, *report.time_to_recover_seconds
    assert figures == approx((59.927, 0.6198, 0.3083, 6.680), abs=1e-3)


def test_format_1_with_troubles_agrees_with_its_trainers_log():
    """Two DDP ranks under torchrun. Rank 1 is slow, sleeps for 6 s once, and fails three times.

    The GPUs and Slurm were stand-ins, and the folders in its stacks were renamed.
    """
    report = ettprobe.report(RELEASED / "format-1-troubles")
    assert (report.steps.kept, report.steps.lost, report.checkpoints) == (140, 7 + 5 + 12, 7)
    assert [attempt.resumed_from for attempt in report.attempts] == [0, 40, 60, 60]
    failures = [(failure.rank, failure.cause) for failure in report.failures]
    assert failures == [(1, "cuda_oom"), (1, "hang"), (1, "unknown")]  # the last, a segfault
    assert report.time_to_recover_seconds == approx([8.63, 15.39, 6.81], abs=0.05)
    assert report.seconds["stall"] == approx(6 + 10, abs=0.2)  # the sleep, and --hang-timeout
    assert (report.tokens.kept, report.flops.model) == (280 * 512, 280 * 5 * 2 * 8 * 64 * 128)
    assert [(slow.rank, slow.kind) for slow in report.stragglers] == [(1, "compute")]
    assert ([gpu.xids for gpu in report.gpus], report.warnings) == ([[], [13]], [])


def test_format_1_with_troubles_gives_each_figure_that_its_release_gave():
    folder = RELEASED / "format-1-troubles"
    then = leaves(json.loads((folder / "report.json").read_text()))
    now = leaves(json.loads(ettprobe.report(folder).to_json()))
    for path, value in then.items():
        expected = approx(value, rel=1e-12, abs=1e-4) if isinstance(value, float) else value
        assert now[path] == expected, path
