"""Trainers that know nothing of the probe, against the logs that they keep themselves."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import support
from trainers import warm

import ettprobe

LOOPS = Path(__file__).parent / "loops"
STEPS, FAIL_AT = 24, 13


class Case(NamedTuple):
    file: str
    trainer: str
    steps: str  # the source that the coverage should name
    data_wait: str | None = None
    eval: str | None = None
    kill: bool = False
    needs: str = "torch"


EVAL, BY_LOADER, SGD = "model.eval()", "a loader that never trains", "optimizer (SGD)"
CASES = [
    Case("language", "nanogpt", "optimizer (AdamW)", eval=EVAL, kill=True),
    Case("language", "word_language_model", "backward", eval=EVAL),
    Case("language", "mingpt", "optimizer (AdamW)", "DataLoader", BY_LOADER, kill=True),
    Case("vision", "mnist", "optimizer (Adadelta)", "DataLoader", EVAL),
    Case("vision", "imagenet", SGD, "DataLoader", EVAL),
    Case("vision", "dcgan", "optimizer (Adam)", "DataLoader", kill=True),
    Case("vision", "timm", SGD, "DataLoader", EVAL, kill=True),
    Case("agents", "ppo", "optimizer (Adam)"),
    Case("agents", "sac", "optimizer (Adam)"),
    Case("sharded", "fsdp2", "optimizer (Adam)"),
    Case("sharded", "torchtitan", "optimizer (AdamW)", "Grain", kill=True, needs="grain"),
    Case("variants", "scaler_skips", "optimizer (AdamW)"),
    Case("variants", "fused_scaler_skips", "optimizer (AdamW)"),
    Case("variants", "wrapped_scaler_skips", "optimizer (AdamW)"),
    Case("variants", "replayed_backward", SGD),
    Case("variants", "no_backward", SGD),
    Case("variants", "snapshot_object", SGD),
    Case("variants", "in_backward", "optimizer in backward"),
    Case("variants", "in_backward_and_after", f"optimizer in backward, {SGD}"),
    Case("variants", "compiled_optimizer", SGD, kill=True),
    Case("variants", "closure", "optimizer (LBFGS)"),
    Case("variants", "nested_optimizers", "optimizer (_Lookahead)"),
    Case("variants", "nested_through_one_decorator", "optimizer (Child)"),
    Case("variants", "two_stages", SGD),
    Case("variants", "adversarial", SGD),
    Case("variants", "safetensors", SGD, needs="safetensors"),
    Case("variants", "bare_tensors", SGD),
    Case("variants", "side_files", SGD),
    Case("variants", "saver_thread", SGD),
    Case("variants", "eval_on_the_training_loader", SGD, "DataLoader", EVAL),
    Case("variants", "stateful_loader", SGD, "DataLoader", BY_LOADER, needs="torchdata"),
]


def logged(folder, name):
    lines = map(json.loads, Path(folder, "truth.jsonl").read_text().splitlines())
    return [line[name] for line in lines if name in line]


def check(folder, kept):
    report = ettprobe.report(Path(folder, "run"))
    assert (report.steps.kept, report.steps.lost) == (kept, len(logged(folder, "step")) - kept)
    assert report.checkpoints == len(logged(folder, "saved"))
    assert report.seconds["eval"] == pytest.approx(sum(logged(folder, "eval")), rel=0.05)
    if saves := logged(folder, "save"):
        assert report.seconds["checkpoint_save"] == pytest.approx(sum(saves), rel=0.05, abs=0.1)
    assert sum(report.seconds.values()) == pytest.approx(report.wall_seconds)
    assert report.runs_in_folder == 1
    assert not report.warnings
    return report


def check_failed(folder):
    report = check(folder, kept=max(logged(folder, "saved"), default=0))
    assert report.state == "failed"
    assert report.steps.kept + report.steps.lost == FAIL_AT


def check_resumed(folder):
    report = check(folder, kept=STEPS)
    resumed = logged(folder, "resumed")
    assert [attempt.outcome for attempt in report.attempts] == ["failed", "finished"]
    assert report.attempts[1].resumed_from == sum(resumed)
    assert report.attempts[1].resume_source == ("identity" if resumed else "scratch")
    assert report.steps.lost == FAIL_AT - sum(resumed)
    return report


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.trainer)
def test_fresh_then_failed_and_resumed(case, tmp_path):
    support.need_package(case.needs)
    command = LOOPS / f"{case.file}.py", case.trainer
    failure = ["--fail-at", FAIL_AT, *["--kill"] * case.kill]
    plain = warm.Process(tmp_path / "plain", *command, "--quick", probe=None)
    fresh = warm.Process(tmp_path / "fresh", *command)
    failing = warm.Process(tmp_path / "restarted", *command, *failure)

    failing.wait(-9 if case.kill else 1)
    check_failed(failing.folder)
    warm.Process(failing.folder, *command).wait()
    check_resumed(failing.folder)

    assert plain.wait().stdout == fresh.wait().stdout
    assert "ettprobe" not in fresh.stderr.replace(str(support.ROOT), "")
    [weights] = logged(plain.folder, "weights")
    assert logged(fresh.folder, "weights") == [weights]
    report = check(fresh.folder, kept=STEPS)
    assert report.state == "finished"
    for part in ("steps", "data_wait", "eval"):
        assert report.coverage[part].source == getattr(case, part)
        assert bool(report.coverage[part].remedy) == (getattr(case, part) is None)
    assert report.coverage["checkpoints"].source
    assert report.tokens.kept is None
    assert "count(tokens=" in report.coverage["tokens"].remedy


def test_a_long_rollout_is_no_stall(tmp_path):
    done = warm.Process(tmp_path, LOOPS / "agents.py", "ppo_with_a_long_rollout").wait()
    report = check(tmp_path, kept=STEPS)
    [(line, seconds)] = [item for item in done.report.phases.items() if ":" in item[0]]
    assert report.seconds["stall"] == 0
    assert line.startswith("agents.py:")
    assert seconds == pytest.approx(max(logged(tmp_path, "rollout")), rel=0.05)


@pytest.mark.parametrize(
    "file, trainer, failure, code, ranks",
    [("language", "nanogpt", ["--kill"], -9, 1), ("vision", "imagenet_spawned", [], 1, 2)],
)
def test_end_to_end_under_ettprobe_run(tmp_path, file, trainer, failure, code, ranks):
    command = support.probed(tmp_path, sys.executable, LOOPS / f"{file}.py", trainer)
    failed = support.call([*command, "--fail-at", FAIL_AT, *failure], tmp_path, None)
    assert failed.returncode in (code, 128 - code)
    check_failed(tmp_path)
    support.call(command, tmp_path)
    report = check_resumed(tmp_path)
    assert (report.world_size, report.ranks_seen) == (ranks, ranks)
    assert len(report.failures) == 1
