"""A class name has one meaning, and no modules import one another in a circle."""

import ast
import collections
import graphlib
from pathlib import Path

import rowmill

ROOT = Path(rowmill.__file__).parent
TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): ast.parse(path.read_bytes())
    for path in ROOT.rglob("*.py")
}


def test_no_two_classes_share_a_name():
    homes = collections.defaultdict(list)
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def imported_by(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module in TREES:
            for alias in node.names:
                module = f"{node.module}.{alias.name}"
                yield module if module in TREES else node.module


def test_imports_form_no_circle():
    """Imports inside functions and for type checking count. The top package loads names lazily."""
    graph = {module: set(imported_by(tree)) - {"rowmill"} for module, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)
