"""What a whole step needs under vmap, beyond the rules for a forward: autograd, `.grad`, and lists of tensors.

A batched tensor has no place in autograd's graph. The tensor inside it has, with all members at once. Members do not
mix, so the gradient of the sum of their losses is each member's own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.batching import numbers
from orchestrator.batching.member import Leaf
from orchestrator.batching.streams import SEEDED, Draws
from orchestrator.compat.autograd import batch_axis, is_batched, outside_vmap, unwrapped
from orchestrator.compat.dispatch import caller
from orchestrator.compat.tensors import can_assign_data, is_all_true, version
from orchestrator.errors import InputError, spans
from orchestrator.kernels.interface import Layout
from orchestrator.kernels.rules import OperatorRules
from orchestrator.members import chain as chains
from orchestrator.members.signature import Unfusable
from orchestrator.watch import recording, trust
from orchestrator.watch.call import Refusal
from orchestrator.watch.sampling import gumbel_softmax

SHARED_GRADIENT = (
    "uses the gradient of a tensor that is not the member's own; freeze or detach what the members share, "
    "and pass their containers and optimisers as arguments"
)
# With `own_memory`, each member gets its own result from these, and can write to it.
_FACTORIES = {form.format(name) for name in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")}
_FACTORIES |= {"clone", "tensor"}
_FOR_EACH = "_foreach_"


class StepRules(OperatorRules):
    def __init__(self, level: int, members: Sequence[int], own_memory: bool) -> None:
        super().__init__(level, Layout(len(members)), own_memory)
        self.members = members
        self.draws: Draws | None = None
        self.tracing = False
        self.has_numbers = False
        self.floats: dict[int, Any] = {}  # see Numbers.__float__
        self._leaves: dict[int, Leaf] = {}  # by the id of the tensor inside a batched one
        self._frozen: dict[int, Tensor] = {}  # likewise: what operators get in its place
        self._parameters: set[int] = set()

    def add_parameters(self, leaves: Sequence[Leaf], columns: Sequence[Tensor]) -> None:
        self._leaves |= {id(leaf.value): leaf for leaf in leaves}
        self._parameters |= set(map(id, columns))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.tracing:
            return chains.traced_call(func, types, args, kwargs)
        if (rule := _RULES.get(func)) is not None:
            return rule(self, *args, **kwargs)
        name = getattr(func, "__name__", "")
        if name.startswith(_FOR_EACH):
            with self:
                return _one_by_one(name[len(_FOR_EACH) :], args, kwargs)
        if self._frozen:
            args, kwargs = trees.map_tensors(self.received, (args, kwargs))
        if kwargs.get("requires_grad"):
            made = self.own_copy(self.__torch_function__(func, types, args, kwargs | {"requires_grad": False}))
            return self.set_requires_grad(made)
        if self.draws is not None and func in SEEDED:
            return SEEDED[func](self.draws, func, *args, **kwargs)
        if self.has_numbers:
            args = [self.floats.pop(id(a))[1] if id(a) in self.floats else a for a in args] if self.floats else args
            if numbers.among(args, kwargs):
                if (converted := numbers.as_tensors(self, func, args, kwargs)) is None:
                    return self._with_own_numbers(func, args, kwargs)
                func, args, kwargs = converted
        result = self.operate(func, args, kwargs)
        return self.own_copy(result) if self.own_memory and name in _FACTORIES and not _in_optimizer() else result

    def member_by_member(self, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """`call(n, *args, **kwargs)` for the n-th member, with its own tensors and numbers. The results are batched."""
        leaves, spec = trees.flatten((tuple(args), kwargs))
        with outside_vmap():
            rows = {
                k: self.open(leaf) for k, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and is_batched(leaf)
            }
            rows |= {k: leaf.values for k, leaf in enumerate(leaves) if type(leaf) is numbers.Numbers}  # type: ignore[misc]
            results = []
            for n in range(self.size):
                own, named = trees.unflatten([rows[k][n] if k in rows else leaf for k, leaf in enumerate(leaves)], spec)
                results.append(call(n, *own, **named))
            return trees.combine(lambda parts: self.close(torch.stack(parts)), results)

    def _with_own_numbers(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For a function that takes a number where it takes no tensor, such as a rate or a margin."""
        in_place = kwargs.get("inplace") or (func.__name__.endswith("_") and not func.__name__.endswith("__"))
        if in_place and not (args and is_batched(args[0])):
            raise Unfusable(f"calls {func.__name__} on a tensor that all members share")
        result = self.member_by_member(lambda _, *own, **named: func(*own, **named), args, kwargs)
        return args[0] if in_place else result

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An ordinary operator, for all members."""
        return super().__torch_function__(func, (), args, kwargs)

    def joined(self, tensor: Tensor | None) -> Any:
        """A copy would hide an edit of the weight before the backward, which the loop's backward sees."""
        whole = super().joined(tensor)
        if whole is not None and whole.grad_fn is not None:
            whole.grad_fn.register_prehook(partial(_require_version, unwrapped(tensor), version(unwrapped(tensor))))
        return whole

    def received(self, tensor: Tensor) -> Tensor:
        """What an operator gets for this argument."""
        return self._frozen.get(id(unwrapped(tensor)), tensor) if self._frozen and is_batched(tensor) else tensor

    def _leaf(self, tensor: Tensor) -> Leaf | None:
        return self._leaves.get(id(unwrapped(tensor))) if is_batched(tensor) else None

    def requires_grad(self, tensor: Tensor) -> bool:
        tensor = self.received(tensor)
        return (unwrapped(tensor) if is_batched(tensor) else tensor).requires_grad

    def grad_fn(self, tensor: Tensor) -> Any:
        return None if self._leaf(tensor) else (unwrapped(tensor) if is_batched(tensor) else tensor).grad_fn

    def set_requires_grad(self, tensor: Tensor, requires_grad: bool = True) -> Tensor:
        if self.requires_grad(tensor) == requires_grad:
            return tensor
        if not is_batched(tensor):
            raise Unfusable("changes requires_grad of a tensor that all members share; give each member a clone")
        inner, leaf = unwrapped(tensor), self._leaf(tensor)
        with outside_vmap():
            if id(inner) not in self._parameters:
                self._leaves.setdefault(id(inner), Leaf(inner, batch_axis(tensor)))
                inner.requires_grad_(requires_grad)
            elif leaf is None or not inner.requires_grad:
                raise Refusal("unfreezes a parameter; set requires_grad outside the function")
            elif requires_grad:
                leaf.frozen = False
                del self._frozen[id(inner)]
            else:
                leaf.frozen, self._frozen[id(inner)] = True, self.close(inner.detach())
        return tensor

    def grad(self, tensor: Tensor) -> Tensor | None:
        if (leaf := self._leaf(tensor)) is None:
            if self.requires_grad(tensor):
                raise Refusal(SHARED_GRADIENT)
            return None if is_batched(tensor) else tensor.grad
        return None if (grad := leaf.hand_out()) is None else self.close(grad)

    def set_grad(self, tensor: Tensor, grad: Tensor | None = None) -> None:
        if (leaf := self._leaf(tensor)) is None:
            if grad is not None or self.grad(tensor) is not None:
                raise Refusal(SHARED_GRADIENT)
        elif grad is None:
            leaf.set(None)
        elif (grad.shape, grad.dtype, grad.device) != (tensor.shape, tensor.dtype, tensor.device):
            raise Refusal("assigns a gradient that does not fit its parameter")
        elif not is_batched(grad):
            raise Unfusable("assigns a gradient that all members share")
        else:
            leaf.set(self.open(grad))

    def backward(
        self,
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        leaves: Any = self._leaves.values() if inputs is None else set(map(self._leaf, _as_list(inputs)))
        if None in leaves:
            raise Refusal(SHARED_GRADIENT)
        leaves = [leaf for leaf in self._leaves.values() if leaf in leaves and leaf.value.requires_grad]
        leaves = [leaf for leaf in leaves if not leaf.frozen]
        if inputs is None:
            self.before_backward(_as_list(tensors), leaves)
        options = {"retain_graph": retain_graph, "create_graph": create_graph, "allow_unused": True}
        for leaf in leaves:
            leaf.awaited = leaf.grad is None and not leaf.uneven
        try:
            grads = self._differentiate(tensors, [leaf.value for leaf in leaves], grad_tensors, options)
        finally:
            for leaf in leaves:
                leaf.awaited = False
        with outside_vmap(), torch.set_grad_enabled(create_graph):
            for leaf, grad in zip(leaves, grads):
                if grad is not None:
                    leaf.add(grad.movedim(leaf.axis, 0) if leaf.axis else grad)

    def before_backward(self, tensors: Sequence[Tensor], leaves: Sequence[Leaf]) -> None:
        """A backward from `tensors` will give gradients to `leaves` and to nothing else."""

    def gradients(self, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> tuple[Any, ...]:
        inputs = _as_list(inputs)
        if options.get("is_grads_batched") or not all(is_batched(t) and self.requires_grad(t) for t in inputs):
            raise Refusal(SHARED_GRADIENT)
        grads = self._differentiate(outputs, list(map(unwrapped, inputs)), grad_outputs, options)
        return tuple(None if grad is None else self.close(grad, batch_axis(t)) for t, grad in zip(inputs, grads))

    def _differentiate(self, outputs: Any, inputs: list[Tensor], seeds: Any, options: dict[str, Any]) -> Any:
        outputs = _as_list(outputs)
        seeds = [None] * len(outputs) if seeds is None else _as_list(seeds)
        if not inputs or not all(map(is_batched, outputs)):
            raise Refusal(SHARED_GRADIENT)
        if len(seeds) != len(outputs) or any(seed is None and t.numel() != 1 for t, seed in zip(outputs, seeds)):
            raise Refusal("goes backward from a tensor that is not one number")
        with outside_vmap():
            inner = list(map(unwrapped, outputs))
            given = [
                torch.ones_like(own) if seed is None else self.open(seed).movedim(0, batch_axis(output)).clone()
                for output, own, seed in zip(outputs, inner, seeds)
            ]
            return torch.autograd.grad(inner, inputs, given, **options)

    def check_all(self, valid: Tensor) -> Any:
        """A distribution checks its arguments. As a validation, that does not keep the step from being recorded."""
        members = self.members

        def report(valid: Tensor) -> None:
            if not valid.all():
                bad = spans(members[n] for n in (~valid).reshape(len(valid), -1).any(1).nonzero()[:, 0].tolist())
                raise InputError(f"A distribution of member {bad} was given an invalid value, such as a NaN.")

        with outside_vmap():
            valid = self.open(valid)
            if (active := self.layout.active) is not None:
                valid = valid | ~trees.by_row(active.to(valid.device), valid)
            recording.validate(valid, lambda valid: ~valid.all(), report)
        return True


def _in_optimizer() -> bool:
    """A stock optimiser keeps its count of steps in a tensor, which it reads. That is the same for all members."""
    frame: Any = caller(1)
    while trust.module_of(frame).startswith("orchestrator."):
        frame = frame.f_back
    return trust.module_of(frame).startswith("torch.optim.") and frame.f_code.co_name == "_init_group"


def _require_version(weight: Tensor, then: int, _: Any) -> None:
    if version(weight) != then:
        raise RuntimeError("a weight was edited in place between a forward and its backward")


def _gumbel_softmax(rules: StepRules, *args: Any, **kwargs: Any) -> Tensor:
    with rules:
        return gumbel_softmax(*args, **kwargs)


def _as_list(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _one_by_one(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """vmap cannot batch the functions on lists of tensors, which stock clipping and optimisers call."""
    method = torch.linalg.vector_norm if name == "norm" else getattr(Tensor, name)
    results = []
    for n in range(len(args[0])):
        own = [value[n] if isinstance(value, list | tuple) else value for value in args]
        value = {"value": own.pop()} if name.startswith("addc") and len(own) > 3 else {}
        results.append(method(*own, **kwargs, **value))
    return results


def _tensor_backward(rules: StepRules, tensor: Tensor, gradient: Any = None, **options: Any) -> None:
    rules.backward(tensor, gradient, **options)


def _set_data(rules: StepRules, tensor: Tensor, data: Tensor) -> None:
    """`p.data -= step` assigns what is there already, and so does `module.to` if the module has not moved."""
    inner = [unwrapped(one) if is_batched(one) else one for one in (tensor, data)]
    if len({(one.data_ptr(), one.shape, one.stride(), one.dtype) for one in inner}) > 1:
        raise Refusal("assigns to `.data`; write `p.data.copy_(new)`")


def _refusing(action: str) -> Callable[..., NoReturn]:
    def rule(*_: Any, **__: Any) -> NoReturn:
        raise Refusal(action)

    return rule


_TENSOR: Any = Tensor
_HOOKS = (Tensor.register_hook, Tensor.register_post_accumulate_grad_hook, Tensor.retain_grad)
_RULES: dict[Any, Callable[..., Any]] = {
    Tensor.backward: _tensor_backward,
    torch.autograd.backward: StepRules.backward,
    torch.autograd.grad: StepRules.gradients,
    _TENSOR.grad.__get__: StepRules.grad,
    _TENSOR.grad.__set__: StepRules.set_grad,
    _TENSOR.grad.__delete__: StepRules.set_grad,
    _TENSOR.requires_grad.__get__: StepRules.requires_grad,
    _TENSOR.requires_grad.__set__: StepRules.set_requires_grad,
    Tensor.requires_grad_: StepRules.set_requires_grad,
    _TENSOR.grad_fn.__get__: StepRules.grad_fn,
    _TENSOR.is_leaf.__get__: lambda rules, tensor: rules.grad_fn(tensor) is None,
    # Unlike `.data`, this shares the count of edits, by which a change to a weight or a gradient is noticed.
    _TENSOR.data.__get__: lambda rules, tensor: tensor.detach(),
    _TENSOR.data.__set__: _set_data,
    torch.nn.functional.gumbel_softmax: _gumbel_softmax,
    can_assign_data: lambda *_: True,
    is_all_true: StepRules.check_all,
    Tensor.detach_: _refusing("calls detach_; use detach"),
    **dict.fromkeys(_HOOKS, _refusing("puts a hook on a tensor, which must see one member's own gradient")),
    **dict.fromkeys((Tensor.__repr__, Tensor.__format__), _refusing("turns a tensor into text; return it instead")),
    **dict.fromkeys((Tensor.__deepcopy__, Tensor.__reduce_ex__), _refusing("copies or saves a module; use clone")),
}
