"""Waits for data, against the trainer's own clock."""

from importlib.util import find_spec

import pytest
import support
from trainers import warm

SLOW = """
BATCH, START = 0.12, 0.3

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(BATCH)
        return torch.ones(8)

def fit(data, epochs=2):
    model, optimizer = build()
    waits = []
    for _ in range(epochs):
        began = time.monotonic()
        for batch in data:
            waits.append(time.monotonic() - began)
            train(model, optimizer, batch=torch.as_tensor(batch))
            began = time.monotonic()
        waits.append(time.monotonic() - began)
    say([waits[0], sum(waits[1:])])

def slow_start(worker):
    time.sleep(START)

"""
WORKERS = "num_workers=1, worker_init_fn=slow_start"
SOURCES = {
    "in process": ("torch", "DataLoader", "DataLoader(Slow())"),
    "workers that start each epoch": ("torch", "DataLoader", f"DataLoader(Slow(), {WORKERS})"),
    "persistent workers": (
        "torch",
        "DataLoader",
        f"DataLoader(Slow(), {WORKERS}, persistent_workers=True)",
    ),
    "a loader in a loader": (
        "torch",
        "DataLoader",
        "DataLoader(range(4), collate_fn=lambda _: next(iter(DataLoader(Slow()))))",
    ),
    "batches() around a loader": ("torch", "batches()", "ettprobe.batches(DataLoader(Slow()))"),
    "StatefulDataLoader": (
        "torchdata.stateful_dataloader",
        "DataLoader",
        f"torchdata.stateful_dataloader.StatefulDataLoader(Slow(), {WORKERS})",
    ),
    "a Grain dataset": ("grain", "Grain", "grain.MapDataset.source(Slow()).map(lambda x: x + 1)"),
    "a Grain loader": (
        "grain",
        "Grain",
        "grain.DataLoader(data_source=Slow(), read_options=grain.ReadOptions(1, 1),"
        " sampler=grain.samplers.IndexSampler(4, num_epochs=1))",
    ),
}


@pytest.fixture(scope="module")
def fits(tmp_path_factory):
    """Sleeps that are long beside a busy machine's delays, and so all at once."""
    started = {
        name: warm.start(
            tmp_path_factory.mktemp("fit"),
            f"import {module}\n{SLOW}BATCH, START = 0.75, 2.0\nfit({source})",
        )
        for name, (module, _, source) in SOURCES.items()
        if find_spec(module.partition(".")[0])
    }
    yield started
    for process in started.values():
        process.wait()


@pytest.mark.parametrize("name", SOURCES)
def test_the_first_batch_and_the_waits_after_it(name, fits):
    module, via, _ = SOURCES[name]
    support.need_package(module.partition(".")[0])
    done = fits[name].wait()
    first, rest = done.said
    # Within a third of one batch.
    assert done.report.phases["first_batch"] == pytest.approx(first, abs=0.25)
    assert done.report.seconds["data_wait"] == pytest.approx(rest, rel=0.05, abs=0.25)
    assert done.report.coverage["data_wait"].source == via
    assert (done.report.steps.kept, done.report.seconds["eval"]) == (8, 0)


def test_a_stateful_loader_that_fast_forwards_waits_once(tmp_path):
    support.need_package("torchdata")
    source = """
from torchdata.stateful_dataloader import StatefulDataLoader

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Slow()[index] for index in range(6))

data = StatefulDataLoader(Stream())
data.load_state_dict(torch.load("state.pt")) if os.path.exists("state.pt") else None
if sys.argv[1] == "saves":
    list(zip(range(4), data))
    torch.save(data.state_dict(), "state.pt")
else:
    fit(data, 1)
"""
    warm.run(tmp_path, SLOW + source, "saves", probe=None)
    done = warm.run(tmp_path, SLOW + source, "resumes")
    assert done.said[0] > 0.6
    assert done.report.phases["first_batch"] == pytest.approx(done.said[0], rel=0.05)


def test_a_prefetch_thread_waits_for_nobody(tmp_path):
    source = """
from concurrent.futures import ThreadPoolExecutor
pair = build()
train(*pair)
drawing = ThreadPoolExecutor().submit(list, DataLoader(Slow()))
while not drawing.done():
    train(*pair)
    time.sleep(0.01)
"""
    report = warm.run(tmp_path, SLOW + source).report
    assert report.seconds["data_wait"] == report.seconds["eval"] == 0
    assert "batches(" in report.coverage["data_wait"].remedy


def test_a_loader_that_raises_leaves_no_wait_open(tmp_path):
    source = """
pair = build()
for _ in range(2):
    try:
        next(iter(DataLoader([1], collate_fn=lambda _: 1 / 0)))
    except ZeroDivisionError:
        train(*pair)
        time.sleep(0.3)
train(*pair)
"""
    report = warm.run(tmp_path, source).report
    assert report.seconds["productive"] > 0.6
    assert report.steps.kept == 3


def test_workers_forked_while_the_writer_is_busy_neither_hang_nor_write(tmp_path):
    source = """
pair, data = build(), loader(2, num_workers=1)
for _ in range(15):
    for batch in data:
        train(*pair, batch=batch)
    ettprobe.saved()
"""
    done = warm.run(tmp_path, source)
    assert (len(done.ranks), done.report.steps.kept, done.report.checkpoints) == (1, 30, 15)
    assert not done.report.warnings
