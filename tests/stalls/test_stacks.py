"""Taking another thread's stack, and the pulse's file, never harm the trainer."""

import gc
import sys
import threading
import traceback

import pytest
import support

from ettprobe.record import stacks


def test_a_garbage_collection_while_a_stack_is_taken_is_no_deadlock(tmp_path):
    source = """
    import faulthandler, gc, threading
    from ettprobe.record import stacks
    faulthandler.dump_traceback_later(60, exit=True)
    for turn in range(3000):
        cycle = [threading.local()]  # freeing one takes the lock on Python's threads
        cycle.append(cycle)
        del cycle
        kept = [[] for _ in range(turn % 7)]
        gc.set_threshold(5 + turn % 23)
        assert stacks.of_thread(threading.get_ident())
    """
    support.call([sys.executable, support.script(tmp_path, source)], tmp_path)


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_the_collector_stays_as_the_trainer_set_it(switch):
    switch()
    try:
        code, _ = stacks.of_thread(threading.get_ident())[-1]
        assert (code, gc.isenabled()) == (sys._getframe().f_code, switch is gc.enable)
    finally:
        gc.enable()


def test_a_frame_between_two_lines(monkeypatch):
    monkeypatch.setattr(traceback, "walk_stack", lambda _: [(sys._getframe(), None)])
    assert [line for _, line in stacks.of_thread(threading.get_ident())] == [0]


@pytest.mark.parametrize(
    "fault",
    [
        "location.MEMORY = Path('/dev/null/shm')",
        "signal.signal(signal.SIGXFSZ, signal.SIG_IGN); limit(resource.RLIMIT_FSIZE, (0, 0))",
    ],
    ids=["absent", "full"],
)
def test_a_job_trains_on_without_shared_memory(tmp_path, fault):
    source = f"""
    import resource, signal, ettprobe
    from pathlib import Path
    from resource import setrlimit as limit
    from ettprobe.journal import location
    location.MEMORY = Path("shm").absolute()
    {fault}
    with ettprobe.track("run"), ettprobe.step():
        print("trained")
    """
    command = [sys.executable, support.script(tmp_path, source)]
    done = support.call(support.probed(tmp_path, *command), tmp_path, ETTPROBE_STRICT=None)
    assert done.stdout == "trained\n" and done.stderr.count("hangs tracking is off") == 1
    assert not list(tmp_path.glob("shm/*/*.pulse"))
