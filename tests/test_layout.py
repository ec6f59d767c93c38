"""A package that exports names is reached through them, and no import is part of a cycle."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "jaxppo").rglob("*.py")
}
SOURCES = {module: path.read_text(encoding="utf-8") for module, path in PATHS.items()}


def imports(source):
    """Yields (module, name), with the name None for a whole module. `module.name` counts too."""
    nodes, modules = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((x.name, None) for x in node.names if x.name in PATHS)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            for alias in node.names if node.module in PATHS else ():
                modules[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                yield node.module, alias.name
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            module = modules.get(getattr(node.value, "id", None))
            if module in PATHS:
                yield module, node.attr


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def holds(package, module):
    return f"{module}.".startswith(f"{package}.")


def offered(package):
    """What an `__init__` imports or lists."""
    nodes = list(ast.walk(ast.parse(SOURCES[package])))
    listed = {x.value for x in nodes if isinstance(x, ast.Constant)}
    return listed | {x.asname or x.name for x in nodes if isinstance(x, ast.alias)}


def is_plain_folder(package):
    return len(ast.parse(SOURCES[package]).body) == 1


def trespasses(importer, source):
    for module, name in imports(source):
        around = module.rpartition(".")[0]
        if around and is_plain_folder(around):
            around = around.rpartition(".")[0]
        is_neighbour = around != "jaxppo" and holds(around, importer)
        if holds(module, importer) or (is_neighbour and PATHS[module].name != "__init__.py"):
            continue
        is_file = f"{module}.{name}" in PATHS
        is_unlisted_file = is_file and not is_plain_folder(module) and name not in offered(module)
        if not holds(around, importer) or is_private(name or "") or is_unlisted_file:
            yield f"{importer} imports {name or 'all'} from {module}"


def test_no_package_imports_another_ones_private_files_or_names():
    assert [x for module, source in SOURCES.items() for x in trespasses(module, source)] == []


@pytest.mark.parametrize(
    "source",
    [
        "from jaxppo.envs._classic import CartPole",
        "from jaxppo.envs import _classic",
        "import jaxppo.envs._classic",
        "def lazily():\n    from jaxppo.run.loop import train",
        "from jaxppo.run import loop",
        "from jaxppo.lm.models import LoRA",
        "from jaxppo.advantages import _by_doubling",
        "from jaxppo import advantages\nadvantages._by_doubling",
    ],
)
def test_each_way_around_an_init_is_noticed(source):
    assert list(trespasses("jaxppo.cli._train", source))


def test_no_cycle_hides_in_a_function_or_under_type_checking():
    graph = {
        importer: {f"{m}.{n}" if f"{m}.{n}" in PATHS else m for m, n in imports(source)}
        for importer, source in SOURCES.items()
        if importer != "jaxppo"  # It imports nothing until a name is used.
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())  # A cycle raises.
    assert "jaxppo.descent" in graph["jaxppo.learner"]
    assert order.index("jaxppo.descent") < order.index("jaxppo.learner")
