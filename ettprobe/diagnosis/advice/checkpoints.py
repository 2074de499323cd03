"""How often the job saves, and what a save costs it."""

from collections.abc import Iterator

from ettprobe.diagnosis import failure_rates
from ettprobe.diagnosis.advice.case import Advice, Case, Pots, part, total
from ettprobe.diagnosis.advice.saving import Habit, last_write
from ettprobe.ledger.figures import gpu_count
from ettprobe.ledger.windows import Bounds
from ettprobe.speedups.interval import young_daly
from ettprobe.words import counted, duration, scaled

# The loss is flat around the best interval. With no failure seen, the best is only a guess.
OFF_BY, OFF_BY_UNFAILED = 1.5, 3.0
# What an asynchronous save still blocks for: a fixed part, and each rank's copy to host memory.
STAGING_SECONDS, STAGING_RATE, STAGING_SHARE = 0.1, 2e9, 0.2
LEAST_BLOCKING = 0.25  # seconds a save
SIGNALLED = ("preemption", "time_limit")


def no_checkpoints(case: Case) -> Iterator[Advice]:
    if case.report.checkpoints or not case.steps:
        return
    habit = case.habit
    lost, risk = _rolled_back(case), _at_risk(case)
    failures = counted(habit.failures, "failure")
    harm = f"{failures} threw away {duration(total(lost))} of steps"
    if risk > total(lost):
        harm = f"a failure now would throw away {duration(case.report.unsaved_seconds)} of steps"
    saving = 0.9 * total(lost)
    yield Advice(
        "no_checkpoints",
        "Save checkpoints",
        f"No save was seen, so {harm}.",
        "Save and resume with `ettprobe.Checkpointer`, which chooses its own interval.\n"
        "If the job does save, call `ettprobe.saved()` after each save.",
        part(lost, saving),
        {"failures": habit.failures, "lost_seconds": total(lost)},
        (saving / 2, total(lost) + case.report.unsaved_seconds),
        adds=-risk,
    )


def _at_risk(case: Case) -> float:
    """What a live job can expect to lose if it goes on as long again, at the published rate."""
    unsaved, gpus = case.report.unsaved_seconds, gpu_count(case.latest) if case.steps else 0
    nodes = max(gpus / failure_rates.GPUS_PER_NODE, 1)
    return unsaved * min(unsaved / failure_rates.node_mttf(nodes), 1.0)


def interval(case: Case) -> Iterator[Advice]:
    habit = case.habit
    if not habit.saves or not habit.interval:
        return
    blocked, lost = case.pots("checkpoint_save"), _rolled_back(case)
    if total(blocked) + total(lost) < case.least:
        return
    timed = total(blocked) > failure_rates.UNTIMED_SAVE * habit.saves
    save = total(blocked) / habit.saves if timed else case.step_seconds
    best, low, high = _best_intervals(case, habit, save)
    ratio = habit.interval / best
    if 1 / OFF_BY < ratio < OFF_BY or (not habit.failures and ratio > 1 / OFF_BY_UNFAILED):
        return
    every = max(round(best / case.step_seconds), 1)
    best = every * case.step_seconds
    # A save that ends an attempt stays, and steps that are never lost are not run twice.
    more_saves = (case.report.seconds["productive"] / best + habit.last_saves) * save
    more_saves -= habit.saves * save
    less_lost = total(lost) - habit.failures * best / 2
    takes = part(blocked, -more_saves) | part(lost, less_lost)
    # Saves that were not timed are no seconds to win.
    saving = less_lost - (more_saves if timed else max(more_saves, 0.0))
    # Each failure strikes anywhere between two saves.
    luck = best * min(habit.failures / 2, 1.28 * (habit.failures / 12) ** 0.5)
    evidence: dict[str, float | str] = {
        "save_seconds": save,
        "interval_seconds": habit.interval,
        "failures": habit.failures,
        "lost_seconds": total(lost),
        "best_interval_seconds": best,
        "best_interval_steps": every,
        "best_interval_low_seconds": low,
    }
    yield Advice(
        "checkpoint_interval",
        f"Save {'more' if ratio > 1 else 'less'} often",
        f"A save {'blocks for' if timed else 'was not timed, is taken to last'} {duration(save)}"
        f" and comes every {duration(habit.interval)}. {_certainty(habit, total(lost), low, high)}",
        f"Save {_every(every)} ({duration(best)}), not"
        f" {_every(round(habit.interval / case.step_seconds))}.\n"
        f"`ettprobe.Checkpointer(..., mtbf={max(habit.mtbf, 1):.0f})` finds that by itself.",
        takes,
        evidence | ({"best_interval_high_seconds": high} if high else {}),
        (saving - luck, saving + luck) if habit.failures else (saving - best / 2, saving),
        adds=total(takes) - saving,
    )


def _every(steps: int) -> str:
    return f"every {steps:,} steps" if steps > 1 else "after each step"


def _best_intervals(case: Case, habit: Habit, save: float) -> tuple[float, float, float | None]:
    # A save cannot begin until the one before is written.
    shortest = max(case.step_seconds, last_write(case.attempts).background or 0.0)

    def best(failures: float) -> float:
        return max(young_daly(save, habit.training / failures), shortest)

    fewest, most = failure_rates.count_range(habit.failures)
    return best(max(habit.failures, 1)), best(most), best(fewest) if fewest else None


def _certainty(habit: Habit, lost: float, low: float, high: float | None) -> str:
    if high is None:
        return (
            f"Nothing failed in {duration(habit.training)} of training, so the best interval"
            f" is likely over {duration(low)}; this advice allows for one failure in that time."
        )
    return (
        f"{counted(habit.failures, 'failure')} in {duration(habit.training)} of training"
        f" threw away {duration(lost) if lost else 'no step'}. From that count, Young's best"
        f" interval lies between {duration(low)} and {duration(high)}, 8 times in 10."
    )


def blocking_saves(case: Case) -> Iterator[Advice]:
    habit, blocked = case.habit, case.pots("checkpoint_save")
    hidden = habit.saves - habit.last_saves  # nothing runs beside a save that ends an attempt
    if hidden <= 0 or total(blocked) < max(case.least, LEAST_BLOCKING * habit.saves):
        return
    save, write = total(blocked) / habit.saves, last_write(case.attempts)
    staging = STAGING_SHARE * save
    if write.bytes:
        staging = STAGING_SECONDS + write.bytes / write.ranks / STAGING_RATE
    # A write that outlasts the interval holds up the next.
    gain = save - staging if write.background else min(save - staging, habit.interval)
    evidence: dict[str, float | str] = {"saves": habit.saves, "save_seconds": save}
    why = f"{counted(habit.saves, 'save')} blocked training for {duration(save)} each"
    if write.bytes:
        rate = write.bytes / (write.background or save)
        evidence |= {"bytes": write.bytes, "bytes_per_second": rate}
        why += f", to write {scaled(write.bytes, 'B')} at {scaled(rate, 'B/s')}"
    if write.background:
        evidence["background_seconds"] = write.background
        why += f", though they are asynchronous. A write takes {duration(write.background)}"
    yield Advice(
        "blocking_saves",
        "Stop waiting for saves" if write.background else "Save in the background",
        why + ".",
        _unblock(write.background, habit.interval, write.ranks < case.latest.world_size),
        part(blocked, gain * hidden),
        evidence,
        ((gain - staging) * hidden, min(gain + staging / 2, save) * hidden),
    )


def _unblock(background: float | None, interval: float, few_writers: bool) -> str:
    if background is None:
        change = "Save with `ettprobe.Checkpointer` or `torch.distributed.checkpoint.async_save`."
        return change + "\nBoth also spread the writing over all ranks." * few_writers
    if background > interval:
        return (
            f"Leave at least {duration(background)} between saves, or write to faster storage:"
            " each save waits for the one before."
        )
    return (
        "Wait for a save's future only just before the next save, and stage in pinned memory"
        " (`async_stager=DefaultStager()`).\n`ettprobe.Checkpointer` does the waiting for you."
    )


def save_on_signal(case: Case) -> Iterator[Advice]:
    warned = [failure for failure in case.report.failures if failure.cause in SIGNALLED]
    habit = case.habit
    if not warned or not habit.saves:
        return
    attempts = {failure.attempt for failure in warned}
    lost = {pot: seconds for pot, seconds in _rolled_back(case).items() if pot.attempt in attempts}
    yield Advice(
        "save_on_signal",
        "Save when the scheduler gives notice",
        f"The scheduler ended {counted(len(warned), 'attempt')}, which threw away"
        f" {duration(total(lost))} of steps.",
        "Use `ettprobe.Checkpointer`, which saves on the signal. Under Slurm, ask for notice with"
        " `sbatch --signal=TERM@120`.",
        lost,
        {"attempts": len(warned), "lost_seconds": total(lost)},
        adds=len(warned) * case.report.seconds["checkpoint_save"] / habit.saves,
    )


def no_resume(case: Case) -> Iterator[Advice]:
    takes: Pots = {}
    for index, account in enumerate(case.timeline.accounts[:-1]):
        if account.lost_steps and (saved := case.habit.saved.get(account.attempt)):
            safe = Bounds(account.reach.since, account.reach.clamp(saved))
            wasted = account.total(None, safe) - account.kept_total(None, safe)
            takes |= part(case.pots("lost", attempt=index), wasted)
    yield Advice(
        "no_resume",
        "Resume from the latest checkpoint",
        f"{duration(total(takes))} of steps were saved, but the next attempt began before them.",
        "Load the newest checkpoint at every start, as `ettprobe.Checkpointer`'s `restore()` does."
        "\nIf the job does, say so with `ettprobe.resumed_from(step)`.",
        takes,
        {"saved_but_lost_seconds": total(takes)},
    )


def _rolled_back(case: Case) -> Pots:
    """The steps that each attempt completed after its last save, and lost."""
    pots: Pots = {}
    for index, account in enumerate(case.timeline.accounts):
        if account.attempt.outcome in ("failed", "stopped") and account.lost_steps:
            saved = account.reach.clamp(case.habit.saved.get(account.attempt, 0))
            unsaved = account.total(None, Bounds(saved, account.reach.until))
            pots |= part(case.pots("lost", attempt=index), min(account.lost_step_seconds, unsaved))
    return pots
