"""Trainer and Accelerate jobs that know nothing of the probe: 12 steps, a checkpoint every 4."""

import pytest
import support
from frameworks import lives
from frameworks.lives import report, resumes, steps, told

MODULE = "trainers_huggingface"
NAME = "Hugging Face"
TOKENS = 64  # in a step


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    support.need_package("transformers")
    support.need_package("accelerate")
    with lives.serving(MODULE, tmp_path_factory.mktemp("server")) as server:
        yield server


def files(folder, *names):
    return {name: (folder / name).read_bytes() for name in names}


def test_a_fresh_run_is_seen_whole_and_unchanged(server, tmp_path):
    plain, probed = tmp_path / "plain", tmp_path / "probed"
    expected = server.live(plain, "train", probe=False)
    printed = server.live(probed, "train", pause=0.2)
    found = report(probed)
    assert (steps(found), found.checkpoints) == ((12, 0), 3)
    assert (found.samples.kept, found.tokens.kept) == (96, 12 * TOKENS)
    assert resumes(found) == [(0, "scratch")]
    lives.assert_eval_time(probed, passes=3)
    for part in ("steps", "eval", "checkpoints", "tokens"):
        assert found.coverage[part].source == NAME
    for name in ("weights", "callbacks"):
        assert told(probed, name) == told(plain, name)
    assert len(printed.stdout.splitlines()) == len(expected.stdout.splitlines())  # they hold times
    names = "model.safetensors", "optimizer.pt", "scheduler.pt"
    last = "saved/checkpoint-12"
    assert files(probed / last, *names) == files(plain / last, *names)


def test_a_killed_run_resumes(server, tmp_path):
    lives.launch(tmp_path, MODULE, "train", die_at=7, how="kill", pause=0.2, code=None)
    assert (report(tmp_path).state, steps(report(tmp_path))) == ("failed", (4, 3))
    server.live(tmp_path, "train", resume=4, pause=0.2)
    found = report(tmp_path)
    assert (steps(found), found.checkpoints) == ((12, 3), 3)
    assert (found.tokens.kept, found.tokens.lost) == (12 * TOKENS, 3 * TOKENS)
    assert resumes(found) == [(0, "scratch"), (4, NAME)]
    assert found.seconds["checkpoint_load"] > 0 and not found.warnings
    lives.assert_eval_time(tmp_path, passes=3)


@pytest.mark.parametrize("trainer", ["train", "accelerated"])
def test_a_resume_from_an_older_checkpoint_gives_the_same_weights(server, tmp_path, trainer):
    for name in ("plain", "probed"):
        server.live(tmp_path / name, trainer, die_at=10, code=1, probe=name == "probed")
        server.live(tmp_path / name, trainer, resume=4, probe=name == "probed")
    assert steps(report(tmp_path / "probed")) == (12, 6)
    assert told(tmp_path / "probed", "weights") == told(tmp_path / "plain", "weights")


@pytest.mark.parametrize("counted", ["all", "non_padding"])
def test_tokens_on_two_ranks_are_the_trainers_own_count(server, tmp_path, counted):
    options = {"include_num_input_tokens_seen": counted, "ddp_backend": "gloo"}
    server.live(tmp_path, "train", die_at=7, code=1, ranks=2, **options)
    server.live(tmp_path, "train", resume=4, ranks=2, **options)
    found = report(tmp_path)
    assert (found.ranks_seen, steps(found), found.checkpoints) == (2, (12, 3), 3)
    assert [found.tokens.kept] == told(tmp_path, "tokens")
    assert (found.samples.kept, found.tokens.kept) == (192, 192 * (8 if counted == "all" else 5))


def test_loading_the_best_model_at_the_end_loses_nothing(server, tmp_path):
    server.live(tmp_path, "train_and_load_best")
    assert told(tmp_path, "best") == ["checkpoint-4"]
    assert (steps(report(tmp_path)), report(tmp_path).checkpoints) == ((12, 0), 3)
    lives.assert_eval_time(tmp_path, passes=4)


def test_trials_lose_nothing(server, tmp_path):
    server.live(tmp_path, "sweep")
    assert (steps(report(tmp_path)), report(tmp_path).checkpoints) == ((24, 0), 6)


def test_a_resumed_trial_loses_only_its_own_steps(server, tmp_path):
    server.live(tmp_path, "sweep", die_at=7, code=1)
    server.live(tmp_path, "sweep", trials=1, resume=4)
    assert steps(report(tmp_path)) == (24, 3)


def test_a_checkpoint_without_its_last_file_holds_nothing(server, tmp_path):
    server.live(tmp_path, "train_with_a_failed_save", code=1)
    assert (tmp_path / "saved/checkpoint-8/optimizer.pt").exists()
    assert (steps(report(tmp_path)), report(tmp_path).checkpoints) == ((4, 4), 1)


def test_a_step_that_runs_out_of_memory_and_is_tried_again_counts_once(server, tmp_path):
    server.live(tmp_path, "train_with_a_retry")
    found = report(tmp_path)
    assert (steps(found), [found.tokens.kept]) == ((12, 0), told(tmp_path, "tokens"))


def test_samples_are_unknown_in_batches_without_padding(server, tmp_path):
    server.live(tmp_path, "train_without_padding")
    assert (report(tmp_path).tokens.kept, report(tmp_path).samples.kept) == (12 * 2 * 8, None)


def test_the_users_count_replaces_the_trainers(server, tmp_path):
    server.live(tmp_path, "train_declaring")
    found = report(tmp_path)
    assert (found.tokens.kept, found.samples.kept) == (sum(range(13)), 96)


@pytest.mark.parametrize("broken", ["missing", "changed"])
def test_a_hook_that_does_not_fit_turns_off_with_one_warning(server, tmp_path, broken):
    lenient = {"ETTPROBE_STRICT": "0"}
    printed = server.live(tmp_path, "train_misfit", broken=broken, probe=False, env=lenient)
    (warning,) = (line for line in printed.stderr.splitlines() if line.startswith("ettprobe:"))
    assert "huggingface tracking is off" in warning
    found = report(tmp_path)
    assert "turned off" in found.coverage["huggingface"].remedy
    assert (steps(found), found.checkpoints) == ((12, 0), 3)  # the hooks on torch still see them


def test_accelerate_fresh_is_no_resume(server, tmp_path):
    plain, probed = tmp_path / "plain", tmp_path / "probed"
    server.live(plain, "accelerated", probe=False)
    server.live(probed, "accelerated", die_at=7, code=1)
    server.live(probed, "accelerated", pause=0.2)
    found = report(probed)
    assert (steps(found), found.attempts[1].resumed_from) == ((12, 7), 0)
    assert found.coverage["checkpoints"].source == "Accelerate"
    assert told(probed, "weights") == told(plain, "weights")


def test_accelerate_killed_resumes_from_a_folder_that_it_overwrites(server, tmp_path):
    options = {"save": "latest", "pause": 0.2}
    lives.launch(tmp_path, MODULE, "accelerated", die_at=11, how="kill", code=None, **options)
    server.live(tmp_path, "accelerated", resume=8, **options)
    found = report(tmp_path)
    assert (steps(found), found.checkpoints) == ((12, 3), 3)
    assert resumes(found)[1] == (8, "identity")
    lives.assert_eval_time(tmp_path, passes=3)


def test_accelerate_on_two_ranks(server, tmp_path):
    server.live(tmp_path, "accelerated", die_at=7, code=1, pause=0.2, ranks=2)
    server.live(tmp_path, "accelerated", resume=4, pause=0.2, ranks=2)
    found = report(tmp_path)
    assert (found.ranks_seen, steps(found), found.checkpoints) == (2, (12, 3), 3)
    lives.assert_eval_time(tmp_path, passes=3)
