"""`torch.save` and `torch.load`, safetensors and distributed checkpoints."""

from importlib.metadata import version

import pytest
import support
from trainers import warm

from ettprobe.journal.events import Load, Saved

SLOW = """
class Slow:
    def __reduce__(self):
        time.sleep(0.4)
        return time.sleep, (0.4,)

def timed(function, *args, **kwargs):
    began = time.monotonic()
    result = function(*args, **kwargs)
    seconds.append(time.monotonic() - began)
    return result

model, optimizer = build()
seconds = []
"""


def test_names_imported_before_track_are_hooked(tmp_path):
    source = """
import types
from torch import save
library = sys.modules["library"] = types.ModuleType("library")
exec("from torch import load as read", vars(library))
with ettprobe.track(dir="run"):
    train(model, optimizer, 2)
    timed(save, {"model": model.state_dict(), "more": Slow()}, "ckpt.pt")
    train(model, optimizer, 2)
    timed(library.read, f="ckpt.pt", weights_only=False)
say(seconds)
"""
    done = warm.run(tmp_path, SLOW + source, probe="track")
    seconds = [done.report.seconds[f"checkpoint_{verb}"] for verb in ("save", "load")]
    assert seconds == pytest.approx(done.said, rel=0.1)
    [saved], [loaded] = done.events(Saved), done.events(Load)
    assert saved.identity == loaded.identity is not None


def test_a_save_that_fails_saves_nothing(tmp_path):
    source = """
train(model, optimizer, 2)
torch.save(model.state_dict(), "ckpt.pt")
train(model, optimizer, 3)
torch.save(model.state_dict(), "missing/ckpt.pt")
"""
    report = warm.run(tmp_path, SLOW + source, code=1).report
    assert (report.checkpoints, report.steps.kept, report.steps.lost) == (1, 2, 3)


def test_a_kill_in_a_save_shows_it_open(tmp_path):
    source = """
class Fatal:
    def __reduce__(self):
        time.sleep(1.0)
        os.kill(os.getpid(), 9)

train(model, optimizer, 2)
torch.save({"model": model.state_dict(), "more": Fatal()}, "ckpt.pt")
"""
    report = warm.run(tmp_path, SLOW + source, code=-9).report
    assert (report.checkpoints, report.steps.lost) == (0, 2)
    assert report.attempts[0].open_phase == "checkpoint_save"


@pytest.mark.parametrize(
    "then, code, kept, checkpoints",
    [("1 / 0", 1, 0, 0), ("train(model, optimizer); 1 / 0", 1, 3, 1), ("pass", 0, 3, 1)],
    ids=["the upload fails", "the next step ends", "the job ends"],
)
def test_a_save_into_a_buffer_counts_once_the_trainer_goes_on(
    tmp_path, then, code, kept, checkpoints
):
    source = f"train(model, optimizer, 3); torch.save(model.state_dict(), io.BytesIO()); {then}"
    report = warm.run(tmp_path, SLOW + source, code=code).report
    assert (report.steps.kept, report.checkpoints) == (kept, checkpoints)


def test_a_gather_in_every_step_does_not_start_a_save(tmp_path):
    source = """
for step in range(4):
    train(model, optimizer)
    model.state_dict()  # for a moving average
    time.sleep(0.3)
timed(torch.save, {"model": model.state_dict(), "more": Slow()}, "ckpt.pt")
say(seconds)
"""
    done = warm.run(tmp_path, SLOW + source)
    assert done.report.seconds["checkpoint_save"] == pytest.approx(done.said[0], rel=0.1)


def test_safetensors_are_known_again_after_a_copy(tmp_path):
    support.need_package("safetensors")
    source = """
import shutil
from safetensors.torch import load_file, save_file
if os.path.exists("copy"):
    model.load_state_dict(load_file("copy"))
    sys.exit(train(model, optimizer, 1))
for step in (2, 4):
    train(model, optimizer, 2)
    time.sleep(0.02)
    save_file(model.state_dict(), f"step{step}")
shutil.copy2("step2", "copy")
1 / 0
"""
    warm.run(tmp_path, SLOW + source, code=1)
    report = warm.run(tmp_path, SLOW + source).report
    assert (report.steps.kept, report.steps.lost, report.checkpoints) == (3, 2, 2)
    assert report.coverage["checkpoints"].source == "safetensors"


DCP = """
import torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

class Writer(dcp.FileSystemWriter):
    def finish(self, metadata, results):
        time.sleep(0.8)
        assert "full" not in str(self.path), "the disk is full"
        super().finish(metadata, results)

def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

def save(path, mode):
    if mode == "sync":
        return timed(dcp.save, state(), storage_writer=Writer(path))
    options = {}
    if mode == "process":
        options["async_checkpointer_type"] = AsyncCheckpointerType.PROCESS
    elif mode == "stager":
        options["async_stager"] = DefaultStager(StagingOptions(False, False, True, False))
    response = timed(dcp.async_save, state(), storage_writer=Writer(path), **options)
    timed(getattr(response, "staging_completion", response).result) if mode == "stager" else None
    time.sleep(0.3)  # the step under way, which the save does not hold up
    train(model, optimizer)
    timed(getattr(response, "upload_completion", response).result)

if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    # Plain SGD has no state, so DCP makes it take an empty step each time that it asks for one.
    model, optimizer = build(torch.optim.SGD)
    if os.path.exists("ckpt"):
        dcp.load(loaded := state(), checkpoint_id="ckpt")
        weights, moments = loaded.values()
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        sys.exit(train(model, optimizer, 2))
    train(model, optimizer, 3)
    save(sys.argv[1], sys.argv[2])
    train(model, optimizer, 1 + (sys.argv[2] == "sync"))
    say(sum(seconds))
    1 / 0
"""


@pytest.mark.parametrize("mode", ["sync", "thread", "stager", "process"])
def test_dcp_costs_what_it_blocks_and_holds_the_steps_at_its_start(tmp_path, mode):
    failed = warm.run(tmp_path, SLOW + DCP, "ckpt", mode, code=1, MASTER_ADDR="127.0.0.1")
    report = failed.report
    assert (report.steps.kept, report.steps.lost, report.checkpoints) == (3, 2, 1)
    assert report.seconds["checkpoint_save"] == pytest.approx(failed.said, rel=0.05, abs=0.1)
    assert len(failed.ranks) == 1

    report = warm.run(tmp_path, SLOW + DCP).report
    assert (report.steps.kept, report.steps.lost) == (5, 2)
    # On torch 2.11 only the writing process learns the id, and here that one has no hooks.
    source = "assumed" if mode == "process" and version("torch").startswith("2.11.") else "identity"
    assert (report.attempts[1].resumed_from, report.attempts[1].resume_source) == (3, source)
    assert report.seconds["checkpoint_load"] > 0


@pytest.mark.parametrize("mode", ["sync", "thread"])
def test_a_dcp_save_that_fails_saves_nothing(tmp_path, mode):
    done = warm.run(tmp_path, SLOW + DCP, "full", mode, code=1)
    assert "the disk is full" in done.stderr
    assert (done.report.steps.kept, done.report.checkpoints) == (0, 0)
