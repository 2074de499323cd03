"""From the stub driver through `ettprobe run` to /metrics and the report."""

import os
import subprocess
import sys

import pytest
import support

import ettprobe

# A rank that claims the stub's second GPU, and steps until its monitor shows what it waits for.
JOB = """
import contextlib, pathlib, sys, time, urllib.request
import ettprobe
from ettprobe.journal.events import Device
from ettprobe.record import current

uuid, url, driver = sys.argv[1:]
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

def step_until(series):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with ettprobe.step(), contextlib.suppress(OSError):  # until the monitor listens
            time.sleep(0.1)
            if series in (text := direct.open(url).read().decode()):
                return text
    sys.exit(f"no {series}")

def tell_driver(key, text):
    pathlib.Path(driver, "new").write_text(text)
    pathlib.Path(driver, "new").replace(pathlib.Path(driver, key))

with ettprobe.track():
    current.recorder.journal.event(Device(time.monotonic(), "cuda", "NVIDIA H200", uuid, 132))
    step_until('ettprobe_gpu_up{gpu="1",run="run"} 1')
    tell_driver("2.millijoules", "9000700000")
    tell_driver("2.celsius", "81")
    tell_driver("2.corrected", "9")
    tell_driver("2.xids", "94 0")
    step_until('ettprobe_gpu_energy_joules_total{gpu="1",run="run"} 700')
    step_until('ettprobe_gpu_last_xid{gpu="1",run="run"} 94')
    print(step_until('ettprobe_gpu_temperature_celsius{gpu="1",run="run"} 81'), end="")
"""


def test_a_ranks_gpu_reaches_metrics_and_the_report(tmp_path, driver):
    listen = f"127.0.0.1:{support.free_port()}"
    probe = [sys.executable, "-m", "ettprobe", "run", "--dir", tmp_path / "run", "--listen", listen]
    job = [sys.executable, "-c", JOB, driver.uuid(2), f"http://{listen}/metrics", driver.folder]
    done = subprocess.run(
        [*probe, "--", *job], env=os.environ | driver.env(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    subprocess.run(
        [support.need("promtool"), "check", "metrics"], input=done.stdout.encode(), check=True
    )

    report = ettprobe.report(tmp_path / "run")
    assert report.coverage["gpu_health"].source == "NVML"
    [gpu] = report.gpus
    assert (gpu.uuid, gpu.ranks, gpu.xids, gpu.lost) == (driver.uuid(2), [0], [94], False)
    assert gpu.mean_utilization == pytest.approx(0.87)
    assert gpu.max_temperature_celsius == 81
    assert gpu.throttle_reasons == ["power cap", "hardware thermal"]
    assert gpu.new_errors["ecc_corrected"] == 4
    assert sum(filter(None, report.energy_joules.values())) == pytest.approx(700)
