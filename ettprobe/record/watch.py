"""What the writer thread notes about the training thread, which may be unable to say it itself."""

from __future__ import annotations

import time
from collections import Counter
from typing import TYPE_CHECKING

from ettprobe.journal.events import Stack
from ettprobe.journal.rows import OPEN, ROW
from ettprobe.journal.writer import TICK_SECONDS
from ettprobe.record import guard, stacks
from ettprobe.record.headline import Headline
from ettprobe.record.lengths import Lengths

if TYPE_CHECKING:
    from ettprobe.record.recorder import Recorder

ANNOUNCE_AFTER_SECONDS = 0.1
MIN_SAMPLES = 8
MAX_STACKS = 1000


class Watch:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._announced: set[tuple[int, float]] = set()
        self._lengths = Lengths()
        self._stacks: Counter[stacks.Frames] = Counter()
        self._samples = 0

    def tick(self) -> None:
        if "stall" in guard.broken:
            return
        try:
            now = time.monotonic()
            inner = [span for span in self._recorder.open[:] if not span.encloses]
            self._announce({(span.kind, span.start) for span in inner}, now)
            self._recorder.part(Headline).fetch(now)
            self._follow_steps()
            lengths = self._lengths
            if lengths.steps and not inner and now - lengths.step_end > lengths.usual():
                self._sample()
        except Exception as error:
            guard.fail("stall", error)

    def _announce(self, spans: set[tuple[int, float]], now: float) -> None:
        """Writes which spans are open, so that a kill leaves them in the journal."""
        spans = {span for span in spans if now - span[1] > ANNOUNCE_AFTER_SECONDS}
        for kind, start in spans - self._announced:
            self._recorder.rows.extend(ROW.pack(OPEN, start, kind))
        self._announced = spans

    def _follow_steps(self) -> None:
        steps, step_end = self._recorder.steps, self._recorder.step_end
        if steps != self._lengths.steps:
            self._write_stack()
            self._stacks.clear()
            self._samples = 0
        self._lengths.follow(steps, step_end)

    def _sample(self) -> None:
        if stack := stacks.of_thread(self._recorder.thread):
            self._samples += 1
            if len(self._stacks) < MAX_STACKS or stack in self._stacks:
                self._stacks[stack] += 1
            if self._samples.bit_count() == 1:  # ever more rarely, however long the hang
                self._write_stack()

    def _write_stack(self) -> None:
        if self._samples < max(MIN_SAMPLES, self._lengths.usual() / TICK_SECONDS):
            return
        stack, same = self._stacks.most_common(1)[0]
        self._recorder.journal.event(
            Stack(
                t=time.monotonic(),
                steps=self._lengths.steps,
                samples=self._samples,
                same=same,
                frames=stacks.lines(stack),
                where=stacks.users_line(stack),
                in_optimizer=any(
                    code.co_filename.endswith("torch/optim/optimizer.py") for code, _ in stack
                ),
            )
        )
