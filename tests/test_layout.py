"""Each floor of the package imports only the floors below it, and no modules import each other."""

import ast
import graphlib
import re

from tests.common import ROOT

FLOORS = [
    {"pytree"},
    {"core"},
    {"rules", "data"},
    {"run"},
    {"compile"},
    {"split"},
    {"engine", "storage"},
    {"prepare"},
    {"search"},
    {"results"},
    {"api"},
    {"plot", "analysis", "problems"},
]
LEVEL = {name: level for level, names in enumerate(FLOORS) for name in names}


def imports():
    files = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "gdjax").rglob("*.py")}
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}
    graph = {}
    for name, path in files.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        pairs = [(node.module, f"{node.module}.{alias.name}") for node in nodes for alias in node.names]
        graph[name] = {inner if inner in files else module for module, inner in pairs} & set(files)
    del graph["gdjax"]
    return graph


def test_floors():
    for name, used in imports().items():
        assert all(LEVEL[other.split(".")[1]] <= LEVEL[name.split(".")[1]] for other in used), name


def test_no_cycles():
    assert list(graphlib.TopologicalSorter(imports()).static_order())


def test_unstable_interfaces_of_jax_are_in_one_file():
    unstable = re.compile(r"jax\.(extend|experimental|core\.(?!Tracer))")
    users = [
        path.name for path in (ROOT / "gdjax").rglob("*.py") if unstable.search(path.read_text().replace("gdjax", ""))
    ]
    assert users == ["unstable.py"]


def test_nothing_private_of_jax_is_used():
    assert not [path for path in (ROOT / "gdjax").rglob("*.py") if "jax._src" in path.read_text()]
