"""Ray's private interfaces. Each function says why no public one will do."""

import atexit
import json
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import psutil
import ray

from orchestrator.compat.ray_jobs import submitted_job
from orchestrator.errors import PlacementError


def _private(path: str) -> Any:
    try:
        return attrgetter(path)(ray)
    except AttributeError:
        raise PlacementError(
            f"Ray {ray.__version__} has no ray.{path}, which workers need. Install a version of Ray that "
            'docs/placement.md names, or use the "local" placement.'
        ) from None


@contextmanager
def _replaced(owner_path: str, name: str, value: Any) -> Iterator[None]:
    owner, before = _private(owner_path), _private(f"{owner_path}.{name}")
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def loopback_only() -> Any:
    """Ray reads the variable that keeps it on loopback when it is imported, which may have been before we set it."""
    return _replaced("_private.ray_constants", "ENABLE_RAY_CLUSTER", False)


def leaving_sigterm_alone() -> Any:
    """`ray.init` installs a handler that exits without a word, and has no option to keep the caller's."""
    return _replaced("_private.utils", "set_sigterm_handler", lambda handler: None)


def has_tokens() -> bool:
    """Ray has had token authentication since 2.52, and says so nowhere else."""
    return hasattr(_private("_raylet"), "get_authentication_mode")


def start_in(folder: str, **options: Any) -> Any:
    """`ray.init`. Ray never removes its usual folder, and the option for another is private."""
    return ray.init(_temp_dir=folder, **options)


def stop_listening() -> None:
    """Stop the driver's threads that print Ray's errors. `ray.shutdown` does this too, but then waits for processes."""
    _private("_private.worker.disconnect")()


def forget_session() -> None:
    """Keep Ray's exit handler from waiting for ever on a node that has died."""
    atexit.unregister(ray.shutdown)
    _private("_private.worker.global_worker").set_mode(None)


def started_here() -> bool:
    """Did this process start the Ray that it uses? No node can join such a one. Nothing public tells."""
    node = _private("_private.worker._global_node")
    return node is not None and node.is_head()


def runs_in_task() -> bool:
    """Is this process a Ray task or actor? The public ids are missing on an actor's other threads."""
    return _private("_private.worker.global_worker").mode == ray.WORKER_MODE


def free_resources() -> dict[str, dict[str, float]]:
    """By node. `ray.available_resources` has only the sum."""
    state = _private("_private.state.state")
    return (getattr(state, "available_resources_per_node", None) or state._available_resources_per_node)()


def group_on_one_node(bundles: list[dict[str, float]], preferred: str) -> Any:
    """A placement group that goes to the node `preferred` if that has room, and otherwise to any other.

    The public way to name a node is a hard constraint, for which an autoscaler adds no node.
    """
    return ray.util.placement_group(bundles, "STRICT_PACK", _soft_target_node_id=preferred)


def _stored(key: str, namespace: str | None = None) -> dict[str, Any]:
    from ray.experimental import internal_kv

    return json.loads(internal_kv._internal_kv_get(key, namespace=namespace) or "{}")


def has_autoscaler() -> bool:
    """Does something add nodes on demand? Ray does not say, and runs a monitor even where nothing does.

    But only an autoscaler's monitor is given a config, and only an autoscaler's nodes have types of their own.
    """
    from ray.autoscaler.v2.sdk import get_cluster_resource_state
    from ray.experimental import internal_kv

    nodes = get_cluster_resource_state(internal_kv.internal_kv_get_gcs_client()).node_states
    first_version = _stored("__autoscaling_status").get("autoscaler_report") or {}
    types = [node.ray_node_type_name for node in nodes] + list(first_version.get("active_nodes", ()))
    if any(name and not name.startswith("node_") for name in types):
        return True
    # A head that was started by hand has no type. Its monitor can be seen from the head, where jobs usually run.
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        options = dict(word.split("=", 1) for word in process.info["cmdline"] or () if "=" in word)
        if "--autoscaling-config" in options and options.get("--gcs-address", "").endswith(f":{port}"):
            return True
    return False


def entrypoint_resources() -> dict[str, float]:
    """What `ray job submit --entrypoint-num-cpus` and `-gpus` hold for this process. Only the HTTP API has it too."""
    job = (submitted_job().get("metadata") or {}).get("job_submission_id")
    info = _stored(f"_ray_internal_job_info_{job}", "job") if job else {}
    return {"CPU": info.get("entrypoint_num_cpus") or 0, "GPU": info.get("entrypoint_num_gpus") or 0}
