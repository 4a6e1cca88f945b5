"""The shape of the package, from its syntax trees. docs/architecture.md gives the reasons."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest
from harness import ROOT, TIMEOUT

pytestmark = pytest.mark.core

# A module may import from its own layer, and from those that are listed before it.
LAYERS = [
    "redact errors process",
    "values config state schedule search",
    "distributed",
    "checkpoint",
    "data",
    "backends",
    "hf",
    "weights report",
    "training",
    "engine standalone script",
    "__init__",
    "cli",
    "train __main__",
]
# A compiled step is made of the pieces of the plain one.
UPWARD = [f"backends.{each} imports training.step" for each in ("torchtpu.step", "xla.replay")]
LAYER_OF = {name: number for number, names in enumerate(LAYERS) for name in names.split()}

# A plain CPU job imports none of these.
OPTIONAL = """
backends.xla backends.torchtpu backends.sharded backends.replicated backends.flops hf weights
checkpoint.bucket data.stream data.pack data.mix data.processes distributed.supervisor
backends.compile_cache backends.determinism checkpoint.moving report.tensorboard report.wandb
training.skip training.early_exit training.packing training.prepare standalone cli
"""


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
    assert sorted(upward) == UPWARD
    assert "training.launch" in IMPORTS["engine"]


def test_no_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(PACKAGE)


@pytest.fixture(scope="module")
def size():
    """What `make size` prints."""
    return subprocess.run(
        [sys.executable, ROOT / "benchmarks/size.py", "--files"],
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        check=True,
    ).stdout


def test_a_plain_job_imports_no_optional_part(size):
    loaded = re.findall(r"^  imports (.*)\.py", size.replace("/", "."), re.M)
    assert "engine" in loaded and all(part in PACKAGE for part in OPTIONAL.split())
    assert [each for each in loaded for part in OPTIONAL.split() if inside(each, part)] == []


def test_the_manual_gives_the_sizes_and_stays_short(size):
    def number(pattern, text):
        return int(re.search(pattern, text)[1].replace(",", ""))

    page = (ROOT / "docs/architecture.md").read_text()
    for part in ("package", "core"):
        stated = number(rf"{part} (?:has )?([\d,]{{5,}})", page)
        assert stated == pytest.approx(number(rf"the {part}: ([\d,]+)", size), abs=150)
    assert number(r"the manual: ([\d,]+)", size) <= 16_000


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
    theirs -= {"_tpuloop"}  # by which `tpuloop verify` and the benchmarks reach the loop's parts
    for name in imported(tree):
        if name.startswith("tpuloop.") and any(map(is_private, name.split("."))):
            yield name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in theirs:
            yield f"{ast.unparse(node)}, line {node.lineno}"


@pytest.mark.parametrize("folder", ["tpuloop", "tests", "examples", "benchmarks", "configs"])
def test_no_module_touches_anothers_private_names(folder):
    found = {module: list(trespasses(tree)) for module, tree in trees(folder).items()}
    assert {module: uses for module, uses in found.items() if uses} == {}


@pytest.mark.parametrize(
    "code",
    ["checkpointer._history.split()", "from tpuloop.values import _Gap"],
)
def test_that_check_finds_a_private_name(code):
    assert len(list(trespasses(ast.parse(code)))) == 1


def test_the_loop_fits_on_one_screen():
    functions = (n for n in ast.walk(PACKAGE["engine"]) if isinstance(n, ast.FunctionDef))
    loop = next(node for node in functions if node.name == "loop")
    assert loop.end_lineno - loop.lineno < 45
