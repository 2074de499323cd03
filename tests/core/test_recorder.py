"""When the recorder calls on the writer and the meter, by a clock that the test sets."""

import sys
from unittest import mock

import pytest
import support

from ettprobe.journal import identity, writer
from ettprobe.journal.rows import ROW
from ettprobe.record.recorder import Recorder
from ettprobe.settings import Settings


@pytest.fixture
def recorder():
    journal = writer.Writer("unused", identity.describe("rank", "0", []), pytest.fail)
    recorder = Recorder(Settings("unused"), journal, lambda: None)
    recorder.step_start = recorder.step_end = 0.0
    return recorder


def train(recorder, lengths):
    """The indices of the steps that woke the writer."""
    woke = []
    for index, length in enumerate(lengths):
        with mock.patch.object(recorder.journal, "wake", lambda index=index: woke.append(index)):
            recorder.detected_step("test", recorder.step_end + length)
    return sorted(set(woke))


def test_a_step_of_50_ms_is_written_at_once_and_a_fast_loop_at_the_tick(recorder):
    lengths = [0.0005] * 300 + [0.0501] + [0.0005] * 300 + [0.06, 0.06]
    assert train(recorder, lengths) == [0, 300, 601, 602]


def test_a_fast_loop_with_short_pauses_is_still_written_at_the_tick(recorder):
    assert train(recorder, ([0.0001] * 20 + [0.003]) * 50) == [0]


def test_steps_of_some_milliseconds_are_written_20_times_a_second(recorder):
    assert train(recorder, [0.011] * 16) == [0, 5, 10, 15]


def test_an_idle_meter_says_its_counts_again_after_rows_were_dropped(recorder, monkeypatch):
    meter = recorder.meter = mock.Mock(busy=False, due=1)
    meter.finish.return_value = {"flops/model": 7}
    train(recorder, [1, 1, 1])
    assert meter.finish.call_count == 1
    with monkeypatch.context() as patch:
        patch.setattr(writer, "MAX_ROW_BYTES", 1)
        train(recorder, [1])
    train(recorder, [1])
    kind = recorder.journal.kind("count", "flops/model")
    assert (kind, 4, 7) in ROW.iter_unpack(recorder.rows)


def test_the_import_loads_nothing_slow(tmp_path):
    slow = {"typing", "re", "inspect", "msgspec", "numpy", "fsspec", "torch"}
    source = "import sys; had = {*sys.modules}; import ettprobe; print(*{*sys.modules} - had)"
    loaded = set(support.call([sys.executable, "-c", source], tmp_path).stdout.split())
    assert "ettprobe.tracking" in loaded
    assert not loaded & slow
