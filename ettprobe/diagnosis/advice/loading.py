"""Waits for data: in every step, and for the first batch."""

import math
from collections.abc import Iterator

from ettprobe.diagnosis.advice.case import LEAST_ONCE, Advice, Case, Pots, part, total
from ettprobe.journal.events import Loader
from ettprobe.words import counted, duration, percent

LEAST_SHARE_OF_STEP = 0.03
HANDOVER_SECONDS = 0.0005  # what taking a ready batch from a worker costs
HEADROOM = 1.25  # workers beyond the bare need, as batches vary
OVERLAP_SHARE = 0.8  # of the shorter of two things that run side by side


def starvation(case: Case) -> Iterator[Advice]:
    waits, step = case.pots("data_wait"), case.step_seconds
    wait = total(waits) / case.steps if step else 0.0
    if wait - HANDOVER_SECONDS <= LEAST_SHARE_OF_STEP * step or total(waits) < case.least:
        return
    loader = _training_loader(case)
    why = f"Each step of {duration(step)} waited {duration(wait)} for its batch"
    why += f", {percent(wait / (wait + step))} of the loop."
    evidence: dict[str, float | str] = {"wait_seconds": wait, "step_seconds": step}
    if loader is None:
        change, left = _unknown_source(wait, step)
    else:
        change, left = _more_workers(case, loader, wait, evidence)
        why += f" The DataLoader has {counted(loader.workers, 'worker')}."
    saving = (wait - max(left, HANDOVER_SECONDS)) * case.steps
    spread = None if loader and loader.cpu_seconds is not None else (saving / 2, total(waits))
    title = "Feed the steps faster"
    yield Advice("loader_starvation", title, why, change, part(waits, saving), evidence, spread)


def _training_loader(case: Case) -> Loader | None:
    """Of several, the one that is likeliest to be short of workers."""
    fold = case.latest.fold
    loaders = {event.number: event for event in fold.lead.all(Loader)} if fold else {}
    return min(
        loaders.values(), key=lambda one: (one.workers, -(one.cpu_seconds or 0)), default=None
    )


def _unknown_source(wait: float, step: float) -> tuple[str, float]:
    workers = math.ceil(HEADROOM * wait / step)
    return (
        "Make batches ahead of the steps, in other processes: a DataLoader with"
        f" `num_workers={workers}`, or {math.ceil(1 + wait / step)} times the workers it has now."
    ), 0.0


def _more_workers(
    case: Case, loader: Loader, wait: float, evidence: dict[str, float | str]
) -> tuple[str, float]:
    """The change, and the wait in each step that it leaves."""
    step, cores = case.step_seconds, _cores_of_rank(case, loader)
    # Without workers a batch is made during the wait. With them, all are busy all the time.
    making = loader.workers * (wait + step) if loader.workers else wait
    starts = min((loader.epoch_start_seconds or 0.0) / (loader.epoch_steps or 1), wait)
    if loader.workers and starts > wait / 2:
        evidence |= {"workers": loader.workers, "epoch_steps": loader.epoch_steps or 0}
        return _shorter_starts(loader), wait - (starts if not loader.persistent else starts / 2)
    workers = max(math.ceil(HEADROOM * making / step), loader.workers + 1)
    # No epoch's first batch is made ahead.
    left = making / loader.epoch_steps if loader.epoch_steps else 0.0
    cpu, note = loader.cpu_seconds or 0.0, ""
    if cpu > cores * step:
        workers, left = max(round(cores * making / cpu), 1), cpu / cores - step
        note = (
            f"\nA step's data takes {duration(cpu)} of CPU and a rank has {cores:.3g} cores. To end"
            f" the waits, give each rank {math.ceil(cpu / step)}, or decode ahead of the job."
        )
    evidence |= {"workers": loader.workers, "best_workers": workers, "cores_per_rank": cores}
    if workers <= loader.workers:
        return note.strip(), 0.0
    keep = ", persistent_workers=True" if loader.epoch_steps and not loader.persistent else ""
    return f"Give the DataLoader `num_workers={workers}{keep}`.{note}", left


def _shorter_starts(loader: Loader) -> str:
    why = f"the loader starts afresh every {counted(loader.epoch_steps or 0, 'step')}"
    longer = "draw from one iterator whose sampler never ends"
    if loader.persistent:
        return f"Make the epochs longer, or {longer}: {why}."
    return f"Give the DataLoader `persistent_workers=True`, or better {longer}: {why}."


def _cores_of_rank(case: Case, loader: Loader) -> float:
    host = case.latest.lead.host
    beside = (one for one in case.latest.journals.values() if one.process.host == host)
    theirs = (one.last(Loader) or loader for one in beside)
    return loader.cores / max(sum(one.first_core == loader.first_core for one in theirs), 1)


def slow_first_batch(case: Case) -> Iterator[Advice]:
    usual = total(case.pots("data_wait")) / case.steps if case.steps else 0.0
    slow = {
        pot: seconds
        for pot, seconds in case.pots("init", "first_batch").items()
        # Where no step is seen, every wait looks like the first.
        if seconds >= LEAST_ONCE + 2 * usual and case.attempts[pot.attempt].steps
    }
    if not slow:
        return
    first = total(case.pots("init", "first_batch", attempt=0))
    mean = total(slow) / len(slow)
    compiling = {pot: total(case.pots("compile", None, attempt=pot.attempt)) for pot in slow}
    takes: Pots = {pot: seconds / 2 for pot, seconds in slow.items()}
    spread: tuple[float, float] | None = 0.0, total(slow)
    loader = _training_loader(case)
    # Without workers, nothing runs beside the training thread.
    workers = " Give the DataLoader `num_workers=1` or more first." * bool(
        loader and not loader.workers
    )
    if case.attempts[0].steps and min(slow.values()) > 3 * first:
        change = (
            "Restore the loader's position (torchdata's `StatefulDataLoader`), and skip no batches:"
            f" the first attempt waited only {duration(first)}."
        )
        takes, spread = {pot: seconds - first for pot, seconds in slow.items()}, None
    elif total(compiling) >= total(slow) / 2:
        change = (
            "Compile while the loader's workers start:"
            f" `loader = ettprobe.warm_up(step, stand_in_batch, model, loader=loader)`.{workers}"
        )
        takes = {pot: OVERLAP_SHARE * min(seconds, compiling[pot]) for pot, seconds in slow.items()}
        spread = None
    else:
        change = (
            "Build the dataset's index or shuffle buffer once, ahead of the job.\n"
            "Or call `batches = iter(loader)` before building the model and loop over `batches`,"
            f" so that the workers start meanwhile.{workers}"
        )
    yield Advice(
        "slow_first_batch",
        "Get the first batch sooner",
        f"The first batch took {duration(mean)}{f', in {len(slow)} attempts' * (len(slow) > 1)}.",
        change,
        takes,
        {"first_batch_seconds": mean, "attempts": len(slow)},
        spread,
    )
