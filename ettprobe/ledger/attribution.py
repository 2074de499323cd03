"""Charges every second of one attempt to exactly one category."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ettprobe.journal.events import Ready, Stack
from ettprobe.journal.stall_events import is_moving, overdue_after
from ettprobe.ledger.attempts import Attempt
from ettprobe.ledger.blocks import Overdue, long_spans
from ettprobe.ledger.categories import Interval, Label, Seconds, label_of
from ettprobe.ledger.fold import Fold
from ettprobe.ledger.screen import SLACK_SECONDS
from ettprobe.ledger.spans import NONE, Spans
from ettprobe.ledger.windows import Bounds

NO_STEPS = Bounds(0, 0)


class Outside(NamedTuple):
    """Before the first step or after the last, on the lead's clock.

    Of the time that no span covers, `first_seconds` are in `first` and the others in `rest`.
    """

    start: float
    end: float
    spans: Spans
    first_seconds: float
    first: Label
    rest: Label


@dataclass(eq=False)
class Account:
    """An attempt's part in a window."""

    attempt: Attempt
    kept: list[tuple[int, int]]
    reach: Bounds = NO_STEPS  # the steps in the window, parts of steps too
    completed: Bounds = NO_STEPS  # those that ended in it
    kept_steps: int = 0
    lost_steps: int = 0
    seconds: Seconds = field(default_factory=Seconds)
    layers: list[list[Interval]] = field(default_factory=list)  # on the lead's clock
    lost_step_seconds: float = 0.0
    training_start: float | None = None
    open_phase: str | None = None
    head: Outside | None = None
    tail: Outside | None = None
    verdicts: dict[int, Label | None] = field(default_factory=dict)  # on each overdue step
    _totals: dict[tuple[str | None, Bounds | None, bool], float] = field(default_factory=dict)

    @property
    def intervals(self) -> list[Interval]:
        """In Unix time. Later ones lie on top."""
        epoch = self.attempt.fold.lead.process.epoch if self.attempt.fold else 0.0
        every = (interval for layer in self.layers for interval in layer)
        return [Interval(start + epoch, end + epoch, category) for start, end, category in every]

    def kept_total(self, name: str | None, steps: Bounds | None = None) -> float:
        return self._total(name, steps, True)

    def total(self, name: str | None, steps: Bounds | None = None) -> float:
        return self._total(name, steps, False)

    def _total(self, name: str | None, steps: Bounds | None, only_kept: bool) -> float:
        if (fold := self.attempt.fold) is None:
            return 0.0
        if (key := (name, steps, only_kept)) not in self._totals:
            steps = steps or self.reach
            ranges = [map(steps.clamp, kept) for kept in self.kept] if only_kept else [steps]
            self._totals[key] = sum(fold.total(name, *edges) for edges in ranges)
        return self._totals[key]


def account_for(attempt: Attempt, kept: list[tuple[int, int]], window: Bounds) -> Account:
    """Worked out again only if something that it rests on has changed."""
    if (fold := attempt.fold) is None:
        return _without_ranks(attempt, kept, window)
    # Beyond the attempt, it makes no difference where a window ends.
    extent = Bounds(attempt.start - 2 * SLACK_SECONDS, attempt.end + 2 * SLACK_SECONDS)
    window = Bounds(*map(extent.clamp, window))
    part = "all" if window == extent else "some" if window.until > window.since else "none"
    events = sum(journal.event_bytes for journal in fold.journals.values())
    over = all(life.ended is not None for life in attempt.lives)
    state = fold.version, events, attempt.start, attempt.end, attempt.outcome, over, kept, window

    def attribute() -> Account:
        account = Account(attempt, kept)
        _Attribution(account, fold, window).run()
        del account.attempt  # each reading has its own
        return account

    return replace(fold.memo.get(f"account of {part}", state, attribute), attempt=attempt)


def _without_ranks(attempt: Attempt, kept: list[tuple[int, int]], window: Bounds) -> Account:
    """It never got past its imports, or it was no trainer."""
    label = Label("other" if attempt.outcome in ("finished", "stopped") else "launch")
    account = Account(attempt, kept)
    account.seconds[label] = window.overlap(attempt.start, attempt.end)
    account.layers.append([Interval(attempt.start, attempt.end, label.category)])
    account.head = Outside(attempt.start, attempt.end, NONE, 0.0, label, label)
    return account


class _Attribution:
    """Works on the lead rank's own clock."""

    def __init__(self, account: Account, fold: Fold, window: Bounds) -> None:
        self.account, self.attempt, self.fold = account, account.attempt, fold
        self.seconds = account.seconds
        self.epoch = fold.lead.process.epoch
        self.start, self.end = self.attempt.start - self.epoch, self.attempt.end - self.epoch
        self.window = Bounds(window.since - self.epoch, window.until - self.epoch)
        self.moving, self.still = _stacks(self.attempt)

    def run(self) -> None:
        blocks, last = self.fold.blocks, self.fold.last
        if last.open_kind is not None and self.attempt.outcome in ("failed", "running"):
            self.account.open_phase = last.name(last.open_kind)
        if not blocks:
            self._before_training(last.tail, self.end)
            return
        self._before_training(self.fold.head, blocks[0].start)
        self._mark(blocks[0].start, blocks[0].training_start, "init")
        self.account.training_start = blocks[0].training_start + self.epoch
        self._steps()
        self._after_training(last.tail.clip(blocks[-1].end, self.end), blocks[-1].end)

    def _before_training(self, spans: Spans, until: float) -> None:
        spans = spans.clip(self.start, until)
        ready = self.fold.lead.last(Ready)
        launched = min(ready.t if ready else until, until, *spans.starts[:1].tolist())
        launched = max(launched, self.start)
        self.seconds[Label("launch")] += self.window.overlap(self.start, launched)
        bare = launched - self.start, Label("launch"), label_of("pre_train")
        self.account.head = Outside(self.start, until, spans, *bare)
        self._mark(self.start, launched, "launch")
        self._mark(launched, until, "init")
        named = self._charge(spans, early=True)
        self.seconds[label_of("pre_train")] += self.window.overlap(launched, until) - named

    def _steps(self) -> None:
        account = self.account
        (low, before), (high, through) = map(self.fold.cut, self.window)
        account.reach = Bounds(low, high)
        account.completed = done = Bounds(math.floor(low), math.floor(high))
        account.kept_steps = int(sum(done.overlap(*kept) for kept in account.kept))
        account.lost_steps = int(done.until - done.since) - account.kept_steps
        self.seconds.add({label: spent - before[label] for label, spent in through.items()})
        productive, every = account.kept_total(None), account.total(None)
        overdue = [step for block in self.fold.blocks for step in block.overdue]
        recurring = _recurring([step.step for step in overdue])
        for step in overdue:
            label = account.verdicts[step.step] = self._verdict(step, step.step in recurring)
            excess = step.excess * account.reach.overlap(step.step, step.step + 1)
            if label is not None:
                self.seconds[label] += excess
                self._mark(step.end - step.excess, step.end, label.category)
            else:
                every += excess
                productive += excess * any(low <= step.step < high for low, high in account.kept)
        account.lost_step_seconds = max(every - productive, 0.0)
        self.seconds[Label("productive")] += productive
        self.seconds[Label("lost")] += account.lost_step_seconds
        account.layers += [block.long_spans for block in self.fold.blocks]

    def _verdict(self, step: Overdue, recurs: bool) -> Label | None:
        """Where an overdue step's excess goes. None leaves it in the step."""
        stack = self.moving.get(step.step)
        if stack is None and not recurs:
            return Label("stall")
        stack = stack or self.still.get(step.step)
        if self.attempt.declares_steps or (stack is not None and stack.in_optimizer):
            return None
        return Label("other", stack.where if stack else None)

    def _after_training(self, spans: Spans, since: float) -> None:
        """What is outside phases: up to one usual step of it, and then the rest."""

        def bare_until(time: float) -> float:
            time = min(max(time, since), max(self.end, since))
            return time - since - sum(spans.clip(since, time).totals().values())

        usual, bare = self.fold.blocks[-1].usual, bare_until(self.end)
        first, rest = self._tail_labels(bare, usual)
        self.account.tail = Outside(since, self.end, spans, usual, first, rest)
        in_window = Bounds(*map(bare_until, self.window))
        self.seconds[first] += in_window.overlap(0, usual)
        self.seconds[rest] += in_window.overlap(usual, bare)
        self._mark(since, self.end, (rest if bare > 2 * usual else first).category)
        self._charge(spans, early=False)

    def _tail_labels(self, bare: float, usual: float) -> tuple[Label, Label]:
        attempt, stack = self.attempt, self.moving.get(self.fold.steps)
        excess = Label("other", stack.where) if stack else Label("stall")
        if attempt.outcome == "failed":
            return Label("lost"), excess
        if attempt.outcome != "running" or all(life.ended is not None for life in attempt.lives):
            return Label("shutdown"), Label("shutdown")
        # The step under way, until it is complete.
        return Label("other"), excess if bare >= overdue_after(usual) else Label("other")

    def _charge(self, spans: Spans, *, early: bool) -> float:
        totals = spans.clip(*self.window).totals()
        for kind, seconds in totals.items():
            self.seconds[label_of(self.fold.last.name(kind), before_training=early)] += seconds
        self.account.layers.append(long_spans(self.fold.last, spans, early=early))
        return sum(totals.values())

    def _mark(self, start: float, end: float, category: str) -> None:
        self.account.layers.append([Interval(start, end, category)])


def _stacks(attempt: Attempt) -> tuple[dict[int, Stack], dict[int, Stack]]:
    """By step: the stack of a rank that kept working through it, and of one that stood still."""
    moving: dict[int, Stack] = {}
    still: dict[int, Stack] = {}
    for journal in attempt.journals.values():
        for steps, stack in {stack.steps: stack for stack in journal.all(Stack)}.items():
            (moving if is_moving(stack.same, stack.samples) else still).setdefault(steps, stack)
    return moving, still


def _recurring(steps: list[int]) -> set[int]:
    """The steps that are one of three at a fixed interval, with few others between.

    Overdue steps in a row count as one, as they are one outage or one piece of work.
    """
    known, recurring = set(steps), set()
    steps = [step for step in steps if step - 1 not in known]
    for index, step in enumerate(steps):
        for later in steps[index + 1 : index + 4]:
            if 2 * later - step in known and 2 * later - step - 1 not in known:
                recurring |= {step, later, 2 * later - step}
    for step in sorted(known):
        if step - 1 in recurring:
            recurring.add(step)
    return recurring
