"""Lightning trainers that know nothing of the probe: 12 steps, with a checkpoint every 4."""

import pytest
import support
from frameworks import lives
from frameworks.lives import report, resumes, steps, told
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

MODULE = "trainers_lightning"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    support.need_package("lightning")
    with lives.serving(MODULE, tmp_path_factory.mktemp("server")) as server:
        yield server


def test_a_fresh_fit_is_seen_whole_and_unchanged(server, tmp_path):
    plain, probed = tmp_path / "plain", tmp_path / "probed"
    expected = server.live(plain, "fit", probe=False)
    printed = server.live(probed, "fit", pause=0.15)
    found = report(probed)
    assert (steps(found), found.checkpoints, found.samples.kept) == ((12, 0), 3, 96)
    assert resumes(found) == [(0, "scratch")]
    lives.assert_eval_time(probed, passes=4)  # the sanity check too
    for part in ("steps", "eval", "checkpoints"):
        assert found.coverage[part].source == "Lightning"
    assert found.tokens.kept is None
    assert told(probed, "weights") == told(plain, "weights")
    assert printed.stdout == expected.stdout
    assert printed.stderr.replace(str(probed), "") == expected.stderr.replace(str(plain), "")
    assert told(probed, "checkpoint") == told(plain, "checkpoint") != []


def test_a_killed_fit_resumes_under_the_older_package_name(tmp_path, monkeypatch):
    support.need_package("pytorch_lightning")
    monkeypatch.setenv("LIGHTNING_PACKAGE", "pytorch_lightning")
    lives.launch(tmp_path, MODULE, "fit", die_at=7, how="kill", pause=0.15, code=None)
    assert (report(tmp_path).state, steps(report(tmp_path))) == ("failed", (4, 3))
    lives.launch(tmp_path, MODULE, "fit", resume=4, pause=0.15)
    found = report(tmp_path)
    assert (steps(found), found.checkpoints) == ((12, 3), 3)
    assert (found.samples.kept, found.samples.lost) == (96, 24)
    assert resumes(found) == [(0, "scratch"), (4, "Lightning")]
    assert found.seconds["checkpoint_load"] > 0 and not found.warnings
    lives.assert_eval_time(tmp_path, passes=5)


def test_a_resume_from_an_older_checkpoint_gives_the_same_weights(server, tmp_path):
    for name in ("plain", "probed"):
        server.live(tmp_path / name, "fit", die_at=10, code=1, probe=name == "probed")
        server.live(tmp_path / name, "fit", resume=4, probe=name == "probed")
    assert steps(report(tmp_path / "probed")) == (12, 6)
    assert told(tmp_path / "probed", "weights") == told(tmp_path / "plain", "weights")


@settings(max_examples=5, phases=[Phase.generate])
@given(accumulate=st.integers(1, 5), every=st.integers(1, 4), die_at=st.integers(4, 9))
def test_any_schedule_of_steps_and_saves(server, tmp_path_factory, accumulate, every, die_at):
    folder, saved = tmp_path_factory.mktemp("schedule"), die_at // every * every
    options = {"accumulate_grad_batches": accumulate, "every": every}
    options |= {"max_steps": 10, "max_epochs": -1}
    server.live(folder, "fit", die_at=die_at, code=1, **options)
    assert steps(report(folder)) == (saved, die_at - saved)
    server.live(folder, "fit", resume=saved, **options)
    found, saves = report(folder), told(folder, "checkpoint")  # it may save its start again
    assert (steps(found), found.checkpoints) == ((10, die_at - saved), len(saves))
    assert found.samples.kept + found.samples.lost == 4 * len(told(folder, "trained"))


def test_two_ranks_that_lightning_starts_itself(tmp_path):
    support.need_package("lightning")
    lives.launch(tmp_path, MODULE, "fit", devices=2, strategy="ddp")
    found = report(tmp_path)
    assert (found.world_size, found.ranks_seen, len(found.attempts)) == (2, 2, 1)
    assert (steps(found), found.checkpoints, found.samples.kept) == ((12, 0), 3, 192)
    assert any(calls.caller.startswith("lightning/") for calls in found.setup_calls)


def test_forked_ranks_hand_back_weights_that_are_no_checkpoint(tmp_path):
    support.need_package("lightning")
    lives.launch(tmp_path, MODULE, "fit", devices=2, strategy="ddp_fork", max_steps=10, saves=False)
    found = report(tmp_path)
    assert (found.ranks_seen, found.state, steps(found)) == (2, "finished", (10, 0))
    assert found.checkpoints == 0


def test_a_compiled_module_has_the_same_graphs(server, tmp_path):
    for name in ("plain", "probed"):
        server.live(tmp_path / name, "fit_compiled", probe=name == "probed")
    assert told(tmp_path / "probed", "graph") == told(tmp_path / "plain", "graph") != []
    assert steps(report(tmp_path / "probed")) == (12, 0)


def test_testing_the_best_checkpoint_loses_nothing(server, tmp_path):
    server.live(tmp_path, "fit_and_test_best")
    assert told(tmp_path, "best") == ["step=4.ckpt"]
    assert (steps(report(tmp_path)), report(tmp_path).checkpoints) == ((12, 0), 3)
    lives.assert_eval_time(tmp_path, passes=5)


def test_the_tuners_searches_are_init(server, tmp_path):
    server.live(tmp_path, "tune_and_fit")
    found = report(tmp_path)
    assert told(tmp_path, "global_step") == [12]
    assert (steps(found), found.checkpoints, found.samples.kept) == ((12, 0), 3, 96)
    assert found.seconds["init"] > found.phases["lr_find"] + found.phases["batch_size_find"]
    assert found.flops.model == 24 * 2 * (2 * 4 * 8 * 8)  # forward and the weights' gradient


def test_trials_lose_nothing_and_the_time_between_them_is_no_step(server, tmp_path):
    server.live(tmp_path, "sweep")
    found = report(tmp_path)
    assert (steps(found), found.checkpoints) == ((24, 0), 6)
    assert found.seconds["other"] >= 1.0


def test_a_resume_in_the_same_process_is_a_rollback(server, tmp_path):
    server.live(tmp_path, "fit_and_go_back")
    assert steps(report(tmp_path)) == (8, 8)


def test_a_second_fit_of_one_trainer_goes_on(server, tmp_path):
    server.live(tmp_path, "fit_twice")
    assert steps(report(tmp_path)) == (told(tmp_path, "global_step")[-1], 0)


def test_a_save_lasts_until_its_upload_ends(server, tmp_path):
    server.live(tmp_path, "fit_with_slow_saves", pause=0.15)
    found, uploads = report(tmp_path), sum(told(tmp_path, "save"))
    assert uploads <= found.seconds["checkpoint_save"] <= 1.2 * uploads


@pytest.mark.parametrize("background", [False, True])
def test_a_save_that_fails_holds_nothing(server, tmp_path, background):
    options = {"background": background, "fails": True, "max_epochs": 2}
    server.live(tmp_path, "fit_with_slow_saves", code=1, **options)
    assert (steps(report(tmp_path)), report(tmp_path).checkpoints) == ((4, 4), 1)


def test_a_background_save_holds_the_steps_at_its_start(server, tmp_path):
    server.live(tmp_path, "fit_with_slow_saves", background=True, die_at=11, code=1)
    found = report(tmp_path)
    assert (steps(found), found.checkpoints) == ((8, 3), 2)
    server.live(tmp_path, "fit", resume=8)
    assert steps(report(tmp_path)) == (12, 3)


def test_steps_are_lightnings_though_the_scaler_skips_updates(server, tmp_path):
    server.live(tmp_path, "fit_with_skipped_updates", die_at=7, code=1)
    server.live(tmp_path, "fit_with_skipped_updates", resume=4)
    assert steps(report(tmp_path)) == (12, 3)


def test_two_optimizers_make_one_step(server, tmp_path):
    server.live(tmp_path, "fit_two_optimizers", die_at=22, code=1)
    server.live(tmp_path, "fit_two_optimizers", resume=16)
    found = report(tmp_path)
    assert told(tmp_path, "global_step") == [48]
    assert (steps(found), found.samples.kept, found.attempts[1].resumed_from) == ((24, 3), 96, 8)


def test_what_the_user_declares_wins_and_counts_once(server, tmp_path):
    server.live(tmp_path, "fit_declaring")
    found = report(tmp_path)
    assert (steps(found), found.checkpoints) == ((24, 0), 3)
    assert (found.samples.kept, found.tokens.kept) == (24, 168)
    assert resumes(found) == [(0, "declared")]
    lives.assert_eval_time(tmp_path, passes=4)


def test_samples_are_unknown_where_the_first_dimension_is_something_else(server, tmp_path):
    server.live(tmp_path, "fit_on_lists_of_images")
    assert (report(tmp_path).steps.kept, report(tmp_path).samples.kept) == (3, None)


def test_fabric(server, tmp_path):
    server.live(tmp_path, "fabric", die_at=10, code=1)
    server.live(tmp_path, "fabric", resume=4)
    found = report(tmp_path)
    assert (steps(found), found.checkpoints) == ((12, 6), 4)
    assert (found.coverage["checkpoints"].source, resumes(found)[1]) == ("Fabric", (4, "identity"))
