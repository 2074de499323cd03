"""The Trainer of Hugging Face's transformers.

No callback is added: it would show in the trainer's list of them, and none is told when a save,
a load or an evaluation begins.
"""

import sys
from collections.abc import Mapping
from typing import Any

from ettprobe.hooks import patch
from ettprobe.hooks.frameworks.common import Bracket, Framework
from ettprobe.hooks.patch import Arguments, Keywords
from ettprobe.journal.rows import SAMPLES, TOKENS
from ettprobe.record.recorder import Recorder

HUGGING_FACE = Framework("huggingface", "Hugging Face")


def install(module: Any) -> None:
    trainer, callbacks = module.Trainer, module.CallbackHandler
    HUGGING_FACE.around(trainer, "train", _training)
    HUGGING_FACE.before(callbacks, "on_train_begin", _train_begins)
    HUGGING_FACE.before(callbacks, "on_step_end", _step_ends)
    HUGGING_FACE.before(callbacks, "on_train_end", _train_ends)
    HUGGING_FACE.around(trainer, "get_batch_samples", _drawing)
    for name in ("evaluate", "predict"):
        HUGGING_FACE.around(trainer, name, HUGGING_FACE.validation)
    for name in ("_save_checkpoint", "save_model"):
        HUGGING_FACE.around(trainer, name, _saving)
    for name in ("_load_from_checkpoint", "_load_best_model"):
        HUGGING_FACE.around(trainer, name, HUGGING_FACE.loading)
    for name in ("_load_optimizer_and_scheduler", "_load_rng_state"):
        HUGGING_FACE.around(trainer, name, _restoring)


class _Progress:
    def __init__(self, recorder: Recorder) -> None:
        self.tokens_seen = 0  # by the Trainer's own count, over all ranks
        self.token_share = 0.0  # this rank's part of that count, if it leaves padding out
        self.main_input: tuple[str, float] | None = None  # its name, and this rank's share of it


def _training(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Bracket:
    try:
        yield
    finally:
        HUGGING_FACE.release(recorder)  # no callback is told of an exception


def _train_begins(recorder: Recorder, args: Arguments, kwargs: Keywords) -> None:
    state, progress = patch.argument(args, kwargs, 2, "state"), recorder.part(_Progress)
    progress.tokens_seen, progress.token_share = state.num_input_tokens_seen, 0.0
    progress.main_input = None
    # Each `train()` starts from a new state, unless it has loaded one.
    HUGGING_FACE.training_begins(recorder, state.global_step, loaded=True)
    HUGGING_FACE.drive(recorder)


def _step_ends(recorder: Recorder, args: Arguments, kwargs: Keywords) -> None:
    progress = recorder.part(_Progress)
    if progress.token_share:
        seen = patch.argument(args, kwargs, 2, "state").num_input_tokens_seen
        HUGGING_FACE.count(recorder, TOKENS, (seen - progress.tokens_seen) * progress.token_share)
        progress.tokens_seen = seen
    HUGGING_FACE.step_ended(recorder)


def _train_ends(recorder: Recorder, args: Arguments, kwargs: Keywords) -> None:
    HUGGING_FACE.release(recorder)


def _drawing(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Bracket:
    outcome = yield
    if outcome.ok:
        _count(recorder, args[0], outcome.result[0])


def _count(recorder: Recorder, trainer: Any, batches: list[Any]) -> None:
    """As the Trainer does: samples and tokens are the rows and the elements of the main input."""
    progress = recorder.part(_Progress)
    name, share = progress.main_input = progress.main_input or _main_input(trainer)
    rows, elements, packed = 0, 0, False
    for batch in batches:
        main = batch.get(name) if isinstance(batch, Mapping) else None
        if not isinstance(main, sys.modules["torch"].Tensor) or not (shape := main.shape):
            return
        rows, elements = rows + shape[0], elements + shape.numel()
        # Without padding, all of a batch's samples are in one row.
        packed = packed or ("position_ids" in batch and "attention_mask" not in batch)
    if not packed:
        HUGGING_FACE.count(recorder, SAMPLES, share * rows)
    if name != "input_ids":
        return  # pixels or audio
    if trainer.args.include_num_input_tokens_seen == "non_padding":
        progress.token_share = share / trainer.args.world_size
    else:
        HUGGING_FACE.count(recorder, TOKENS, share * elements)


def _main_input(trainer: Any) -> tuple[str, float]:
    """Tensor-, context- and sequence-parallel ranks have a batch in common."""
    share = 1.0
    for size in ("get_tp_size", "get_cp_size", "get_sp_size"):
        if hasattr(trainer, size):  # each came with its kind of parallelism
            share /= getattr(trainer, size)()
    return getattr(trainer.model, "main_input_name", "input_ids"), share


def _saving(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Bracket:
    return HUGGING_FACE.saving(recorder, args[0].args.process_index == 0)


def _restoring(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Bracket:
    if patch.argument(args, kwargs, 1, "checkpoint") is not None:
        yield from HUGGING_FACE.restoring(recorder, args, kwargs)
