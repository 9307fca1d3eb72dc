"""The table at the top of orchestrator/storage/fast_path.py, as a check that itself changes nothing."""

from orchestrator.compat.tensors import have_hooks, without_interception
from orchestrator.containers.base import Container
from orchestrator.storage.fast_path import PathState
from orchestrator.watch.intercept import owner_of


def require_invariants(model):
    """`model` is a container, or has one among its children."""
    for container in (module for module in (model, *model.children()) if isinstance(module, Container)):
        for stack in container.stacks():
            path, parameters = stack.fast_path, stack.weights.parameters
            fast = path.state is PathState.FAST
            assert path.active == stack.grads.holding == fast
            assert {owner_of(parameter) is path for parameter in parameters} <= {path.state is not PathState.ORDINARY}
            assert fast or stack.grads.held is None
            with without_interception():
                assert not fast or all(parameter.grad is None for parameter in parameters)
                assert not fast or not (have_hooks(parameters) or stack.weights.parameters_moved())
