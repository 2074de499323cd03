"""Lightning's Trainer, under both of its package names, and Fabric.

No callback is added: it would show in `trainer.callbacks`, the log and the profiler's output, and
none is told when a checkpoint has been written.
"""

import itertools
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from ettprobe.hooks import checkpoint, patch
from ettprobe.hooks.frameworks.common import Bracket, Framework, Hook
from ettprobe.hooks.patch import Arguments, Keywords
from ettprobe.journal.rows import SAMPLES
from ettprobe.record.guard import guarded
from ettprobe.record.recorder import Recorder

LIGHTNING = Framework("lightning", "Lightning")
FABRIC = Framework("fabric", "Fabric")
MAX_BATCH_ITEMS = 64


def install(package: Any) -> None:
    def module(name: str) -> Any:
        return sys.modules[f"{package.__name__}.{name}"]

    loops, callbacks = module("loops"), module("callbacks")
    LIGHTNING.around(loops._FitLoop, "run", _fitting)
    LIGHTNING.before(module("trainer.call"), "_call_callback_hooks", _event, tuple(_EVENTS))
    LIGHTNING.around(loops._EvaluationLoop, "run", LIGHTNING.validation)
    LIGHTNING.around(loops._PredictionLoop, "run", LIGHTNING.validation)
    LIGHTNING.around(package.Trainer, "save_checkpoint", _saving)
    background = module("plugins.io").AsyncCheckpointIO
    LIGHTNING.around(background, "save_checkpoint", _handing_over)
    LIGHTNING.around(background, "teardown", _no_checkpoint(checkpoint.SAVE))  # awaits the writes
    # It passes the weights to the parent process in a temporary file.
    launcher = module("strategies.launchers")._MultiProcessingLauncher
    LIGHTNING.around(launcher, "_collect_rank_zero_results", _no_checkpoint("shutdown"))
    connector = module("trainer.connectors.checkpoint_connector")._CheckpointConnector
    LIGHTNING.around(connector, "resume_start", _reading)
    LIGHTNING.around(connector, "restore_model", _restoring)
    LIGHTNING.around(connector, "restore_training_state", _restoring)
    LIGHTNING.around(callbacks.LearningRateFinder, "lr_find", _searching("lr_find"))
    LIGHTNING.around(callbacks.BatchSizeFinder, "scale_batch_size", _searching("batch_size_find"))


def install_fabric(module: Any) -> None:
    def saving(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Bracket:
        return FABRIC.saving(recorder, args[0].is_global_zero)

    FABRIC.around(module.Fabric, "save", saving)
    FABRIC.around(module.Fabric, "load", FABRIC.loading)


class _Fit:
    def __init__(self, recorder: Recorder) -> None:
        self.searching = False
        self.loaded = False
        self.global_step = 0
        self.share = 1.0  # of a batch, which model-parallel ranks have in common
        self.batches_lead = False  # a batch's first dimension is known to be its samples


def _fitting(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Bracket:
    if recorder.part(_Fit).searching:
        return
    try:
        yield
    finally:
        LIGHTNING.release(recorder)


def _event(recorder: Recorder, args: Arguments, kwargs: Keywords) -> None:
    """Ahead of all callbacks, so a step is complete before any of them saves it."""
    handle = _EVENTS.get(patch.argument(args, kwargs, 1, "hook_name"))
    if handle is not None and not (fit := recorder.part(_Fit)).searching:
        handle(recorder, fit, args[0], *args[2:])


def _train_starts(recorder: Recorder, fit: _Fit, trainer: Any) -> None:
    fit.global_step, fit.batches_lead = trainer.global_step, False
    sampling = trainer.distributed_sampler_kwargs or {}
    fit.share = sampling.get("num_replicas", trainer.world_size) / trainer.world_size
    # Under manual optimization `global_step` adds up all optimizers, and misses unwrapped ones.
    automatic = trainer.lightning_module.automatic_optimization
    counts_steps = automatic or len(trainer.optimizers) == 1 or not fit.loaded
    LIGHTNING.training_begins(recorder, fit.global_step if counts_steps else None, fit.loaded)
    fit.loaded = False
    if automatic:
        LIGHTNING.drive(recorder)


def _batch_starts(recorder: Recorder, fit: _Fit, trainer: Any, batch: Any, *rest: Any) -> None:
    """Lightning takes a batch's first dimension for its size. The loader must bear that out."""
    sizes = set(itertools.islice(_first_dimensions(batch, 4), MAX_BATCH_ITEMS))
    if len(sizes) != 1:
        return
    size = sizes.pop()
    if not fit.batches_lead:
        loader, data = trainer.train_dataloader, sys.modules["torch.utils.data"]
        stacks = getattr(loader, "collate_fn", None) is data.default_collate
        fit.batches_lead = stacks or size == getattr(loader, "batch_size", None)
    if fit.batches_lead:
        LIGHTNING.count(recorder, SAMPLES, size * fit.share)


def _first_dimensions(batch: Any, depth: int) -> Iterator[int]:
    if isinstance(batch, sys.modules["torch"].Tensor):
        if batch.ndim:
            yield batch.size(0)
    elif depth and isinstance(batch, (Mapping, list, tuple)):
        items = batch.values() if isinstance(batch, Mapping) else batch
        for item in itertools.islice(items, MAX_BATCH_ITEMS):
            yield from _first_dimensions(item, depth - 1)


def _batch_ends(recorder: Recorder, fit: _Fit, trainer: Any, *rest: Any) -> None:
    if (step := trainer.global_step) != fit.global_step:
        fit.global_step = step
        LIGHTNING.step_ended(recorder)


_EVENTS: dict[str, Any] = {
    "on_train_start": _train_starts,
    "on_train_batch_start": _batch_starts,
    "on_train_batch_end": _batch_ends,
}


def _no_checkpoint(name: str) -> Hook:
    """Charges a call to `name`. No file that it writes or reads is a checkpoint."""

    def charge(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Bracket:
        call = checkpoint.begin(recorder, name, with_gathering=False)
        if call is not None:
            try:
                yield
            finally:
                checkpoint.end(recorder, call)

    return charge


def _searching(name: str) -> Hook:
    """The tuner saves the state, trains on it and restores it. None of that is progress."""

    def search(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Bracket:
        fit, driver, work = recorder.part(_Fit), recorder.driver, recorder.mark_work()
        fit.searching = True
        LIGHTNING.drive(recorder)
        try:
            yield from _no_checkpoint(name)(recorder, args, kwargs)
        finally:
            fit.searching, recorder.driver = False, driver
            recorder.evals.cancel()
            recorder.rewind_work(work)

    return search


def _saving(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Bracket:
    return LIGHTNING.saving(recorder, args[0].is_global_zero)


def _handing_over(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Bracket:
    """The plugin returns no future, but writes on one thread, in order: queue a task each side."""
    plugin, whole = args[0], recorder.part(checkpoint.Checkpoints).call
    if whole is None:
        return
    if plugin._executor is None:
        plugin._ensure_setup()
    began = plugin._executor.submit(_write_begins)
    try:
        yield
    finally:
        whole.future = plugin._executor.submit(_await_write, plugin, began)


@guarded(LIGHTNING.part)
def _write_begins(recorder: Recorder) -> checkpoint.Call | None:
    return checkpoint.begin(recorder, checkpoint.SAVE, with_gathering=False)


@guarded(LIGHTNING.part)
def _write_ends(recorder: Recorder, call: checkpoint.Call) -> str | None:
    checkpoint.end(recorder, call)
    return checkpoint.identity(call)


def _await_write(plugin: Any, began: Future[checkpoint.Call | None]) -> str | None:
    """The checkpoint's identity. If the write failed so does this, and only the probe sees it."""
    identity = None if (call := began.result()) is None else _write_ends(call)
    if plugin._error is not None:
        raise OSError("the checkpoint was not written")
    return identity


def _reading(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Bracket:
    fit = recorder.part(_Fit)
    if not fit.searching:
        fit.loaded = bool(patch.argument(args, kwargs, 1, "checkpoint_path"))
        if fit.loaded:
            yield from LIGHTNING.loading(recorder, args, kwargs)


def _restoring(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Bracket:
    if recorder.part(_Fit).loaded:
        yield from LIGHTNING.restoring(recorder, args, kwargs)
