"""Imports go one way, and a private name stays in its module."""

import ast
import graphlib
import importlib.util

import pytest

from tests.processes import ROOT

# Each may import those before it. Other modules are on top.
LAYERS = ["gpuact.kernels.graph", "gpuact.kernels", "gpuact.runtime", "gpuact.ops", "gpuact.interop"]
PUBLIC_DESPITE_THE_UNDERSCORE = {"_replace", "_base"}  # of a named tuple, and of a tensor

FILES = {
    ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]): path
    for package, folder in [("gpuact", "gpuact"), ("gpuact.kernels", "kernels")]
    for path in (ROOT / folder).rglob("*.py")
    if not path.is_relative_to(ROOT / "gpuact" / "kernels")
}
NODES = {
    name.removesuffix(".__init__"): (name.rpartition(".")[0], [*ast.walk(ast.parse(path.read_bytes()))])
    for name, path in FILES.items()
}


def imported(module):
    """The full name of everything of ours that it imports, even inside a function."""
    package, nodes = NODES[module]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{source}.{alias.name}" for alias in node.names]
    return [name for name in names if name.startswith("gpuact")]


IMPORTS = {
    module: {name if name in NODES else name.rpartition(".")[0] for name in imported(module)}
    for module in NODES
}


def layer(module):
    return next((k for k, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}.")), len(LAYERS))


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC_DESPITE_THE_UNDERSCORE


def defined(module):
    nodes = NODES[module][1]
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    return {getattr(node, "name", None) for node in nodes} | {
        getattr(node, "id", None) or getattr(node, "attr", None) for node in stored
    }


def test_imports_go_down_the_layers():
    assert "gpuact.runtime.task" in IMPORTS["gpuact.ops.op"]
    assert [(a, b) for a in IMPORTS for b in IMPORTS[a] if layer(b) > layer(a)] == []


def test_imports_make_no_circle():
    try:
        graphlib.TopologicalSorter(IMPORTS).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" <- ".join(error.args[1]))


def test_no_module_uses_the_private_names_of_another():
    own = {module: defined(module) for module in NODES}
    ours = set().union(*own.values())
    used = [
        (module, name) for module in NODES for name in imported(module) if is_private(name.rpartition(".")[2])
    ]
    used += [
        (module, node.attr)
        for module, (_, nodes) in NODES.items()
        for node in nodes
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr in ours - own[module]
    ]
    assert used == []
