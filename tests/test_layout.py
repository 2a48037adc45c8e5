"""The source's layout, as docs/architecture.md draws it."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

from conf.modes import MODES
from tests.support import ROOT

# A folder's modules may import from it and from the folders before it.
ORDER = [
    "conf",
    "data",
    *(f"data/{name}" for name in ("reading", "layouts", "tokens", "batching", "corpus", "interfaces")),
    "trainers",
    *(f"trainers/{name}" for name in ("runtime", "distributed", "kernels", "models", "patches", "memory", "scoring")),
    *(f"trainers/{name}" for name in ("losses", "training", "sampling", "rewards", "agents")),
    *(f"pipeline/{name}" for name in ("config", "process", "trackers", "runs", "reporting", "saving", "setup")),
    *(f"pipeline/{name}" for name in ("rollouts", "evaluation", "algorithms", "tasks")),
    "pipeline",
    "pipeline/calling",
    "preftune",
    ".",
]
FILES = [ROOT / "train.py", *(path for name in ORDER if name.isalpha() for path in (ROOT / name).rglob("*.py"))]
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in FILES}


def folder_of(path):
    return path.parent.relative_to(ROOT).as_posix()


def imports(path):
    """The modules that a file imports, also inside functions. `from a import b` may name the module a.b."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            full = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in full)


def test_imports_go_one_way_between_folders():
    wrong = [
        f"{name} imports {other}"
        for name, path in MODULES.items()
        for other in imports(path)
        if other in MODULES and ORDER.index(folder_of(MODULES[other])) > ORDER.index(folder_of(path))
    ]
    assert wrong == []


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: MODULES.keys() & set(imports(path)) for name, path in MODULES.items()}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


def test_only_the_schema_and_the_algorithms_know_a_mode_by_its_name():
    """Stored formats name modes too, so the migrations may. `reward` is also a key and a metric, and `grpo` a loss."""

    def named(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare | ast.Dict | ast.Match):
                words = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
                asks_a_mode = re.search(r"mode\.name|trains_as|summary\.mode", ast.unparse(node))
                if words & (
                    set(MODES) if asks_a_mode and not isinstance(node, ast.Dict) else {"sft", "dpo", "iterative"}
                ):
                    yield f"{path}:{node.lineno}"

    exempt = ("conf.", "pipeline.algorithms.", "pipeline.runs.migrate")
    assert [place for name, path in MODULES.items() if not name.startswith(exempt) for place in named(path)] == []


def test_only_the_pipeline_knows_hydra():
    users = {name.partition(".")[0] for name, path in MODULES.items() if any("hydra" in m for m in imports(path))}
    assert users == {"pipeline", "train"}


@pytest.mark.parametrize(("argument", "said"), [("--help", "Presets"), ("train.epochs=0", "above 0")])
def test_help_and_a_mistake_in_the_config_do_not_import_torch(argument, said, tmp_path):
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", argument]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))
    assert said in done.stdout + done.stderr and "hydra" in imported
    assert imported.isdisjoint({"torch", "transformers", "datasets"})
