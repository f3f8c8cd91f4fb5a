"""The packages import in one direction, and importing them costs little."""

import ast
import collections
import importlib
import re
import subprocess
import sys
from pathlib import Path

import decentjax

SOURCE = Path(decentjax.__file__).parent
#: A package imports only from those before it.
LAYERS = [
    *("_checks", "_trees", "_packing", "_nnx", "_progress", "_urls", "_buckets", "_disk", "_grid"),
    *("topology", "compression", "collectives", "windows", "mixers", "transforms"),
    *("damping", "ordering", "workers", "cluster", "data", "checkpoint", "islands", "_saved"),
    *("training", "launch", "sklearn", "plot", "_language", "cli", "__main__"),
]
LAX_COLLECTIVES = {"psum", "pmean", "pmax", "pmin", "ppermute", "all_to_all", "psum_scatter"}


def nodes():
    for path in SOURCE.rglob("*.py"):
        layer = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        if layer != "__init__":
            yield from ((path, layer, node) for node in ast.walk(ast.parse(path.read_text())))


def imported(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def test_a_package_imports_only_from_those_before_it():
    upward = [
        (path.name, name)
        for path, layer, node in nodes()
        for name in imported(node)
        if name.startswith("decentjax.") and name.split(".")[1] in LAYERS[LAYERS.index(layer) + 1 :]
    ]
    assert upward == []


def test_no_import_reaches_into_another_package():
    reaching = [
        (path.name, name)
        for path, layer, node in nodes()
        for name in imported(node)
        if (found := re.match(r"decentjax\.([a-z]\w*)\.(\w+\.)*_", name)) and found[1] != layer
    ]
    assert reaching == []


def test_no_package_touches_the_private_attributes_of_another():
    defined, used = collections.defaultdict(set), set()
    for path, layer, node in nodes():
        if isinstance(node, ast.Attribute) and re.match(r"_[a-z]", node.attr, re.IGNORECASE):
            if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
                defined[layer].add(node.attr)
            used.add((path.name, layer, node.attr))
        elif isinstance(node, ast.FunctionDef | ast.Name):
            defined[layer].add(node.name if isinstance(node, ast.FunctionDef) else node.id)
    standard = {"_replace", "_asdict", "_fields", "_make", "_exit", "_getframe"}
    assert [use for use in used if use[2] not in defined[use[1]] | standard] == []


def test_each_name_has_one_public_path():
    modules = [decentjax, *(importlib.import_module(f"decentjax.{x}") for x in LAYERS[:-1])]
    public = [
        getattr(module, name) for module in modules for name in getattr(module, "__all__", ())
    ]
    assert len(set(map(id, public))) == len(public) > 100


def test_only_the_collectives_package_calls_lax_collectives():
    callers = {
        layer
        for _, layer, node in nodes()
        if isinstance(node, ast.Attribute) and node.attr in LAX_COLLECTIVES | {"all_gather"}
    }
    assert callers == {"collectives"}


def test_no_private_module_of_a_dependency_is_imported():
    names = {name for _, _, node in nodes() for name in imported(node)}
    # The one exception: JAX has no public way to make Gloo listen on loopback.
    assert [n for n in names if "._" in n and not n.startswith("decentjax")] == ["jaxlib._jax"]


def test_importing_starts_no_backend_and_no_heavy_library():
    script = """
import sys, jax, decentjax.cli
import collections
import importlib
assert not {"flax", "orbax", "sklearn", "matplotlib", "obstore", "boto3"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # An error once a backend has started.
assert jax.device_count("cpu") == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True)
