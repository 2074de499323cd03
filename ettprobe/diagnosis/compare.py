"""What changed between two runs, for the same amount of work. docs/views.md has the rules."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from ettprobe.diagnosis.gates import Gate, Limit, judge
from ettprobe.ledger.categories import CATEGORIES, label_of
from ettprobe.ledger.coverage import CATEGORIES_OF
from ettprobe.ledger.report import SCHEMA, Report

SAME_SHARE = 0.02  # of the wall time: less than this is no cause
MOSTLY_AT_ENDS = 0.6  # up to half may be only the last of a series, which grows with the run
_STARTING = ("launch", "init", "compile")


class Side(msgspec.Struct):
    """A run's own figures, whatever its length."""

    run: str
    state: str
    world_size: int
    wall_seconds: float
    steps: int  # kept
    step_seconds: float | None
    failures: int
    failure_seconds: float
    ett: float | None
    mfu: float | None
    time_to_start_seconds: float | None


class Change(msgspec.Struct):
    a: float | None
    b: float | None
    change: float | None  # b - a


class Work(msgspec.Struct):
    """What both runs are brought down to."""

    unit: str  # tokens, samples or steps
    amount: int
    a_share: float  # of all that A did
    b_share: float


class Cause(msgspec.Struct):
    category: str
    phase: str | None  # the stage or named phase that holds most of the change
    seconds: float  # above 0 if B took longer


class Comparison(msgspec.Struct, kw_only=True):
    schema: int = SCHEMA
    a: Side
    b: Side
    work: Work | None  # None if the runs are compared as they are
    wall_seconds: Change
    ett: Change
    mfu: Change
    time_to_start_seconds: Change
    seconds: dict[str, Change]
    phases: dict[str, Change]
    main_cause: Cause | None
    gates: list[Gate] = []
    warnings: list[str]


class _Scaled(NamedTuple):
    seconds: dict[str, float]
    phases: dict[str, float]
    parents: dict[str, str]  # each phase's category
    wall: float
    ett: float | None


def compare(a: Report, b: Report, limits: Sequence[Limit] = ()) -> Comparison:
    work = _work(a, b)
    first, second = _scaled(a, work.a_share if work else 1), _scaled(b, work.b_share if work else 1)
    seconds = {name: _change(first.seconds[name], second.seconds[name]) for name in CATEGORIES}
    phases = {
        name: _change(first.phases.get(name, 0.0), second.phases.get(name, 0.0))
        for name in first.phases | second.phases
    }
    result = Comparison(
        a=_side(a),
        b=_side(b),
        work=work,
        wall_seconds=_change(first.wall, second.wall),
        ett=_change(first.ett, second.ett),
        mfu=_change(a.goodput.model, b.goodput.model),
        time_to_start_seconds=_change(a.time_to_start_seconds, b.time_to_start_seconds),
        seconds=seconds,
        phases=phases,
        main_cause=_main_cause(seconds, phases, first.parents | second.parents, first.wall),
        warnings=list(_warnings(a, b, work)),
    )
    for limit in limits:
        figure: Change = getattr(result, limit.figure)
        why = _why_unknown(limit.figure, *(("A", a) if figure.a is None else ("B", b)))
        result.gates.append(judge(limit, figure.a, figure.b, why))
    return result


def _why_unknown(figure: str, letter: str, report: Report) -> str:
    parts = ("flops", "peak") if figure == "mfu" and report.ett is not None else ("steps",)
    remedies = (report.coverage[part].remedy for part in parts if part in report.coverage)
    return f"{letter} has none: {next(filter(None, remedies), 'it kept no step')}"


def _change(a: float | None, b: float | None) -> Change:
    return Change(a, b, None if a is None or b is None else b - a)


def _side(report: Report) -> Side:
    return Side(
        run=report.run,
        state=report.state,
        world_size=report.world_size,
        wall_seconds=report.wall_seconds,
        steps=report.steps.kept or 0,
        step_seconds=report.step_seconds.usual,
        failures=len(report.failures),
        failure_seconds=sum(failure.cost_seconds for failure in report.failures),
        ett=report.ett,
        mfu=report.goodput.model,
        time_to_start_seconds=report.time_to_start_seconds,
    )


def _work(a: Report, b: Report) -> Work | None:
    """The smaller run's, so that nothing is extrapolated. A crash must not pass for a short run."""
    for unit in ("tokens", "samples", "steps"):
        done = getattr(a, unit).kept, getattr(b, unit).kept
        if all(done):
            is_cut_short = b.state == "failed" and done[1] < done[0]
            least = min(done)
            return None if is_cut_short else Work(unit, least, least / done[0], least / done[1])
    return None


def _scaled(report: Report, share: float) -> _Scaled:
    """Had the run done only this share of its work."""
    factors = {name: 1 - (1 - _paid_once(report, name)) * (1 - share) for name in CATEGORIES}
    seconds = {name: report.seconds[name] * factors[name] for name in CATEGORIES}
    parents, wall = _parents(report), sum(seconds.values())
    phases = {name: spent * factors[parents[name]] for name, spent in report.phases.items()}
    ett = seconds["productive"] / wall if report.ett is not None and wall else None
    return _Scaled(seconds, phases, parents, wall, ett)


def _paid_once(report: Report, category: str) -> float:
    """The part of a category that a shorter run would pay too. Restarts grow with the length."""
    if category == "shutdown":
        return 1 / max(sum(attempt.outcome != "failed" for attempt in report.attempts), 1)
    if category == "checkpoint_save" and report.checkpoints == 1:
        return 1.0
    if category in ("eval", "checkpoint_save", "other"):
        share = report.seconds_at_ends.get(category, 0.0) / (report.seconds[category] or 1.0)
        return min(share, 1.0) if share > MOSTLY_AT_ENDS else 0.0
    if report.window is not None and report.window.since > report.started_at:
        return 0.0
    began_loaded = len(report.attempts) == 1 or bool(report.attempts[0].resumed_from)
    starts = category in _STARTING or (category == "checkpoint_load" and began_loaded)
    return starts / len(report.attempts)


def _parents(report: Report) -> dict[str, str]:
    """A user's own name is under init if that has room for it, and else under other."""
    parents = {name: label_of(name).category for name in report.phases}
    room = report.seconds["init"] - sum(s for n, s in report.phases.items() if parents[n] == "init")
    for name, seconds in sorted(report.phases.items(), key=lambda item: -item[1]):
        if parents[name] == "other" and seconds <= room + 1e-5:
            parents[name], room = "init", room - seconds
    return parents


def _main_cause(
    seconds: dict[str, Change], phases: dict[str, Change], parents: dict[str, str], wall: float
) -> Cause | None:
    """The largest change in the direction of the whole."""
    changes = {name: one.change or 0.0 for name, one in seconds.items()}
    total = sum(changes.values())
    if max(abs(total), *map(abs, changes.values())) <= SAME_SHARE * wall:
        return None
    sign = 1 if total >= 0 else -1
    category = max(changes, key=lambda name: sign * changes[name])
    inside = {n: sign * (one.change or 0.0) for n, one in phases.items() if parents[n] == category}
    phase = max(inside, key=inside.__getitem__, default=None)
    is_most = phase is not None and inside[phase] >= abs(changes[category]) / 2
    return Cause(category, phase if is_most else None, changes[category])


def _warnings(a: Report, b: Report, work: Work | None) -> Iterator[str]:
    for letter, report, other in (("A", a, b), ("B", b, a)):
        if report.state == "running":
            yield f"{letter} is still running"
        if not report.steps.kept:
            yield f"{letter} kept no step, so the runs are compared as they are"
        for part, (category, *_) in CATEGORIES_OF.items():
            unseen = part in report.coverage and report.coverage[part].source is None
            if (
                part != "steps"
                and unseen
                and other.seconds[category]
                and not report.seconds[category]
            ):
                yield f"{category} is unseen in {letter}; if it had any, that counts as steps"
        if report.flops.lower_bound:
            yield f"{letter}'s MFU is a lower bound"
    if work is None and a.steps.kept and b.steps.kept:
        yield "B failed before it had done as much as A, so the runs are compared as they are"
    if work is not None and work.unit == "steps" and a.world_size != b.world_size:
        yield "the runs differ in ranks, so their steps may differ in size; count tokens in both"
    peaks = [[peak.flops_per_second for peak in report.flops.peaks] for report in (a, b)]
    if all(peaks) and peaks[0] != peaks[1]:
        yield "the two MFUs are shares of different peaks"
