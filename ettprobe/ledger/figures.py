"""The Report's figures, from a run's timeline."""

from collections import Counter, defaultdict
from itertools import chain

import numpy as np

from ettprobe.journal import events
from ettprobe.journal.events import Compile, Device
from ettprobe.journal.reader import Journal
from ettprobe.journal.rows import SAMPLES, TOKENS
from ettprobe.ledger import compute, coverage
from ettprobe.ledger.attempts import Attempt
from ettprobe.ledger.attribution import Account
from ettprobe.ledger.blocks import BUCKETS
from ettprobe.ledger.categories import CATEGORIES, INFRA
from ettprobe.ledger.lineage import Run
from ettprobe.ledger.report import (
    AttemptReport,
    Compiles,
    Goodput,
    KeptAndLost,
    RankReport,
    Recompile,
    Report,
    Rolling,
    SetupCalls,
    StepTimes,
)
from ettprobe.ledger.spans import Floats
from ettprobe.ledger.timeline import Timeline

MAX_RECOMPILES = 20


def figures(
    timeline: Timeline, name: str, monitors: list[Journal], peak_flops: float | None
) -> Report:
    accounts, run = timeline.accounts, timeline.run
    last = accounts[-1].attempt
    trained = next((attempt for attempt in reversed(run.attempts) if attempt.steps), None)
    latest = trained or last
    seconds = timeline.seconds.by_category()
    held = sum(seconds.values()) - timeline.seconds.by_phase().get("queue", 0.0)
    tokens = _kept_and_lost(timeline, TOKENS)
    work = compute.measure(timeline, tokens.kept, peak_flops)
    overall = _ratios(timeline, work.mfu)
    return Report(
        run=name,
        labels={k: text for given in timeline.of_accounts(_labels) for k, text in given.items()},
        run_number=1,
        runs_in_folder=1,
        state="running" if timeline.running else last.outcome,  # type: ignore[arg-type]
        world_size=latest.world_size,
        ranks_seen=len(latest.journals),
        lead_host=_lead_host(run.attempts),
        started_at=accounts[0].attempt.start,
        wall_seconds=overall.wall_seconds,
        ett=overall.ett,
        ett_without_queue=seconds["productive"] / held if trained and held > 0 else None,
        seconds=seconds,
        phases=timeline.seconds.by_phase(),
        time_to_start_seconds=next(iter(timeline.training_starts().values()), None),
        time_to_recover_seconds=timeline.recoveries(),
        unsaved_seconds=timeline.unsaved(),
        last_step_at=latest.last_step,
        steps=KeptAndLost(sum(a.kept_steps for a in accounts), sum(a.lost_steps for a in accounts)),
        step_seconds=_step_times(timeline, trained),
        tokens=tokens,
        samples=_kept_and_lost(timeline, SAMPLES),
        checkpoints=run.written,
        compiles=_compiles(timeline),
        setup_calls=_setup_calls(latest),
        flops=work.flops,
        goodput=overall.goodput,
        recent=work.recent,
        gpu_hours=_gpu_hours(timeline),
        ranks=_ranks(last),
        attempts=timeline.each("attempts", lambda index: _attempt(accounts[index], run)),
        coverage=coverage.coverage(timeline, work, tokens.kept is not None, monitors),
        warnings=list(coverage.warnings(timeline, work)),
    )


def _labels(account: Account) -> dict[str, str]:
    options = account.attempt.processes[0].owner.last(events.Options)
    return options.labels if options else {}


def _lead_host(attempts: list[Attempt]) -> str | None:
    leads = (life for attempt in reversed(attempts) for life in attempt.lives if life.rank == 0)
    return next((life.host for life in leads), None)


def ratios(timeline: Timeline, peak_flops: float | None) -> Rolling:
    return _ratios(timeline, compute.measure(timeline, None, peak_flops).mfu)


def _ratios(timeline: Timeline, mfu: float | None) -> Rolling:
    seconds = timeline.seconds.by_category()
    wall = sum(seconds.values())
    if not wall or not any(account.attempt.steps for account in timeline.accounts):
        return Rolling(wall, None, Goodput())
    available = wall - sum(seconds[category] for category in INFRA)
    infra = available / wall
    framework = seconds["productive"] / available if available > 0 else 0.0
    training = None if mfu is None else infra * framework * mfu
    return Rolling(wall, seconds["productive"] / wall, Goodput(infra, framework, mfu, training))


def _kept_and_lost(timeline: Timeline, name: str) -> KeptAndLost:
    counted, known, every, kept = zip(*timeline.of_accounts(_count, name), strict=True)
    if not any(counted) or not all(known):
        return KeptAndLost(None, None)
    return KeptAndLost(round(sum(kept)), round(sum(every) - sum(kept)))


def _count(account: Account, name: str) -> tuple[bool, bool, float, float]:
    """Whether it has this count, and that of all ranks; the sum of all steps, and of kept ones."""
    attempt, steps = account.attempt, account.completed
    if attempt.fold is None or not attempt.steps:
        return False, True, 0.0, 0.0
    is_counted, is_known = name in attempt.fold.count_names(), compute.knows_sum(attempt, name)
    return is_counted, is_known, account.total(name, steps), account.kept_total(name, steps)


def _step_times(timeline: Timeline, trained: Attempt | None) -> StepTimes:
    *counts, total = np.sum(timeline.of_accounts(_durations), axis=0).tolist()
    return StepTimes(
        usual=trained.fold.blocks[-1].usual if trained and trained.fold else None,
        total=total,
        buckets=list(zip(BUCKETS, map(round, counts), strict=True)),
    )


def _durations(account: Account) -> Floats:
    fold = account.attempt.fold
    return fold.blocks[-1].durations_so_far if fold and fold.blocks else np.zeros(len(BUCKETS) + 1)


def _forward_compiles(account: Account) -> list[Compile]:
    fold = account.attempt.fold
    return [event for event in fold.lead.all(Compile) if not event.backward] if fold else []


def _compiles(timeline: Timeline) -> Compiles:
    forward = list(chain.from_iterable(timeline.of_accounts(_forward_compiles)))
    counts: Counter[tuple[str | None, str | None]] = Counter()
    seconds: dict[tuple[str | None, str | None], float] = defaultdict(float)
    for event in forward:
        if not event.id.endswith("/0"):
            counts[event.function, event.reason] += 1
            seconds[event.function, event.reason] += event.seconds
    worst = sorted(seconds, key=seconds.__getitem__, reverse=True)[:MAX_RECOMPILES]
    return Compiles(len(forward), [Recompile(*key, counts[key], seconds[key]) for key in worst])


def _setup_calls(attempt: Attempt) -> list[SetupCalls]:
    found = attempt.fold.lead.all(events.SetupCalls) if attempt.fold else []
    calls = [SetupCalls(call.op, call.caller, call.count, call.seconds) for call in found]
    return sorted(calls, key=lambda call: -call.seconds)


def _gpu_hours(timeline: Timeline) -> dict[str, float] | None:
    counts = timeline.each("GPUs", lambda index: gpu_count(timeline.accounts[index].attempt))
    if not any(counts):
        return None
    # An attempt that died before it reached its GPUs held as many as the one before or after.
    count = next(filter(None, counts))
    held = np.array([count := own or count for own in counts]) / 3600
    spent = (held[:, None] * timeline.of_accounts(_by_category)).sum(axis=0)
    hours = dict(zip(CATEGORIES, spent.tolist(), strict=True))
    hours["downtime"] += float((held * timeline.held_idle).sum())
    return hours


def _by_category(account: Account) -> Floats:
    return np.array(list(account.seconds.by_category().values()))


def gpu_count(attempt: Attempt) -> int:
    gpus = sum(device.type != "cpu" for device in compute.devices(attempt))
    described = sum(journal.last(Device) is not None for journal in attempt.journals.values())
    return gpus and gpus + attempt.world_size - described


def _ranks(attempt: Attempt) -> list[RankReport]:
    if attempt.fold is None:
        return []
    hosts = {rank: journal.process.host for rank, journal in attempt.journals.items()}
    return [
        RankReport(rank, hosts[rank], progress.steps, progress.last_step, progress.data_wait)
        for rank, progress in attempt.fold.progress.items()
    ]


def _attempt(account: Account, run: Run) -> AttemptReport:
    attempt, origin = account.attempt, run.origins[account.attempt]
    known = attempt.steps or origin.source not in ("scratch", "assumed")
    return AttemptReport(
        outcome=attempt.outcome,
        resumed_from=origin.steps if known else None,
        resume_source=origin.source if known else None,
        started_at=attempt.start,
        seconds=attempt.end - attempt.start,
        world_size=attempt.world_size,
        steps=KeptAndLost(account.kept_steps, account.lost_steps),
        open_phase=account.open_phase,
        hosts=sorted({life.host for life in attempt.processes}),
    )
