"""The shape of the package, from its syntax trees. docs/architecture.md gives the reasons."""

import ast
import graphlib
import re

import pytest
from harness import ROOT

pytestmark = pytest.mark.core

# A module may import from its own layer, and from those that are listed before it.
LAYERS = [
    "redact errors process trees values search guard",
    "config state schedule",
    "distributed",
    "checkpoint",
    "data",
    "backends",
    "hf",
    "weights report",
    "training",
    "engine standalone",
    "__init__",
    "cli",
    "train __main__",
]
LAYER_OF = {name: number for number, names in enumerate(LAYERS) for name in names.split()}

# Each optional part, and the only modules outside it that may import it.
OPTIONAL = {
    "backends.xla": {"backends"},
    "backends.xla.replay": {"backends.xla.device"},
    "backends.xla.diagnostics": {"backends.xla.device"},
    "backends.torchtpu": {"backends"},
    "backends.sharded": {"backends", "backends.torchtpu.runtime"},
    "checkpoint.bucket": {"checkpoint.run_folder"},
    "data.stream": {"training.build"},
    "report.tensorboard": {"report.metrics"},
    "report.wandb": {"report.metrics"},
    "data.mix": {"data.composed", "__init__"},
    "data.pack": {"data.composed", "__init__"},
    "standalone": {"__init__"},
    "training.skip": {"training.step", "training.compatibility"},
    "training.branch": {"training.checkpointer"},
    "training.blocks": {"training.build"},
    "training.eval_set": {"engine"},
    "training.default_metrics": {"engine"},
    "training.leaving": {"engine"},
    "weights": {"training.model_start", "cli.export"},
    "hf": {
        *("training.blocks", "training.build", "training.model_start", "cli.export"),
        "report.flops",
        *("weights.base", "weights.files", "weights.init_from", "weights.meta"),
    },
}


def trees(folder):
    found = {}
    for path in sorted((ROOT / folder).rglob("*.py")):
        parts = path.relative_to(ROOT / folder).with_suffix("").parts
        if "starter" not in parts:
            found[".".join(parts).removesuffix(".__init__")] = ast.parse(path.read_text())
    return found


PACKAGE = trees("tpuloop")


def imported(tree):
    """Every dotted name that is imported, also inside functions and under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "relative imports would hide from this test"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(tree):
    for name in imported(tree):
        if name.split(".")[0] == "tpuloop":
            name = name.removeprefix("tpuloop").lstrip(".")
            yield name if name in PACKAGE else name.rpartition(".")[0] or "__init__"


IMPORTS = {module: set(own_imports(tree)) - {module} for module, tree in PACKAGE.items()}


def inside(module, part):
    return module == part or module.startswith(f"{part}.")


def test_imports_point_one_way():
    upward = [
        f"{module} imports {other}"
        for module, others in IMPORTS.items()
        for other in others
        if LAYER_OF[other.split(".")[0]] > LAYER_OF[module.split(".")[0]]
    ]
    assert upward == []
    assert "engine" in IMPORTS["cli.train"] and "training.step" in IMPORTS["engine"]


def test_no_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(PACKAGE)


@pytest.mark.parametrize("part", OPTIONAL)
def test_an_optional_part_is_reached_only_through_its_seam(part):
    users = {
        module
        for module, others in IMPORTS.items()
        if not inside(module, part) and any(inside(other, part) for other in others)
    }
    assert users == OPTIONAL[part]


def test_torch_xla_stays_in_the_back_ends_and_its_private_calls_in_their_files():
    for module, tree in PACKAGE.items():
        for name in imported(tree):
            if inside(name, "torch_xla"):
                assert inside(module, "backends"), f"{module} imports {name}"
                assert "._" not in name or module.endswith(".private"), f"{module} imports {name}"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(tree):
    """Those that a module defines."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(node.attr if getattr(node.value, "id", "") == "self" else "")
    return set(filter(is_private, names))


PRIVATE_NAMES = set().union(*map(private_names, PACKAGE.values()))


def trespasses(tree):
    """Uses of the private names of tpuloop's other modules."""
    theirs = PRIVATE_NAMES - private_names(tree)
    theirs -= {"_buffers", "_workers", "_schedulers", "_replace"}  # torch and Python have these too
    for name in imported(tree):
        if name.startswith("tpuloop.") and any(map(is_private, name.split("."))):
            yield name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (node.attr in theirs or "_Engine__" in node.attr):
            yield f"{ast.unparse(node)}, line {node.lineno}"


@pytest.mark.parametrize("folder", ["tpuloop", "tests", "examples", "benchmarks", "configs"])
def test_no_module_touches_anothers_private_names(folder):
    found = {module: list(trespasses(tree)) for module, tree in trees(folder).items()}
    assert {module: uses for module, uses in found.items() if uses} == {}


@pytest.mark.parametrize(
    "code",
    ["checkpointer._writer.wait()", "from tpuloop.trees import _Gap", "engine._Engine__stepper"],
)
def test_that_check_finds_a_private_name(code):
    assert len(list(trespasses(ast.parse(code)))) == 1


def test_the_loop_fits_on_one_screen():
    functions = (n for n in ast.walk(PACKAGE["engine"]) if isinstance(n, ast.FunctionDef))
    loop = next(node for node in functions if node.name == "__loop")
    assert loop.end_lineno - loop.lineno < 40


def test_the_manual_gives_the_size_of_the_core():
    """The core is what its table in docs/architecture.md names. The figure is rounded."""
    page = (ROOT / "docs/architecture.md").read_text()
    row = next(line for line in page.splitlines() if line.startswith("| **The core**"))
    paths = [path for name in re.findall("`(.*?)`", row) for path in ROOT.glob(f"tpuloop/{name}")]
    lines = sum(len(path.read_text().splitlines()) for path in paths)
    for text in (page, (ROOT / "README.md").read_text()):
        stated = re.search(r"core is about ([\d,]+) lines", text)[1].replace(",", "")
        assert int(stated) == pytest.approx(lines, abs=150)
