"""The arguments of one call of a container."""

from typing import Any, NamedTuple


class Call(NamedTuple):
    """Arguments for several members. If `split`, the tensors in `args` have the members on axis 0."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    split: bool
