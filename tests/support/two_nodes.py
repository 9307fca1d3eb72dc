"""Run by test_cluster.py: a real cluster of two nodes on this machine, with two declared GPUs on the first."""

import os
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from commands import OWN, train, until, weights
from helpers import looped, mlp, rand, train_both
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.cluster import runtime, startup
from orchestrator.placement import launch, survey
from orchestrator.placement.options import Placement


def declared_gpus(ray):
    model = orc.Ensemble([mlp() for _ in range(8)])
    options = Placement("fractional", fraction=1 / 3, workers=3)
    work = survey.workload(model)
    asked = launch.preview(options, work)
    with launch.launch(options, work, coordinator=True) as actors:
        ids = {role: found.gpu_ids for role, found in actors.found.items()}
        assert ids["coordinator"] == ids["worker-0"] == ids["worker-1"] != ids["worker-2"], ids
        assert all(len(own) == 1 for own in ids.values())
        assert actors.plan.device == "cpu" and "torch cannot use" in str(actors.plan)
        with pytest.raises(orc.OrchestratorError, match="require_gpu is set, but Ray declares"):
            launch._as_started(
                SimpleNamespace(plan=asked, found=actors.found), replace(options, require_gpu=True), work
            )
        left = ray.available_resources
        until(
            lambda: sum(v for k, v in left().items() if k.startswith("GPU_group_1_")) == pytest.approx(2 / 3, abs=1e-3),
            20,
        )
        with pytest.raises(orc.OrchestratorError, match="The cluster is busy"), orc.place(model, "per_gpu", wait=1):
            pass


def sharded():
    model = orc.Sharded(mlp())
    twin = looped(model)
    with orc.place(model, "cpu_workers", workers=2) as plan:
        assert len({slot.node for slot in plan.workers}) == 2
        assert sorted(plan.transports) == ["gloo", "shared_memory"]  # Ray may give either worker the other node
        train_both(model, twin, lambda: (rand(7, 4, grad=True),))


def place_inside():
    """With all that the caller holds, and none of it free for anyone else."""
    model = orc.Ensemble([mlp(), mlp()])
    twin = looped(model)
    with orc.place(model, "per_gpu", workers=1, wait=0) as plan:
        train_both(model, twin, lambda: (rand(5, 4),))
        visible = model.site.client.run(lambda _: os.environ["CUDA_VISIBLE_DEVICES"])
    return len(plan.workers), visible == os.environ["CUDA_VISIBLE_DEVICES"].split(",")[:1]


def in_a_task_and_a_trial(ray):
    task = ray.remote(num_cpus=2, num_gpus=2)(place_inside)
    assert ray.get(task.remote(), timeout=200) == (1, True)
    group = ray.util.placement_group([{"CPU": 2, "GPU": 2}, {"CPU": 2}])  # the whole cluster, as Tune would take it
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, 0, True)
    assert ray.get(task.options(scheduling_strategy=strategy).remote(), timeout=200) == (1, True)
    ray.util.remove_placement_group(group)


def same_as_the_loop(name, placed, *job):
    train(f"{name}-loop", "placement=baseline", *job)
    result = train(name, *placed, *job)
    assert_close(weights(name), weights(f"{name}-loop"), rtol=1e-3, atol=1e-4)
    return result


with startup.private_settings() as (folder, home):
    ray, real_home = startup.load_ray(), os.environ["HOME"]
    from ray.cluster_utils import Cluster

    del os.environ["PYTHONPATH"]  # the nodes must get the code by Ray
    os.environ.update(HOME=str(home), RAY_TMPDIR=str(folder))
    (folder / "ray").mkdir()
    options = {"num_cpus": 2, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(
        True, head_node_args=options | {"num_gpus": 2, "include_dashboard": False, "temp_dir": str(folder)}
    )
    try:
        second = cluster.add_node(**options)
        os.environ["HOME"] = real_home
        import users_own  # noqa: F401

        placed = [
            "placement=cpu_workers",
            "placement.workers=2",
            f"placement.address={cluster.address}",
            "placement.timeout=20",
        ]
        same_as_the_loop("default", placed, "train.epochs=1", "optimizer=sgd")
        with runtime.session(cluster.address, cpus=2):
            same_as_the_loop("routed", placed, "train.epochs=1", "optimizer=sgd", "model=routed", "data=rotated_digits")
            sharded()
            if not torch.cuda.is_available():
                declared_gpus(ray)
                in_a_task_and_a_trial(ray)
            losing = threading.Thread(
                target=lambda: (
                    until(lambda: list(Path("lost/checkpoints").glob("step*"))),
                    cluster.remove_node(second, False),
                )
            )
            losing.start()
            result = same_as_the_loop(
                "lost", placed, *OWN, "train.epochs=100", "train.checkpoint_every=20", "optimizer=sgd"
            )
            assert result["restarts"] >= 1
    finally:
        for node in cluster.list_all_nodes():
            node.kill_all_processes(check_alive=False, allow_graceful=False)
