"""Bad input gets one line; users' text stays text."""

import json
import sys

import pytest
import support
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from synthetic import LAG, Rank, report

import ettprobe
from ettprobe import words
from ettprobe.monitor.rising import Rising
from ettprobe.views import prometheus

HOSTILE = '[/red]\x1b[2J"\\\n{x}'


@pytest.mark.parametrize(
    ("arguments", "code", "says"),
    [
        ("report missing", 1, "does not exist"),
        ("report foreign", 1, "not a run's folder"),
        ("report foreign/notes.txt", 1, "is a file"),
        ("report runs", 1, "runs/a"),
        ("report runs/a --run 2", 1, "no run 2"),
        ("report runs/a --peak-flops 989", 2, "989e12"),
        ("report", 2, "DIR"),
        ("repotr", 2, "No such command"),
        ("run", 2, "name the command"),
        ("run --bogus -- true", 2, "--bogus"),
        ("run --listen 9388 -- true", 2, "HOST:PORT"),
        ("run --listen a..b:9388 -- true", 2, "HOST:PORT"),
        ("run --listen [:::]:9388 -- true", 2, "HOST:PORT"),
        (f"run --dir {'n' * 256} -- true", 2, "name too long"),
        ("run --peak-flops nan -- true", 2, "FLOP/s"),
        ("run --tokens-per-step 4k -- true", 2, "positive number"),
        ("run --dir s3://me:secret@bucket -- true", 2, "BUCKET/PATH"),
        ("run --dir foreign/notes.txt/run -- true", 2, "not a folder"),
        ("run -- no-such-program", 127, "command not found"),
        ("run -- foreign/notes.txt", 126, "Permission denied"),
    ],
)
def test_bad_input_gets_one_clear_line(tmp_path, arguments, code, says):
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign" / "notes.txt").write_text("mine")
    Rank(tmp_path / "runs" / "a").end()
    done = support.call([*support.ETTPROBE, *arguments.split()], tmp_path, code)
    [line] = done.stderr.splitlines()
    assert line.startswith("ettprobe: ")
    assert says in line
    assert "secret" not in line
    assert sorted(path.name for path in tmp_path.iterdir()) == ["foreign", "runs"]


@pytest.fixture
def hostile(tmp_path):
    folder = tmp_path / HOSTILE.replace("/", "")
    Rank(folder).train(3).span(HOSTILE, 1).train(3).crash(message=HOSTILE)
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_the_terminal_report_shows_text_as_text(hostile, encoding):
    command = [*support.ETTPROBE, "report", hostile]
    shown = support.call(command, hostile, PYTHONIOENCODING=encoding, COLUMNS=80).stdout
    assert "\x1b" not in shown
    assert r'[/red]\x1b[2J"\\n{x}' in shown
    assert max(map(len, shown.splitlines())) <= 80
    assert ["data_wait", "unseen"] in [line.split() for line in shown.splitlines()]


def test_the_json_has_the_contracts_keys(hostile):
    shown = json.loads(
        support.call([*support.ETTPROBE, "report", hostile, "--json"], hostile).stdout
    )
    keys = """schema run state world_size ranks_seen wall_seconds ett seconds phases
        time_to_start_seconds time_to_recover_seconds unsaved_seconds steps tokens flops goodput
        attempts failures stragglers findings coverage warnings"""
    assert set(keys.split()) <= shown.keys()
    assert (shown["phases"], len(shown["seconds"])) == ({HOSTILE: 1}, 13)
    assert shown["tokens"] == {"kept": None, "lost": None}


def test_labels_survive_a_scrape_and_unknown_figures_are_absent(hostile):
    registry = CollectorRegistry()
    collect = staticmethod(lambda: prometheus.job_families(report(hostile)))
    registry.register(type("Collector", (), {"collect": collect})())
    families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = {family.name: family.samples for family in families}
    assert samples["ettprobe_phase_seconds"][0].labels == {"run": hostile.name, "phase": HOSTILE}
    assert not {"ettprobe_mfu_ratio", "ettprobe_tokens"} & samples.keys()


def test_a_step_that_is_revised_lowers_no_counter(tmp_path):
    def quick_steps():
        samples = (s for family in rising.job_families(report(tmp_path)) for s in family.samples)
        return next(sample.value for sample in samples if sample.labels.get("le") == "0.03")

    rank, rising = Rank(tmp_path).train(1, 0.02), Rising()
    assert quick_steps() == 1
    rank.rows([(LAG, rank.t, rank.t + 0.3)]).wait(1)  # the GPU ended it later than the host
    assert dict(report(tmp_path).step_seconds.buckets)[0.03] == 0
    assert quick_steps() == 1


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0 s"),
        (0.0123, "12.3 ms"),
        (0.9999, "1.0 s"),
        (659.7, "11 min 0 s"),
        (3599.9, "1 h 0 min"),
        (54 * 86400, "54 d 0 h"),
    ],
)
def test_durations(seconds, text):
    assert words.duration(seconds) == text


def test_importing_and_reporting_load_nothing_heavy(tmp_path):
    Rank(tmp_path).train(3).end()
    source = """
        import sys, ettprobe
        print([m for m in ("torch", "numpy", "fsspec", "msgspec", "inspect") if m in sys.modules])
        print(ettprobe.report(".").steps.kept, "torch" in sys.modules)
    """
    done = support.call([sys.executable, support.script(tmp_path, source)], tmp_path)
    assert done.stdout == "[]\n3 False\n"


def test_a_run_that_cannot_be_read_raises_a_standard_error(tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        ettprobe.report(tmp_path / "missing")
