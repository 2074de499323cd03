"""What hosts, Slurm and logs add to a failure, and its bill, on journals written by hand."""

import time

import pytest
from failures.log_samples import EXCEPTIONS, PEER, TIMEOUT, raised, slurm, steps, torchrun
from pytest import approx
from synthetic import EPOCH, Process, Rank, report

from ettprobe.journal.location import JournalError

TIMED_OUT = "Timed out waiting 1000ms for recv operation"
LAUNCH_FAILURE = "CUDA error: unspecified launch failure"


def job(folder, t=0.0, seconds=100, **header):
    """Rank 0 on host a and rank 1 on host b, each with a GPU."""
    ranks = [Rank(folder, t, r, 2, host=host, job="j", **header) for r, host in enumerate("ab")]
    for number, rank in enumerate(ranks):
        rank.event("device", type="cuda", name="H100", uuid=f"gpu{number}").train(seconds)
    return ranks


def seen(folder, host, t, event, skew=0.0, **fields):
    monitor = Process(folder, 0.0, role="monitor", host=host, skew=skew)
    return monitor.wait(t).event(event, **fields)


def counted(folder, host, t, source, counter, device="x", since=None):
    fields = {"source": source, "counter": counter, "device": device, "rise": 1}
    return seen(folder, host, t, "hostcount", since=t - 1 if since is None else since, **fields)


def killed(folder, code=-9, t=0.0, **header):
    zero, one = job(folder, t, **header)
    one.killed(folder, code, host="b")
    zero.wait(0.1).crash(message=PEER)
    return zero, one


def verdicts(folder, **wanted):
    return [(f.cause, f.rank, f.host) for f in report(folder, **wanted).failures]


def test_the_bill_and_the_symptoms(tmp_path):
    zero, one = job(tmp_path, seconds=60)
    for rank in (zero, one):
        rank.save("c").train(40).wait(7)
    one.crash("KeyError", "3")
    zero.wait(0.1).crash(message=PEER)
    for number, host in enumerate("ab"):
        rank = Rank(tmp_path, 137.0, number, 2, host=host, job="j", launch_seconds=11)
        rank.load("c", 4).train(5).end()
    [failure] = report(tmp_path).failures
    bill = failure.bill
    assert (bill.detection, bill.downtime, bill.restart, bill.lost_work) == approx((7, 30, 15, 40))
    assert failure.cost_seconds == approx(92)
    assert (failure.cause, failure.rank, failure.domains) == ("user_error", 1, ["user"])
    assert [(one.cause, one.ranks) for one in failure.symptoms] == [("peer_lost", [0])]
    assert [(one.source, one.text) for one in failure.evidence] == [("exception", "KeyError: 3")]


def test_a_bills_parts_sum_to_its_cost_when_a_restart_fails_too(tmp_path):
    Rank(tmp_path, job="j").train(10).wait(2).crash()
    Rank(tmp_path, 20.0, job="j").wait(5).crash()
    Rank(tmp_path, 26.0, job="j").train(3).crash()
    failures = report(tmp_path).failures
    assert [f.bill.downtime for f in failures] == approx([8, 1, 0])
    for failure in failures:
        parts = [getattr(failure.bill, name) for name in failure.bill.__struct_fields__]
        assert min(parts) >= 0 and sum(parts) == approx(failure.cost_seconds)


@pytest.mark.parametrize(
    ("xid", "cause"),
    [(48, "gpu_ecc"), (79, "gpu_lost"), (None, "gpu_lost"), (74, "nvlink"), (43, "unknown")],
)
def test_an_xid_says_what_a_vague_cuda_error_was(tmp_path, xid, cause):
    zero, one = job(tmp_path)
    zero.crash(message=PEER)
    one.wait(0.2).crash(message=LAUNCH_FAILURE)
    seen(tmp_path, "b", 101, "gpufault", uuid="gpu1", xid=xid)
    assert verdicts(tmp_path) == [(cause, 1, "b")]
    assert report(tmp_path).failures[0].evidence[1].source == "xid"


@pytest.mark.parametrize(("at", "cause"), [(101, "gpu_lost"), (108, "unknown")])
def test_an_xid_after_a_quick_restart_has_trained_is_not_the_failures(tmp_path, at, cause):
    zero, one = job(tmp_path)
    zero.crash(message=PEER)
    one.wait(0.2).crash(message=LAUNCH_FAILURE)
    for rank in job(tmp_path, 105.0):
        rank.end()
    seen(tmp_path, "b", at, "gpufault", uuid="gpu1", xid=79)
    assert verdicts(tmp_path) == [(cause, 1, "b")]


def test_a_faulty_gpu_is_blamed_for_the_timeout_that_another_rank_saw(tmp_path):
    zero, one = job(tmp_path)
    zero.wait(600).crash(message=TIMED_OUT)
    one.wait(630).killed(tmp_path, host="b")
    counted(tmp_path, "b", 104, "gpu", "ecc_uncorrected", "gpu1")
    [failure] = report(tmp_path).failures
    assert (failure.cause, failure.rank, failure.host) == ("gpu_ecc", 1, "b")
    assert [(one.cause, one.ranks) for one in failure.symptoms] == [("collective_timeout", [0])]


def test_a_timeout_is_not_the_fault_of_the_rank_that_waited(tmp_path):
    zero, one = job(tmp_path)
    zero.wait(2).crash(message=TIMED_OUT)
    one.wait(2.2).killed(tmp_path, host="b")
    assert verdicts(tmp_path) == [("collective_timeout", 1, "b")]


def stand(rank, place):
    frames = [f"/job/{place} in f"]
    return rank.wait(4).event("standing", steps=100, since=100, activity="step", frames=frames)


@pytest.mark.parametrize(
    ("seconds", "code", "verdict"),
    [
        (600, -6, ("collective_timeout", 1, "b")),  # by NCCL's watchdog
        (600, -15, ("hang", None, None)),
        (1, -9, ("killed", 0, "a")),
    ],
)
def test_a_death_while_the_ranks_stand_still(tmp_path, seconds, code, verdict):
    zero, one = job(tmp_path)
    stand(zero, "train.py:9").wait(seconds).killed(tmp_path, code)
    stand(one, "data.py:88").wait(seconds + 30).killed(tmp_path, host="b")
    assert verdicts(tmp_path) == [verdict]


def test_faults_of_another_time_or_another_jobs_gpu_explain_nothing(tmp_path):
    killed(tmp_path)
    seen(tmp_path, "b", 30, "gpufault", uuid="gpu1", xid=94)
    seen(tmp_path, "b", 100, "gpufault", uuid="another", xid=79)
    counted(tmp_path, "b", 85, "cgroup", "oom_kill")
    counted(tmp_path, "b", 108, "cgroup", "oom_kill")
    counted(tmp_path, "b", 100, "infiniband", "symbol_error")
    counted(tmp_path, "c", 100, "cgroup", "oom_kill")
    assert verdicts(tmp_path) == [("killed", 1, "b")]


def test_the_cgroups_count_tells_an_oom_kill_from_another(tmp_path):
    killed(tmp_path)
    counted(tmp_path, "b", 100.2, "cgroup", "oom_kill")
    assert verdicts(tmp_path) == [("host_oom", 1, "b")]


def test_a_users_error_stays_one_whatever_the_host_counted(tmp_path):
    zero, one = job(tmp_path)
    one.crash("KeyError", "3")
    zero.crash(message=PEER)
    counted(tmp_path, "b", 100, "cgroup", "oom_kill")
    counted(tmp_path, "b", 100, "infiniband", "link_downed")
    assert verdicts(tmp_path) == [("user_error", 1, "b")]


def test_a_port_that_went_down_explains_a_timeout_and_names_its_host(tmp_path):
    zero, one = job(tmp_path)
    zero.wait(600).crash(message=TIMED_OUT)
    one.wait(601).crash(message=TIMED_OUT)
    counted(tmp_path, "b", 110, "infiniband", "down", "mlx5_0/1")
    assert verdicts(tmp_path) == [("network", 1, "b")]


def test_an_error_in_host_memory_puts_a_bus_error_down_to_hardware(tmp_path):
    killed(tmp_path, -7)
    counted(tmp_path, "b", 100.5, "edac", "ue_count", "mc0")
    [failure] = report(tmp_path).failures
    assert (failure.cause, failure.host, failure.domains) == ("unknown", "b", ["hardware"])
    assert failure.evidence[-1].text == "ue_count of memory controller mc0 on b rose by 1"


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"state": "COMPLETING", "reason": "TimeLimit"}, "time_limit"),
        ({"state": "RUNNING", "seconds_left": 118}, "time_limit"),
        ({"state": "", "seconds_left": -20}, "time_limit"),
        ({"state": "RUNNING", "seconds_left": 118, "preempted": True}, "preemption"),
        ({"state": "RUNNING", "seconds_left": 5000}, "terminated"),
        ({"state": "COMPLETING", "seconds_left": -1}, "terminated"),
    ],
)
def test_slurms_state_says_why_sigterm_came(tmp_path, state, cause):
    launcher = Process(tmp_path, role="launcher", launch="x").event("spawned", pid=1)
    Rank(tmp_path, 1.0, launch="x").train(3600).killed(tmp_path, -15)
    launcher.wait(3601).event("signal", signal=15).event("slurmstate", **state).end(-15)
    assert verdicts(tmp_path) == [(cause, 0, "a")]


def logged(folder, *texts):
    for number, text in enumerate(texts):
        (folder / f"{number}.log").write_text(text)
    return tuple(folder / f"{number}.log" for number in range(len(texts)))


def stamp(t, form, hours=0):
    return time.strftime(form, time.gmtime(EPOCH + t + 3600 * hours))


def test_a_log_says_why_a_rank_aborted(tmp_path):
    killed(tmp_path, -6)
    log = steps(5) + TIMEOUT + raised(EXCEPTIONS["gpu_ecc"][0], rank=1) + torchrun(-6)
    assert verdicts(tmp_path) == [("unknown", 1, "b")]
    [failure] = report(tmp_path, logs=logged(tmp_path, log)).failures
    assert (failure.cause, failure.rank, failure.host) == ("gpu_ecc", 1, "b")
    assert failure.evidence[1].source == "log" and "0.log:10: " in failure.evidence[1].text


@pytest.mark.parametrize("hours", [0, -8, 5.5])
def test_a_logs_times_tie_its_failures_to_attempts_in_any_time_zone(tmp_path, hours):
    for t in (0, 200, 500, 1100):
        killed(tmp_path, t=t)
    form = "%Y-%m-%dT%H:%M:%S"
    log = slurm(" DUE TO PREEMPTION", stamp(300, form, hours)) + steps(9)
    log += slurm(" DUE TO TIME LIMIT", stamp(1200, form, hours))
    causes = [cause for cause, *_ in verdicts(tmp_path, logs=logged(tmp_path, log))]
    assert causes == ["killed", "preemption", "killed", "time_limit"]


@pytest.mark.parametrize("t", [100, 100 - 5 * 86400], ids=["a clean stop", "another job"])
def test_a_logs_only_stop_is_not_given_to_a_failure_at_another_time(tmp_path, t):
    for rank in job(tmp_path):
        rank.save("c").end()
    zero, one = (Rank(tmp_path, 890, r, 2, host=host, job="j") for r, host in enumerate("ab"))
    for rank in (zero, one):
        rank.load("c", 4).train(100)
    one.killed(tmp_path, -9, host="b")
    zero.wait(0.1).crash(message=PEER)
    logs = logged(tmp_path, slurm(" DUE TO TIME LIMIT", stamp(t, "%Y-%m-%dT%H:%M:%S")))
    found = report(tmp_path, logs=logs)
    assert [attempt.outcome for attempt in found.attempts] == ["stopped", "failed"]
    assert [failure.cause for failure in found.failures] == ["killed"]


OOM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=81.0.\n"


def test_process_ids_tie_a_log_without_times(tmp_path):
    ranks = [killed(tmp_path, t=t)[1] for t in (0, 200, 400)]
    logs = logged(
        tmp_path, f"failed (exitcode: -9) local_rank: 0 (pid: {ranks[1].pid})\n{OOM_KILL}"
    )
    assert [v[0] for v in verdicts(tmp_path, logs=logs)] == ["killed", "host_oom", "killed"]


def test_order_ties_the_rest_only_where_it_leaves_no_doubt(tmp_path):
    for t in (0, 200):
        killed(tmp_path, t=t)
    both = "Killed\n" + OOM_KILL + steps(9) + "Killed\n"
    assert [v[0] for v in verdicts(tmp_path, logs=logged(tmp_path, both))] == ["host_oom", "killed"]
    assert [v[0] for v in verdicts(tmp_path, logs=logged(tmp_path, OOM_KILL))] == ["killed"] * 2


def test_a_missing_log_is_an_error_even_where_nothing_failed(tmp_path):
    Rank(tmp_path).train(3).end()
    with pytest.raises(JournalError, match=r"cannot read .*absent\.log: No such file"):
        report(tmp_path, logs=(tmp_path / "absent.log",))
