"""Tokens, samples and FLOPs in each step. Only a change from the step before is written."""

from collections.abc import Iterable, Mapping

from ettprobe.journal.rows import ROW
from ettprobe.journal.writer import Writer


class Counts:
    def __init__(self, journal: Writer) -> None:
        self.in_use = False
        self.last_measured: Mapping[str, float] = {}
        self._journal = journal
        self._declared: dict[str, float] = {}
        self._last_declared: Mapping[str, float] = {}
        self._trailing = False
        self._given: set[str] = set()  # the names that the user counts
        self._inferred: dict[str, float] = {}
        self._last_inferred: Mapping[str, float] = {}

    def add(self, name: str, amount: float, steps: int, in_block: bool) -> None:
        if name not in self._given:
            if not self._given:
                self.in_use = True
                # A loop whose first step had no count, and counts right after it, counts each step
                # after its update.
                self._trailing = steps == 1 and not in_block
            self._given.add(name)
            self._stop_inferring(name, steps)
        self._declared[name] = self._declared.get(name, 0) + amount
        if self._trailing:
            self._write_declared(dict(self._declared), steps - 1)

    def infer(self, name: str, amount: float) -> None:
        """A framework's share of the step under way. The user's own count replaces it."""
        if name not in self._given:
            self.in_use = True
            self._inferred[name] = self._inferred.get(name, 0) + amount

    def write_declared(self, step: int) -> None:
        """The step of this index is complete."""
        declared, self._declared = self._declared, {}
        if declared != self._last_declared:
            self._write_declared(declared, step - self._trailing)
        if self._inferred or self._last_inferred:
            if self._inferred != self._last_inferred:
                self._write_changes(self._last_inferred, self._inferred, step)
            self._last_inferred, self._inferred = self._inferred, {}

    def write_measured(self, work: Mapping[str, float], step: int) -> None:
        self._write_changes(self.last_measured, work, step)
        self.last_measured = work

    def rewrite_measured(
        self, steps: Mapping[int, Mapping[str, float]], old: Iterable[str]
    ) -> None:
        """Writes the latest steps anew, in order. `old` has the names that they had counts for."""
        # Only changes are written, so every name is made to look changed.
        self.last_measured = dict.fromkeys(set(old).union(*steps.values()), -1)
        for step, work in steps.items():
            self.write_measured(work, step)

    def forget(self) -> None:
        """Rows were dropped, so each count is written anew."""
        self.last_measured = dict.fromkeys(self.last_measured, -1)
        self._last_declared = dict.fromkeys(self._last_declared, -1)
        self._last_inferred = dict.fromkeys(self._last_inferred, -1)

    def _stop_inferring(self, name: str, steps: int) -> None:
        self._inferred.pop(name, None)
        rest = {other: amount for other, amount in self._last_inferred.items() if other != name}
        self._write_changes(self._last_inferred, rest, steps - self._trailing)
        self._last_inferred = rest

    def _write_declared(self, declared: Mapping[str, float], step: int) -> None:
        self._write_changes(self._last_declared, declared, step)
        self._last_declared = declared

    def _write_changes(self, old: Mapping[str, float], new: Mapping[str, float], step: int) -> None:
        for name in old.keys() | new.keys():
            amount = new.get(name, 0)
            if amount != old.get(name, 0):
                kind = self._journal.kind("count", name)
                self._journal.rows.extend(ROW.pack(kind, step, amount))
