"""Torch's own optimisers, `zero_grad` and clipping, done a stack at a time while a call is recorded.

Each goes through the parameters one by one, which ends the fast path and leaves operators or a host call for each. So
it is replaced for the length of the call. A replacement calls the original wherever it does not apply.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn, optim

from orchestrator.capture.tracing.recorder import Recorder
from orchestrator.compat.tensors import CLIPPING_CELL, set_grads
from orchestrator.optim.adopted import SEEN, Adopted, adopted, can_adopt, sharing_state, stock_class
from orchestrator.optim.clip import clip_together
from orchestrator.storage.stack import Stack, stacks_of
from orchestrator.watch.patches import Patches
from orchestrator.watch.recording import Phase


class StockCalls:
    def __init__(self, recorder: Recorder, may_adopt: bool, gains: bool) -> None:
        """An optimiser is not adopted before the step's loops are known: its Stepper would pin their weights.

        `gains` says that the step is compiled or batched, so that adopting pays even with no stack on a CPU.
        """
        self._recorder, self._may_adopt, self._gains = recorder, may_adopt, gains
        self._shares = sharing_state()

    def install(self, patches: Patches) -> None:
        for kind, method in ((optim.Optimizer, self._optimizer_zero_grad), (nn.Module, self._module_zero_grad)):
            patches.replace(kind, "zero_grad", self._in_place_of(kind.zero_grad, method))
        clip = CLIPPING_CELL.cell_contents
        CLIPPING_CELL.cell_contents = self._in_place_of(clip, self._clip)
        patches.callback(setattr, CLIPPING_CELL, "cell_contents", clip)

    def _in_place_of(self, original: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return (partial(method, original) if self._recorder.at_step_level() else original)(*args, **kwargs)

        return replacement

    def stand_in(self, optimizer: Any, inner: bool = False) -> Adopted | None:
        with self._recorder.during(Phase.UNSEEN):
            if stock_class(optimizer) is not None:
                SEEN.add(optimizer)
            if not can_adopt(optimizer, self._gains, inner) or self._shares.get(optimizer):
                return None
            if (found := adopted(optimizer, self._may_adopt and optimizer in self._shares)) is None:
                self._recorder.setting_up()
            return found

    def _optimizer_zero_grad(self, original: Any, /, optimizer: optim.Optimizer, set_to_none: bool = True) -> None:
        if set_to_none and (stand_in := self.stand_in(optimizer)) is not None:
            return stand_in.zero_grad()
        return original(optimizer, set_to_none)

    def _module_zero_grad(self, original: Any, /, module: nn.Module, set_to_none: bool = True) -> None:
        parameters = list(module.parameters())
        if not set_to_none or not (stacks := _whole_stacks(parameters)):
            return original(module, set_to_none)
        for stack in stacks:
            stack.enter_recording(clearing=True)
            stack.grads.clear()
        return set_grads([p for p in parameters if not any(id(p) in stack.trainable_ids for stack in stacks)])

    def _clip(
        self,
        original: Any,
        /,
        parameters: Any,
        max_norm: Any,
        norm_type: Any = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Tensor:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        usual = isinstance(max_norm, int | float) and norm_type == 2 and not error_if_nonfinite
        distinct = len(set(map(id, parameters))) == len(parameters)
        alike = len({(p.dtype, p.device) for p in parameters}) == 1 and parameters[0].is_floating_point()
        if usual and distinct and alike and (stacks := _whole_stacks(parameters)):
            return clip_together(parameters, stacks, max_norm)
        return original(parameters, max_norm, norm_type, error_if_nonfinite, foreach)


def _whole_stacks(parameters: Sequence[Tensor]) -> list[Stack]:
    given = set(map(id, parameters))
    return [stack for stack in stacks_of(parameters) if stack.trainable_ids <= given]
