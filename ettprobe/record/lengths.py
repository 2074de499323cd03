"""The usual length of a step, for a thread that looks at the recorder now and then."""

from collections import deque


class Lengths:
    def __init__(self) -> None:
        self.steps, self.step_end = 0, 0.0  # at the latest look
        self.recent: deque[float] = deque(maxlen=9)

    def follow(self, steps: int, end: float) -> bool:
        """Whether a step has ended since the look before."""
        moved = steps != self.steps
        if moved and self.steps:
            self.recent.append((end - self.step_end) / (steps - self.steps))
        self.steps, self.step_end = steps, end
        return moved

    def usual(self) -> float:
        """The low median. Importing `statistics` would add 5 ms to each start."""
        return sorted(self.recent)[(len(self.recent) - 1) // 2] if self.recent else 0.0
