"""Imports run one way, also those inside functions."""

import ast
import graphlib
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "jaxdrop"
# Each may import from those on the lines above it, and from no other.
LAYERS = [
    ["__init__", "choices", "errors"],
    ["limits"],
    ["core"],
    ["data", "flax"],
    ["training", "store"],
    ["analysis", "record"],
    ["sweeps"],
    ["settings"],
    ["inference"],
    ["cli"],
    ["public", "tricks"],
    ["__main__"],
]
MODULES = {".".join(p.relative_to(PACKAGE).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")}


def imported_by(module):
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return {name for name in MODULES if f"jaxdrop.{name}" in names}


def test_no_import_runs_upward_or_in_a_circle():
    graph = {module: imported_by(module) for module in MODULES if module != "__init__"}
    assert "core.streams" in graph["training.step"]
    graphlib.TopologicalSorter(graph).prepare()
    height = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    pairs = {(a.partition(".")[0], b.partition(".")[0]) for a in graph for b in graph[a]}
    assert not [(a, b) for a, b in pairs if a != b and height[a] <= height[b]]
