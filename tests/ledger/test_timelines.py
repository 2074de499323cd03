"""Histories whose truth is worked out by hand. Steps take 1 s, a start 20 s and a save 2 s."""

import pytest
from pytest import approx
from synthetic import EPOCH, Process, Rank, report

from ettprobe.ledger.chunks import BLOCK_STEPS


def start(folder, t=0.0, **header):
    return Rank(folder, t, launch_seconds=2, **header).wait(18)


def spent(result):
    return {name: round(seconds, 4) for name, seconds in result.seconds.items() if seconds > 1e-4}


def killed_at_80(folder):
    rank = start(folder).count("tokens", 8192).train(50).save("at 50", 2).train(30).wait(0.5)
    return rank.killed(folder)


def test_kill_and_resume(tmp_path):
    t = killed_at_80(tmp_path).t + 60
    start(tmp_path, t).load("at 50", 5).count("tokens", 8192).train(50).save("end", 2).end()
    result = report(tmp_path)
    assert (result.state, result.wall_seconds) == ("finished", approx(239.5))
    assert spent(result) == {
        "productive": 100,
        "launch": 4,
        "downtime": 60,
        "init": 36,
        "checkpoint_save": 4,
        "checkpoint_load": 5,
        "lost": 30.5,
    }
    assert result.ett == approx(100 / 239.5)
    assert result.goodput.infra * result.goodput.framework == approx(result.ett)
    assert (result.time_to_start_seconds, result.time_to_recover_seconds) == (20, [approx(85.5)])
    assert (result.steps.kept, result.steps.lost) == (100, 30)
    assert (result.tokens.kept, result.tokens.lost) == (819200, 245760)
    assert [(a.outcome, a.resumed_from) for a in result.attempts] == [
        ("failed", 0),
        ("finished", 50),
    ]
    [failure] = result.failures
    assert (failure.rank, failure.cause, failure.cost_seconds) == (0, "killed", approx(115.5))
    assert (result.checkpoints, result.warnings) == (2, [])


def test_teardown_is_shutdown(tmp_path):
    start(tmp_path).train(100).wait(60).end()
    assert spent(report(tmp_path)) == {"productive": 100, "launch": 2, "init": 18, "shutdown": 60}


def test_a_restart_from_scratch_loses_all(tmp_path):
    t = start(tmp_path).train(40).killed(tmp_path).t
    start(tmp_path, t + 60).train(100).end()
    result = report(tmp_path)
    assert (result.wall_seconds, result.seconds["lost"]) == (approx(240), approx(40))


@pytest.mark.parametrize(
    ("gap", "header", "runs"),
    [(60, {"command": "other"}, 2), (3700, {}, 2), (3700, {"job": "7", "command": "other"}, 1)],
)
def test_from_scratch_continues_only_the_same_job(tmp_path, gap, header, runs):
    t = start(tmp_path, job="7").train(40).crash().t
    start(tmp_path, t + gap, **header).train(10).end()
    result = report(tmp_path)
    assert (result.runs_in_folder, result.steps.lost) == (runs, 40 if runs == 1 else 0)


def test_a_rerun_is_a_new_run_and_the_old_stays_readable(tmp_path):
    t = start(tmp_path).train(40).save("a").end().t
    t = start(tmp_path, t + 5).train(10).end().t
    start(tmp_path, t + 5).crash()
    assert (report(tmp_path).steps.kept, report(tmp_path).run_number) == (10, 2)
    assert report(tmp_path, number=1).steps.kept == 40


def test_a_slow_loader(tmp_path):
    start(tmp_path).train(100, wait=1).end()
    assert spent(report(tmp_path)) == {"productive": 100, "launch": 2, "init": 18, "data_wait": 100}


def test_a_slow_loader_that_the_trainer_times_itself(tmp_path):
    rank = start(tmp_path)
    for _ in range(100):
        rank.step_start = rank.t
        rank.span("my_loader", 1).train(1)
    assert report(rank.end() and tmp_path).ett == approx(100 / 220)


def test_marking_every_tenth_step_invents_no_failure(tmp_path):
    start(tmp_path).train(10, 10).end()
    assert (report(tmp_path).ett, report(tmp_path).failures) == (approx(100 / 120), [])


def test_an_end_recorded_at_a_crash_does_not_end_the_run(tmp_path):
    t = start(tmp_path).train(50).save("a", 2).train(30).crash().t
    t = start(tmp_path, t + 60).load("a", 5).train(99).t
    result = report(tmp_path, t + 1)
    assert (result.state, result.wall_seconds) == ("running", approx(287))
    assert result.seconds["productive"] == approx(149)


def test_a_hang_that_recovers_is_stall(tmp_path):
    start(tmp_path).train(50).stack(same=20).train(1, 601).train(49).end()
    assert spent(report(tmp_path)) == {"productive": 100, "launch": 2, "init": 18, "stall": 600}


def test_a_long_step_whose_stack_moves_is_named_work(tmp_path):
    start(tmp_path).train(50).stack(same=4).train(1, 61).train(49).end()
    result = report(tmp_path)
    assert (result.seconds["stall"], result.seconds["other"]) == (0, approx(60))
    assert result.phases["env.py:7"] == approx(60)


def test_such_work_is_productive_inside_a_declared_step(tmp_path):
    rank = start(tmp_path).event("seen", part="steps", source="step()")
    rank.train(50).stack(same=4).train(1, 61).train(49).end()
    assert report(tmp_path).seconds["productive"] == approx(160)


def test_a_pause_at_a_fixed_interval_is_no_stall(tmp_path):
    rank = start(tmp_path)
    for _ in range(3):
        rank.train(19).stack(same=20).train(1, 11)
    result = report(rank.end() and tmp_path)
    assert (result.seconds["stall"], result.phases["env.py:7"]) == (0, approx(30))


def test_a_larger_batch_is_no_stall(tmp_path):
    start(tmp_path).train(200).train(40, 8).end()
    assert report(tmp_path).seconds["productive"] == approx(520)


def test_a_hang_that_is_killed(tmp_path):
    start(tmp_path).train(50).save("a").wait(600).killed(tmp_path)
    assert spent(report(tmp_path)) == {
        "productive": 50,
        "launch": 2,
        "init": 18,
        "lost": 1,
        "stall": 599,
    }


def test_warmup_and_the_first_compile_come_before_the_start(tmp_path):
    rank = start(tmp_path)
    rank.step_start = rank.t
    rank.span("compile", 30).train(1, 5).train(9).end()
    result = report(tmp_path)
    assert (result.phases["warmup"], result.time_to_start_seconds) == (approx(4), approx(54))


def test_a_crash_loop_is_four_failures_and_one_recovery(tmp_path):
    t = killed_at_80(tmp_path).t
    for _ in range(3):
        t = start(tmp_path, t + 60).crash().t
    start(tmp_path, t + 60).load("at 50", 5).train(50).end()
    result = report(tmp_path)
    assert (len(result.failures), result.time_to_recover_seconds) == (4, [approx(325.5)])
    assert sum(failure.cost_seconds for failure in result.failures) == approx(355.5)
    assert result.seconds["productive"] == approx(100)


def test_silence_is_a_failure_only_after_two_minutes(tmp_path):
    t = start(tmp_path).train(50).save("a", 2).train(30).t
    alive, dead = report(tmp_path, t + 0.5), report(tmp_path, t + 121)
    assert (alive.state, alive.unsaved_seconds, alive.steps.lost) == ("running", approx(30), 0)
    assert (dead.state, dead.wall_seconds, dead.steps.lost) == ("failed", approx(102), 30)
    assert report(tmp_path, t + 10**6) == dead


def test_a_phase_that_was_open_shows_as_interrupted(tmp_path):
    start(tmp_path).train(10).open("checkpoint_save").wait(7).killed(tmp_path)
    result = report(tmp_path)
    assert result.attempts[0].open_phase == "checkpoint_save"
    assert (result.seconds["checkpoint_save"], result.seconds["lost"]) == (approx(7), approx(10))


def test_an_async_save_that_never_finished_saves_nothing(tmp_path):
    start(tmp_path).train(10).save("a").train(10).save(written=False).train(2).crash()
    result = report(tmp_path)
    assert (result.steps.kept, result.steps.lost, result.checkpoints) == (10, 12, 1)


def test_an_older_checkpoint_and_then_a_newer_one(tmp_path):
    t = start(tmp_path).train(10).save("old").train(10).save("new").train(5).crash().t
    t = start(tmp_path, t).load("old").train(3).crash().t
    start(tmp_path, t).load("new").train(10).end()
    kept = [(a.steps.kept, a.steps.lost) for a in report(tmp_path).attempts]
    assert kept == [(20, 5), (0, 3), (10, 0)]


def test_a_rollback_inside_a_process(tmp_path):
    start(tmp_path).train(10).save("a").train(7).load("a").train(5).end()
    result = report(tmp_path)
    assert (result.steps.kept, result.steps.lost, result.failures) == (15, 7, [])


def test_a_load_that_no_step_follows_loses_nothing(tmp_path):
    start(tmp_path).train(10).save("best").train(7).load("best").end()
    assert report(tmp_path).steps.lost == 0


def test_a_clean_exit_that_is_resumed_was_stopped(tmp_path):
    t = start(tmp_path).train(10).save("a").end().t
    t = start(tmp_path, t + 50).crash().t
    start(tmp_path, t + 50).load("a").train(5).end()
    result = report(tmp_path)
    assert [attempt.outcome for attempt in result.attempts] == ["stopped", "failed", "finished"]
    assert (result.seconds["downtime"], result.steps.kept) == (approx(100), 15)


def test_ctrl_c_keeps_the_steps(tmp_path):
    start(tmp_path).train(10).wait(0.5).crash("KeyboardInterrupt", "")
    result = report(tmp_path)
    assert (result.state, result.steps.kept, result.failures) == ("interrupted", 10, [])


@pytest.mark.parametrize(
    ("resume", "step", "source"),
    [
        (lambda rank: rank.load("at 20").resumed(10), 10, "declared"),
        (lambda rank: rank.resumed(13), 13, "declared"),
        (lambda rank: rank.resumed(0), 0, "declared"),
        (lambda rank: rank.load("at 10", optimizer_step=20), 10, "identity"),
        (lambda rank: rank.load("converted", optimizer_step=10), 10, "optimizer"),
        (lambda rank: rank.load("frozen", optimizer_step=10), 10, "optimizer"),
        (lambda rank: rank.load("converted"), 20, "assumed"),
        (lambda rank: rank.load("pretrained", optimizer_step=10), 0, "scratch"),
        (lambda rank: rank.resumed(10, source="Lightning"), 10, "Lightning"),
        (lambda rank: rank.load("at 10").resumed(0, source="Lightning"), 10, "identity"),
    ],
)
def test_the_first_source_that_answers_names_the_step(tmp_path, resume, step, source):
    rank = start(tmp_path).load("pretrained")
    for at in (10, 20):
        rank.train(10).save(f"at {at}").save("frozen")
    resume(start(tmp_path, rank.train(5).crash().t)).train(1).end()
    result = report(tmp_path)
    assert (result.attempts[1].resumed_from, result.attempts[1].resume_source) == (step, source)
    assert (result.steps.kept, bool(result.warnings)) == (step + 1, source == "assumed")


def test_the_write_after_a_save_into_memory_is_charged_to_it(tmp_path):
    start(tmp_path).train(10).save("a", 1, in_memory=True).train(1, 9).train(5).end()
    assert spent(report(tmp_path)) == {
        "productive": 16,
        "launch": 2,
        "init": 18,
        "checkpoint_save": 9,
    }


def test_the_innermost_phase_wins_and_eval_keeps_its_waits(tmp_path):
    rank = start(tmp_path).span("tokenize", 3).train(5)
    began = rank.t
    rank.span("data_wait", 2).span("compile", 4).wait(1).rows([(19, began, rank.t)])
    rank.span("plot", 2).train(5).span("publish", 6).end()
    result = report(tmp_path)
    assert spent(result) == {
        "productive": 10,
        "launch": 2,
        "init": 21,
        "eval": 3,
        "compile": 4,
        "other": 2,
        "shutdown": 6,
    }
    assert result.phases == approx({"pre_train": 18, "tokenize": 3, "plot": 2, "publish": 6})


def test_with_no_step_ett_is_unknown(tmp_path):
    start(tmp_path).end()
    result = report(tmp_path)
    assert (result.ett, result.time_to_start_seconds, result.goodput.infra) == (None, None, None)
    assert "ettprobe.step()" in result.coverage["steps"].remedy


def test_downtime_grows_while_the_launcher_restarts_the_job(tmp_path):
    launcher = Process(tmp_path, role="launcher", launch="L")
    t = start(tmp_path, 3, launch="L").train(10).crash().t
    launcher.wait(t + 9)
    result = report(tmp_path, t + 10)
    assert (result.state, result.started_at) == ("running", EPOCH)
    assert (result.seconds["launch"], result.seconds["downtime"]) == (approx(5), approx(10))
    launcher.end(1)
    assert (report(tmp_path).state, report(tmp_path).wall_seconds) == ("failed", approx(t))


def test_two_jobs_at_once_are_two_runs(tmp_path):
    start(tmp_path, 0).train(100).crash()
    start(tmp_path, 30).train(200).end()
    assert [report(tmp_path, number=n).steps.kept for n in (1, 2)] == [0, 200]


def test_hangs_in_a_row_are_no_fixed_interval(tmp_path):
    Rank(tmp_path).train(20).train(3, 61).train(20).end()
    assert spent(report(tmp_path)) == {"productive": 43, "stall": 180}


def test_a_hang_that_is_alone_in_its_block_of_steps(tmp_path):
    Rank(tmp_path).train(BLOCK_STEPS).train(1, 601).end()
    assert spent(report(tmp_path)) == {"productive": BLOCK_STEPS + 1, "stall": 600}


@pytest.mark.parametrize("before_the_edge", [1, 2, 5, 6])
def test_steps_that_grow_for_good_at_a_blocks_edge_are_no_stall(tmp_path, before_the_edge):
    Rank(tmp_path).train(BLOCK_STEPS - before_the_edge).train(30, 10).end()
    assert spent(report(tmp_path)) == {"productive": BLOCK_STEPS - before_the_edge + 300}


def test_a_hang_at_a_blocks_edge_is_a_stall(tmp_path):
    Rank(tmp_path).train(BLOCK_STEPS - 1).train(1, 601).train(30).end()
    assert spent(report(tmp_path)) == {"productive": BLOCK_STEPS + 30, "stall": 600}


def test_a_restart_before_the_monitor_saw_the_death(tmp_path):
    rank = Rank(tmp_path).train(5)
    monitor = Process(tmp_path, role="monitor").event("watching", pid=rank.pid)
    monitor.wait(5.3).event("exited", pid=rank.pid)
    Rank(tmp_path, 5.1).train(5).end()
    result = report(tmp_path)
    assert (result.wall_seconds, len(result.failures), result.warnings) == (approx(10.1), 1, [])


def test_flops_that_only_a_later_attempt_declares(tmp_path):
    Rank(tmp_path).train(10).save("a").crash()
    rank = Rank(tmp_path, 20).event("options", peak_flops=100).load("a")
    rank.count("flops", 40).train(10).end()
    result = report(tmp_path)
    assert (result.goodput.model, result.flops.per_second) == (approx(0.4), approx(40))
    assert result.flops.model is None
    assert "attempt 0" in result.warnings[0]
