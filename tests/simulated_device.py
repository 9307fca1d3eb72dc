"""Run by test_devices.py: training on a simulated device, which holds real values and refuses to mix with the CPU."""

import torch
from helpers import ZOO, Headed, ids, looped, mlp, rand, score
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import orchestrator as orc

_setup_privateuseone_for_python_backend("sim")
DEVICE = torch.device("sim", 0)
aten = torch.ops.aten
TAKE_CPU_INDICES = (
    aten.copy_.default,
    aten.index.Tensor,
    aten.index_put_.default,
    aten._index_put_impl_.default,
    aten.index_put.default,
)


class Simulated(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        self = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        self.values_ = values
        return self

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.Tensor.data_ptr:
            return args[0].values_.data_ptr()
        if func is torch.Tensor.backward:  # not below, so that this method still applies during the backward
            return torch.autograd.graph._engine_run_backward(
                args, (torch.ones_like(args[0]),), False, False, (), True, True
            )
        if func is torch.Tensor.tolist:
            return args[0].values_.tolist()
        if func == torch.Tensor.data.__set__:
            args[0].values_ = args[1].values_
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        leaves = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if func not in TAKE_CPU_INDICES and any(not isinstance(leaf, cls) and leaf.dim() for leaf in leaves):
            raise RuntimeError(f"{func} was given tensors on two devices")
        leaving = kwargs.get("device") == torch.device("cpu")
        kwargs.update({"device": torch.device("cpu")} if "device" in kwargs else {})
        owners = {id(leaf.values_): leaf for leaf in leaves if isinstance(leaf, cls)}
        own_args, own_kwargs = pytree.tree_map_only(cls, lambda tensor: tensor.values_, (args, kwargs))
        result = func(*own_args, **own_kwargs)
        if leaving or (func is aten.copy_.default and not isinstance(args[0], cls)):
            return result
        return pytree.tree_map_only(torch.Tensor, lambda t: owners[id(t)] if id(t) in owners else cls(t), result)


def factory(name):
    def make(*args, **kwargs):
        return Simulated(getattr(torch.ops.aten, name.split(".")[0])(*args, **kwargs | {"device": "cpu"}))

    torch.library.impl(f"aten::{name}", "privateuseone")(make)


for name in ("empty.memory_format", "empty_strided", "arange", "arange.start"):
    factory(name)
torch.autograd.set_multithreading_enabled(False)


def there(tensor):
    return Simulated(tensor.detach().clone())


def moved(model):
    for module in model.modules():
        module._parameters.update(
            {
                n: torch.nn.Parameter(there(p))
                for n, p in module._parameters.items()
                if p is not None and not isinstance(p, Simulated)
            }
        )
        module._buffers.update(
            {n: there(b) for n, b in module._buffers.items() if b is not None and not isinstance(b, Simulated)}
        )
    return model


def members(make=mlp):
    return [make() for _ in range(4)]


def residual():

    return ZOO["layer_norm"][0]()


CASES = {
    "ensemble": (orc.Ensemble(members(), execution="fused"), lambda: (rand(5, 4),)),
    "general": (orc.Ensemble(members(residual), execution="fused"), lambda: (rand(5, 4),)),
    "mixed": (orc.Ensemble([mlp(), mlp(4, 9, 3), mlp(), mlp(4, 9, 3)], execution="streams"), lambda: (rand(5, 4),)),
    "split": (orc.Split(members(), execution="fused"), lambda: (rand(4, 5, 4),)),
    "routed": (orc.Routed(members(), execution="fused"), lambda: (rand(9, 4), ids(9, high=3))),
    "weighted": (orc.Routed(members(), overlap="last"), lambda: (rand(9, 4), rand(9, 4).relu())),
    "routed general": (orc.Routed(members(residual), execution="fused"), lambda: (rand(9, 4), ids(9, high=4))),
    "sharded": (orc.Sharded(mlp()), lambda: (rand(5, 4),)),
}
for name, (container, batch) in CASES.items():
    model = Headed(container)
    twin, model = looped(model), moved(model)
    optimizers = [orc.optimizer(net, torch.optim.Adam, lr=0.01, eps=1e-3) for net in (model, twin)]
    for _ in range(5):
        args = batch()
        for net, optimizer, own in zip((model, twin), optimizers, (tuple(map(there, args)), args)):
            optimizer.zero_grad()
            score(net(*own)).backward()
            orc.clip_grad_norm_(net, 1.0, per_member=True)
            optimizer.step()
    assert all(p.device == DEVICE for p in model.parameters())
    torch.testing.assert_close([p.detach().cpu() for p in model.parameters()], list(twin.parameters()))
    print(name, "matches")
