"""A hook that breaks, or does not fit its library, turns off its own part and nothing else."""

from pathlib import Path

import pytest
import support
from trainers import warm

import ettprobe
from ettprobe.hooks import ATTACHMENTS, HOOKS

SCRIPT = Path(__file__).with_name("faulty_hooks.py")


@pytest.mark.parametrize("kind", ["misfits", "raising"])
def test_each_hook_in_turn(tmp_path, kind):
    support.need_package("safetensors")
    cases = warm.Process(tmp_path, SCRIPT, kind, probe="track", ETTPROBE_STRICT=None).wait().said
    assert len(cases) >= (len(HOOKS) + len(ATTACHMENTS) if kind == "misfits" else 35)
    weights = set()
    for name, (part, code) in cases.items():
        stderr = (tmp_path / name / "stderr").read_text()
        assert code == 0, (name, stderr)
        [warning] = [line for line in stderr.splitlines() if line.startswith("ettprobe:")]
        assert warning.startswith(f"ettprobe: {part} tracking is off, and training goes on"), name
        report = ettprobe.report(tmp_path / name / "run")
        assert report.state == "finished", name
        assert report.coverage[part].remedy.startswith("turned off: AttributeError"), name
        assert part == "steps" or report.steps.kept + report.steps.lost == 5, name
        assert part in ("steps", "checkpoints") or report.checkpoints == 2, name
        weights.add((tmp_path / name / "weights").read_text())
    assert len(weights) == 1


FAULTS = {
    "in a hook": "Updates.updated = None",
    "in a wrapper": "Updates.optimizer_built = None",
    "at the install": "torch_private.RUN_BACKWARD = '_renamed'",
}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("strict", [True, False])
def test_strict_mode_raises_instead(tmp_path, name, strict):
    source = f"""
        from ettprobe.hooks import torch_private
        from ettprobe.record.updates import Updates
        {FAULTS[name]}
        with ettprobe.track(dir="run"):
            train(*build(), 3)
    """
    done = warm.run(tmp_path, source, probe="track", code=int(strict), ETTPROBE_STRICT=int(strict))
    assert ("Traceback" in done.stderr) == strict
    assert done.stderr.count("steps tracking is off") == (not strict)
