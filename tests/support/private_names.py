"""Part of `make lint`: private names of torch, Ray and CPython may be used only in orchestrator/compat."""

import ast
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "orchestrator"
DOCUMENTED = {"_replace", "_asdict", "_fields"}  # of named tuples


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in DOCUMENTED


def defined_in(tree):
    """Our own private names: functions, classes, class attributes, and what is assigned to `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if getattr(node.value, "id", "") == "self" else []


def used_in(tree, ours):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in ours:
            yield node.lineno, node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
            for path in paths:
                if not path.startswith("orchestrator") and any(map(is_private, path.split("."))):
                    yield node.lineno, path


def offences(package=PACKAGE):
    trees = {path: ast.parse(path.read_text()) for path in package.rglob("*.py") if "compat" not in path.parts}
    ours = {name for tree in trees.values() for name in defined_in(tree)}
    return [f"{path}:{line}: {name}" for path, tree in sorted(trees.items()) for line, name in used_in(tree, ours)]


if __name__ == "__main__":
    if found := offences():
        sys.exit("\n".join([*found, "Move these private names to orchestrator/compat, with their reasons."]))
