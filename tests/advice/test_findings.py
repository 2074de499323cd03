"""Findings on journals written by hand, whose right figures follow from the story."""

import math
import re
import subprocess

import pytest
import synthetic
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from synthetic import EPOCH, Process, Rank

from ettprobe.diagnosis.advice.compiling import VARIABLE
from ettprobe.ledger.windows import Period

H100 = {"type": "cuda", "name": "NVIDIA H100 80GB HBM3", "uuid": "u0"}
OOM = "torch.OutOfMemoryError", "CUDA out of memory. Tried to allocate 2.00 GiB"


def findings(folder, **options):
    return {finding.id: finding for finding in synthetic.report(folder, **options).findings}


def lives(folder, lengths, every, save, prepare=lambda rank: None, crash=None, wait=0.0):
    """Attempts of so many steps of a second. All but the last are killed, or crash."""
    t, saved = 0.0, 0
    for number, length in enumerate(lengths):
        rank = Rank(folder, t, job="j", launch_seconds=5.0).event("device", **H100)
        prepare(rank)
        rank.resumed(saved)
        for _ in range(length // every):
            rank.train(every, wait=wait).save(seconds=save)
            saved += every
        rank.train(length % every, wait=wait)
        if number == len(lengths) - 1:
            rank.end()
        else:
            rank.crash(*crash) if crash else rank.killed(folder)
        t = rank.t + 3


def test_a_short_healthy_run_has_none(tmp_path):
    rank = Rank(tmp_path, launch_seconds=20.0).span("process_group_init", 4).span("compile", 60)
    rank.span("first_batch", 1).train(50, 0.1, wait=0.001).save(seconds=3).wait(2).end()
    report = synthetic.report(tmp_path)
    assert report.ett < 0.1 and report.findings == []
    assert report.verdict.healthy and "start-up" in report.verdict.headline


def test_a_long_healthy_run_has_none(tmp_path):
    lives(tmp_path, [43_350, 43_200], every=300, save=1.0)
    assert findings(tmp_path) == {}


def test_metas_example(tmp_path):
    """Three failures in a day of training, and saves of 15 s: every 930 s is best."""
    lives(tmp_path, [18_000, 18_000, 18_000, 32_400], every=7200, save=15.0)
    top = synthetic.report(tmp_path).findings[0]
    evidence = top.evidence
    assert top.id == "checkpoint_interval" and "every 930 steps" in top.next
    assert (evidence["interval_seconds"], evidence["lost_seconds"]) == approx((7200, 10_800))
    # The exact 80% interval for a count of 3 is 1.102 to 6.681.
    assert evidence["best_interval_low_seconds"] == approx(930 * (3 / 6.681) ** 0.5, rel=0.01)
    assert evidence["best_interval_high_seconds"] == approx(930 * (3 / 1.102) ** 0.5, rel=0.01)
    assert top.saves_seconds == approx(10_800 - 3 * 465 - (75_600 / 930 - 10) * 15, rel=0.01)
    assert top.saves_range[0] < top.saves_seconds < top.saves_range[1]
    assert top.saves_gpu_hours == approx(top.saves_seconds / 3600)


def test_the_interval_is_no_shorter_than_a_background_write(tmp_path):
    rank = Rank(tmp_path).train(1000).save(seconds=0.01, written=False).train(200)
    rank.event("saved", number=1, ok=True, background=True).train(700).killed(tmp_path)
    assert findings(tmp_path)["checkpoint_interval"].evidence["best_interval_steps"] == 200


def test_a_save_that_was_not_timed_is_not_free(tmp_path):
    lives(tmp_path, [1900, 100], every=1000, save=0.0)
    finding = findings(tmp_path)["checkpoint_interval"]
    assert finding.evidence["best_interval_steps"] == round((2 * 1 * 2000) ** 0.5)


def test_a_preempted_job_is_told_to_save_on_the_signal(tmp_path):
    launcher = Process(tmp_path, role="launcher", launch="l")
    rank = Rank(tmp_path, launch="l")
    for _ in range(10):
        rank.train(100).save(seconds=5.0)
    rank.train(90).killed(tmp_path, code=-15, launch="l")
    launcher.wait(rank.t).end()
    log = tmp_path / "slurm.out"
    log.write_text("slurmstepd: error: *** JOB 7 ON a CANCELLED DUE TO PREEMPTION ***\n")
    assert findings(tmp_path, logs=(log,))["save_on_signal"].saves_seconds == approx(90 - 5)


def test_a_write_that_outlasts_the_interval(tmp_path):
    rank = Rank(tmp_path).train(60)
    for number in range(1, 5):
        rank.save(seconds=0.5, written=False).train(60).span("checkpoint_save", 30)
        rank.event("saved", number=number, ok=True, background=True, bytes=10**9)
    rank.train(1).end()
    top = findings(tmp_path)["blocking_saves"]
    assert top.evidence["bytes_per_second"] == approx(1e9 / 90.5)
    assert "90.5 s between saves" in top.next


def test_a_long_job_without_saves_is_warned_before_it_fails(tmp_path):
    rank = Rank(tmp_path).event("device", **H100).train(5000, 100.0)
    report = synthetic.report(tmp_path, now=rank.t + 1)
    assert [finding.id for finding in report.findings] == ["no_checkpoints"]
    assert report.findings[0].saves_seconds == approx(5e5 * 5e5 * 6.5e-3 / 86_400, rel=0.01)


def test_a_hang_in_the_loader_is_no_starvation(tmp_path):
    Rank(tmp_path).train(100).save().open("data_wait").wait(600).crash()
    [finding] = findings(tmp_path).values()
    assert (finding.id, finding.saves_seconds) == ("slow_hang_detection", approx(540))
    assert "--hang-timeout 60s" in finding.next


def test_the_timeout_outlasts_the_pauses_that_the_job_survived(tmp_path):
    Rank(tmp_path).train(50).train(1, 91.0).train(50).save().wait(1800).crash()
    assert findings(tmp_path)["slow_hang_detection"].evidence["hang_timeout_seconds"] == 180


def test_a_recurring_cause_takes_its_restarts(tmp_path):
    lives(tmp_path, [100, 100, 100], every=10, save=0.0, crash=OOM)
    top = findings(tmp_path)["recurring_failure"]
    assert "cuda_oom" in top.title and top.saves_seconds == approx(2 * (3 + 5))


def test_a_crash_loop_leaves_nothing_to_the_compile_cache(tmp_path):
    lives(tmp_path, [1, 1, 1, 1, 50], 10, 0.0, lambda rank: rank.span("compile", 100), OOM)
    found = findings(tmp_path)
    assert found["crash_loop"].saves_seconds == approx(4 * (5 + 100 + 1 + 3))
    assert found["repeated_compile"].saves_seconds == approx(50)
    assert found["repeated_compile"].saves_alone_seconds == approx(200)


@pytest.mark.parametrize(("cached", "seconds", "saving"), [(False, 100, 64), (True, 20, None)])
def test_a_restart_that_compiles(tmp_path, cached, seconds, saving):
    def prepare(rank):
        first = rank.t < 10
        spent = 100 if first else seconds
        facts = {"cached": cached and not first, "backend_seconds": spent - 20}
        rank.span("compile", spent).event("compile", id="0/0", seconds=spent, **facts)

    lives(tmp_path, [100, 100], 10, 0.0, prepare)
    finding = findings(tmp_path).get("repeated_compile")
    assert (finding and finding.saves_seconds) == (saving and approx(saving))
    assert cached or "--compile-cache" in finding.next


def test_a_cache_that_was_warm_from_the_start_is_no_finding(tmp_path):
    facts = {"id": "0/0", "seconds": 20, "cached": True, "backend_seconds": 10}
    lives(tmp_path, [100, 100], 10, 0.0, lambda r: r.span("compile", 20).event("compile", **facts))
    assert findings(tmp_path) == {}


def recompiled(folder, *recompiles, steps=10, seconds=20):
    rank = Rank(folder).train(steps)
    for number, (reason, changed) in enumerate(recompiles, 1):
        facts = {"id": f"0/{number}", "function": "f", "reason": reason, "changed": changed}
        rank.span("compile", seconds).event("compile", seconds=seconds, steps=steps, **facts)
        rank.train(10)
    rank.end()
    return findings(folder).get("recompiles")


def test_dynamic_sources_are_advised_only_where_they_help(tmp_path):
    one = "0/0: tensor 'x' size mismatch at index 0. expected 8, actual 1", ["L['x']"]
    finding = recompiled(tmp_path / "a", one, seconds=100)
    assert "drop_last" in finding.next and VARIABLE not in finding.next
    needs_value = [("n == 3", ["L['n']"]), ("n == 4", []), ("n == 5", [])]
    assert VARIABLE not in recompiled(tmp_path / "b", *needs_value).next
    assert recompiled(tmp_path / "c", ("0/0: GLOBAL_STATE changed: grad_mode", [])) is None


def test_an_epochs_short_last_batch_is_healthy(tmp_path):
    short = "0/0: tensor 'x' size mismatch at index 0. expected 8, actual 3", ["L['x']"]
    assert recompiled(tmp_path / "a", short) is None
    assert VARIABLE in recompiled(tmp_path / "b", short, steps=1).next
    assert VARIABLE in recompiled(tmp_path / "c", short, seconds=100).next
    assert VARIABLE in recompiled(tmp_path / "d", short, short, short).next


def test_a_files_name_is_no_part_of_the_reason(tmp_path):
    assert VARIABLE in recompiled(tmp_path, ("0/0: n == 2  # training.py:7", ["L['n']"])).next


@settings(max_examples=25)
@given(st.text("ab-, '\"$`!\\([*;\n", max_size=6))
def test_any_key_survives_a_shell_and_torchs_parsing(tmp_path_factory, key):
    source = f"L['batch'][{key!r}]"
    reason = "size mismatch at index 0. expected 8, actual 9"
    finding = recompiled(tmp_path_factory.mktemp("run"), (reason, [source]))
    setting = finding.next.removeprefix("Set ").rpartition(", so that")[0]
    echo = ["sh", "-c", f'{setting}; printf %s "${VARIABLE}"']
    value = subprocess.run(echo, capture_output=True, text=True, check=True).stdout
    assert value == finding.evidence[VARIABLE]
    [entry] = value.replace(" ", "").split(",")
    assert entry == source or re.match(entry, source)
    assert not re.match(entry, "L['other']")


@pytest.mark.parametrize(
    ("loader", "workers", "saving"),
    [
        ({"workers": 2, "cores": 64, "cpu_seconds": 6.0}, 8, 200),
        ({"workers": 2, "cores": 4, "cpu_seconds": 6.0}, 4, 150),
        ({"workers": 0, "cores": 1, "cpu_seconds": 0.0}, 3, 200),
    ],
)
def test_workers_are_bounded_by_cores(tmp_path, loader, workers, saving):
    Rank(tmp_path).event("loader", number=0, **loader).train(101, wait=2.0).end()
    finding = findings(tmp_path)["loader_starvation"]
    assert f"num_workers={workers}`" in finding.next
    assert finding.saves_seconds == approx(saving, rel=0.02)


@pytest.mark.parametrize(("start", "change"), [(0.1, "num_workers=5"), (50.0, "starts afresh")])
def test_a_slow_first_batch_is_not_taken_to_recur_at_each_epoch(tmp_path, start, change):
    facts = {"workers": 2, "cores": 64, "epoch_steps": 50, "epoch_start_seconds": start}
    rank = Rank(tmp_path).event("loader", number=0, **facts).span("first_batch", 50)
    rank.train(200, wait=0.99).end()
    assert change in findings(tmp_path)["loader_starvation"].next


@pytest.mark.parametrize("workers", [0, 2])
def test_a_first_batch_overlaps_nothing_without_workers(tmp_path, workers):
    rank = Rank(tmp_path).event("loader", number=0, workers=workers, cores=8)
    rank.span("first_batch", 50).train(100).end()
    assert ("num_workers" in findings(tmp_path)["slow_first_batch"].next) == (workers == 0)


def test_a_slow_first_batch_beside_a_compile(tmp_path):
    Rank(tmp_path).span("first_batch", 50).span("compile", 40).train(100).end()
    finding = findings(tmp_path)["slow_first_batch"]
    assert "ettprobe.warm_up" in finding.next and finding.saves_seconds == approx(32)


def on_gpu(folder, dtype, flops, readings=(), step=1.0, **memory):
    """1,000 s of steps. Each reading is a time, a name and a value."""
    rank = Rank(folder).event("device", **H100).count(f"flops/model/{dtype}/matmul", flops * step)
    rank.train(round(1000 / step), step).event("memory", **{"peak_allocated": 1} | memory).end()
    monitor = Process(folder, role="monitor")
    monitor.rows([(monitor.kind(f"u0/{name}", "gauge"), t, value) for t, name, value in readings])
    monitor.wait(1000).end()
    return findings(folder)


def test_fp32_matmuls(tmp_path):
    finding = on_gpu(tmp_path / "a", "fp32", 40e12)["fp32_matmuls"]
    # The data sheet has 67 TFLOP/s for FP32 and 495 for TF32.
    assert 1000 * (40 / 67 - 40 / 495 * 2) <= finding.saves_seconds < 1000 * (1 - 40 / 495)
    assert "set_float32_matmul_precision" in finding.next
    assert on_gpu(tmp_path / "b", "bf16", 400e12, [(0, "utilization_ratio", 0.98)]) == {}


@pytest.mark.parametrize(("bits", "saving"), [(0x40, 250), (0x4, None)])
def test_heat_is_a_finding_and_the_power_cap_none(tmp_path, bits, saving):
    clocks = [(0, "sm_clock_hertz", 2e9), (500, "sm_clock_hertz", 1e9)]
    reasons = [(0, "throttle_reasons", 0), (500, "throttle_reasons", bits)]
    finding = on_gpu(tmp_path, "bf16", 400e12, clocks + reasons).get("throttling")
    assert (finding and finding.saves_seconds) == (saving and approx(saving, rel=0.01))


@pytest.mark.parametrize(("busy", "id"), [(0.3, "host_bound"), (0.95, "small_steps")])
def test_short_steps(tmp_path, busy, id):
    readings = [(0, "utilization_ratio", busy)]
    assert list(on_gpu(tmp_path, "bf16", 50e12, readings, 0.05, total=80)) == [id]


def test_memory_pressure(tmp_path):
    rank = Rank(tmp_path).event("device", **H100)
    for _ in range(50):
        rank.train(9).train(1, 2.0)
    rank.event("memory", peak_allocated=79, total=80, retries=50).end()
    assert findings(tmp_path)["memory_pressure"].saves_seconds == approx(50)


def test_recomputation_is_left_alone_where_memory_is_short(tmp_path):
    for used in (20, 75):
        rank = Rank(tmp_path / str(used)).event("device", **H100)
        rank.count("flops/model/bf16/matmul", 3e14).count("flops/recompute/bf16/matmul", 1e14)
        rank.train(100).event("memory", peak_allocated=used, total=80).end()
    assert findings(tmp_path / "20")["recomputation"].saves_seconds == approx(25)
    assert findings(tmp_path / "75") == {}


@pytest.mark.parametrize(("blocked", "saving"), [(0.4, 20), (0.05, None)])
def test_exposed_communication(tmp_path, blocked, saving):
    for number in range(2):
        rank = Rank(tmp_path, rank=number, world_size=2)
        for _ in range(100):
            rank.count("sample/blocked", blocked).train(1)
        rank.end()
    finding = findings(tmp_path).get("exposed_communication")
    assert (finding and finding.saves_seconds) == (saving and approx(saving, rel=0.05))


def test_losses_without_a_rule_of_their_own_are_not_healthy(tmp_path):
    rank = Rank(tmp_path).train(100).train(1, 61.0).train(100).span("eval", 200).train(10)
    rank.span("upload_samples", 80).train(10).end()
    saves = {id: finding.saves_seconds for id, finding in findings(tmp_path).items()}
    assert saves == approx({"long_eval": 100, "stalls": 60, "between_steps": 40})


def test_stalls_name_a_hang_that_passed_and_not_the_one_that_ended_the_attempt(tmp_path):
    def stand(place, seconds):
        said = {"steps": rank.steps, "since": rank.t, "activity": "step"}
        return rank.wait(4).event("standing", frames=[f"/job/{place} in f"], **said).wait(seconds)

    rank = Rank(tmp_path).train(100)
    stand("log.py:1", 56).event("going").train(100).save()
    stand("stuck.py:2", 200).crash()
    assert findings(tmp_path)["stalls"].why.endswith("rank 0 in log.py:1.")


def test_a_large_loss_without_a_finding_is_not_healthy(tmp_path):
    Rank(tmp_path).train(100).save(seconds=100).end()
    report = synthetic.report(tmp_path)
    assert report.findings == [] and not report.verdict.healthy
    assert report.verdict.headline.endswith("50.0% of the run is checkpoint_save")


def test_a_live_job_that_stands_still_is_not_healthy(tmp_path):
    rank = Rank(tmp_path).train(30, 0.1)
    assert not synthetic.report(tmp_path, now=rank.t + 65).verdict.healthy


def test_a_window_has_only_its_own_findings(tmp_path):
    Rank(tmp_path).train(500, wait=1.0).train(1000).end()
    assert list(findings(tmp_path, period=Period(until=EPOCH + 1000))) == ["loader_starvation"]
    assert findings(tmp_path, period=Period(last=900)) == {}


def test_a_failed_run_leads_with_its_cause(tmp_path):
    Rank(tmp_path).train(100, wait=1.0).save().crash(*OOM)
    report = synthetic.report(tmp_path)
    assert not report.verdict.healthy and "cuda_oom" in report.verdict.headline
    assert report.verdict.next == report.failures[0].next


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 300), min_size=1, max_size=6),
    st.sampled_from([3, 40, 1000]),
    st.sampled_from([0.0, 0.2, 30.0]),
    st.dictionaries(
        st.sampled_from(["compile", "first_batch", "sharding_plan", "checkpoint_load"]),
        st.sampled_from([0.5, 50.0, 900.0]),
    ),
    st.sampled_from([None, OOM]),
    st.sampled_from([0.0, 2.0]),
)
def test_the_savings_never_exceed_the_losses(
    tmp_path_factory, lengths, every, save, phases, crash, wait
):
    folder = tmp_path_factory.mktemp("run")
    lives(folder, lengths, every, save, lambda r: [r.span(*p) for p in phases.items()], crash, wait)
    report = synthetic.report(folder)
    savings = [finding.saves_seconds for finding in report.findings]
    assert savings == sorted(savings, reverse=True) and all(map(math.isfinite, savings))
    assert sum(savings) <= report.wall_seconds - report.seconds["productive"] + 1e-6
    for finding in report.findings:
        low, high = finding.saves_range or (finding.saves_seconds,) * 2
        assert 0 <= low <= finding.saves_seconds <= min(high, finding.saves_alone_seconds + 1e-6)
