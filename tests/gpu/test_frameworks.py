"""Lightning, the Hugging Face Trainer and Accelerate on a real GPU, failed and resumed."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import support
from frameworks import lives
from frameworks.lives import told

pytestmark = pytest.mark.gpu

# The trainer, its options, and its passes of validation, with Lightning's two sanity checks.
JOBS = {
    "lightning": ("trainers_lightning", "fit", {"accelerator": "cuda", "precision": "16-mixed"}, 5),
    "transformers": ("trainers_huggingface", "train", {"use_cpu": False, "bf16": True}, 3),
    "accelerate": ("trainers_huggingface", "accelerated", {"cpu": False}, 3),
}
ENVIRONMENT = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}  # for deterministic matmuls


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Each is one process, and all run at once."""
    started = {}
    with ThreadPoolExecutor(len(JOBS)) as pool:
        for package, (module, trainer, options, _) in JOBS.items():
            folder = tmp_path_factory.mktemp(package)
            program = [sys.executable, lives.HERE / "lives_in_one_process.py"]
            command = [*program, module, trainer, json.dumps(options)]
            started[package] = folder, pool.submit(support.call, command, folder, **ENVIRONMENT)
    return started


@pytest.mark.parametrize("package", JOBS)
def test_a_failed_job_resumes(jobs, package):
    support.need_package(package)
    folder, job = jobs[package]
    job.result()
    probed = folder / "probed"
    found, (syncs,) = lives.report(probed), told(folder, "syncs")
    print(
        f"{package}: steps {lives.steps(found)}, {found.checkpoints} checkpoints, resumes"
        f" {lives.resumes(found)}, eval {found.seconds['eval']:.3f} s for a true"
        f" {sum(told(probed, 'eval')):.3f} s, {len(syncs)} syncs, GPU hours {found.gpu_hours}"
    )
    assert (lives.steps(found), found.checkpoints) == ((12, 3), 3)
    assert lives.resumes(found)[1] in [(4, "Lightning"), (4, "Hugging Face"), (4, "identity")]
    assert found.samples.kept == (None if package == "accelerate" else 96)
    lives.assert_eval_time(probed, passes=JOBS[package][-1])
    assert told(probed, "weights") == told(folder / "plain", "weights")
    assert not [file for file in syncs if "hooks/frameworks" in file]
    assert syncs and found.gpu_hours  # it ran on the GPU, and syncs were being noted
