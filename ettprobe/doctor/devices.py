"""Checks of the devices: their peaks, and what NVML says of them."""

from collections import Counter
from collections.abc import Sequence

from ettprobe.doctor.results import Check
from ettprobe.journal import patience
from ettprobe.journal.events import Device
from ettprobe.ledger.peaks import peak_of, rate_text
from ettprobe.monitor import nvml

NVML_SECONDS = 20.0

_EXPECTED = (
    "utilization_ratio",
    "memory_used_bytes",
    "power_watts",
    "energy_joules",
    "temperature_celsius",
    "sm_clock_hertz",
    "throttle_reasons",
    "ecc_uncorrected",
    "remapped_rows",
    "nvlink_errors",
)
_FAULTS = {
    "row_remap_failed": "a memory row could not be replaced",
    "row_remap_pending": "a memory row waits to be replaced",
    "ecc_uncorrected": "it has had uncorrected memory errors",
}


def check_peaks(devices: Sequence[Device], declared: float | None) -> list[Check]:
    """One line for each kind of device."""
    counts = Counter(device.name for device in devices)
    checks = []
    for name, device in {device.name: device for device in devices}.items():
        peak = peak_of(device, declared)
        name = f"{counts[name]} x {name}" if counts[name] > 1 else name
        if peak is None:
            remedy = "Run `ettprobe calibrate`, or give --peak-flops."
            checks.append(Check("device", "warn", f"{name}: no known peak, so no MFU", remedy))
            continue
        shown = [dtype for dtype in ("bf16", "fp16", "fp32") if dtype in peak.by_dtype]
        dtype = "fp32" if device.type == "cpu" and "fp32" in shown else [*shown, *peak.by_dtype][0]
        rate = f"{rate_text(peak.by_dtype[dtype])} in {dtype}"
        checks.append(Check("device", "ok", f"{name}: {rate} ({peak.source}: {peak.note})"))
    return checks


def check_nvml(devices: Sequence[Device]) -> list[Check]:
    checks: list[Check] = []
    uuids = [device.uuid for device in devices if device.uuid]
    if not patience.answers(lambda: _ask_nvml(uuids, checks), NVML_SECONDS):
        remedy = "If nvidia-smi hangs too, the driver is stuck: restart the node."
        return [*checks, Check("NVML", "fail", f"no answer in {NVML_SECONDS:g} s", remedy)]
    return checks


def _ask_nvml(uuids: Sequence[str], checks: list[Check]) -> None:
    try:
        version = nvml.driver_version()
    except nvml.Error as error:
        if uuids:
            remedy = (
                "GPU health needs NVIDIA's libnvidia-ml.so.1. In a container,"
                " add `utility` to NVIDIA_DRIVER_CAPABILITIES."
            )
            checks.append(Check("NVML", "warn", f"no GPU health or energy: {error}", remedy))
        else:
            checks.append(Check("NVML", "ok", f"not needed, as no GPU is in use ({error})"))
        return
    unused = "" if uuids else "; torch sees no GPU"
    checks.append(Check("NVML", "ok", f"driver {version}{unused}"))
    for index, uuid in enumerate(uuids):
        checks.append(_check_card(f"cuda:{index}", uuid))


def _check_card(name: str, uuid: str) -> Check:
    try:
        card = nvml.Card(uuid)
        readings = card.energy() | card.levels() | card.counters()
    except nvml.Lost:
        return Check(name, "fail", "the driver has lost this GPU", "Restart the node.")
    except nvml.Error as error:
        remedy = "Jobs run, but without this GPU's health. See whether `nvidia-smi -L` lists it."
        return Check(name, "warn", f"NVML cannot read {uuid}: {error}", remedy)
    if faults := [text for reading, text in _FAULTS.items() if readings.get(reading)]:
        remedy = "Reset the GPU before a long job; if this stays, have it replaced."
        return Check(name, "warn", f"GPU {card.label}: {'; '.join(faults)}", remedy)
    lacking = [reading for reading in _EXPECTED if reading not in readings]
    lacking += [] if card.sees_xids else ["XID events"]
    has = f"does not offer {', '.join(lacking)}" if lacking else "offers every reading"
    return Check(name, "ok", f"GPU {card.label} {has}")
