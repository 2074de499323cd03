"""The real pynvml against a stub of the driver's library."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import support
from prometheus_client.parser import text_string_to_metric_families

from ettprobe.journal.events import Broken, Gpu, GpuFault, Seen
from ettprobe.journal.reader import RunJournals


class Sampler:
    def __init__(self, run, driver, gpus, age, patience):
        self.run, self.driver = run, driver
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("sampler_process.py"), run, str(patience)],
            env=os.environ | driver.env(age),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, gpu in enumerate(gpus):
            self.ask("watch", driver.uuid(gpu), rank)

    def ask(self, *request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def samples(self):
        families = text_string_to_metric_families(self.ask("metrics"))
        return [sample for family in families for sample in family.samples]

    def metrics(self, gpu="0"):
        return {
            sample.labels.get("reason", sample.name.removeprefix("ettprobe_gpu_")): sample.value
            for sample in self.samples()
            if sample.labels["gpu"] == gpu
        }

    def shows(self, gpu="0", **wanted):
        def shown():
            metrics = self.metrics(gpu)
            return all(metrics.get(key) == value for key, value in wanted.items()) and metrics

        return until(shown)

    def journal(self):
        return until(RunJournals(self.run).refresh)[0]

    def gauge(self, gpu, reading):
        journal, name = self.journal(), ("gauge", f"{self.driver.uuid(gpu)}/{reading}")
        rows = journal.rows(0, journal.row_count).tolist()
        return [(t, value) for kind, t, value in rows if journal.names.get(kind) == name]

    def values(self, gpu, reading):
        return [value for _, value in self.gauge(gpu, reading)]

    def faults(self):
        return [(fault.uuid, fault.xid) for fault in self.journal().all(GpuFault)]

    def close(self):
        assert self.process.communicate(timeout=60) == ("", "")
        assert self.process.returncode == 0


def until(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


@pytest.fixture
def start(tmp_path, driver):
    started = []

    def start(*gpus, age="new", patience=20):
        started.append(Sampler(tmp_path / "run", driver, gpus, age, patience))
        return started[-1]

    yield start
    for sampler in started:
        with sampler.process:
            sampler.process.kill()


def test_every_reading_is_in_base_units(start, driver):
    sampler = start(1)
    metrics = sampler.shows(up=1)
    assert {name: value for name, value in metrics.items() if value} == {
        "info": 1,
        "up": 1,
        "utilization_ratio": 0.87,
        "memory_used_bytes": 30 << 30,
        "memory_total_bytes": 80 << 30,
        "power_watts": 512.5,
        "power_limit_watts": 700,
        "temperature_celsius": 66,
        "sm_clock_hertz": 1.755e9,
        "power_cap": 1,
        "hardware_thermal": 1,
        "ecc_corrected_errors_total": 5,
        "remapped_rows": 3,
        "row_remap_pending": 1,
        "nvlink_errors_total": 321,
    }
    assert metrics["ecc_uncorrected_errors_total"] == metrics["xid_events_total"] == 0
    driver.xid(1, 13)
    sampler.shows(last_xid=13)
    check = [support.need("promtool"), "check", "metrics"]
    subprocess.run(check, input=sampler.ask("metrics"), text=True, check=True)

    until(lambda: len(sampler.gauge(1, "power_watts")) >= 3)
    sampler.close()
    assert set(sampler.values(1, "power_watts")) == {512.5}
    assert len(sampler.gauge(1, "energy_joules")) >= len(sampler.gauge(1, "power_watts"))
    assert sampler.values(1, "throttle_reasons") == [0x44]
    assert sampler.values(1, "nvlink_errors") == [321]
    assert [(seen.part, seen.source) for seen in sampler.journal().all(Seen)] == [
        ("gpu_health", "NVML")
    ]
    assert not sampler.journal().all(Broken)


def test_only_the_ranks_gpus_are_sampled(start, driver):
    sampler = start()
    assert sampler.ask("metrics") == ""
    assert not sampler.ask("has_pynvml")
    for rank in (5, 4, 5):
        sampler.ask("watch", driver.uuid(2), rank)
    sampler.shows("1", up=1)
    assert {sample.labels["gpu"] for sample in sampler.samples()} == {"1"}
    name = "NVIDIA H100 80GB HBM3"
    assert [s.labels for s in sampler.samples() if s.name == "ettprobe_gpu_info"] == [
        {"run": "demo", "gpu": "1", "uuid": driver.uuid(2), "name": name, "rank": "4,5"}
    ]
    sampler.close()
    gpus = sampler.journal().all(Gpu)
    assert [(gpu.uuid, gpu.index, gpu.name) for gpu in gpus] == [(driver.uuid(2), 1, name)]


def test_energy_survives_errors_and_a_reset_and_is_read_at_the_end(start, driver):
    sampler = start(1)
    sampler.shows(energy_joules_total=0)
    driver.set(1, millijoules=-999)
    sampler.shows(energy_joules_total=None, up=1)
    driver.set(1, millijoules=9_000_250_000)
    sampler.shows(energy_joules_total=250)
    driver.set(1, millijoules=0)
    driver.set(1, celsius=1)
    sampler.shows(temperature_celsius=1)
    driver.set(1, celsius=2)
    sampler.shows(temperature_celsius=2, energy_joules_total=250)
    driver.set(1, millijoules=50_000)
    sampler.close()
    joules = sampler.values(1, "energy_joules")
    assert joules == sorted(joules)
    assert (joules[0], joules[-1]) == (0, 300)


def test_an_old_card_lacks_readings_and_its_power_is_integrated(start, driver):
    lacking = ("millijoules", "corrected", "uncorrected", "rows", "field91_0", "events")
    driver.set(1, **dict.fromkeys(lacking))
    sampler = start(1, age="old")
    metrics = sampler.shows(temperature_celsius=66, power_cap=1)
    assert not [name for name in metrics if name.startswith(("ecc", "re", "row", "nvl", "xid"))]
    sampler.close()
    assert sampler.gauge(1, "ecc_corrected") == []
    (began, first), *_, (ended, last) = sampler.gauge(1, "energy_joules")
    assert last - first == pytest.approx(512.5 * (ended - began))


def test_newer_nvlinks_are_read_and_a_link_that_goes_down_keeps_its_count(start, driver):
    driver.set(1, field161_0=None, field162_1=None, field163_1=None, field208_0=7, field215_1=2)
    sampler = start(1)
    sampler.shows(nvlink_errors_total=9)
    driver.set(1, field208_0=None, field215_1=3)
    sampler.shows(nvlink_errors_total=10)


def test_a_storm_of_xids_is_bounded_and_hides_no_other(start, driver):
    sampler = start(1, 2)
    sampler.shows("1", up=1)
    driver.set(1, storm=13)
    until(lambda: sampler.metrics().get("xid_events_total", 0) > 5000)
    driver.set(1, uncorrected=1)
    driver.xid(1, 48)
    sampler.shows(ecc_uncorrected_errors_total=1)
    sampler.shows("1", xid_events_total=0, last_xid=None)
    sampler.close()
    assert sampler.faults() == [(driver.uuid(1), 13)] * 10 + [(driver.uuid(1), 48)]
    assert sampler.values(1, "ecc_uncorrected") == [0, 1]


def test_a_lost_gpu_is_recorded_once_and_its_neighbour_is_still_found(start, driver):
    sampler = start(1)
    sampler.shows(up=1, lost=0)
    driver.set(1, lost=1)
    sampler.shows(up=0, lost=1, power_watts=None, remapped_rows=None)
    driver.xid(1, 79)
    sampler.shows(last_xid=79)
    sampler.ask("watch", driver.uuid(2), 1)
    sampler.shows("1", up=1, lost=0)
    sampler.close()
    assert sampler.faults() == [(driver.uuid(1), None), (driver.uuid(1), 79)]


def test_a_gpu_that_was_lost_before_it_was_watched_is_recorded(start, driver):
    driver.set(1, lost=1)
    sampler = start(1)
    assert until(sampler.faults) == [(driver.uuid(1), None)]


def test_a_hung_call_hides_that_gpus_readings_and_no_others(start, driver):
    sampler = start(1, 2, patience=0.5)
    sampler.shows(up=1)
    driver.set(1, celsius=driver.HANG)
    sampler.shows(up=0, lost=0, power_watts=None, energy_joules_total=None)
    message = f"an NVML call for GPU {driver.uuid(1)} hangs"
    until(lambda: message in [broken.message for broken in sampler.journal().all(Broken)])
    driver.set(2, percent=12)
    sampler.shows("1", utilization_ratio=0.12)
    driver.set(1, celsius=70)
    sampler.shows(up=1, temperature_celsius=70)
    driver.set(1, millijoules=driver.HANG)
    sampler.shows(up=0)
    sampler.close()


def test_a_hung_start_holds_nothing_up(start, driver):
    driver.set(0, init=driver.HANG)
    sampler = start(1, patience=0.5)
    assert sampler.ask("metrics") == ""
    sampler.close()
    assert {broken.part for broken in sampler.journal().all(Broken)} == {"gpu_health"}
    assert not sampler.journal().all(Seen)


@pytest.mark.parametrize(
    ("age", "init", "gpu", "why"),
    [("none", 0, 1, "Library Not Found"), ("new", -9, 1, "Not Loaded"), ("new", 0, 7, "Not Found")],
)
def test_no_driver_or_no_such_gpu_is_said_once(start, driver, age, init, gpu, why):
    driver.set(0, init=init)
    sampler = start(gpu, age=age)
    until(lambda: sampler.journal().all(Broken))
    assert sampler.ask("metrics") == ""
    sampler.close()
    [broken] = sampler.journal().all(Broken)
    assert why in broken.message
    assert not sampler.journal().all(Seen)


def test_mig_slices_have_their_own_memory_and_xids_and_no_share_of_the_energy(start, driver):
    driver.set(3, mig=1, used=3000)
    driver.set(4, used=4000)
    sampler = start(3, 4)
    absent = dict.fromkeys(("utilization_ratio", "power_watts", "energy_joules_total"))
    sampler.shows("1/3/0", memory_used_bytes=3000, temperature_celsius=66, **absent)
    sampler.shows("1/4/0", memory_used_bytes=4000)
    driver.xid(2, 31, instance=4)
    driver.xid(2, 119)
    sampler.shows("1/3/0", last_xid=119, xid_events_total=1)
    sampler.shows("1/4/0", last_xid=119, xid_events_total=2)
