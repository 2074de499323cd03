"""What the devices did: compiling, FLOPs and the GPUs' health."""

from collections.abc import Iterator

from ettprobe import words
from ettprobe.ledger.report import Report
from ettprobe.views import phrases
from ettprobe.views.terminal.layout import MAX_ROWS, Row, rest
from ettprobe.words import counted, duration, percent, scaled

SOUND_GPUS = 4  # shown of a large job's, for comparison


def recompiles(report: Report) -> Iterator[Row]:
    for again in report.compiles.recompiles[:5]:
        reason = words.first_line(again.reason or "no reason given")
        yield f"{again.count} x", duration(again.seconds), f"{again.function}: {reason}"


def flops(report: Report) -> Iterator[Row]:
    flops = report.flops
    if not flops.model or flops.hardware is None or flops.per_second is None:
        return
    source = str(flops.source)
    if flops.estimated_steps:
        source = f"estimated in {counted(flops.estimated_steps, 'step')}"
    rate = scaled(flops.per_second, "FLOP/s")
    yield "Model", f"{scaled(flops.model, 'FLOP')} at {rate}, {source}"
    if flops.hardware > flops.model:
        used = percent(flops.hardware_utilization)
        yield "Hardware", f"{scaled(flops.hardware, 'FLOP')}, utilization {used}"
    if (full := flops.model_full_attention or 0) > flops.model:
        yield "Full attention", f"{scaled(full, 'FLOP')}, MFU {percent(flops.mfu_full_attention)}"
    if flops.six_n_estimate and flops.lower_bound:
        yield "6 x N x tokens", scaled(flops.six_n_estimate, "FLOP")
    for name, split in (("By dtype", flops.by_dtype), ("By family", flops.by_family)):
        yield name, ", ".join(f"{key} {percent(part / flops.model)}" for key, part in split.items())
    for peak in flops.peaks:
        rates = ", ".join(f"{d} {scaled(r, 'FLOP/s')}" for d, r in peak.flops_per_second.items())
        yield "Peak", f"{rates} ({peak.source}: {peak.note})"


def gpus(report: Report) -> Iterator[Row]:
    troubled_first = phrases.gpus_with_troubles(report)
    troubled = sum(bool(troubles) for _, troubles in troubled_first)
    shown = MAX_ROWS if len(report.gpus) <= MAX_ROWS else min(troubled + SOUND_GPUS, MAX_ROWS)
    for gpu, troubles in troubled_first[:shown]:
        facts = [
            gpu.name,
            gpu.peak_allocated_bytes and f"{gpu.peak_allocated_bytes / 2**30:.1f} GiB allocated",
            gpu.mean_utilization is not None and f"{gpu.mean_utilization:.0%} busy",
            gpu.mean_power_watts and f"{gpu.mean_power_watts:.0f} W",
            gpu.max_temperature_celsius and f"up to {gpu.max_temperature_celsius:.0f} °C",
            *troubles,
        ]
        yield words.ranks(gpu.ranks), ", ".join(str(fact) for fact in facts if fact)
    if hidden := troubled_first[shown:]:
        yield "", rest(len(hidden))
