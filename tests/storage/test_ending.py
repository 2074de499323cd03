"""The end of a job: someone is left to upload its spool, and its waits do not add up."""

import time
import types

import msgspec
import pytest
import support

from ettprobe.journal import identity, location, patience, spool
from ettprobe.journal.disk import DISK
from ettprobe.journal.events import End
from ettprobe.journal.source import Source
from ettprobe.journal.writer import Writer
from ettprobe.launch import supervise
from ettprobe.monitor import upload
from ettprobe.monitor.lock import spool_lock
from ettprobe.record import sidecar


def describe(role, **fields):
    return msgspec.structs.replace(identity.describe(role, "0", []), **fields)


def recording(folder, role, **fields):
    journal = Writer(folder, describe(role, **fields), print, beat_seconds=1e9)
    journal.start()
    journal.on_disk.wait()
    return journal


def end(journal):
    journal.event(End(time.monotonic(), 7))
    support.wait_for(journal.close)


def stored_code(where, role):
    [journal] = [one for one in Source(where, None).refresh() if one.process.role == role]
    return journal.last(End).code


def test_a_process_that_outlives_the_launcher_and_its_stand_in_is_stored(tmp_path, hosts):
    folder = spool.folder(tmp_path / "run", hosts[0].folder)
    agent = recording(folder, "agent")
    command = support.probed(tmp_path, "true", flags=("--spool", hosts[0].folder))
    support.call(command, tmp_path, **hosts[0].env)
    support.wait_for(lambda: not spool.is_orphaned(folder))
    support.wait_for(lambda: spool.is_orphaned(folder))  # the stand-in has stored all so far
    end(agent)
    support.wait_for(lambda: not hosts[0].processes())
    assert (stored_code(tmp_path / "run", "agent"), hosts[0].spooled()) == (7, [])


def test_a_journal_that_begins_just_before_the_last_cut_is_not_deleted(tmp_path, monkeypatch):
    folder, late, cut = spool.folder(tmp_path / "run", tmp_path), [], upload.Cutter.cut

    def cut_after_a_start(cutter, closing):
        if closing and not late:
            late.append(recording(folder, "agent"))
        return cut(cutter, closing)

    def finish():
        uploader = upload.Uploader(folder, tmp_path / "run", print)
        assert uploader.finish(90)
        return uploader.close(90)

    monkeypatch.setattr(upload.Cutter, "cut", cut_after_a_start)
    end(recording(folder, "rank"))
    assert finish()
    end(late[0])
    assert not finish()
    assert stored_code(tmp_path / "run", "agent") == 7


def test_a_spool_is_orphaned_however_its_uploader_went(tmp_path):
    folder = spool.folder(tmp_path / "run", tmp_path)
    with spool_lock(folder):
        assert not spool.is_orphaned(folder)
    assert (spool.is_orphaned(folder), spool.is_orphaned(folder, starting=True)) == (True, False)
    spool.lock_file(folder).touch()  # as a kill leaves it
    assert spool.is_orphaned(folder, starting=True)


def test_no_exit_waits_for_a_spool_whose_disk_is_full(tmp_path):
    folder, refusals = spool.folder(tmp_path / "run", tmp_path), []
    end(recording(folder, "rank"))
    (folder / ".stream").symlink_to("/dev/full")
    (request := folder / ("mine" + spool.REQUEST)).touch()
    uploader = upload.Uploader(folder, tmp_path / "run", refusals.append)
    support.wait_for(lambda: request.stat().st_size)
    assert uploader.close(90)
    assert "No space left" in refusals[0]


@pytest.fixture
def launchers_wait(tmp_path, monkeypatch):
    """How long the launcher would wait if neither its monitor nor its store ever answered."""
    monkeypatch.setattr(location, "MEMORY", tmp_path)
    monkeypatch.delenv("SLURM_STEP_ID", raising=False)
    monkeypatch.delenv("SLURM_JOB_NODELIST", raising=False)
    clock = [0.0]

    def pass_time(until):
        clock[0] = max(clock[0], until)

    def wait():
        clock[0] = 0.0
        journal = Writer(tmp_path, describe("launcher", launch="ours"), print)
        monitor = types.SimpleNamespace(join=lambda seconds: pass_time(clock[0] + seconds))
        store = types.SimpleNamespace(finish=pass_time, close=lambda: None)
        chosen = types.SimpleNamespace(dir=tmp_path / "spool", destination=tmp_path / "run")
        supervise._end(chosen, journal, monitor, store)
        return clock[0] + supervise.HAND_ON_SECONDS

    fake = types.SimpleNamespace(monotonic=lambda: clock[0], time=time.time)
    monkeypatch.setattr(supervise, "time", fake)
    monkeypatch.setattr(supervise, "SUMMARY_SECONDS", 90)
    monkeypatch.setattr(supervise, "_summarize", lambda chosen, deadline: pass_time(deadline))
    return wait


def test_the_waits_for_a_store_share_the_ten_seconds(launchers_wait, monkeypatch):
    assert 5 < launchers_wait() < 9
    patience.note_trouble(describe("rank", launch="ours"), patience.UNSENT)
    assert sidecar.UPLOAD_SECONDS + launchers_wait() < 9.5
    monkeypatch.setenv("SLURM_JOB_NODELIST", "node[1-2]")  # whose ranks leave us no mark
    assert sidecar.UPLOAD_SECONDS + launchers_wait() < 9.5


def test_the_launcher_does_not_wait_for_what_a_full_disk_refused(launchers_wait, tmp_path):
    rank = Writer(tmp_path, describe("rank", launch="ours"), lambda error: None)
    location.journal_folder(tmp_path).touch()  # so that every write fails
    rank.start()
    support.wait_for(rank.close)
    assert patience.trouble(rank.process) == patience.UNWRITTEN
    assert launchers_wait() < 1


def test_one_hang_is_waited_for_once_however_long_it_lasts(tmp_path, monkeypatch):
    monkeypatch.setattr(location, "MEMORY", tmp_path)
    monkeypatch.setattr(patience, "MARK_SECONDS", -1)
    patience.note_trouble(describe("rank", launch="ours"), patience.HUNG)
    agent = describe("agent", launch="ours")
    monkeypatch.setattr(DISK, "longest_wait", lambda: 0)
    assert patience.trouble(agent) is None
    monkeypatch.setattr(DISK, "longest_wait", lambda: 1000)
    assert patience.trouble(agent) == patience.HUNG
