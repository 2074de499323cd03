"""The recorder: steps and the spans between and inside them, as the training thread meets them."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from threading import get_ident
from typing import Any, Protocol, TypeVar

from ettprobe.journal.events import Seen
from ettprobe.journal.rows import FIXED_SPANS, ROW, STEP
from ettprobe.journal.writer import MAX_ROW_BYTES, Writer
from ettprobe.record.counts import Counts
from ettprobe.record.declarations import Declarations
from ettprobe.record.evals import Evals
from ettprobe.record.loaders import Loaders
from ettprobe.record.saves import Saves
from ettprobe.record.updates import Updates
from ettprobe.record.waits import Waits
from ettprobe.settings import Settings

T = TypeVar("T")

# A step this long after the last write is written at once, so that a kill loses none that matter.
WRITE_AFTER_SECONDS = 0.05
# More short steps than this in that time wait for the writer's tick. Such a loop takes the GIL back
# so fast that a thread which wants it is woken in vain hundreds of times.
FEW_STEPS = 50

_pack = ROW.pack
_DATA_WAIT = FIXED_SPANS["data_wait"]


class Meter(Protocol):
    """Measures the work in each step. The recorder calls it on the training thread."""

    busy: bool  # if not, `start` has nothing to do, and `finish` only as step `due` ends
    due: int  # counted from 1

    def start(self) -> None:
        """A step starts now. Before the first step this is said again whenever its start moves."""

    def finish(self) -> Mapping[str, float]:
        """The step is complete: its counts. The caller keeps the mapping and never changes it."""

    def mark(self) -> Any:
        """What follows may turn out to be no training."""

    def rewind(self, mark: Any) -> None:
        """It was none: forget the work since `mark`."""


class Span:
    __slots__ = ("encloses", "kind", "start")

    def __init__(self, kind: int, start: float) -> None:
        self.kind = kind
        self.start = start
        self.encloses = False  # a step has ended inside it


class Recorder:
    # With this many attributes in a dict, each step would take a tenth longer to record.
    __slots__ = (
        *("settings", "journal", "rows", "enlist", "clock", "meter", "counts", "declarations"),
        *("updates", "waits", "loaders", "evals", "saves", "thread", "open", "steps", "backwards"),
        *("began", "step_start", "step_end", "trained", "declared", "driver", "updated_in"),
        *("depth", "capturing", "compiling", "failed", "on_training", "on_step", "on_compile"),
        *("on_close", "_parts", "_seen", "_source", "_write_at", "on_phase", "draws"),
        *("first_step_seconds", "turn_at", "on_turn", "on_backward", "rehearsing", "_attended"),
        "__dict__",
    )

    def __init__(self, settings: Settings, journal: Writer, enlist: Callable[[], None]) -> None:
        self.settings = settings
        self.journal = journal
        self.rows = journal.rows
        self.enlist = enlist  # makes this process a rank; until then its records stay in memory
        self.clock: Callable[[], float] = time.monotonic  # a device clock takes its place
        self.meter: Meter | None = None
        self.counts = Counts(journal)
        self.declarations = Declarations(self)
        self.updates = Updates(self)
        self.waits = Waits(self)
        self.loaders = Loaders(self)
        self.evals = Evals(self)
        self.saves = Saves(self)
        self.thread = get_ident()
        self.open: list[Span] = []
        self.steps = 0
        self.backwards = 0
        self.draws = 0  # waits for data
        self.first_step_seconds = 0.0
        self.began = self.step_start = self.step_end = time.monotonic()
        self.trained = False  # a backward or a step has begun
        self.declared = False  # the trainer marks its steps, so detection is off
        self.driver: str | None = None  # a framework that says where its steps end
        self.updated_in = -1  # the latest declared step in which the lead optimizer updated
        self.depth = 0  # of `step()` blocks
        self.capturing = False  # a CUDA graph: what seems to run is only being recorded
        self.compiling = False
        self.rehearsing = False  # `warm_up` runs a forward and backward that are no training
        self.failed = False
        # Listeners guard themselves, so that a fault turns off their part and not the caller's.
        self.on_training: list[Callable[[], None]] = []  # at each backward and `step()`
        self.on_step: list[Callable[[], None]] = []  # after a step, at most 20 times a second
        self.on_compile: list[Callable[[], None]] = []  # before Dynamo traces a frame
        # Given the kind of a span that began, or None as one ends. Not for waits for data.
        self.on_phase: Callable[[int | None], None] | None = None
        self.turn_at = -1  # `on_turn` is called as this many steps are complete
        self.on_turn: Callable[[], None] | None = None
        self.on_backward: Callable[[Any], None] | None = None  # given what it starts from
        # Run in reverse.
        self.on_close: list[Callable[[], None]] = [self.saves.close, self.evals.finish]
        self._parts: dict[Any, Any] = {}
        self._seen: set[tuple[str, str]] = set()
        self._source = ""
        self._write_at = 0.0
        self._attended = 0  # the steps until then

    def part(self, make: Callable[[Recorder], T]) -> T:
        """The one `make(self)` of this recording. Hooks outlive it; their state must not."""
        try:
            return self._parts[make]  # type: ignore[no-any-return]
        except KeyError:
            part = self._parts[make] = make(self)
            return part

    def forget(self, make: Callable[[Recorder], Any]) -> None:
        self._parts.pop(make, None)

    def seen(self, part: str, source: str) -> None:
        if (part, source) not in self._seen:
            self._seen.add((part, source))
            self.journal.event(Seen(time.monotonic(), part, source))

    def on_training_thread(self) -> bool:
        return get_ident() == self.thread

    def begin(self, name: str, since: float | None = None) -> Span:
        """Opens a span: now, or at an earlier reading of `clock`."""
        start = self.clock() if since is None else max(since, self.step_end)
        span = Span(self.journal.kind("span", name), start)
        self.open.append(span)
        if span.kind == _DATA_WAIT:
            self.draws += 1
        elif self.on_phase is not None:
            self.on_phase(span.kind)
        return span

    def begin_wait(self) -> Span:
        """`begin("data_wait")`, in half the time."""
        clock = self.clock
        self.open.append(span := Span(_DATA_WAIT, clock()))
        self.draws += 1
        return span

    def end(self, span: Span, at: float | None = None) -> None:
        """Closes a span: now, or at an earlier reading of `clock`."""
        if span in self.open:
            clock = self.clock
            end = clock() if at is None else max(at, span.start)
            self.rows += _pack(span.kind, span.start, end)
            self.open.remove(span)
            if span.kind != _DATA_WAIT and self.on_phase is not None:
                self.on_phase(None)
            if len(self.rows) >= MAX_ROW_BYTES:
                self._shed()

    def cancel(self, span: Span) -> None:
        # An empty span, not none: the journal may already say that it is open.
        self.end(span, span.start)

    def drop_hook_spans(self) -> None:
        """A hook has broken or was interrupted, so what it opened would never be closed."""
        if self.on_training_thread():
            self.evals.open = self.waits.span = None
            self.compiling = self.loaders.busy = False
            declared = self.declarations.spans()
            for span in [span for span in self.open if span not in declared]:
                self.cancel(span)

    def delay_first_step(self) -> None:
        """What ran until now was set-up. No hook sees a forward begin, so this stands in."""
        if not self.trained:
            self.start_step()
        elif self.updates.preparing == self.backwards:
            self.updates.prepared = self.clock()

    def start_step(self) -> None:
        """The next detected step starts now."""
        if not self.declared:
            self.step_start = self.clock()
            if self.meter is not None and self.meter.busy:
                self.meter.start()

    def next_model_began(self, at: float) -> None:
        """The step under way is another model's first, and what ran until `at` was its set-up."""
        if not self.declared and at > self.step_start:
            self.end(self.begin("train_module_creation", self.step_start), at)
            self.step_start = at

    def attend_next_step(self) -> None:
        """Has the next step's end run the listeners, however soon it comes."""
        self._write_at = 0.0

    def mark_work(self) -> Any:
        return self.meter and (self.steps, self.meter.mark())

    def rewind_work(self, mark: Any) -> None:
        """The FLOPs since `mark_work` were no training."""
        if mark and self.meter is not None and mark[0] == self.steps:
            self.meter.rewind(mark[1])

    def backward(self) -> None:
        self.backwards += 1
        if self.evals.open is not None:
            self.evals.backward()
        self._training()

    def _training(self) -> None:
        self.thread = get_ident()
        if not self.trained:
            self.trained = True
            self.enlist()
        for listener in self.on_training:
            listener()

    def step_declared(self) -> None:
        """A `step()` block begins, with more to do than to read the clock."""
        if self.evals.open is not None:
            self.evals.step_begins()
        if not self.declared:
            self.declared = True
            self.seen("steps", "step()")
        self._training()

    def detected_step(self, source: str, at: float | None = None) -> None:
        """One step ends and the next begins: now, or at an earlier reading of `clock`."""
        if self.declared:
            self.updated_in = self.steps
        elif self.driver is None or self.driver == source:
            if source is not self._source:
                self._source = source
                self.seen("steps", source)
            clock = self.clock  # called as an attribute, it is first looked for as a method
            self.complete_step(clock() if at is None else max(at, self.step_start))
            self.step_start = self.step_end
            if self.meter is not None and self.meter.busy:
                self.meter.start()

    def complete_step(self, end: float) -> None:
        steps, meter = self.steps + 1, self.meter
        if self.open:
            self._cut_open_spans(end)
        if meter is not None and (meter.busy or meter.due == steps):
            work = meter.finish()
            if work is not self.counts.last_measured:
                self.counts.write_measured(work, self.steps)
        if self.counts.in_use:
            self.counts.write_declared(self.steps)
        self.rows += _pack(STEP, self.step_start, end)
        self.steps = steps
        before, self.step_end = self.step_end, end
        if steps == self.turn_at and self.on_turn is not None:
            self.on_turn()
        if end >= self._write_at:
            self._attend(end, before)

    def _attend(self, end: float, end_before: float) -> None:
        """What is too dear to do after each step of a fast loop."""
        self._write_at = end + WRITE_AFTER_SECONDS
        if self.steps == 1:
            self.first_step_seconds = end - self.step_start
        self._shed()
        self.saves.step_ended()
        for listener in self.on_step:
            listener()
        steps, self._attended = self.steps - self._attended, self.steps
        if steps <= FEW_STEPS or end - end_before >= WRITE_AFTER_SECONDS:
            self.journal.wake()

    def _cut_open_spans(self, end: float) -> None:
        """A phase in which a step ends is around that step, and keeps only the time outside it."""
        for span in reversed(self.open):
            if span.start < self.step_start:
                self.rows += _pack(span.kind, span.start, self.step_start)
            if span.start <= end:
                span.start, span.encloses = end, True

    def _shed(self) -> None:
        if self.journal.shed():
            self.counts.forget()
            if self.meter is not None:
                self.meter.busy = True  # so that it says its counts again
