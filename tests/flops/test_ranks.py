"""Each of two real ranks counts its own share, and the report adds them up."""

import pytest
import support
from flops import flop_runs
from trainers import warm

import ettprobe

STEPS, ROWS, D, WIDE = 6, 24, 16, 64
LAYER = 2 * ROWS * D * WIDE

TRAINER = f"""
    import sys
    import torch
    from torch import distributed, nn

    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    rank, kind = distributed.get_rank(), sys.argv[1]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear({D}, {WIDE}), nn.Linear({WIDE}, {D}))
    x = torch.randn({ROWS}, {D})
    step = lambda: model(x).square().mean().backward()

    if kind == "tensor":
        from torch.distributed.tensor import parallel

        plan = {{"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}}
        parallel.parallelize_module(model, mesh, plan)
    elif kind == "fsdp":
        from torch.distributed.fsdp import fully_shard

        model[0].compile(backend="aot_eager")
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        model = model[rank]
        stage = PipelineStage(model, rank, 2, torch.device("cpu"))
        schedule = Schedule1F1B(stage, 2, loss_fn=nn.functional.mse_loss)
        step = lambda: schedule.step(target=x) if rank else schedule.step(x)

    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range({STEPS}):
        step()
        optimizer.step()
        optimizer.zero_grad()
    distributed.destroy_process_group()
"""

# The first layer has no input gradient.
SHARES = {"tensor": [2.5, 2.5], "fsdp": [5, 5], "pipeline": [2, 3]}


@pytest.mark.parametrize("kind", SHARES)
def test_ranks_count_local_flops(tmp_path, kind):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": support.free_port()}
    trainer = support.script(tmp_path, TRAINER)
    for process in [warm.Process(tmp_path, trainer, kind, RANK=rank, **job) for rank in (0, 1)]:
        process.wait()
    ranks = [rank for rank in flop_runs.recorded(tmp_path / "run").values() if rank.steps]
    counted = sorted(rank.each("flops/") for rank in ranks)
    assert counted == [[share * LAYER] * STEPS for share in SHARES[kind]]
    flops = ettprobe.report(tmp_path / "run").flops
    assert flops.model == flops.hardware == sum(SHARES[kind]) * LAYER * STEPS
    assert (flops.source, list(flops.uncounted_ops)) == ("counted", [])
