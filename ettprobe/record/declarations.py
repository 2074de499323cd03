"""What the trainer says of itself through the API. It beats what the hooks detect."""

from __future__ import annotations

import math
import operator
import time
from collections import defaultdict
from threading import get_ident
from typing import TYPE_CHECKING, Any

from ettprobe.journal.events import Resumed
from ettprobe.journal.rows import DECLARED_FLOPS, SAMPLES, TOKENS
from ettprobe.journal.text import clean

if TYPE_CHECKING:
    from ettprobe.record.recorder import Recorder, Span

MAX_PHASE_NAMES = 200
MAX_DEPTH = 200
OVERFLOW_NAME = "(more phases)"
_PARTS = ("data_wait", "eval", "compile")
_END_EVAL = ("eval", "checkpoint_save", "checkpoint_load")
# The ledger's own names keep their meaning however many others came first.
_KNOWN = (
    *("productive", "launch", "downtime", "queue", "stall", "init", "lost", "other"),
    *("checkpoint_save", "checkpoint_load", "shutdown", "publish", "device_init", "warmup"),
    *("process_group_init", "preproc_creation", "train_module_creation", "init_plugins"),
    *("pre_train", "first_batch"),
)


class _Phase:
    __slots__ = ("background_saves", "backwards", "name", "save", "span", "work")

    def __init__(self, name: str) -> None:
        self.name = name
        self.span: Span | None = None
        self.work: Any = None  # the meter's mark
        self.save: int | None = None
        self.backwards = self.background_saves = 0


class Declarations:
    def __init__(self, recorder: Recorder) -> None:
        self.declares_flops = False
        self._recorder = recorder
        self._names: dict[str, str] = {}
        self._phases: defaultdict[int, list[_Phase]] = defaultdict(list)  # by thread

    def enter_phase(self, name: str) -> None:
        recorder, thread, phase = self._recorder, get_ident(), _Phase(name)
        self._phases[thread].append(phase)
        if thread == recorder.thread and len(recorder.open) < MAX_DEPTH:
            if name in _END_EVAL:
                recorder.evals.close()
            phase.span = recorder.begin(self._names.get(name) or self._admit(name))
            # Its time is not the step's, so its FLOPs are not either.
            if not recorder.depth or name == "eval":
                phase.work, phase.backwards = recorder.mark_work(), recorder.backwards
        if name == "checkpoint_save":
            phase.save = recorder.saves.begin("phase()")
            phase.background_saves = recorder.saves.in_background

    def leave_phase(self, name: str, ok: bool) -> None:
        recorder, thread = self._recorder, get_ident()
        phases = self._phases[thread]
        phase = phases.pop() if phases and phases[-1].name == name else _take(phases, name)
        if not phases and thread != recorder.thread:
            del self._phases[thread]
        if phase is None:
            return  # the recording began inside it
        if phase.span is not None:
            recorder.end(phase.span)
            if phase.work and phase.backwards == recorder.backwards:
                recorder.rewind_work(phase.work)
            if not recorder.depth and name != "data_wait":
                recorder.delay_first_step()
        if phase.save is not None:
            handed_over = phase.background_saves != recorder.saves.in_background
            recorder.saves.finish(phase.save, ok and not handed_over)
        elif name == "checkpoint_load" and ok:
            recorder.saves.loaded("phase()", None)

    def spans(self) -> list[Span | None]:
        return [phase.span for phases in list(self._phases.values()) for phase in phases]

    def claims_time(self) -> bool:
        """Whether the training thread is in a phase, other than one around the steps."""
        phases = self._phases.get(self._recorder.thread, ())
        return any(p.span and not p.span.encloses and p.name != "data_wait" for p in phases)

    def count(self, tokens: float, samples: float, flops: float) -> None:
        if self._recorder.rehearsing:
            return
        # The type first: the truth of a GPU tensor would synchronise.
        if type(tokens) is not int or tokens:
            self._add(TOKENS, tokens)
        if type(samples) is not int or samples:
            self._add(SAMPLES, samples)
        if type(flops) is not int or flops:
            self.declares_flops |= self._add(DECLARED_FLOPS, flops)

    def _add(self, name: str, amount: float) -> bool:
        if type(amount) is not int:
            amount = _number(name, amount)
        if amount > 0:
            recorder = self._recorder
            recorder.counts.add(name, amount, recorder.steps, recorder.depth > 0)
        elif amount:
            raise ValueError(f"count({name}=...) got {amount}")
        return amount > 0

    def saved(self, future: Any) -> None:
        saves = self._recorder.saves
        if future is None:
            saves.finish(saves.begin("saved()"), True)
        else:
            saves.finish_with(saves.begin("saved()"), future)

    def resumed_from(self, step: int) -> None:
        step = operator.index(step)
        if step < 0:
            raise ValueError(f"resumed_from() got {step}")
        self._recorder.journal.event(Resumed(time.monotonic(), self._recorder.steps, step))

    def _admit(self, name: str) -> str:
        if name in _PARTS:
            self._recorder.seen(name, "phase()")
        elif len(self._names) >= MAX_PHASE_NAMES and name not in _KNOWN:
            return OVERFLOW_NAME
        self._names[name] = clean(name, 100) or "(unnamed)"
        return self._names[name]


def _take(phases: list[_Phase], name: str) -> _Phase | None:
    """The innermost of that name: generators can leave phases out of order."""
    for index in reversed(range(len(phases))):
        if phases[index].name == name:
            return phases.pop(index)
    return None


def _number(name: str, amount: Any) -> float:
    if getattr(amount, "is_cuda", False):
        raise TypeError(f"count({name}=...) got a GPU tensor, and reading it would synchronise")
    if not math.isfinite(number := float(amount)):
        raise ValueError(f"count({name}=...) got {number}")
    return number
