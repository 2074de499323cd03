"""The terminal report and the summary show the whole diagnosis, as text, within the width."""

import io
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console
from synthetic import EPOCH, Rank, report
from views.command_line import ESCAPED, HOSTILE, ettprobe

from ettprobe import words
from ettprobe.ledger.report.advice import Finding, Verdict
from ettprobe.ledger.report.failures import Bill, Evidence, Failure, Symptom
from ettprobe.ledger.report.ranks import Hang, StackGroup, Straggler
from ettprobe.views import phrases, terminal
from ettprobe.views.palette import CATEGORY_COLOURS


def diagnosed(folder, say=str):
    """Every text that a user can influence goes through `say`."""
    Rank(folder, launch_seconds=20).train(50, wait=0.5).end()
    found = report(folder)
    found.failures = [
        Failure(
            *(0, 5, say("node7"), "gpu_ecc", say("uncorrectable ECC error"), 100.0, EPOCH),
            frames=[say("train.py:41 in main")],
            domains=["hardware"],
            bill=Bill(10, 20, 30, 40),
            evidence=[Evidence("xid", say("XID 48 on GPU 5"))],
            symptoms=[Symptom("peer_lost", [0, 1, 2, 3, 4, 6, 7], say("Connection reset"))],
            next=say("Drain the host."),
        )
    ]
    groups = [
        StackGroup([0, 1], "all_reduce", [say("c10d.py:9 in all_reduce")]),
        StackGroup([2], say("dataset.py:88"), [say("dataset.py:88 in read")]),
    ]
    found.hangs = [Hang(0, EPOCH, 45.0, True, say("rank 2 in dataset.py:88"), groups, [2])]
    found.stragglers = [Straggler(3, "compute", 12.0, say("node3"), 0.1, say("throttled"))]
    found.findings = [
        Finding("a", 90, say("It starves."), say("Set num_workers=4."), say("Feed it"), 2.5),
        Finding("b", 9, "Saves block.", "Save async.", "", None, (5, 12), {"save_seconds": 0.25}),
    ]
    found.findings[0].evidence = {"loader": say("train.py:7"), "waits": 1234}
    found.verdict = Verdict(False, say("Much is lost"), say("Waits."), found.findings[0].next)
    return found


def shown(found, width=80, price=None, **options):
    options = {"color_system": None} | options
    return terminal.render(found, Console(file=io.StringIO(), width=width, **options), price)


def test_the_diagnosis_is_whole_and_the_report_ends_with_what_to_change(tmp_path):
    text = shown(diagnosed(tmp_path), price=2.0)
    assert text.splitlines()[2] == "HANGING for 45.0 s: rank 2 in dataset.py:88"
    in_order = [
        "gpu_ecc in rank 5 on node7, cost 100.0 s",
        "uncorrectable ECC error Domains hardware",
        "detection 10.0 s, downtime 20.0 s, restart 30.0 s, lost work 40.0 s",
        "xid: XID 48 on GPU 5",
        "ranks 0-4, 6-7: peer_lost (Connection reset)",
        "train.py:41 in main Next Drain the host.",
        "45.0 s so far",
        "rank 2 dataset.py:88 in read ranks 0-1 c10d.py:9 in all_reduce",
        "rank 3 on node3 compute, 10% slower than the others (throttled); held the job up for 12.0",
        "Verdict Much is lost Why Waits. What to change",
        "1 Feed it Saves 90.0 s (2.5 GPU-hours); worth 5.00 Why It starves.",
        "loader train.py:7, waits 1,234 Change Set num_workers=4.",
        "2 b Saves 9.0 s; between 5.0 s and 12.0 s",
        "save 250 ms Change Save async.",
    ]
    assert re.search(".*".join(map(re.escape, in_order)) + "$", " ".join(text.split()))


@pytest.mark.parametrize("width", [50, 80, 200])
def test_text_stays_text_and_within_the_width(tmp_path, width):
    found = diagnosed(tmp_path, lambda text: "\x1b]0;\r\x9b[b]" + "語" * 60 + HOSTILE)
    found.gpu_hours = dict.fromkeys(found.seconds, 123456.0)
    found.energy_joules = dict.fromkeys(found.seconds, 4e11)
    text = shown(found, width, 12.5)
    assert text.replace("\n", "").isprintable()
    assert max(map(cell_len, text.splitlines())) <= width
    assert width < 200 or ESCAPED in text
    assert all(line.isprintable() for line in phrases.summary(found, tmp_path))


def test_a_crash_loop_stays_short_and_shows_each_cause(tmp_path):
    found = diagnosed(tmp_path)
    found.failures += [Failure(i, 0, "a", "killed", "SIGKILL", 1.0, EPOCH) for i in range(1, 200)]
    text = shown(found)
    assert "199 x killed, 1 x gpu_ecc" in text
    assert (text.count("killed in rank 0"), text.count("SIGKILL"), text.count("XID 48")) == (
        12,
        1,
        1,
    )
    assert "and 187 more in --json" in text


def test_the_summary_names_the_worst_of_each_trouble(tmp_path):
    found = diagnosed(tmp_path)
    found.state = "failed"
    assert phrases.summary(found, tmp_path)[2:-1] == [
        "1 failure, the latest in rank 5 on node7: gpu_ecc (uncorrectable ECC error)",
        "next: Drain the host.",
        "HANGING for 45.0 s: rank 2 in dataset.py:88",
        "rank 3 is slow: compute, 10% slower than the others (throttled);"
        " held the job up for 12.0 s",
        "to save 90.0 s (2.5 GPU-hours): Set num_workers=4.",
    ]


def test_bars_have_their_categories_colours(tmp_path):
    text = shown(diagnosed(tmp_path), color_system="truecolor", force_terminal=True, no_color=False)
    for name in ("productive", "launch", "data_wait"):
        rgb = ";".join(map(str, bytes.fromhex(CATEGORY_COLOURS[name][1:])))
        assert re.search(rf"  {name} .*%  \x1b\[38;2;{rgb}m█", text)


def test_a_real_diagnosis_and_its_price(tmp_path):
    for rank in range(2):
        one = Rank(tmp_path, 0, rank, 2).event("device", type="cuda", name="g", uuid=f"GPU-{rank}")
        one.event("seen", part="data_wait", source="DataLoader").train(1800, wait=1.0).end()
    text = " ".join(ettprobe("report", tmp_path, "--gpu-hour-price", "$3").out.split())
    fields = json.loads(ettprobe("report", tmp_path, "--json").out)
    assert "Cost 6.00 at 3.00 a GPU-hour, of which 3.00 not productive" in text
    assert f"Verdict {fields['verdict']['headline']}" in text
    assert text.endswith(" ".join(fields["findings"][-1]["next"].split()))


@settings(max_examples=50)
@given(st.sets(st.integers(0, 11), min_size=1))
def test_ranges_of_ranks_name_exactly_those_ranks(ranks):
    ranges = re.findall(r"(\d+)(?:-(\d+))?", words.ranks(list(ranks)))
    assert {n for low, high in ranges for n in range(int(low), int(high or low) + 1)} == ranks
