"""Seeded rounds of kills, full and frozen disks, S3 outages and floods. Needs root, to mount.

python benchmarks/chaos_rounds.py --rounds 200
python benchmarks/chaos_rounds.py --first 17 --rounds 1    # a round that failed, once more
"""

import argparse
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from chaos import plans, rounds

ENDINGS = {
    "a full disk": ("full", True),
    "a frozen disk": ("frozen", True),
    "a healthy S3": ("s3", False),
    "S3 down or hung": ("s3", True),
}


def play(root, seed, port):
    """The folder of a round that fails is kept."""
    (folder := root / str(seed)).mkdir()
    try:
        played = rounds.Round(folder, plans.plan(seed), port).play()
    except Exception:
        print(f"FAILED in {folder}: {plans.plan(seed)}\n{traceback.format_exc(-2)}", flush=True)
        return None
    shutil.rmtree(folder)
    return played


def exits(played, places, failed, launched):
    """Without torch, whose own end would hide ours."""
    some = (r for r in played if r.plan.place in places and r.plan.engine == "plain")
    return [one.seconds for r in some for one in r.exits if one[:2] == (failed, launched)]


def row(what, seconds, healthy=()):
    if seconds:
        added = f"{max(seconds) - median(healthy):.2f}" if healthy else ""
        print(f"| {what} | {len(seconds)} | {median(seconds):.3f} | {max(seconds):.2f} | {added} |")


def show(played):
    faults = sum((one.faults for one in played), Counter())
    print(", ".join(f"{fault}: {count}" for fault, count in sorted(faults.items())))
    print("\n| Seconds | Cases | Median | Most | Most, less the median of a healthy folder |")
    print("|---|--:|--:|--:|--:|")
    row("From one step's end to the next", [one for r in played for one in r.pauses])
    row("Of records lost to SIGKILL", [one for r in played for one in r.losses])
    for launched, how in ((True, "under `ettprobe run`"), (False, "with no launcher")):
        healthy = exits(played, ("folder", "full", "frozen"), False, launched)
        row(f"From the last step to the exit {how}: a healthy folder", healthy)
        for what, (place, failed) in ENDINGS.items():
            row(f"The same {how}: {what}", exits(played, [place], failed, launched), healthy)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="the first round's seed")
    parser.add_argument("--at-once", type=int, default=4)
    options, root = parser.parse_args(), Path(tempfile.mkdtemp(prefix="chaos"))
    seeds, began = range(options.first, options.first + options.rounds), time.monotonic()
    with rounds.s3_server(root) as port, ThreadPoolExecutor(options.at_once) as pool:
        played = [one for one in pool.map(lambda seed: play(root, seed, port), seeds) if one]
    with_torch = sum(one.plan.engine == "torch" for one in played)
    print(f"{len(played)} of {len(seeds)} rounds kept every promise, {with_torch} with torch")
    print(f"{options.at_once} at a time, in {(time.monotonic() - began) / 60:.1f} minutes")
    show(played)
    if len(played) < len(seeds):
        sys.exit(1)
    root.rmdir()


if __name__ == "__main__":
    main()
