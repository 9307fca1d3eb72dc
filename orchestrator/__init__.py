"""Write the for loop over sub-networks; it runs fused and placed, with the loop's gradients."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from orchestrator.errors import OrchestratorError, SweepError
from orchestrator.fallbacks import FallbackWarning

if TYPE_CHECKING:
    from orchestrator.batching.function import for_each
    from orchestrator.capture.function import capture
    from orchestrator.containers.ensemble import Ensemble, Split
    from orchestrator.containers.replicate import replicate
    from orchestrator.containers.routed import Routed
    from orchestrator.containers.sharded import Sharded
    from orchestrator.jobs.estimators import EnsembleClassifier, EnsembleRegressor
    from orchestrator.jobs.serving.load import load
    from orchestrator.optim.clip import clip_grad_norm_
    from orchestrator.optim.groups import per_member
    from orchestrator.optim.members import average_, broadcast_, copy_members_, lerp_
    from orchestrator.optim.optimizer import optimizer
    from orchestrator.placement.explain import explain
    from orchestrator.placement.place import place
    from orchestrator.placement.predict import predict
    from orchestrator.placement.verify import verify
    from orchestrator.sweeps.sweep import map
    from orchestrator.tracking.track import track

__version__ = "0.1.0"
__all__ = [
    "Ensemble",
    "EnsembleClassifier",
    "EnsembleRegressor",
    "FallbackWarning",
    "OrchestratorError",
    "Routed",
    "Sharded",
    "Split",
    "SweepError",
    "average_",
    "broadcast_",
    "capture",
    "clip_grad_norm_",
    "copy_members_",
    "explain",
    "for_each",
    "lerp_",
    "load",
    "map",
    "optimizer",
    "per_member",
    "place",
    "predict",
    "replicate",
    "track",
    "verify",
]

# Names load on first use, so that `--help` and config errors do not wait for torch.
_HOMES = {
    "Ensemble": "containers.ensemble",
    "Split": "containers.ensemble",
    "Routed": "containers.routed",
    "replicate": "containers.replicate",
    "Sharded": "containers.sharded",
    "clip_grad_norm_": "optim.clip",
    "capture": "capture.function",
    "for_each": "batching.function",
    "lerp_": "optim.members",
    "average_": "optim.members",
    "broadcast_": "optim.members",
    "copy_members_": "optim.members",
    "map": "sweeps.sweep",
    "track": "tracking.track",
    "EnsembleClassifier": "jobs.estimators",
    "EnsembleRegressor": "jobs.estimators",
    "load": "jobs.serving.load",
    "per_member": "optim.groups",
    "optimizer": "optim.optimizer",
    "explain": "placement.explain",
    "place": "placement.place",
    "predict": "placement.predict",
    "verify": "placement.verify",
}


# Python binds a subpackage to its name when it is first imported. Do that now, and free the name for the function.
import_module("orchestrator.capture")
del globals()["capture"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"orchestrator.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
