"""Events about ranks that are slow or stuck, and the rules that rank and ledger judge them by."""

from typing import Literal

from ettprobe.journal.events import Event

OVERDUE_FACTOR, OVERDUE_SECONDS = 3.0, 3.0
STILL_SHARE = 0.8


def overdue_after(usual: float) -> float:
    """The length at which a step is overdue, given the usual one."""
    return max(OVERDUE_FACTOR * usual, usual + OVERDUE_SECONDS)


def is_moving(same: int, samples: int) -> bool:
    """Whether a thread is at work, if `same` of the samples of its stack are the commonest."""
    return same < STILL_SHARE * samples


class Limits(Event):
    """`--hang-timeout` is on: the seconds without progress that each activity may take."""

    seconds: dict[str, float]


class Standing(Event):
    """A step is overdue. The rank says so, or with a `pid` its monitor, as the rank cannot."""

    steps: int
    since: float  # the latest step's end, or the start or end of a later activity
    activity: str  # one of `pulse.ACTIVITIES`
    frames: list[str]  # the training thread's commonest stack, innermost last
    again: bool = False  # in place of `frames`: they are the latest that this rank wrote
    moving: bool = False  # that stack keeps changing, so the thread is at work
    pid: int | None = None
    held: Literal["gil", "stopped"] | None = None  # why the rank cannot say it


class Going(Event):
    """The step that was overdue has ended."""

    pid: int | None = None


class Vote(Event):
    """Whether these ranks of a job on several hosts are all past their limits, or gone."""

    ranks: list[int]
    world_size: int
    stuck: bool


class TimedOut(Event):
    """The monitor killed a rank, as the whole job was stuck."""

    pid: int
    seconds: float  # without progress
    activity: str


class Crash(Event):
    """The training thread's stack when the process got a fatal signal."""

    pid: int
    frames: list[str]
