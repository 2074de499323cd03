"""What `make demo` runs."""

import os
import re
import signal
import subprocess
import sys

import psutil
import support
from views.command_line import heed_ctrl_c

DEMO = [sys.executable, support.ROOT / "examples/demo.py", "--steps=80"]


def running_in(folder):
    processes = psutil.process_iter(["cwd", "cmdline"])
    return [p.info["cmdline"] for p in processes if (p.info["cwd"] or "").startswith(str(folder))]


def variables(folder):
    return {"CUDA_VISIBLE_DEVICES": "", "XDG_CONFIG_HOME": folder / "home"}


def test_the_demo_shows_the_cost_of_a_kill(tmp_path):
    text = support.call(DEMO, tmp_path, **variables(tmp_path)).stdout
    assert 'ettprobe_failures_total{cause="killed",run="gpt"} 1' in text
    assert re.search(r"MFU +\d+\.\d%", text)
    assert re.search(r"80 kept, [1-9]\d* lost", text)
    (page,) = tmp_path.glob("runs/*/report.html")
    assert page.as_uri() in text and 'data-key="steps.kept">80<' in page.read_text("utf-8")
    assert not (tmp_path / "home").exists()
    support.wait_for(lambda: not running_in(tmp_path), seconds=3)


def test_ctrl_c_leaves_no_process(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with support.started(
        DEMO, tmp_path, variables(tmp_path), preexec_fn=heed_ctrl_c, **pipes
    ) as demo:
        assert any("step 20/" in line for line in demo.stdout)
        assert len(running_in(tmp_path)) >= 5  # the demo, the probe, torchrun and two ranks
        os.killpg(demo.pid, signal.SIGINT)
        assert demo.stdout.read().endswith("\nInterrupted.\n")
        assert demo.wait() == 1
    support.wait_for(lambda: not running_in(tmp_path), seconds=3)
