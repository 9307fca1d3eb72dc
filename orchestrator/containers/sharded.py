"""`Sharded`: one module, with the rows of each batch divided among replicas of it."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from torch import Tensor, nn

from orchestrator.compat.modules import NAME_TABLES, BatchNorm, NormBase, convert_tensors, load_own_state
from orchestrator.containers.base import EXECUTIONS, Container
from orchestrator.errors import InputError, one_of


class Sharded(Container):
    """`cat([module(*piece) for piece in pieces], out_dim)`, one piece per worker. Unplaced, just `module(*args)`.

    The module's parameters keep their own names, with no prefix.

    Args:
        module: treats each row by itself, and returns tensors with B rows.
        in_dims: the axis of the B rows: one for all arguments, or one for each, with None for "send whole".
        out_dim: the axis of the rows in each output.

    Examples:
        >>> sharded = orc.Sharded(nn.Linear(8, 2))
        >>> sharded(torch.randn(5, 8)).shape
        torch.Size([5, 2])
    """

    module: nn.Module

    def __init__(
        self, module: nn.Module, *, in_dims: int | Sequence[int | None] = 0, out_dim: int = 0, execution: str = "auto"
    ) -> None:
        super().__init__()
        one_of("execution", execution, EXECUTIONS)
        if not isinstance(module, nn.Module):
            raise InputError(f"Sharded takes an nn.Module, not a {type(module).__name__}. Call it from a forward.")
        dims = list(in_dims) if isinstance(in_dims, Sequence) else [in_dims]
        if not isinstance(out_dim, int) or {type(dim) for dim in dims} - {type(None)} != {int}:
            raise InputError(
                f"in_dims={in_dims!r} and out_dim={out_dim!r} must be axes, as integers. in_dims may have None for an "
                "argument that is sent whole, but not for all."
            )
        self.in_dims, self.out_dim, self.execution = in_dims, out_dim, execution
        # Sharing the module's own tables is what leaves out the prefix.
        vars(self).update({name: vars(module)[name] for name in (*NAME_TABLES, "training")}, module=module)

    def member_list(self) -> list[nn.Module]:
        return [vars(self)["module"]]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        dims, rows = self._rows(args)
        (module,) = self.member_list()
        if self.remote is None:
            return module(*args, **kwargs)
        return self._dispatch(lambda: module(*args, **kwargs), lambda: self._placed(args, kwargs, dims, rows))

    def _placed(self, args: Sequence[Any], kwargs: dict[str, Any], dims: Sequence[int | None], rows: int) -> Any:
        refuse_batch_statistics(self.member_list()[0])
        return self.remote.sharded(args, kwargs, dims, rows, self.out_dim)

    def _rows(self, args: Sequence[Any]) -> tuple[list[int | None], int]:
        if isinstance(self.in_dims, int):
            dims = [self.in_dims if isinstance(argument, Tensor) else None for argument in args]
        else:
            dims = list(self.in_dims)
        if len(dims) != len(args) or all(dim is None for dim in dims):
            raise InputError(f"in_dims={self.in_dims!r} does not name the rows of these {len(args)} arguments.")
        counts = {}
        for n, (argument, dim) in enumerate(zip(args, dims)):
            if dim is not None and not (isinstance(argument, Tensor) and -argument.dim() <= dim < argument.dim()):
                raise InputError(f"Argument {n} has no axis {dim} to divide. Give it None in in_dims to send it whole.")
            if dim is not None:
                counts[n] = argument.shape[dim]
        rows = next(iter(counts.values()))
        if any(count != rows for count in counts.values()):
            listing = ", ".join(f"argument {n} has {count}" for n, count in counts.items())
            raise InputError(
                f"The arguments disagree on the number of rows: {listing}. In in_dims, give each its axis of rows, "
                "or None to send it whole."
            )
        return dims, rows

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.member_list()[0].train(mode)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        convert_tensors(self.member_list()[0], fn, recurse)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.member_list()[0].state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        load_own_state(self.member_list()[0], *args, **kwargs)


def refuse_batch_statistics(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        batch_norm = isinstance(layer, BatchNorm)
        if isinstance(layer, NormBase) and (
            (layer.training and (batch_norm or layer.track_running_stats))
            or (batch_norm and layer.running_mean is None)
        ):
            raise InputError(
                f"Sharded cannot divide rows for {type(layer).__name__} {name!r} in training mode: each worker would "
                "use the statistics of its own piece. Put the layer in eval mode, or use GroupNorm or LayerNorm."
            )
