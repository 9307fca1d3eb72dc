"""This process's environment, and which of its code is the user's own."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

PACKAGE = Path(__file__).parents[1]
_LIBRARIES = *site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")


@contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables for the block. None unsets one."""

    def apply(new: Mapping[str, str | None]) -> None:
        for name, value in new.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    apply(values)
    try:
        yield
    finally:
        apply(before)


def is_installed(file: str) -> bool:
    return file.startswith(_LIBRARIES) or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def users_modules() -> dict[ModuleType, Path]:
    """The loaded modules that are neither installed, nor ours, nor the script, each with the folder on sys.path."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not os.path.isabs(file) or is_installed(file):
            continue
        path = Path(file)
        parts = name.split(".") + (["__init__"] if path.stem == "__init__" else [])
        is_where_its_name_says = path.suffix == ".py" and list(path.with_suffix("").parts[-len(parts) :]) == parts
        if is_where_its_name_says and parts[0] not in (PACKAGE.name, "__main__"):
            found[module] = path.parents[len(parts) - 1]
    return found
