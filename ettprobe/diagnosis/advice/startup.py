"""What an attempt pays once, at its start and at its end."""

from collections import defaultdict
from collections.abc import Iterator

from ettprobe.diagnosis.advice.case import LEAST_ONCE, Advice, Case, Pots, part, total
from ettprobe.journal.events import End, SetupCalls
from ettprobe.words import counted, duration

# From one line. A device mesh makes a few groups, and fewer calls may all be needed.
MANY_GROUPS, MANY_COLLECTIVES = 8, 16
NAMED_LINES = 3
PLAN_SHARE = 0.9
LEAST_UNNAMED_END = 4.0
_NOT_SETUP = ("first_batch", "warmup", "sharding_plan")


def sharding_plan(case: Case) -> Iterator[Advice]:
    pots = case.pots("init", "sharding_plan")
    if max(pots.values(), default=0.0) < LEAST_ONCE:
        return
    saving = PLAN_SHARE * total(pots)
    yield Advice(
        "sharding_plan",
        "Cache TorchRec's sharding plan",
        f"Planning took {duration(total(pots))} over {counted(len(pots), 'attempt')}.",
        "Call `ettprobe.cached_plan(URL, planner, module, sharders, pg)` in place of"
        " `collective_plan`, so that only the first start ever plans.",
        part(pots, saving),
        {"plan_seconds": total(pots) / len(pots), "attempts": len(pots)},
        (saving - next(iter(pots.values())), total(pots)),
    )


def setup_calls(case: Case) -> Iterator[Advice]:
    takes: Pots = {}
    lines: dict[tuple[str, str], list[SetupCalls]] = defaultdict(list)
    for index, attempt in enumerate(case.attempts):
        many = [calls for calls in case.events(SetupCalls, attempt) if _are_many(calls)]
        # One call stays, and the longest holds the wait for the last rank to arrive.
        needless = sum(one.seconds - max(one.longest, one.seconds / one.count) for one in many)
        if needless >= LEAST_ONCE / 2:
            pots = case.pots("init", attempt=index)
            takes |= part({p: s for p, s in pots.items() if p.phase not in _NOT_SETUP}, needless)
            for calls in many:
                lines[calls.op, calls.caller].append(calls)
    worst = sorted((each[-1] for each in lines.values()), key=lambda calls: -calls.seconds)
    if not (worst := worst[:NAMED_LINES]):
        return
    told = (f"{c.count:,} calls of {c.op} at {c.caller} took {duration(c.seconds)}" for c in worst)
    yield Advice(
        "setup_calls",
        "Communicate less during init",
        f"In one start, {'; '.join(told)}.",
        "\n".join(map(_fewer, worst)),
        takes,
        {f"{calls.op} at {calls.caller}": calls.count for calls in worst},
        (0.0, total(takes)),
    )


def _makes_groups(calls: SetupCalls) -> bool:
    return "group" in calls.op


def _are_many(calls: SetupCalls) -> bool:
    return calls.count >= (MANY_GROUPS if _makes_groups(calls) else MANY_COLLECTIVES)


def _fewer(calls: SetupCalls) -> str:
    if _makes_groups(calls):
        return (
            f"At {calls.caller}, make each group once and reuse it, and make none that is unused."
        )
    return f"At {calls.caller}, send all items in one {calls.op}, or compute them on each rank."


def publishing(case: Case) -> Iterator[Advice]:
    named = {pot: s for pot, s in case.pots("shutdown", "publish").items() if s >= LEAST_ONCE}
    unnamed: Pots = {}
    for pot, seconds in case.pots("shutdown", None).items():
        attempt = case.attempts[pot.attempt]
        if attempt.fold and attempt.last_step and (end := attempt.fold.lead.last(End)):
            # What follows the end of the recording is the interpreter's own teardown.
            seconds -= max(attempt.end - attempt.fold.lead.wall(end.t), 0.0)
            if seconds >= LEAST_UNNAMED_END:
                unnamed[pot] = seconds - LEAST_UNNAMED_END / 4
    if not (takes := named | unnamed):
        return
    doing = "Publishing" if total(named) >= total(unnamed) else "Work after the last step"
    held = "GPUs" if case.report.gpu_hours else "ranks"
    yield Advice(
        "publishing",
        f"Publish after releasing the {held}",
        f"{doing} held all {held} for {duration(total(takes))}.",
        "End the job once its last checkpoint is written, and export or upload from that in a"
        " separate CPU job, as examples/publish.py does.",
        takes,
        {"publish_seconds": total(named), "shutdown_seconds": total(unnamed)},
        (total(named), total(takes)) if unnamed else None,
    )
