"""The commands that the docs show. rules.py says how they are run, and how to make a new one pass."""

import ast
import itertools
import re
import subprocess
from pathlib import Path

import pytest
from accelerate.commands.launch import launch_command_parser
from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser

from data.errors import UserError
from pipeline.config.arguments import for_hydra
from pipeline.config.command import Command
from pipeline.config.conversion import finalize, resolved
from pipeline.config.stage_configs import stages_of
from tests.docs.pages import PAGES, blocks
from tests.docs.rules import OF_A_CHECKOUT, PYTHON_NOT_RUN, REPLACED
from tests.docs.servers import serving
from tests.docs.shell import follow, script
from tests.docs.stand_ins import furnish, save_models
from tests.harness.configs import compose_quickly
from tests.support import PIP, ROOT, Result, build_wheel, environment, launch

SHRUNK = Path(__file__).with_name("shrunk.py")


def arguments_of(call):
    """What a call gives preftune, and on how many ranks the test runs it. None for another program."""
    match call.words:
        case ["preftune", *rest] | ["python", "train.py", *rest] | ["sbatch", _, *rest]:
            return rest, 1
        case ["python", "-m", "benchmarks.profile", *rest]:
            return rest, 1
        case ["accelerate", "launch", *rest]:
            options = launch_command_parser().parse_args(rest)
            assert Path(options.training_script).name == "preftune", f"{call}: a wheel has no such script."
            return options.training_script_args, 2
    return None, 1


def jobs(overrides):
    """The overrides of each job of a sweep. An interval stands for its two ends."""
    choices = []
    for item in OverridesParser.create().parse_overrides(overrides):
        if item.is_interval_sweep():
            choices.append([f"{item.get_key_element()}={end}" for end in (item.value().start, item.value().end)])
        elif item.is_sweep_override():
            choices.append([f"{item.get_key_element()}={value}" for value in item.sweep_string_iterator()])
        else:
            choices.append([item.input_line])
    return itertools.product(*choices)


def check(call):
    arguments, _ = arguments_of(call)
    if arguments is None:
        assert not call.is_run or call.words[0] == "python", f"{call}: tests/docs/rules.py does not know this program."
        return ""
    try:
        options = get_args_parser().parse_args(for_hydra(arguments))
        found = list(jobs(options.overrides))
        assert options.multirun or len(found) == 1, f"{call}: a sweep needs -m."
        for overrides in found:
            raw = compose_quickly(overrides)
            if raw.stages is not None:
                stages_of(raw, Command.of(overrides))
            elif raw.continue_from:  # its other settings are in a run that only the slow test makes
                resolved(raw)
            else:
                finalize(resolved(raw))
    except UserError as error:
        pytest.fail(f"{call}\n{error}", pytrace=False)
    return ""


def python_blocks(page):
    return [block for block in blocks(PAGES[page]) if block.language == "python"]


def run_page(page, folder, models, packages, program, servers=None):
    """Follow a page to its end. Returns what each of its commands printed."""
    furnish(folder, models)
    printed = []

    def run(place, *words, ranks=1, said="", **variables):
        (folder / ".input").write_text(said or "Why do stars twinkle?\n")
        usual = {"PREFTUNE_DATA_ROOT": str(folder / "hub"), "DOCS_INPUT": str(folder / ".input")}
        usual["MLFLOW_DISABLE_TELEMETRY"] = "true"
        own = {name: value for name, value in variables.items() if name not in environment()}
        if servers:
            words = [servers.replaced.get(word, word) for word in words]
            own |= servers.uploading | {"fresh": True} if any("hub.id=" in str(word) for word in words) else {}
        assert not re.search("https?://127.0.0.1:8000|~/", " ".join(map(str, words))), f"{place}: add it to servers.py."
        done = launch(folder, str(packages), *map(str, words), ranks=ranks, script=SHRUNK, check=False, **usual | own)
        assert done.returncode == 0, f"{place}\n{done.stdout[-2000:]}{done.stderr[-4000:]}"
        printed.append(done.stdout)
        return done.stdout

    def answer(call):
        if not call.is_run:
            return ""
        arguments, ranks = arguments_of(call)
        if arguments is not None:
            return run(call, program, *arguments, ranks=ranks, said=call.input, **call.environment)
        if call.words[1] == "-c":
            (folder / "line.py").write_text(call.words[2])
            return run(call, "line.py", *call.words[3:], **call.environment)
        return run(call, *call.words[1:], **call.environment)

    text = script(PAGES[page])
    for shown, used in REPLACED.items():
        text = text.replace(shown, used)
    follow(text, folder, answer)
    texts = [block.text for block in python_blocks(page) if not block.file]
    if texts := [text for text in texts if not any(re.search(rule, text, re.MULTILINE) for rule in PYTHON_NOT_RUN)]:
        (folder / "page.py").write_text("\n".join(texts))
        run(f"The Python blocks of {page}", "page.py")
    return printed


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder into which the wheel is installed."""
    wheel = build_wheel(folder := tmp_path_factory.mktemp("wheel"))
    subprocess.run([*PIP, "install", "--no-deps", "--no-index", "--target", folder / "packages", wheel], check=True)
    return folder / "packages"


@pytest.mark.parametrize("page", PAGES)
def test_every_command_passes_the_config_checks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = script(PAGES[page])
    assert page in OF_A_CHECKOUT or " train.py" not in text, "Write preftune, as a wheel has no train.py to run."
    follow(text, tmp_path, check)
    for block in python_blocks(page):
        for node in ast.walk(ast.parse(block.text)):
            if isinstance(node, ast.Call) and re.fullmatch(
                r"preftune\.(train|inspect|evaluate)", ast.unparse(node.func)
            ):
                for_hydra([item.value for item in node.args if isinstance(item, ast.Constant)])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("preftune train.rate=1", "no setting train.rate"),
        ("X='mode=sft mode.beta=1'; sbatch slurm.sbatch $X", "no effect"),
        ('accelerate launch --machine_rank 1 "$(which preftune)" -m train.epochs=1,0', "above 0"),
        ("accelerate launch --multi_gpu train.py", "a wheel has no such script"),
        ("preftune 'stages=[sft,dpo]' +stage.sft.mode.beta=1", "no effect"),
        ("preftune seed=1,2", "needs -m"),
        ("perftune", "does not know this program"),
        ("preftune 'seed=1", "unexpected EOF"),
    ],
)
def test_a_wrong_command_is_found(line, said, tmp_path):
    with pytest.raises((AssertionError, pytest.fail.Exception), match=said):
        follow(f"PLACE=here\n{line}", tmp_path, check)


def test_the_tutorial_goes_from_its_spreadsheet_to_a_chat(tmp_path, models):
    inspected, _, chatted = run_page("tutorial.md", tmp_path, models, ROOT, ROOT / "train.py")
    summary = Result(tmp_path / "outputs" / "short").summary
    assert "In short:" in inspected
    assert summary["status"] == "finished" and not summary["data"]["train"]["dropped"]
    assert summary["eval"]["loss"] < summary["eval_before"]["loss"]
    assert (tmp_path / "outputs" / "short" / "report.html").exists()
    assert "policy: " in chatted and "reference: " in chatted


@pytest.mark.slow
@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize("page", PAGES)
def test_every_page_can_be_followed_with_the_installed_wheel(page, tmp_path, models, installed, monkeypatch):
    with serving(models / "HuggingFaceTB" / "SmolLM2-135M-Instruct", tmp_path / "hf", monkeypatch) as servers:
        run_page(page, tmp_path, models, installed, installed / "bin" / "preftune", servers)
