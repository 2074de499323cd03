"""`make demo`: trains fsdp_gpt.py under `ettprobe run`, kills a rank, and shows what that cost."""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import drill
import torch

from ettprobe.journal.events import Device
from ettprobe.ledger.peaks import peak_of

HEADLINES = (
    "ettprobe_ett_ratio",
    "ettprobe_mfu_ratio",
    "ettprobe_goodput_ratio",
    "ettprobe_steps_total",
    "ettprobe_failures_total",
    "ettprobe_time_to_",
    "ettprobe_unsaved_seconds",
)


def announce(message):
    print(f"\n== {message}", flush=True)


def ettprobe(*arguments, env=None):
    done = subprocess.run([sys.executable, "-m", "ettprobe", *arguments], env=env, check=False)
    if done.returncode:
        sys.exit(done.returncode)


def environment_with_peak(folder):
    """MFU needs the device's peak. One that the table lacks is measured, for this demo only."""
    if torch.cuda.is_available() and peak_of(Device(0, "cuda", torch.cuda.get_device_name())):
        return os.environ
    announce("This device is not in the peak table: ettprobe calibrate")
    env = {**os.environ, "XDG_CONFIG_HOME": str(folder / "config")}
    ettprobe("calibrate", env=env)
    return env


def show_metrics(url, when):
    announce(f"{url}, {when}")
    for line in drill.fetch(url).splitlines():
        series, _, value = line.rpartition(" ")
        if series.startswith(HEADLINES) and float(value):
            print(f"   {series} {float(value):.4g}", flush=True)


def follow(job, output, until):
    """Shows the trainer's progress until the condition holds."""
    while True:
        running, reached = job.running(), until()
        for line in output:
            if line.startswith(("step ", "starting ")):
                print("  ", line.rstrip(), flush=True)
        if reached:
            return
        if not running:
            sys.exit(f"{job.tail()}\n\nThe job failed. All its output is in {job.output}")
        time.sleep(0.05)


def drive(job, url, victim, steps):
    with job.output.open(errors="replace") as output:
        follow(job, output, lambda: (job.steps_past_checkpoint() or 0) >= steps // 8)
        job.kill(victim)
        step, saved = job.records("step")[-1]["step"], job.records("saved")[-1]["step"]
        announce(f"Killed rank {victim} after step {step}. The last checkpoint holds step {saved}.")
        time.sleep(2)
        show_metrics(url, "while torchrun restarts the ranks")
        announce("Waiting for the restart")
        follow(job, output, lambda: job.records("step")[-1]["step"] >= steps - 20)
        show_metrics(url, "while the job trains")
        announce("Finishing")
        follow(job, output, lambda: job.process.poll() == 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="80 or more; default: 200")
    if (steps := parser.parse_args().steps) < 80:
        parser.error("--steps must be 80 or more, to hold a checkpoint, a kill and a resume")
    flags = f"--steps {steps} --save-every {steps * 35 // 100} --eval-every {steps // 2}"
    folder = Path("runs", f"demo-{time.strftime('%Y%m%d-%H%M%S')}").resolve()
    env = environment_with_peak(folder)
    ranks, listen = torch.cuda.device_count() or 2, drill.free_address()
    with drill.Job(folder / "job", flags, ranks=ranks, listen=listen, env=env) as job:
        announce(f"Training a GPT on Python's own source, with {ranks} FSDP rank(s)")
        print(shlex.join(map(str, job.process.args)), flush=True)
        print(f"Watch it at http://{listen}/\n", flush=True)
        drive(job, f"http://{listen}/metrics", victim=ranks - 1, steps=steps)
    shutil.rmtree(job.checkpoints)  # gigabytes, on a GPU
    run, page = os.path.relpath(job.run), folder / "report.html"
    announce(f"ettprobe report {run} --html {os.path.relpath(page)}\n")
    ettprobe("report", run, "--html", page)
    announce(f"Open {page.as_uri()}")


if __name__ == "__main__":
    # The job has a process session of its own, so any way out must pass through its clean-up.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("\nInterrupted.")
