"""What the probe could see, and what the reader should know before trusting a figure."""

from collections.abc import Collection, Iterator
from itertools import chain
from typing import NamedTuple

from ettprobe.journal.events import Broken, Gap, NewModel, Seen
from ettprobe.journal.location import ROWS
from ettprobe.journal.reader import Journal
from ettprobe.journal.rows import TOKENS
from ettprobe.ledger.attribution import Account
from ettprobe.ledger.compute import Compute, is_whole
from ettprobe.ledger.report import Coverage
from ettprobe.ledger.timeline import Timeline

UNRECORDED_SECONDS = 3.0  # from the last record to an exit that another process saw
REMEDIES = {
    "steps": "no step was seen; put each step in `with ettprobe.step():`",
    "data_wait": "no DataLoader was seen; draw batches through `ettprobe.batches(source)`",
    "eval": 'none was seen; if there is any, put it in `with ettprobe.phase("eval"):`',
    "checkpoints": "no save was seen; if there is any, call `ettprobe.saved()` after it",
    "tokens": "call `ettprobe.count(tokens=...)` in each step, or pass --tokens-per-step",
    "flops": "none were counted; call `ettprobe.count(flops=...)`, or pass --flops-per-step",
}
# The categories that stay 0 when a part is unseen.
CATEGORIES_OF = {
    "data_wait": ("data_wait",),
    "eval": ("eval",),
    "checkpoints": ("checkpoint_save",),
    "steps": ("productive",),
}
MISSING_RANKS = (
    "some ranks' journals are missing; give all hosts one folder, or copy theirs into it"
)


class _Sight(NamedTuple):
    """What some processes say that they saw."""

    seen: list[tuple[str, str]]  # part and source
    broken: list[Broken]
    has_tokens_per_step: bool = False
    lacks_ranks: bool = False

    @classmethod
    def of(cls, journals: Collection[Journal]) -> "_Sight":
        seen = ((event.part, event.source) for one in journals for event in one.all(Seen))
        broken = [event for one in journals for event in one.all(Broken)]
        return cls(list(dict.fromkeys(seen)), broken)


def _sight(account: Account) -> _Sight:
    attempt = account.attempt
    return _Sight.of(attempt.journals.values())._replace(
        has_tokens_per_step=attempt.fold is not None and TOKENS in attempt.fold.per_step,
        lacks_ranks=attempt.steps > 0 and not is_whole(attempt),
    )


def coverage(
    timeline: Timeline, compute: Compute, has_tokens: bool, monitors: list[Journal]
) -> dict[str, Coverage]:
    sights = timeline.of_accounts(_sight)
    sights.append(timeline.run.memo.get("monitors' sight", monitors, lambda: _Sight.of(monitors)))
    sources: dict[str, dict[str, None]] = {part: {} for part in REMEDIES}
    for part, source in dict.fromkeys(chain.from_iterable(sight.seen for sight in sights)):
        sources.setdefault(part, {})[source] = None
    for _, saves in timeline.run.saves:
        sources["checkpoints"].update(saves.sources)
    if not any(account.attempt.steps for account in timeline.accounts):
        sources["steps"] = {}
    if any(sight.has_tokens_per_step for sight in sights):
        sources["tokens"] = {"tokens_per_step": None}
    sources["tokens"] = (sources["tokens"] or {"count()": None}) if has_tokens else {}
    sources["flops"] = {compute.flops.source: None} if compute.flops.source else {}
    parts = {
        part: Coverage(", ".join(found) or None, None if found else REMEDIES[part])
        for part, found in sources.items()
    }
    parts["peak"] = _peak(compute)
    if any(sight.lacks_ranks for sight in sights):
        for part in ("tokens", "flops"):
            parts[part].remedy = parts[part].remedy and MISSING_RANKS
    for broken in chain.from_iterable(sight.broken for sight in sights):
        if broken.part != "metrics" or "metrics" not in sources:  # a busy port can come free
            parts.setdefault(broken.part, Coverage(None)).remedy = f"turned off: {broken.message}"
    return parts


def _peak(compute: Compute) -> Coverage:
    source = ", ".join(sorted({peak.source for peak in compute.flops.peaks}))
    if compute.no_peak:
        return Coverage(
            None,
            f"no peak is known for {compute.no_peak}; pass --peak-flops,"
            " or run `ettprobe calibrate` before the job",
        )
    return Coverage(source) if source else Coverage(None, "MFU needs FLOPs first")


def warnings(timeline: Timeline, compute: Compute) -> Iterator[str]:
    def of_attempt(index: int) -> list[str]:
        return [f"attempt {index} {text}" for text in _of_attempt(timeline, index)]

    yield from chain(*timeline.each("warnings", of_attempt), *timeline.of_accounts(_of_journals))
    if any(timeline.of_accounts(_has_new_model)):
        yield "one process trained several models, as in a sweep; the figures cover them all"
    if compute.without_flops:
        numbers = ", ".join(map(str, compute.without_flops))
        yield f"no FLOPs are known for attempt {numbers}: MFU is the others', and there is no total"
    if compute.mfu is not None and compute.mfu > 1:
        yield f"MFU is {compute.mfu:.0%}, above 100%: the peak is too low or the FLOPs too high"
    if compute.flops.lower_bound:
        ops = ", ".join(compute.flops.uncounted_ops)
        yield f"MFU is a lower bound: no FLOPs are known for {ops}"


def _of_attempt(timeline: Timeline, index: int) -> Iterator[str]:
    account = timeline.accounts[index]
    attempt, origin = account.attempt, timeline.run.origins[account.attempt]
    if (overlap := timeline.overlaps.get(index, 0.0)) > 0.05:
        yield f"seems to begin {overlap:.1f} s before the last ended; hosts' clocks may differ"
    if attempt.fold is None:
        return
    for journal in attempt.fold.damaged:
        yield f"has damaged rows in {_rows_name(journal)}, which are skipped"
    for journal in attempt.fold.journals.values():
        trained = any(seen.part == "steps" for seen in journal.all(Seen))
        if trained and (missing := journal.unwritten_seconds):
            yield f"lacks the last {missing:.1f} s of {_rows_name(journal)}"
    lead = attempt.lead
    if attempt.outcome in ("finished", "stopped") and lead.ended and not lead.said_goodbye:
        missing = lead.ended - lead.owner.wall(attempt.fold.lead.last_record)
        if missing > UNRECORDED_SECONDS:
            yield f"lacks its last {missing:.1f} s of records, as when a disk is full or hangs"
    if not attempt.steps:
        return
    if origin.source == "assumed":
        yield (
            f"is assumed to have resumed from step {origin.steps}, the latest save;"
            " call `ettprobe.resumed_from(step)` to be sure"
        )
    if not is_whole(attempt):
        yield f"has the journals of {len(attempt.journals)} of {attempt.world_size} ranks"
    in_full = sum(block.charged_in_full for block in attempt.fold.blocks)
    if in_full > 0.01 * attempt.fold.total(None, 0, attempt.steps):
        yield (
            f"had another rank blocked in every step, so those {in_full:.1f} s are charged in"
            " full; the job may have lost less"
        )


def _rows_name(journal: Journal) -> str:
    return journal.path.with_suffix(ROWS).name


def _of_journal(journal: Journal) -> Iterator[str]:
    for gap in journal.all(Gap):
        yield (
            f"lacks {gap.until - gap.t:.1f} s of records, as its disk was full or hung;"
            f" {gap.steps} steps are spread evenly over that time"
        )
    if journal.damaged_lines:
        yield f"has {journal.damaged_lines} damaged lines, which are skipped"


def _of_journals(account: Account) -> list[str]:
    journals = account.attempt.journals.values()
    return [f"{one.path.name} {text}" for one in journals for text in _of_journal(one)]


def _has_new_model(account: Account) -> bool:
    return bool(account.attempt.events(NewModel))
