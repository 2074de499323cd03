"""`cached_plan`, against TorchRec's own planner."""

import pytest
import support
from trainers import warm

SOURCE = """
import pathlib
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation
from torchrec.distributed.types import BoundsCheckMode, CacheAlgorithm, CacheParams

rank, folder = int(sys.argv[1]), pathlib.Path(sys.argv[2])
planned, real_plan = [], EmbeddingShardingPlanner.plan
EmbeddingShardingPlanner.plan = lambda *args: planned.append(1) or real_plan(*args)

def inputs(rows=1000, width=16, dense=8, optimizer=None, world=2, device="cpu", batch=32,
           hbm=None, kinds=("table_wise",), pooling=1.0, fused=None, first=None, reserve=0.15,
           **planner):
    tables = [
        torchrec.EmbeddingBagConfig(rows + n, width, name=f"t{n}", feature_names=[f"f{n}"])
        for n in range(3)
    ]
    model = nn.ModuleDict({
        "bags": torchrec.EmbeddingBagCollection(tables, device=torch.device("meta")),
        "dense": nn.Linear(dense, 1),
    })
    if optimizer:
        _apply_optimizer_in_backward(optimizer, model["bags"].parameters(), {"lr": 0.1})
    constraints = {
        "t0": first or ParameterConstraints(list(kinds), pooling_factors=[pooling]),
        "t1": ParameterConstraints(["column_wise"], min_partition=4),
    }
    planner["storage_reservation"] = HeuristicalStorageReservation(reserve)
    topology = Topology(world, device, hbm_cap=hbm)
    planner = EmbeddingShardingPlanner(topology, batch, constraints=constraints, **planner)
    return planner, model, [EmbeddingBagCollectionSharder(fused_params=fused)]

def planning(url, **options):
    before = len(planned)
    plan = ettprobe.cached_plan(url, *inputs(**options))
    return plan, len(planned) - before

def offloaded(counts=(5, 3, 1)):
    stats = EmbeddingOffloadStats(0.5, 10, torch.tensor(counts), 1000)
    cache = CacheParams(CacheAlgorithm.LFU, load_factor=0.2, stats=stats)
    first = ParameterConstraints(["row_wise"], ["fused_uvm_caching"], cache_params=cache,
                                 bounds_check_mode=BoundsCheckMode.FATAL)
    return {"device": "cuda", "first": first}

said = {}
if rank == 0:
    changes = {
        "nothing": {}, "rows": {"rows": 2000}, "width": {"width": 32}, "dense": {"dense": 9},
        "optimizer": {"optimizer": torch.optim.Adam}, "world": {"world": 4},
        "device": {"device": "cuda"}, "memory": {"device": "cuda", "hbm": 1 << 34},
        "batch": {"batch": 64}, "constraint": {"kinds": ["data_parallel"]},
        "pooling": {"pooling": 20.0}, "sharder": {"fused": {"learning_rate": 0.5}},
        "reserve": {"reserve": 0.5},
        "callback": {"callbacks": [lambda plan: plan]},
        "other callback": {"callbacks": [lambda plan: plan[::-1]]},
        "offloaded": offloaded(), "statistics": offloaded((9, 1, 1)),
    }
    said["changes"] = {}
    for name, options in changes.items():
        (made, first), (read, second) = (planning(folder / "plans", **options) for _ in range(2))
        planner, model, sharders = inputs(**options)
        truth = real_plan(planner, model, sharders)
        same = str(made) == str(read) == str(truth) and repr(read.plan) == repr(truth.plan)
        if "first" in options:
            ours, theirs = (plan.plan["bags"]["t0"] for plan in (read, truth))
            assert ours.cache_params.stats is options["first"].cache_params.stats
            theirs.cache_params.stats = ours.cache_params.stats
            same = str(read) == str(truth) and repr(ours) == repr(theirs)
        said["changes"][name] = [first, second, same]

    good, _ = planning(folder / "damaged")
    (path,) = (folder / "damaged").iterdir()
    whole, said["damage"] = path.read_bytes(), []
    other = min((folder / "plans").iterdir(), key=lambda one: one.name == path.name).read_bytes()
    for data in (b"", whole[:-9], whole.replace(b"1000", b"1001"), other):
        path.write_bytes(data)
        plan, times = planning(folder / "damaged")
        said["damage"].append([times, str(plan) == str(good), path.read_bytes() == whole])
    said["unwritable"] = str(planning(path / "below a file")[0]) == str(good)

dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
# The second rank reads a plan that the first made, in a process of its own.
groups = [dist.new_group([one]) for one in range(2)]
before = len(planned)
alone = ettprobe.cached_plan(folder / "plans", *inputs(), pg=groups[rank])
said["planned in another process"] = len(planned) - before

planner, model, sharders = inputs()
plan = ettprobe.cached_plan(folder / "plans" if rank == 0 else "nowhere", planner, model, sharders)
sharded = DistributedModelParallel(model, device=torch.device("cpu"), plan=plan, sharders=sharders)
ids = torchrec.KeyedJaggedTensor(["f0", "f1", "f2"], torch.arange(3), lengths=torch.ones(3).int())
said["plan"], said["output"] = str(plan), list(sharded.module["bags"](ids).wait().values().shape)
try:
    ettprobe.warm_up(lambda ids: sharded.module["bags"](ids).wait().values().sum(), ids, sharded)
except ValueError as error:
    said["warm_up"] = str(error)
try:
    planning(folder / "plans", rows=10**12)
except Exception as error:
    said["failure"] = str(error)
say(said)
dist.barrier()
"""


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    support.need_package("torchrec")
    folder = tmp_path_factory.mktemp("plan")
    started = [warm.start(folder / str(rank), SOURCE, rank, folder, probe=None) for rank in (0, 1)]
    return [rank.wait() for rank in started]


def test_each_input_has_a_plan_of_its_own_which_is_made_once(ranks):
    changes = ranks[0].said["changes"]
    assert len(changes) == 17
    assert changes == {name: [1, 0, True] for name in changes}


def test_a_damaged_plan_is_made_again(ranks):
    assert ranks[0].said["damage"] == [[1, True, True]] * 4
    assert "as it is damaged" in ranks[0].stderr


def test_a_store_that_fails_only_costs_time(ranks):
    assert ranks[0].said["unwritable"]
    assert "cannot store this one" in ranks[0].stderr


def test_all_ranks_shard_by_the_stored_plan(ranks):
    first, second = (rank.said for rank in ranks)
    assert first["plan"] == second["plan"]
    assert first["output"] == second["output"] == [1, 48]
    assert second["planned in another process"] == 0


def test_all_ranks_hear_that_planning_failed(ranks):
    assert ["Unable to find a plan" in rank.said["failure"] for rank in ranks] == [True, True]


def test_warm_up_refuses_fused_embeddings(ranks):
    assert ["runs an optimizer" in rank.said["warm_up"] for rank in ranks] == [True, True]
