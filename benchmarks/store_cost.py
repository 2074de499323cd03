"""A run on S3, against a server on loopback: the launcher, the monitor of 8 ranks, and reports."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import ETTPROBE, measure
from monitor_cost import watch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from chaos.rounds import s3_server
from storage.conftest import Bucket
from synthetic import Rank

from ettprobe.journal.store import open_store
from ettprobe.journal.urls import parse
from ettprobe.monitor.upload import SECONDS
from ettprobe.monitor.upload_cutter import Cutter

ROUNDS = 5
SHORT = "import ettprobe\nwith ettprobe.track(), ettprobe.step(): pass"


def short_job(where):
    command = [*ETTPROBE, "run", "--listen", "off", "--dir", where, "--", sys.executable, "-c"]
    costs = [measure([*command, SHORT], stderr=subprocess.DEVNULL) for _ in range(ROUNDS)]
    return statistics.median(cost.wall for cost in costs)


def upload_history(spool, url, hours):
    """Eight ranks with steps of a second, uploaded as often as a monitor would."""
    ranks = [Rank(spool, rank=rank, world_size=8) for rank in range(8)]
    cutter, store, uploads = Cutter(spool), open_store(parse(url)), round(hours * 3600 / SECONDS)
    for left in reversed(range(uploads)):
        for rank in ranks:
            rank.train(round(SECONDS), 0.99, wait=0.01)
            if not left:
                rank.end()
        cutter.cut(closing=not left)
        for key, data in cutter.pending.items():
            store.put(key, data)
        cutter.stored()
    return ranks[0].steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, nargs="+", default=[0.1, 24])
    parser.add_argument("--period", type=int, default=30, help="seconds, a multiple of 15")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, s3_server(Path(root)) as port:
        os.environ["TMPDIR"] = root  # for the spool of the job that is killed
        bucket = Bucket(port)
        bucket.client.create_bucket(Bucket=bucket.name)
        local, stored = short_job(f"{root}/short"), short_job(f"s3://{bucket.name}/short")
        print(f"a job of one step: {local:.2f} s with a folder, {stored:.2f} s with S3", flush=True)
        for hours in options.hours:
            url = f"s3://{bucket.name}/{hours}"
            steps = upload_history(Path(root, str(hours)), url, hours)
            cost = measure([*ETTPROBE, "report", url, "--json"])
            assert json.loads(cost.output)["steps"]["kept"] == steps
            print(
                f"a report on {hours} h of 8 ranks: {cost.wall:.1f} s, {cost.cpu:.1f} s of CPU,"
                f" {cost.megabytes:.0f} MB",
                flush=True,
            )
        if options.period:
            watch(f"s3://{bucket.name}/watched", options.period)


if __name__ == "__main__":
    main()
