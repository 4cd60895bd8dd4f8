"""The package's source as syntax trees. A negative control adds a module of its own to them."""

import ast
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "lightning_det"


@cache
def _parsed():
    files = sorted(PACKAGE.rglob("*.py"))
    return {file.relative_to(PACKAGE).as_posix(): ast.parse(file.read_text(encoding="utf-8")) for file in files}


def trees(added=None):
    """By path within the package. `added` gives more files as text."""
    return _parsed() | {path: ast.parse(text) for path, text in (added or {}).items()}


@cache
def _walked(tree):
    return list(ast.walk(tree))


def nodes(tree, *kinds):
    return [node for node in _walked(tree) if isinstance(node, kinds)]


def module_of(path):
    return f"lightning_det/{path}".removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def imported_names(path, tree):
    """In full, from anywhere in the file: `from a import b` gives `a.b`."""
    names = {alias.name for node in nodes(tree, ast.Import) for alias in node.names}
    for node in nodes(tree, ast.ImportFrom):
        parents = f"lightning_det/{path}".split("/")[: -node.level] if node.level else []
        names |= {".".join(filter(None, [*parents, node.module, alias.name])) for alias in node.names}
    return names
