"""Why the steps themselves are slow: one rank, or a low MFU."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ettprobe.diagnosis.advice.case import Advice, Case, part, total
from ettprobe.diagnosis.stragglers import GARBAGE, exposed_communication
from ettprobe.journal.events import Memory
from ettprobe.journal.rows import COUNTED_FLOPS
from ettprobe.ledger import compute, gpus
from ettprobe.ledger.peaks import peak_of
from ettprobe.ledger.report.ranks import Straggler
from ettprobe.ledger.spans import Floats
from ettprobe.words import counted, duration, percent, scaled

# A busy GPU is always at its power cap, so that is no fault.
SLOWDOWNS = {bit: why for bit, why in gpus.THROTTLES.items() if why != "power cap"}
# Of their peaks, what matmuls reach in FP32 and on tensor cores.
FP32_REACH, TENSOR_REACH = 0.75, 0.5
LEAST_RECOMPUTED, LEAST_EXPOSED = 0.1, 0.2
ROOMY, FULL = 0.4, 0.7  # shares of a GPU's memory
IDLE_BELOW, LOW_MFU, GOOD_MFU, SHORT_STEP = 0.7, 0.15, 0.35, 0.1
LEAST_SAMPLED = 30.0  # seconds of steps, for NVML's samples to speak of them
LEAST_RETRIES = 10


def stragglers(case: Case) -> Iterator[Advice]:
    for one in sorted(case.report.stragglers, key=lambda one: -one.seconds):
        pots = case.pots("data_wait")
        if one.kind != "data":
            pots = case.pots("productive") | case.pots("lost")
        where = f"Rank {one.rank}" + (f" on {one.host}" if one.host else "")
        slow = "waited longer for data" if one.kind == "data" else "computed slower"
        by = f" ({percent(one.slower_by)} of a step)" if one.slower_by else ""
        why = f"{where} {slow} than the others{by}, and held them up for {duration(one.seconds)}."
        yield Advice(
            "straggler",
            f"Speed up rank {one.rank}",
            why + (f" The journal shows {one.reason}." if one.reason else ""),
            _unstraggle(one),
            part(pots, one.seconds * _share_in_window(case)),
            {"rank": one.rank, "kind": one.kind} | ({"host": one.host} if one.host else {}),
        )


def _share_in_window(case: Case) -> float:
    """A straggler's cost is that of the whole run."""
    return case.steps / max(sum(attempt.steps for attempt in case.attempts), 1)


def _unstraggle(one: Straggler) -> str:
    if one.kind == "data":
        return "Even out the ranks' shards, and check that rank's disk, network and free cores."
    if one.reason == GARBAGE:
        return "Call `gc.disable()`, and `gc.collect()` on all ranks at the same steps."
    return (
        "Give the ranks equal work. If they have it, replace that GPU or host:"
        " `ettprobe hosts` shows whether it is slow in other runs too."
    )


def communication(case: Case) -> Iterator[Advice]:
    pots, training = case.pots("productive"), case.habit.training
    if case.latest.world_size < 2 or total(pots) < LEAST_SAMPLED:
        return
    share = (exposed_communication(case.timeline) or 0.0) / training
    if share < LEAST_EXPOSED:
        return
    yield Advice(
        "exposed_communication",
        "Hide the communication behind compute",
        f"For {percent(share)} of each step, all ranks wait for collectives that nothing overlaps.",
        "Send less: reduce gradients in bf16, and accumulate under `no_sync()` or raise the batch."
        "\nWith FSDP, shard only within a host (HSDP) and prefetch the next layer.",
        part(pots, share * total(pots) / 2),
        {"exposed_share": share},
        (0.0, share * total(pots)),
    )


def throttling(case: Case) -> Iterator[Advice]:
    named = {one.rank for one in case.report.stragglers if one.kind == "compute"}
    hot = {
        gpu.uuid: gpu
        for gpu in case.report.gpus
        if set(gpu.throttle_reasons or ()) & set(SLOWDOWNS.values()) and not named & set(gpu.ranks)
    }
    losses = _clock_losses(case, set(hot)) if hot else {}
    if not losses:
        return
    # The job goes at the pace of its slowest GPU.
    gpu = hot[max(losses, key=losses.__getitem__)]
    loss, pots = losses[gpu.uuid], case.pots("productive")
    reasons = ", ".join(why for why in gpu.throttle_reasons or () if why in SLOWDOWNS.values())
    saving = loss * total(pots)
    yield Advice(
        "throttling",
        "Stop the GPUs' throttling",
        f"{counted(len(hot), 'GPU')} throttled. The worst, on {gpu.host}, lost {percent(loss)} of"
        f" its clock ({reasons}).",
        f"Have the cooling and power of {gpu.host} checked, and leave it out until then.",
        part(pots, saving),
        {"host": gpu.host, "gpu": gpu.uuid, "clock_lost": loss, "reasons": reasons},
        (saving / 2, saving),  # kernels that wait for memory follow the clock less
    )


def _clock_losses(case: Case, uuids: set[str]) -> dict[str, float]:
    """For each GPU, the share of its clock cycles that slowdowns took."""
    series: dict[tuple[str, str], list[tuple[Floats, Floats]]] = defaultdict(list)
    hosts = {gpu.host for gpu in case.report.gpus if gpu.uuid in uuids}
    for monitor in (one for one in case.monitors if one.process.host in hosts):
        for uuid, name, times, values in gpus.gauges(monitor):
            if uuid in uuids and name in ("sm_clock_hertz", "throttle_reasons"):
                series[uuid, name].append((times, values))
    moments = np.linspace(*case.timeline.window, 4096)

    def at_moments(uuid: str, name: str) -> Floats:
        times, values = map(np.concatenate, zip(*series[uuid, name], strict=True))
        order = np.argsort(times, kind="stable")
        return np.append(0.0, values[order])[np.searchsorted(times[order], moments, "right")]

    losses = {}
    for uuid in uuids:
        if series[uuid, "sm_clock_hertz"] and series[uuid, "throttle_reasons"]:
            clock = at_moments(uuid, "sm_clock_hertz")
            slowed = at_moments(uuid, "throttle_reasons").astype(np.int64) & sum(SLOWDOWNS) > 0
            free = clock[~slowed & (clock > 0)]
            full = max(float(np.median(free)) if len(free) else 0.0, clock[slowed].max(initial=1))
            lost = np.sum(1 - clock[slowed & (clock > 0)] / full)
            losses[uuid] = float(lost / max(np.count_nonzero(clock), 1))
    return losses


def _memory(case: Case) -> Memory | None:
    """Of the fullest rank."""
    found = filter(None, (journal.last(Memory) for journal in case.latest.journals.values()))
    return max(found, key=lambda one: (one.retries, one.peak_allocated), default=None)


def _fullness(case: Case) -> float | None:
    memory = _memory(case) if case.report.gpus else None
    return memory.peak_allocated / memory.total if memory and memory.total else None


def memory_pressure(case: Case) -> Iterator[Advice]:
    memory, fold = _memory(case) if case.report.gpus else None, case.latest.fold
    if memory is None or memory.retries < LEAST_RETRIES or fold is None or not fold.steps:
        return
    # The steps with a retry are taken to be the slowest, and to be usual ones but for that.
    work = np.sort(max(fold.blocks[-2:], key=lambda block: len(block.work)).work)
    hit = max(round(len(work) * min(memory.retries / fold.steps, 0.9)), 1)
    share = float(np.sum(work[-hit:] - work[(len(work) - hit) // 2]) / (work.sum() or 1))
    pots = case.pots("productive")
    yield Advice(
        "memory_pressure",
        "Relieve the GPU's memory",
        f"The allocator ran out and emptied its cache {memory.retries:,} times in"
        f" {counted(fold.steps, 'step')}, at a peak of {scaled(memory.peak_allocated, 'B')}.",
        "Set PYTORCH_ALLOC_CONF=expandable_segments:True. If it goes on, shrink the micro-batch.",
        part(pots, share * total(pots)),
        {"retries": memory.retries, "peak_allocated_bytes": memory.peak_allocated},
        (0.0, share * total(pots)),
    )


def fp32_matmuls(case: Case) -> Iterator[Advice]:
    flops = case.report.flops
    if not flops.by_dtype.get("fp32") or flops.source == "declared" or not flops.model:
        return
    devices = compute.devices(case.latest)
    peak = peak_of(devices[0]) if devices and devices[0].type != "cpu" else None
    rates = peak.by_dtype if peak else {}
    faster = next((dtype for dtype in ("tf32", "bf16", "fp16") if dtype in rates), None)
    if faster is None or "fp32" not in rates:
        return
    pots, each = case.pots("productive"), flops.by_dtype["fp32"] / len(devices)
    at_peak = each / rates["fp32"]
    now = min(at_peak / FP32_REACH, total(pots))
    then = each / rates[faster] / TENSOR_REACH
    change = f"Run the forward under `torch.autocast('cuda', torch.{_TORCH.get(faster)})`."
    if faster == "tf32":
        change = (
            "Call `torch.set_float32_matmul_precision('high')`.\n"
            "`torch.autocast('cuda', torch.bfloat16)` is faster still."
        )
    share = flops.by_dtype["fp32"] / flops.model
    yield Advice(
        "fp32_matmuls",
        "Use the tensor cores",
        f"{percent(share)} of the FLOPs are in FP32, whose peak on this GPU is"
        f" {percent(rates['fp32'] / rates[faster])} of {faster.upper()}'s.",
        change,
        part(pots, now - then),
        {"fp32_share": share, "fp32_peak": rates["fp32"], f"{faster}_peak": rates[faster]},
        (at_peak - then, now - each / rates[faster]),
    )


_TORCH = {"bf16": "bfloat16", "fp16": "float16"}


def recomputation(case: Case) -> Iterator[Advice]:
    fold, hardware = case.latest.fold, case.report.flops.hardware
    if fold is None or not hardware or hardware <= (case.report.flops.model or 0.0):
        return
    names = [name for name in fold.count_names() if name.startswith(f"{COUNTED_FLOPS}recompute/")]
    # An attention kernel recomputes its scores whatever the user does.
    names = [name for name in names if not name.endswith("/attention")]
    share = sum(one.kept_total(name) for one in case.timeline.accounts for name in names) / hardware
    if share < LEAST_RECOMPUTED or ((fullness := _fullness(case)) or 0.0) > FULL:
        return  # where memory is short, it is a bargain
    pots = case.pots("productive")
    room = f" At its peak the GPU's memory is {percent(fullness)} full." if fullness else ""
    yield Advice(
        "recomputation",
        "Recompute less",
        f"Activation checkpointing repeats {percent(share)} of the FLOPs.{room}",
        "Checkpoint fewer layers as far as memory allows, or keep the matmuls' outputs with"
        " `torch.utils.checkpoint.create_selective_checkpoint_contexts`.",
        part(pots, share * total(pots)),
        {"recomputed_share": share},
        (share * total(pots) * (case.report.flops.hardware_utilization or 0), share * total(pots)),
    )


def small_steps(case: Case) -> Iterator[Advice]:
    report, pots = case.report, case.pots("productive")
    sampled = [gpu.mean_utilization for gpu in report.gpus if gpu.mean_utilization is not None]
    mfu = report.goodput.model
    if total(pots) < LEAST_SAMPLED or not sampled or (mfu or 0.0) >= GOOD_MFU:
        return
    # All the GPU's work is laid to the steps, so they can only seem busier than they were.
    busy = max(sampled) * report.wall_seconds / (total(pots) + report.seconds["lost"])
    step = f"A step takes {duration(case.step_seconds)}"
    if busy < IDLE_BELOW:
        idle = (1 - busy) * total(pots)
        yield Advice(
            "host_bound",
            "Keep the GPU busy",
            f"{step}, and for at least {percent(1 - busy)} of it the GPU waits for Python.",
            "Use `torch.compile(mode='reduce-overhead')` or a larger batch, and take `.item()`,"
            " `.cpu()` and prints of tensors out of the loop.",
            part(pots, idle / 2),
            {"gpu_busy": busy, "step_seconds": case.step_seconds},
            (0.0, idle),
        )
    elif mfu and mfu < LOW_MFU and case.step_seconds < SHORT_STEP and not report.flops.lower_bound:
        if (fullness := _fullness(case)) is None or fullness > ROOMY:
            return
        most = (1 - mfu / GOOD_MFU) * total(pots)
        yield Advice(
            "small_steps",
            "Give each step more work",
            f"{step} at an MFU of {percent(mfu)}, with memory {percent(fullness)} full.",
            "Double the batch of each GPU, and fuse small kernels with `torch.compile`.",
            part(pots, most / 3),
            {"mfu": mfu, "memory_used": fullness, "step_seconds": case.step_seconds},
            (0.0, most),
        )
