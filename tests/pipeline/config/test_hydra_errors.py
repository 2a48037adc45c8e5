"""What Hydra refuses is said in plain words."""

import pytest

from data.errors import UserError
from pipeline.composing import config_or_stages
from pipeline.config.arguments import for_hydra
from pipeline.config.command import Command
from tests.support import launch

MISTAKES = {
    "mode=dop": r"no preset mode=dop\. Did you mean dpo\?",
    "data=[hh,rows.csv]": r"no preset data=rows\.csv.*data\.path=FILE",
    "mode=[dpo,kto]": "takes one preset",
    "data=[1]": "names of presets",
    "+mode=kto": r"Leave the \+ out",
    "train.batch_size=abc": r"^train\.batch_size: .*'abc'",
    "train.lr=[1": "cannot be parsed",
    "train.lr=1,2": "add -m",
    "data.sources.mine.path=a": r"with a plus: \+data\.sources\.mine\.path=a",
    "stages=[[sft]]": "list of names",
    "task=${nothing}": "^task: .*nothing",
    "rows.csv": r"data\.path=FILE",
    "-x": "no flag -x",
}


@pytest.mark.parametrize("argument", MISTAKES)
def test_a_mistake_gets_one_line_with_its_remedy(argument):
    with pytest.raises(UserError, match=MISTAKES[argument]) as raised:
        command = Command.of(for_hydra([argument]))
        config_or_stages(command.compose(), command)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    "arguments", ["mode=nope", pytest.param("seed=1,2 -m train.batch_size=1,nope", marks=pytest.mark.slow)]
)
def test_the_command_says_no_more_than_that(arguments, tmp_path):
    done = launch(tmp_path, *arguments.split(), check=False)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith("Error: ") and "nope" in line
