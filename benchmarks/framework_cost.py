"""CPU time that `ettprobe run` adds to a step in each framework, beside trainmeter's.

One tiny job runs under each tool and two under none. They take short turns, so that all meet the
same drift of the machine's speed. Background threads are included. A figure is the mean difference
from the plain jobs with its standard error, and those two show how far equal jobs differ.
"""

import argparse
import contextlib
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from framework_jobs import ANSWER, JOBS
from step_cost import launched

import ettprobe

TOOLS = (None, "ettprobe", None, "trainmeter")
WARM_UP_STEPS = 1200  # by then the FLOP counter has settled, as it has for most of a long run
TURN_SECONDS = 0.05


class Job:
    def __init__(self, name, tool, folder):
        folder.mkdir()
        self.folder, self.steps = folder, 0
        script = Path(__file__).resolve().with_name("framework_jobs.py")
        # Strict, so that a probe that turned itself off cannot look cheap.
        chosen = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0", "ETTPROBE_STRICT": "1"}
        with (folder / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(
                launched(tool, script, name),
                cwd=folder,
                env=os.environ | chosen,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
            )

    def ask(self, steps):
        self.steps += steps
        print(steps, file=self.process.stdin, flush=True)
        return self

    def answer(self):
        """CPU seconds a step."""
        for line in self.process.stdout:
            if line.startswith(ANSWER):
                return float(line.removeprefix(ANSWER))
        sys.exit(f"The job failed:\n{(self.folder / 'stderr').read_text()}")


def measure(name, seconds):
    """For each of `TOOLS`, its step time in each round. The order rotates."""
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.ExitStack() as stack:
            jobs = [Job(name, tool, Path(folder, str(i))) for i, tool in enumerate(TOOLS)]
            for job in jobs:
                stack.callback(job.process.communicate)
                job.ask(WARM_UP_STEPS)
            steps = math.ceil(TURN_SECONDS / min([job.answer() for job in jobs]))
            times, end = {job: [] for job in jobs}, time.monotonic() + seconds
            while time.monotonic() < end:
                jobs.append(jobs.pop(0))
                for job in jobs:
                    times[job].append(job.ask(steps).answer())
        probed = list(times)[TOOLS.index("ettprobe")]
        assert ettprobe.report(probed.folder / "run").steps.kept == probed.steps
    return times.values()


def excess(times, baseline):
    added = [(one - other) * 1e6 for one, other in zip(times, baseline, strict=True)]
    error = statistics.stdev(added) / math.sqrt(len(added))
    return f"{statistics.mean(added):+.0f} ± {error:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=JOBS, action="append")
    parser.add_argument("--seconds", type=float, default=12, help="of turns in each (default: 12)")
    arguments = parser.parse_args()
    row = "{:12}{:>8}{:>14}{:>14}{:>22}".format
    print(row("us a step", "plain", "ettprobe", "trainmeter", "plain against plain"))
    for name in arguments.only or JOBS:
        first, ours, second, theirs = measure(name, arguments.seconds)
        plain = list(map(statistics.mean, zip(first, second, strict=True)))
        added = excess(ours, plain), excess(theirs, plain), excess(second, first)
        print(row(name, round(statistics.mean(plain) * 1e6), *added), flush=True)


if __name__ == "__main__":
    main()
