"""TorchRec jobs that know nothing of the probe."""

import pytest
import support
from frameworks import lives
from frameworks.lives import report, resumes, steps, told

MODULE = "trainers_torchrec"
SIZES = [2, 3, 5, 8, 13, 21]
EXAMPLE = ["--steps=12", "--save-every=4", "--batch-size=8", "--rows=50", "--eval-batches=4"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    support.need_package("torchrec")
    with lives.serving(MODULE, tmp_path_factory.mktemp("server")) as server:
        yield server


def test_the_example_on_two_ranks_is_killed_and_resumes(server, tmp_path):
    plain, probed = tmp_path / "plain", tmp_path / "probed"
    expected = server.live(plain, "example", arguments=EXAMPLE, probe=False, ranks=2)
    probed.mkdir()
    options = {"launcher": [*support.torchrun(2), lives.HERE / "life.py"], "pause": 0.2}
    kill = [*EXAMPLE, "--kill-after=7"]
    first = lives.launch(probed, MODULE, "example", arguments=kill, code=1, **options)
    stages = {"sharding_plan", "sharding", "distributed_model_parallel"}
    assert stages <= report(probed).phases.keys()
    second = server.live(probed, "example", arguments=EXAMPLE, pause=0.2, ranks=2)

    assert len(expected.stdout.splitlines()) == 3
    assert first.stdout + second.stdout == expected.stdout  # the validation losses
    found = report(probed)
    assert (found.ranks_seen, steps(found), found.checkpoints) == (2, (12, 3), 3)
    assert (found.samples.kept, found.samples.lost) == (12 * 16, 3 * 16)
    assert found.recent.samples_per_second > 0
    assert resumes(found)[1] == (4, "identity")
    lives.assert_eval_time(probed, passes=3)
    assert any(calls.caller.startswith("torchrec/") for calls in found.setup_calls)


PIPELINES = [
    "TrainPipelineBase",
    "TrainPipelineSparseDist",
    "TrainPipelineSparseDistLite",
    "TrainPipelineFusedSparseDist",
    "TrainPipelineSemiSync",
    "PrefetchTrainPipelineSparseDist",
    "one defined after the import",
]


@pytest.mark.parametrize("kind", PIPELINES)
def test_a_pipelines_steps_samples_and_waits(server, tmp_path, kind):
    plain, probed = tmp_path / "plain", tmp_path / "probed"
    server.live(plain, "pipelined", kind=kind, sizes=SIZES, probe=False)
    server.live(probed, "pipelined", kind=kind, sizes=SIZES, pause=0.2)
    found = report(probed)
    assert (steps(found), found.samples.kept) == ((6, 0), sum(SIZES))
    waited = found.seconds["data_wait"] + found.phases["first_batch"]
    assert waited == pytest.approx(sum(told(probed, "wait")), rel=0.05)
    assert found.coverage["data_wait"].source == "TorchRec"
    rate = sum(SIZES) / found.seconds["productive"]
    assert found.recent.samples_per_second == pytest.approx(rate, rel=0.05)
    lives.assert_eval_time(probed, passes=1)
    assert told(probed, "weights") == told(plain, "weights")


@pytest.mark.parametrize("kind", [*PIPELINES[:2], "TrainPipelineSemiSync", "TrainPipelinePT2"])
def test_batches_drawn_ahead_are_not_counted(server, tmp_path, kind):
    server.live(tmp_path, "pipelined", kind=kind, sizes=SIZES, die_at=3, loader=True, code=1)
    found = report(tmp_path)
    assert (steps(found), found.samples.lost, found.seconds["eval"]) == ((0, 3), 10, 0)


def test_the_compiling_pipeline_has_the_same_graphs(server, tmp_path):
    for name in ("plain", "probed"):
        server.live(tmp_path / name, "compiled", sizes=[4] * 6, probe=name == "probed")
    assert told(tmp_path / "probed", "graph") == told(tmp_path / "plain", "graph") != []
    found = report(tmp_path / "probed")
    assert (steps(found), found.samples.kept) == ((6, 0), 24)


def test_sharding_without_the_wrapper(server, tmp_path):
    server.live(tmp_path, "sharded_in_place")
    assert {"sharding_plan", "sharding"} <= report(tmp_path).phases.keys()
    assert steps(report(tmp_path)) == (6, 0)


def test_accumulated_batches_make_one_step(server, tmp_path):
    server.live(tmp_path, "accumulating", sizes=SIZES)
    assert (steps(report(tmp_path)), report(tmp_path).samples.kept) == ((3, 0), sum(SIZES))


def test_the_staged_pipeline_is_a_wait_for_data(server, tmp_path):
    server.live(tmp_path, "staged", sizes=SIZES, pause=0.2)
    found = report(tmp_path)
    assert (steps(found), found.samples.kept) == ((6, 0), sum(SIZES))
    waited = found.seconds["data_wait"] + found.phases["first_batch"]
    assert waited == pytest.approx(sum(told(tmp_path, "wait")), rel=0.05)


@pytest.mark.parametrize("calls_step", [False, True])
def test_a_model_with_only_fused_optimizers(server, tmp_path, calls_step):
    server.live(tmp_path, "only_fused", calls_step=calls_step)
    assert steps(report(tmp_path)) == (6, 0)


def test_a_dense_optimizer_beside_the_sharded_part_leads(server, tmp_path):
    server.live(tmp_path, "dense_outside")
    assert steps(report(tmp_path)) == (2, 0)


def test_shards_saved_with_torch_save(server, tmp_path):
    server.live(tmp_path, "saving_shards", code=1)
    server.live(tmp_path, "saving_shards", resume=True)
    found = report(tmp_path)
    assert (steps(found), found.checkpoints, resumes(found)[1]) == ((8, 3), 1, (4, "identity"))


def test_a_torchrec_that_fails_to_import_is_left_alone(tmp_path):
    support.script(tmp_path, "print('imported'); raise OSError('undefined symbol')", "torchrec.py")
    trainer = """
        import sys, torch
        weights = torch.ones(1, requires_grad=True)
        weights.sum().backward()
        assert not {"lightning", "transformers", "accelerate", "torchrec"} & set(sys.modules)
        print("trained")
        try:
            import torchrec
        except OSError:
            weights.sum().backward()
    """
    command = support.probed(tmp_path, lives.SERVER[0], support.script(tmp_path, trainer))
    printed = support.call(command, tmp_path)
    assert printed.stdout == "trained\nimported\n"
    assert "tracking is off" not in printed.stderr
    assert steps(report(tmp_path)) == (2, 0)
