"""Each of Ray's private interfaces that we use still does what compat/ray_internals.py says."""

import json
import signal

import pytest

from orchestrator.compat.ray_jobs import JOB_CONFIG
from orchestrator.errors import PlacementError


@pytest.fixture
def internals(ray_session):
    from orchestrator.compat import ray_internals

    return ray_internals


def test_a_private_ray_describes_itself(internals, ray_session):
    ray, node = internals.ray, internals.ray.get_runtime_context().get_node_id()
    assert internals.started_here() and not internals.has_autoscaler() and not internals.runs_in_task()
    assert ray.get(ray.remote(internals.runs_in_task).remote(), timeout=120)
    assert 0 < internals.free_resources()[node]["CPU"] <= 8
    assert [entry["NodeManagerAddress"] for entry in ray.nodes()] == ["127.0.0.1"]
    assert bool(ray_session.token_hint) == internals.has_tokens() and ray_session.raylet.is_running()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_group_goes_elsewhere_if_its_node_cannot_have_it(internals):
    group = internals.group_on_one_node([{"CPU": 0.5}], internals.ray.NodeID.from_random().hex())
    assert group.wait(60)
    internals.ray.util.remove_placement_group(group)


def test_a_submitted_jobs_own_resources_are_found_as_ray_stores_them(internals, monkeypatch):
    from ray.dashboard.modules.job.common import JobInfo, JobInfoStorageClient, JobStatus
    from ray.experimental.internal_kv import _internal_kv_put

    assert internals.entrypoint_resources() == {"CPU": 0, "GPU": 0}
    info = JobInfo(JobStatus.RUNNING, "true", entrypoint_num_cpus=2, entrypoint_num_gpus=1)
    _internal_kv_put(JobInfoStorageClient.JOB_DATA_KEY.format(job_id="j"), json.dumps(info.to_json()), namespace="job")
    monkeypatch.setenv(JOB_CONFIG, json.dumps({"metadata": {"job_submission_id": "j"}}))
    assert internals.entrypoint_resources() == {"CPU": 2, "GPU": 1}


def test_a_missing_interface_is_named(internals, monkeypatch):
    monkeypatch.delattr("ray._private.utils.set_sigterm_handler")
    with pytest.raises(PlacementError, match=r"has no ray\._private\.utils\.set_sigterm_handler"):
        internals.leaving_sigterm_alone().__enter__()
