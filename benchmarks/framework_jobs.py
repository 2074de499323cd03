"""The tiny trainers of framework_cost.py. Each runs as many steps as a line of its input asks."""

import argparse
import itertools
import sys
import time
from pathlib import Path

ANSWER = "CPU seconds a step: "
ROWS, BATCH = 10**6, 4


def take_turns():
    """Advanced once in each step, ahead of its update."""
    for line in sys.stdin:
        began = time.process_time()
        yield from range(int(line))
        print(f"{ANSWER}{(time.process_time() - began) / int(line)}", flush=True)
    sys.exit()


turns = take_turns()


def parts():
    import torch

    nn = torch.nn
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
    loader = torch.utils.data.DataLoader(torch.ones(8).expand(ROWS, 8), BATCH)
    return model, torch.optim.SGD(model.parameters(), 1e-6), loader


def loop(model, optimizer, loader, backward):
    for batch in loader:
        next(turns)
        backward(model(batch).sum())
        optimizer.step()
        optimizer.zero_grad()


def plain():
    loop(*parts(), lambda loss: loss.backward())


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    loop(*accelerator.prepare(*parts()), accelerator.backward)


def lightning():
    from lightning import LightningModule, Trainer

    model, optimizer, loader = parts()

    class Module(LightningModule):
        def training_step(self, batch):
            next(turns)
            return self.model(batch).sum()

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(module, loader)


def huggingface():
    import torch
    import transformers

    class Turns(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            next(turns)

    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    options = transformers.TrainingArguments(
        "saved", per_device_train_batch_size=BATCH, use_cpu=True, report_to="none", **quiet
    )
    rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(8))] * ROWS
    transformers.Trainer(model, options, train_dataset=rows, callbacks=[Turns]).train()


def torchrec():
    sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
    import torch
    import torchrec_dlrm as dlrm

    dlrm.dist.init_process_group("gloo", store=dlrm.dist.HashStore(), rank=0, world_size=1)
    options, cpu = argparse.Namespace(rows=50, batch_size=BATCH, plans=None), torch.device("cpu")
    pipeline = dlrm.TrainPipelineSparseDist(*dlrm.build(options, cpu), cpu)
    batches = dlrm.clicks(itertools.count(), options)
    for _ in turns:
        pipeline.progress(batches)


JOBS = {job.__name__: job for job in (plain, accelerate, lightning, huggingface, torchrec)}

if __name__ == "__main__":
    JOBS[sys.argv[1]]()
