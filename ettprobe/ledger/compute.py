"""FLOPs, and how much of the devices' peak they used."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

from ettprobe.journal.events import Device, Model, Options, Uncounted
from ettprobe.journal.rows import COUNTED_FLOPS, DECLARED_FLOPS, ESTIMATED, SAMPLES, TOKENS
from ettprobe.ledger.attempts import Attempt
from ettprobe.ledger.attribution import Account
from ettprobe.ledger.peaks import Peak, peak_of
from ettprobe.ledger.report import Flops, PeakUsed, Recent
from ettprobe.ledger.timeline import Timeline

RECENT_STEPS = 50
MODEL = ("model",)
HARDWARE = ("model", "recompute", "optimizer")
FULL_ATTENTION = ("model", "masked")


class _Cards(NamedTuple):
    """Devices of one kind."""

    name: str
    peak: Peak | None
    number: int


@dataclass
class _Work:
    """The FLOPs of some steps of one attempt, by use, dtype and op family."""

    amounts: dict[tuple[str, str, str], float]
    declared: bool
    cards: list[_Cards]
    seconds: float

    def sum(self, uses: tuple[str, ...]) -> float:
        return sum(amount for key, amount in self.amounts.items() if key[0] in uses)

    def seconds_at_peak(self, uses: tuple[str, ...]) -> float | None:
        total = 0.0
        for (use, dtype, _), amount in self.amounts.items():
            if use in uses and amount:
                rates = [_rate(peak, dtype) * number for _, peak, number in self.cards]
                if not rates or not all(rates):
                    return None
                total += amount / sum(rates)
        return total


@dataclass
class Compute:
    flops: Flops = field(default_factory=Flops)
    mfu: float | None = None
    recent: Recent = field(default_factory=Recent)
    no_peak: str | None = None  # what lacks a peak
    without_flops: list[int] = field(default_factory=list)  # attempts, where others have some


class _Share(NamedTuple):
    """What an attempt that trained adds."""

    attempt: Attempt
    has_kept_steps: bool
    work: _Work | None  # of those; None if it lacks some ranks' journals
    estimated_steps: float
    uncounted: set[str]


def measure(timeline: Timeline, tokens: int | None, peak_flops: float | None) -> Compute:
    result = Compute()
    shares = timeline.of_accounts(_share, peak_flops)
    if not (trained := list(filter(None, shares))):
        return result
    flops, latest = result.flops, trained[-1].attempt
    flops.uncounted_ops = sorted({op for share in trained for op in share.uncounted})
    flops.parameters = next((event.parameters for event in latest.events(Model)), None)
    if flops.parameters and tokens:
        flops.six_n_estimate = 6.0 * flops.parameters * tokens
    if is_whole(latest):
        result.recent = _recent(latest, peak_flops)
    kept = [share for share in trained if share.has_kept_steps] or trained[-1:]
    every = [share.work for share in kept if share.work]
    if len(every) < len(kept):
        return result
    if works := [work for work in _with_shared_peaks(_joined(every)) if work.amounts]:
        _add_totals(flops, works, sum(share.estimated_steps for share in kept))
        result.mfu = _utilization(works, MODEL)
        result.no_peak = _missing_peak(works)
        lacking = (share for share in kept if share.work and not share.work.amounts)
        result.without_flops = [shares.index(share) for share in lacking]
    if result.without_flops:
        flops.model = flops.hardware = flops.model_full_attention = None
        flops.by_dtype, flops.by_family = {}, {}
    return result


def _share(account: Account, peak_flops: float | None) -> _Share | None:
    attempt, total = account.attempt, account.kept_total
    if not attempt.steps:
        return None
    seconds = account.seconds.by_category()["productive"]
    work = _work(attempt, total, seconds, peak_flops) if is_whole(attempt) else None
    estimated = total(ESTIMATED) / attempt.world_size
    uncounted = {event.op for event in attempt.events(Uncounted)}
    return _Share(attempt, bool(total(None)), work, estimated, uncounted)


def _joined(works: list[_Work]) -> list[_Work]:
    """Those in a row that differ only in their amounts, as one."""
    joined = []
    for _, group in groupby(works, lambda work: (work.cards, work.declared, work.amounts.keys())):
        alike = list(group)
        amounts = {key: sum(work.amounts[key] for work in alike) for key in alike[0].amounts}
        joined.append(replace(alike[0], amounts=amounts, seconds=sum(w.seconds for w in alike)))
    return joined


def step_weights(
    accounts: list[Account], peak_flops: float | None
) -> dict[Attempt, dict[str, float | None]]:
    """The counts that are an attempt's model FLOPs, each with the seconds of one at the peak."""
    whole = [one.attempt for one in accounts if one.attempt.steps and is_whole(one.attempt)]
    totals = {account.attempt: account.total for account in accounts}
    works = _with_shared_peaks([_work(one, totals[one], 0.0, peak_flops) for one in whole])
    return {
        attempt: {
            DECLARED_FLOPS if work.declared else COUNTED_FLOPS + "/".join(key): (
                replace(work, amounts={key: 1.0}).seconds_at_peak(MODEL)
            )
            for key, amount in work.amounts.items()
            if key[0] in MODEL and amount
        }
        for attempt, work in zip(whole, works, strict=True)
    }


def is_whole(attempt: Attempt) -> bool:
    """A sum over ranks needs every rank's journal."""
    return len(attempt.journals) >= attempt.world_size


def knows_sum(attempt: Attempt, name: str) -> bool:
    return is_whole(attempt) or (attempt.fold is not None and name in attempt.fold.per_step)


def devices(attempt: Attempt) -> list[Device]:
    """One for each device: ranks that share a GPU share its peak."""
    found: dict[object, Device] = {}
    for rank, journal in attempt.journals.items():
        if device := journal.last(Device):
            found[device.uuid or rank] = device
    return list(found.values())


def _work(
    attempt: Attempt, total: Callable[[str], float], seconds: float, peak_flops: float | None
) -> _Work:
    assert attempt.fold is not None
    names = attempt.fold.count_names()
    counted = {name: tuple(name.split("/")[1:]) for name in names if name.startswith(COUNTED_FLOPS)}
    amounts = {(k[0], k[1], k[2]): total(name) for name, k in counted.items() if len(k) == 3}
    used = devices(attempt)
    # A rank that never said is taken to be like the others. Without torch, none says.
    unsaid = sum(journal.last(Device) is None for journal in attempt.journals.values())
    used += (used[:1] or [Device(0.0, "cpu", "this device")]) * unsaid
    if options := attempt.fold.lead.last(Options):
        peak_flops = peak_flops or options.peak_flops
    if declared := DECLARED_FLOPS in names:
        amounts = {("model", _main_dtype(amounts, used), "declared"): total(DECLARED_FLOPS)}
    return _Work(amounts, declared, _cards(used, peak_flops), seconds)


def _cards(used: list[Device], peak_flops: float | None) -> list[_Cards]:
    runs = (list(run) for _, run in groupby(used, lambda d: (d.name, d.cores, d.measured_peaks)))
    return [_Cards(run[0].name, peak_of(run[0], peak_flops), len(run)) for run in runs]


def _with_shared_peaks(works: list[_Work]) -> list[_Work]:
    """A peak that was given or measured only after a restart holds for the same device before."""
    known = {name: peak for work in works for name, peak, _ in work.cards if peak}

    def cards(work: _Work) -> list[_Cards]:
        return [_Cards(name, peak or known.get(name), number) for name, peak, number in work.cards]

    return [replace(work, cards=cards(work)) for work in works]


def _main_dtype(counted: dict[tuple[str, str, str], float], used: list[Device]) -> str:
    """Declared FLOPs name no dtype: take what was counted, or what the device is built for."""
    if any(counted.values()):
        return max(counted, key=counted.__getitem__)[1]
    return "fp32" if used[0].type == "cpu" else "bf16"


def _rate(peak: Peak | None, dtype: str) -> float:
    if peak is None:
        return 0.0
    # Where a card has no such units, the op runs on these.
    stand_in = {"tf32": "fp32", "bf16": "fp16"}.get(dtype, dtype)
    return peak.by_dtype.get(dtype) or peak.by_dtype.get(stand_in, 0.0)


def _utilization(works: list[_Work], uses: tuple[str, ...]) -> float | None:
    at_peak = [work.seconds_at_peak(uses) for work in works]
    seconds = sum(work.seconds for work in works)
    if None in at_peak or not seconds or not all(work.amounts for work in works):
        return None
    return sum(filter(None, at_peak)) / seconds


def _add_totals(flops: Flops, works: list[_Work], estimated: float) -> None:
    flops.model, flops.hardware, flops.model_full_attention = (
        sum(work.sum(uses) for work in works) for uses in (MODEL, HARDWARE, FULL_ATTENTION)
    )
    flops.hardware_utilization = _utilization(works, HARDWARE)
    flops.mfu_full_attention = _utilization(works, FULL_ATTENTION)
    seconds = sum(work.seconds for work in works)
    flops.per_second = flops.model / seconds if seconds else None
    by_dtype: dict[str, float] = defaultdict(float)
    by_family: dict[str, float] = defaultdict(float)
    for work in works:
        for (use, dtype, family), amount in sorted(work.amounts.items()):
            if use == "model" and amount:
                by_dtype[dtype] += amount
                by_family[family] += amount
    flops.by_dtype, flops.by_family = dict(by_dtype), dict(by_family)
    flops.peaks = _peaks_used(works, list(by_dtype))
    if all(work.declared for work in works):
        flops.source = "declared"
        return
    flops.estimated_steps = round(estimated)
    flops.source = "estimated" if estimated else "counted"
    flops.lower_bound = bool(flops.uncounted_ops)


def _peaks_used(works: list[_Work], dtypes: list[str]) -> list[PeakUsed]:
    used = {}
    for work in works:
        for name, peak, _ in work.cards:
            if peak is not None:
                rates = {dtype: _rate(peak, dtype) for dtype in dtypes if _rate(peak, dtype)}
                used[name, peak.note] = PeakUsed(name, peak.source, peak.note, rates)
    return list(used.values())


def _missing_peak(works: list[_Work]) -> str | None:
    for work in works:
        for name, peak, _ in work.cards:
            for (use, dtype, _), amount in work.amounts.items():
                if use == "model" and amount and not _rate(peak, dtype):
                    return name if peak is None else f"{dtype} on {name}"
    return None


def _recent(attempt: Attempt, peak_flops: float | None) -> Recent:
    fold = attempt.fold
    assert fold is not None

    def total(name: str | None) -> float:
        return fold.total(name, max(fold.steps - RECENT_STEPS, 0), fold.steps)

    work = _work(attempt, total, total(None), peak_flops)
    if not work.seconds:
        return Recent()
    return Recent(
        mfu=_utilization([work], MODEL),
        hardware_utilization=_utilization([work], HARDWARE),
        mfu_full_attention=_utilization([work], FULL_ATTENTION),
        flops_per_second=work.sum(MODEL) / work.seconds or None,
        tokens_per_second=total(TOKENS) / work.seconds or None,
        samples_per_second=total(SAMPLES) / work.seconds or None,
    )
