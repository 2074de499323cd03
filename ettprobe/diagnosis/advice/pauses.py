"""Large losses that no more exact rule explains, so that a slow run is never called healthy."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ettprobe.diagnosis.advice.case import UNNOTICED, Advice, Case, Pots, part, total
from ettprobe.diagnosis.hangs import ended_by
from ettprobe.words import duration, percent

LEAST_STALL = 3.0
LEAST_SHARE = 0.1  # of the wall time


class _Kind(NamedTuple):
    id: str
    title: str
    categories: tuple[str, ...]
    least: float  # seconds in one attempt; less is what any job takes
    what: str
    change: str


_KINDS = (
    _Kind(
        "long_eval",
        "Spend less on validation",
        ("eval",),
        30.0,
        "Validation",
        "Validate half as often, or from the checkpoints in a separate job.",
    ),
    _Kind(
        "between_steps",
        "Do less between steps",
        ("other",),
        10.0,
        "Work outside the steps",
        "Do it half as often, or on another thread. `ettprobe.phase(name)` times its parts.",
    ),
    _Kind(
        "slow_restart",
        "Restart sooner",
        ("downtime",),
        60.0,
        "Waiting between attempts",
        "Restart inside the allocation, with `torchrun --max-restarts 10` or a loop around `srun`.",
    ),
    _Kind(
        "slow_load",
        "Load checkpoints faster",
        ("checkpoint_load",),
        30.0,
        "Loading checkpoints",
        "Have each rank read only its shard, with `ettprobe.Checkpointer` or DCP.",
    ),
    _Kind(
        "slow_start",
        "Start faster",
        ("launch", "init"),
        300.0,
        "Starting",
        "Keep the Python environment on a local disk, and build the model on the meta device."
        " `ettprobe.phase(name)` times the parts of init.",
    ),
)


def stalls(case: Case) -> Iterator[Advice]:
    pots = {pot: s for pot, s in case.pots("stall").items() if pot.phase != UNNOTICED}
    if total(pots) < LEAST_STALL:
        return
    fatal = [ended_by(case.timeline, failure.attempt) for failure in case.report.failures]
    passed = [hang for hang in case.report.hangs if not hang.ongoing and hang not in fatal]
    worst = max(passed, key=lambda hang: hang.seconds, default=None)
    where = f" In the longest: {worst.summary}." if worst else ""
    yield Advice(
        "stalls",
        "Find what stalls the steps",
        f"Steps stood still for {duration(total(pots))} and then went on.{where}",
        "Move what the stuck rank waits for, such as a log, a lock or a remote file, off the"
        " training thread.",
        pots,
        {"stall_seconds": total(pots)},
        (0.0, total(pots)),
    )


def long_phases(case: Case) -> Iterator[Advice]:
    """Each is taken to be halved."""
    wall = case.report.wall_seconds
    for kind in _KINDS if case.steps else ():
        pots: Pots = {p: s for name in kind.categories for p, s in case.pots(name).items()}
        seconds = total(pots)
        if seconds < max(LEAST_SHARE * wall, kind.least * len({pot.attempt for pot in pots}), 1):
            continue
        phases: dict[str, float] = defaultdict(float)
        for pot, held in pots.items():
            phases[pot.phase or pot.category] += held
        largest = max(phases, key=phases.__getitem__)
        most = f", most of all {largest}" if largest not in kind.categories[-1:] else ""
        yield Advice(
            kind.id,
            kind.title,
            f"{kind.what} took {duration(seconds)}, {percent(seconds / wall)} of the run{most}.",
            kind.change,
            part(pots, seconds / 2),
            {largest: phases[largest]},
            (0.0, seconds),
        )
