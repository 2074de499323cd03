"""What the monitors read from a run's GPUs: their health, and their energy by category."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ettprobe.journal.events import Device, GpuFault, Memory
from ettprobe.journal.reader import Journal
from ettprobe.ledger.categories import CATEGORIES
from ettprobe.ledger.report import GpuReport
from ettprobe.ledger.screen import LONGEST_LIFE_SECONDS, is_sound
from ettprobe.ledger.spans import Floats, Spans, flatten
from ettprobe.ledger.timeline import Timeline

PIECE_ROWS = 1 << 19
LARGEST_READING = 1e15
AFTERMATH_SECONDS = 10.0  # a fault is read a little after the failure that it caused
ERROR_COUNTERS = (
    "ecc_uncorrected",
    "ecc_corrected",
    "remapped_rows",
    "row_remap_failed",
    "nvlink_errors",
)
THROTTLES = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "software thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
}


def monitors_of(timeline: Timeline, journals: list[Journal]) -> list[Journal]:
    start, end = timeline.window

    def monitors() -> list[Journal]:
        return [one for one in journals if one.process.role == "monitor" and is_sound(one.process)]

    every = timeline.run.memo.get("monitors", journals, monitors)
    return [
        one
        for one in every
        if one.wall(one.process.t) <= end and one.wall(one.last_record) >= start
    ]


def summarize(
    timeline: Timeline, monitors: list[Journal]
) -> tuple[list[GpuReport], dict[str, float | None] | None]:
    gpus = gpus_of(timeline)
    if not gpus:
        return [], None
    start, end = timeline.window
    energy = _Energy(timeline)
    readings: dict[tuple[str, str], _Readings] = defaultdict(_Readings)
    for monitor in monitors:
        for uuid, name, times, values in gauges(monitor):
            if uuid in gpus and name == "energy_joules":
                energy.add((monitor, uuid), times, values)
            elif uuid in gpus:
                until = end + AFTERMATH_SECONDS * (name in ERROR_COUNTERS)
                readings[uuid, name].add(times, values, start, until)
        for fault in monitor.all(GpuFault):
            if fault.uuid in gpus and start <= monitor.wall(fault.t) <= end + AFTERMATH_SECONDS:
                gpu = gpus[fault.uuid]
                gpu.lost |= fault.xid is None
                gpu.xids = sorted({*gpu.xids, *filter(None, [fault.xid])})
    for (uuid, name), reading in readings.items():
        if reading.first is not None:
            _fill(gpus[uuid], name, reading)
    for uuid, (joules, seconds) in energy.by_gpu.items():
        gpus[uuid].mean_power_watts = joules / seconds if seconds else None
    return list(gpus.values()), energy.by_category()


def gpus_of(timeline: Timeline) -> dict[str, GpuReport]:
    gpus: dict[str, GpuReport] = {}
    for attempt in timeline.run.attempts:
        for rank, journal in attempt.journals.items():
            device, memory = journal.last(Device), journal.last(Memory)
            if device is not None and device.uuid is not None:
                new = GpuReport(device.uuid, device.name, journal.process.host, [])
                gpu = gpus.setdefault(device.uuid, new)
                gpu.ranks = sorted({*gpu.ranks, rank})
                if memory is not None:
                    peak = max(gpu.peak_allocated_bytes or 0, memory.peak_allocated)
                    gpu.peak_allocated_bytes = peak
    return gpus


def gauges(monitor: Journal) -> Iterator[tuple[str, str, Floats, Floats]]:
    """A piece at a time: the GPU, the reading's name, its Unix times and its values."""
    names = {kind: name for kind, (type, name) in monitor.names.items() if type == "gauge"}
    for first in range(0, monitor.row_count if names else 0, PIECE_ROWS):
        rows = monitor.rows(first, PIECE_ROWS)
        kinds = np.ascontiguousarray(rows["kind"])
        for kind, name in names.items():
            these = rows[kinds == kind]
            these = these[np.abs(these["a"] - monitor.process.t) < LONGEST_LIFE_SECONDS]
            these = these[(these["b"] >= 0) & (these["b"] < LARGEST_READING)]
            if len(these):
                uuid, _, reading = name.rpartition("/")
                yield uuid, reading, these["a"] + monitor.process.epoch, these["b"]


class _Readings:
    """Each row holds until the next, so the last one before the run counts too."""

    def __init__(self) -> None:
        self.first: float | None = None
        self.integral, self.seconds, self.max, self.bits = 0.0, 0.0, -np.inf, 0
        self._latest = 0.0

    def add(self, times: Floats, values: Floats, start: float, end: float) -> None:
        first = max(int(np.searchsorted(times, start, "right")) - 1, 0)
        during = slice(first, np.searchsorted(times, end, "right"))
        times, values = np.maximum(times[during], start), values[during]
        if not len(values):
            return
        if self.first is None or times[0] == start:
            self.first, self.integral, self.seconds = float(values[0]), 0.0, 0.0
            self.max, self.bits = -np.inf, 0
        else:  # the piece before took its last row to hold until the end
            self.integral -= self._latest * (end - times[0])
            self.seconds -= end - times[0]
        self.integral += float(values @ np.diff(times, append=end))
        self.seconds += end - float(times[0])
        self._latest = float(values[-1])
        self.max = max(self.max, float(values.max()))
        self.bits |= int(np.bitwise_or.reduce(np.clip(values, 0, 2**31).astype(np.int64)))


def _fill(gpu: GpuReport, name: str, reading: _Readings) -> None:
    if name == "utilization_ratio":
        gpu.mean_utilization = reading.integral / reading.seconds if reading.seconds else None
    elif name == "memory_used_bytes":
        gpu.peak_used_bytes = reading.max
    elif name == "temperature_celsius":
        gpu.max_temperature_celsius = reading.max
    elif name == "throttle_reasons":
        gpu.throttle_reasons = [why for bit, why in THROTTLES.items() if reading.bits & bit]
    elif name in ERROR_COUNTERS:
        gpu.new_errors[name] = round(reading.max - (reading.first or 0))


class _Energy:
    """Long stretches get the energy used during them. Steps and short phases share the rest."""

    def __init__(self, timeline: Timeline) -> None:
        self.seconds = timeline.seconds.by_category()
        starts, ends, categories = zip(*reversed(timeline.intervals()), strict=True)
        kinds = np.array([CATEGORIES.index(category) for category in categories])
        self.spans = flatten(Spans(np.array(starts), np.array(ends), kinds))
        self.bounds = np.array(timeline.window)
        self.joules = np.zeros(len(self.spans.kinds))
        self.sampled = np.zeros(len(self.spans.kinds))  # GPU-seconds
        self.by_gpu: dict[str, tuple[float, float]] = {}  # joules, and the seconds sampled
        self._last: dict[tuple[Journal, str], tuple[Floats, Floats]] = {}

    def add(self, key: tuple[Journal, str], times: Floats, joules: Floats) -> None:
        if key in self._last:
            times, joules = map(np.concatenate, zip(self._last[key], (times, joules), strict=True))
        self._last[key] = times[-1:], joules[-1:]
        for total, y in ((self.joules, joules), (self.sampled, times)):
            total += np.interp(self.spans.ends, times, y) - np.interp(self.spans.starts, times, y)
        used, sampled = (np.ptp(np.interp(self.bounds, times, y)) for y in (joules, times))
        before = self.by_gpu.get(key[1], (0.0, 0.0))
        self.by_gpu[key[1]] = before[0] + float(used), before[1] + float(sampled)

    def by_category(self) -> dict[str, float | None] | None:
        total = sum(joules for joules, _ in self.by_gpu.values())
        if not total:
            return None
        kinds, size = self.spans.kinds, len(CATEGORIES)
        seconds = np.array([self.seconds[category] for category in CATEGORIES])
        placed = np.bincount(kinds, self.spans.ends - self.spans.starts, size)
        # A stretch holds short phases of other categories too, which take their share of it.
        own = np.minimum(seconds, placed) / np.maximum(placed, 1e-12)
        joules = np.bincount(kinds, self.joules, size) * own
        rest = np.maximum(seconds - placed, 0)
        if rest.sum() > 0:
            joules += max(total - joules.sum(), 0) * rest / rest.sum()
        # Unknown, not 0: under `track`, the launch is over before the monitor starts.
        unsampled = (placed > 0) & (np.bincount(kinds, self.sampled, size) == 0) & (rest < placed)
        return {c: None if unsampled[i] else float(joules[i]) for i, c in enumerate(CATEGORIES)}
