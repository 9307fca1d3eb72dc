"""Finding a private name, so that one which a release of torch has dropped gives a clear error when it is used."""

import pkgutil
from typing import Any, NoReturn

import torch

from orchestrator.errors import OrchestratorError


class Missing:
    """Stands for a private name that this torch lacks."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise OrchestratorError(
            f"This needs {self.path}, which torch {torch.__version__} does not have. Install a torch from 2.11 to "
            '2.14, or use execution="loop" with a stock optimiser and without orc.capture.'
        )


def private(path: str) -> Any:
    """The object at `path`, written as "module:attribute.attribute"."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return Missing(path.replace(":", "."))
