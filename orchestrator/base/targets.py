"""The user's own callables, which a config names with `_target_`. The commands and `orc.load` both build them."""

import inspect
import os
import sys
from functools import partial
from typing import Any

from orchestrator.errors import InputError


def factory(target: dict[str, Any]) -> "partial[Any]":
    """The user's callable with its arguments, of which any may be a `_target_` itself."""
    # Here, because a run with no `_target_` loads without Hydra.
    from hydra.errors import InstantiationException
    from hydra.utils import get_object, instantiate
    from omegaconf.errors import OmegaConfBaseException

    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    name = str(target["_target_"])
    path = name.replace(":", ".")
    try:
        get_object(path)
    except (ImportError, ValueError) as error:
        cause = " ".join(str(error).split())
        remedy = f"Give it as module.Name, for a module.py in {os.getcwd()}."
        raise InputError(f"Could not find _target_ {name!r}: {cause} {remedy}") from error
    try:
        made = instantiate(target | {"_target_": path}, _partial_=True, _convert_="all")
    except (InstantiationException, OmegaConfBaseException) as error:
        raise InputError(f"Could not build _target_ {name!r}: {error}") from error
    try:
        inspect.signature(made.func).bind_partial(*made.args, **made.keywords)
    except TypeError as error:
        raise InputError(f"_target_ {name!r} cannot be called with {list(made.keywords)}: {error}.") from error
    except ValueError:  # it has no signature to check
        pass
    return made
