"""Experts, adapters and nested containers, beside the libraries that people run them with.

Each contender must give the plain code's losses.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import orchestrator as orc
from benchmarks.steps import Step, mlp, raced

FLOORS = {"experts": 1.0, "adapters": 1.8}  # eager: over transformers' grouped_mm, and over the loop
_EXPERTS, _WIDTH, _INNER, _TOP, _TOKENS = 64, 64, 32, 8, 256
_ADAPTERS = 8


def _training(model: nn.Module, loss_of: Callable[[Any], Tensor], how: str) -> Step:
    """`how` is "stock" or "fused", for stock Adam, or "eager" or "recorded"."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if how in ("stock", "fused"):
        optimizer = torch.optim.Adam(trained, fused=how == "fused" or None)
    else:
        optimizer = orc.optimizer(model, torch.optim.Adam)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return orc.capture(step, require=True) if how == "recorded" else step


class Expert(nn.Module):
    def __init__(self, gate_and_up: Tensor, down: Tensor) -> None:
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(*w.mT.shape, bias=False) for w in (*gate_and_up.chunk(2), down))
        for layer, weight in zip(self.children(), (*gate_and_up.chunk(2), down)):
            layer.weight = nn.Parameter(weight.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class RoutedExperts(orc.Routed):
    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return super().forward(x, chosen, weights=weights)


def olmoe_block(implementation: str) -> nn.Module:
    from transformers import OlmoeConfig
    from transformers.models.olmoe.modeling_olmoe import OlmoeSparseMoeBlock

    sizes = {"hidden_size": _WIDTH, "intermediate_size": _INNER, "num_experts": _EXPERTS}
    block = OlmoeSparseMoeBlock(OlmoeConfig(**sizes, num_experts_per_tok=_TOP, experts_implementation=implementation))
    torch.manual_seed(0)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.1)
    return block


def with_our_experts(block: nn.Module) -> nn.Module:
    block.experts = RoutedExperts(map(Expert, block.experts.gate_up_proj, block.experts.down_proj))
    return block


def experts(device: str, dtype: torch.dtype = torch.float32) -> dict[str, float]:
    """OLMoE's block, with its own router for all."""

    def ours() -> nn.Module:
        return with_our_experts(olmoe_block("eager")).to(device, dtype)

    x = torch.randn(1, _TOKENS, _WIDTH).to(device, dtype)

    def loss_of(model: nn.Module) -> Tensor:
        return (model(x.detach().requires_grad_()) - x.abs()).float().square().mean()

    contenders = {how: _training(ours(), loss_of, how) for how in ("eager", "recorded")}
    contenders["eager, stock Adam"] = _training(ours(), loss_of, "stock")
    for name, implementation in (("loop", "eager"), ("grouped_mm", "grouped_mm"), ("batched_mm", "batched_mm")):
        contenders[name] = _training(olmoe_block(implementation).to(device, dtype), loss_of, "stock")
    return raced(contenders, "grouped_mm")


class Sizes(NamedTuple):
    experts: int
    width: int
    inner: int
    top: int
    tokens: int


class GroupedExperts(nn.Module):
    """What an expert would write around torch's grouped product."""

    def __init__(self, first: Tensor, second: Tensor) -> None:
        super().__init__()
        self.first, self.second = nn.Parameter(first.clone()), nn.Parameter(second.clone())

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        owners, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(owners, torch.arange(len(self.first), device=x.device), right=True, out_int32=True)
        tokens = order // chosen.shape[1]
        gate, up = F.grouped_mm(x[tokens], self.first.mT, offs=ends).chunk(2, 1)
        y = F.grouped_mm(F.silu(gate) * up, self.second.mT, offs=ends) * weights.flatten()[order].unsqueeze(1)
        return torch.zeros_like(x).index_add_(0, tokens, y)


def moe_contenders(device: str, sizes: Sizes, names: Sequence[str]) -> dict[str, Step]:
    """A layer of gated experts in bfloat16, with its router."""
    torch.manual_seed(0)
    first = torch.randn(sizes.experts, 2 * sizes.inner, sizes.width) / sizes.width**0.5
    second = torch.randn(sizes.experts, sizes.width, sizes.inner) / sizes.inner**0.5
    router, x = nn.Linear(sizes.width, sizes.experts), torch.randn(sizes.tokens, sizes.width).to(device, torch.bfloat16)

    def loss_of(model: nn.ModuleList) -> Tensor:
        rows = x.detach().requires_grad_()
        weights, chosen = model[0](rows).softmax(1).topk(sizes.top)
        return F.mse_loss(model[1](rows, chosen, weights), x)

    def contender(name: str) -> Step:
        if name == "grouped_mm":
            experts: nn.Module = GroupedExperts(first, second)
        else:
            experts = RoutedExperts(map(Expert, first, second), execution="loop" if name == "loop" else "auto")
        model = nn.ModuleList([copy.deepcopy(router), experts]).to(device, torch.bfloat16)
        return _training(model, loss_of, {"loop": "stock", "grouped_mm": "fused"}.get(name, name))

    return {name: contender(name) for name in names}


def moe(device: str) -> dict[str, dict[str, float]]:
    names = "loop", "grouped_mm", "eager", "recorded"
    sizes = {"moe": Sizes(64, 1024, 512, 8, 8192), "moe-small": Sizes(16, 256, 256, 2, 2048)}
    return {row: raced(moe_contenders(device, own, names), "grouped_mm") for row, own in sizes.items()}


def adapters(device: str) -> dict[str, float]:
    """Dropout is off, so that the losses can be compared."""
    import peft
    from transformers import DistilBertConfig, DistilBertModel

    torch.manual_seed(0)
    base = DistilBertModel(DistilBertConfig(n_layers=2, dropout=0.0, attention_dropout=0.0))
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_lin", "v_lin"])).to(device).train()
    tokens, target = torch.randint(1000, 30000, (2, 16), device=device), torch.randn(2, 16, 768, device=device)

    def loss_of(hidden: Tensor) -> Tensor:
        return (hidden - target).square().mean((1, 2, 3)).sum()

    def looped(members: nn.ModuleList) -> Tensor:
        return loss_of(torch.stack([member(tokens).last_hidden_state for member in members]))

    names = [f"adapter{n}" for n in range(_ADAPTERS)]
    mixed = copy.deepcopy(model)
    for name in names:
        mixed.add_adapter(name, model.peft_config["default"])
        peft.set_peft_model_state_dict(mixed, peft.get_peft_model_state_dict(model), name)
    mixed.base_model.set_adapter(names)

    def as_one_batch(mixed: nn.Module) -> Tensor:
        """peft's batch with an adapter for each row, which it allows only in eval mode."""
        output = mixed(tokens.repeat(_ADAPTERS, 1), adapter_names=[name for name in names for _ in tokens])
        return loss_of(output.last_hidden_state.unflatten(0, (_ADAPTERS, -1)))

    contenders = {
        how: _training(
            orc.Ensemble(orc.replicate(model, _ADAPTERS)), lambda m: loss_of(m(tokens).last_hidden_state), how
        )
        for how in ("eager", "recorded")
    }
    contenders["peft's mixed batch"] = _training(mixed.eval(), as_one_batch, "stock")
    contenders["loop"] = _training(nn.ModuleList(orc.replicate(model, _ADAPTERS)), looped, "stock")
    return raced(contenders, "loop")


def nested(device: str, widths: list[tuple[int, ...]], atoms: int) -> dict[str, float]:
    """Eight potentials, each with a net for each element, in both nestings."""
    torch.manual_seed(0)
    nets = [[mlp(nn.CELU, *own).to(device) for own in widths] for _ in range(8)]
    x, elements = torch.randn(atoms, widths[0][0], device=device), torch.randint(len(widths), (atoms,), device=device)

    def loss_of(model: nn.Module) -> Tensor:
        return (model(x, elements) - 1).square().mean()

    def outside(execution: str) -> nn.Module:
        members = [orc.Routed(own, execution=execution) for own in copy.deepcopy(nets)]
        return orc.Ensemble(members, merge="mean", execution=execution)

    inside = orc.Routed([orc.Ensemble(own, merge="mean") for own in zip(*copy.deepcopy(nets))])
    contenders = {"Ensemble of Routed": _training(outside("auto"), loss_of, "eager")}
    contenders["Routed of Ensemble"] = _training(inside, loss_of, "eager")
    return raced(contenders | {"loop": _training(outside("loop"), loss_of, "stock")}, "loop")


def run(device: str) -> dict[str, dict[str, float]]:
    ani = [(384, 160, 128, 96, 1), (384, 144, 112, 96, 1), (384, 128, 112, 96, 1), (384, 128, 112, 96, 1)]  # ANI-1x's
    return {
        "experts": experts(device),
        "experts in bfloat16": experts(device, torch.bfloat16),
        "adapters": adapters(device),
        "nested, ANI-1x": nested(device, ani, 256),
        "nested, small": nested(device, [(16, 32, 32, 1)] * 4, 256),
    }
