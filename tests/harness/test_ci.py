"""`.ci/run` and the Makefile's test targets."""

import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.harness.oldest import pins
from tests.support import FORKS, ROOT, environment

NO_SKIPS = "-p tests.harness.no_skips"
TOOLS = {
    "ruff check": "ruff check .",
    "ruff format": "ruff format --check .",
    "mypy": "mypy",
    "pytest": f"pytest --numprocesses 2 --dist loadgroup -m not slow {NO_SKIPS}",
}
# The first linter and pytest each wait for the other to start, and fail if it does not.
STAND_IN = """#!/bin/sh
call="$(echo "$(basename "$0")" "$@")"
echo "$call" >> calls
for _ in $(seq 200); do
  if grep -q ^ruff calls && grep -q ^pytest calls; then
    case "$call" in "$FAILING"*) echo "$FAILING found a fault"; exit 1;; *) exit 0;; esac
  fi
  sleep 0.05
done
exit 1
"""
NEEDY = """
import sys
import pytest
from tests.conftest import shared
from tests.pipeline import test_sweeps
from tests.pipeline.reporting.test_report import browser
from tests.gpu.support import needs_gpu as on_a_gpu

def test_data(shared): pass

def test_browser(browser): pass

def test_plugin(tmp_path):
    sys.modules["hydra_plugins.hydra_optuna_sweeper"] = None
    test_sweeps.test_optuna_is_given_the_chosen_metric(tmp_path)

@on_a_gpu
def test_gpu(): pass
"""


def run_ci(folder, failing):
    """The real script and Makefile, on an environment of stand-ins."""
    shutil.copytree(ROOT / ".ci", folder / ".ci")
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, folder)
    (tools := folder / ".venv" / "bin").mkdir(parents=True)
    for name in ("ruff", "mypy", "pytest", "chromium"):
        (tools / name).write_text(STAND_IN)
        (tools / name).chmod(0o755)
    (folder / ".venv" / "installed").touch()
    env = {"PATH": f"{tools}:{os.environ['PATH']}", "FAILING": failing}
    return subprocess.run([folder / ".ci" / "run"], env=env, capture_output=True, text=True)


def test_ci_runs_the_linters_beside_the_tests_and_allows_no_skips(tmp_path):
    assert run_ci(tmp_path, "nothing").returncode == 0
    assert sorted((tmp_path / "calls").read_text().splitlines()) == sorted(TOOLS.values())


@pytest.mark.parametrize("tool", TOOLS)
def test_ci_fails_if_any_tool_does_and_shows_why(tool, tmp_path):
    done = run_ci(tmp_path, tool)
    assert done.returncode == 1
    assert f"{tool} found a fault" in done.stdout


@pytest.mark.parametrize(("options", "code", "verdicts"), [("", 0, {"skipped"}), (NO_SKIPS, 1, {"error", "failure"})])
def test_what_a_machine_lacks_is_a_skip_for_a_user_and_a_failure_in_ci(options, code, verdicts, tmp_path):
    (tmp_path / "test_needy.py").write_text(NEEDY)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent_library')")
    env = environment(PATH=str(tmp_path), PREFTUNE_TEST_DATA="", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="")
    line = [sys.executable, "-m", "pytest", *options.split(), "--continue-on-collection-errors", "--junitxml=out.xml"]
    with FORKS.start([*line, f"--basetemp={tmp_path / 'temp'}"], tmp_path, env) as fork:
        done = fork.wait(120)
    assert done.returncode == code, done.stdout
    found = {case.get("name"): case[0] for case in ElementTree.parse(tmp_path / "out.xml").iter("testcase")}
    assert found.pop("test_gpu").tag == "skipped"
    assert {outcome.tag for outcome in found.values()} == verdicts
    reasons = {"data": "PREFTUNE_TEST_DATA", "browser": "Chromium", "plugin": "optuna", "module": "absent_library"}
    for name, reason in reasons.items():
        assert reason in found[f"test_{name}"].text


def test_the_oldest_versions_are_the_bounds_of_the_dependencies_and_the_extras():
    project = {"dependencies": ["a>=1.2,<2"], "optional-dependencies": {"more": ["b[c]<4,>=3"], "dev": ["tool"]}}
    assert list(pins(project, ["# A comment.", "a==1.9", "tool==7"])) == ["a==1.2", "b==3", "tool==7"]
    with pytest.raises(ValueError, match="d<2 needs one lower bound"):
        list(pins(project | {"dependencies": ["d<2"]}, []))
