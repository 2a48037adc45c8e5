"""Hydra's errors as messages that name the mistake and its remedy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from hydra._internal import utils
from hydra.errors import ConfigCompositionException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from data.errors import UserError, first_line
from pipeline.config.conversion import explain
from pipeline.config.keys import nearest, presets

SWEEP_HINT = "For a sweep, add -m."
_ALTERNATIVES = {
    "model": "For any other model, set model.path=HUB_ID_OR_FOLDER.",
    "data": "For your own data, set data.path=FILE.",
    "reward": "For a function of your own, set reward=function reward.function=file.py:name.",
    "experiment": "For a recipe of your own, give its file, as in mine.yaml.",
    "hydra/sweeper": "optuna needs the extra of that name.",
    "hydra/launcher": "submitit needs the extra of that name.",
}
# From a pattern of Hydra's message to our message, which is formatted with the pattern's groups.
_REWORDED = {
    r"Ambiguous value for argument '(.*)'\n": "{0} holds several values. Write a list as 'key=[a,b]'. {sweep}",
    r"Sweep parameters '(.*)' requires": "{0} holds several values. {sweep}",
    r"Could not delete (?:from config\. (?:The value of )?)?'(.*?)'": "{0} cannot be removed. Give it a value instead.",
    r"Could not append to config\. An item is already at '(.*?)'": "{0} has a value already. Leave the + out.",
    r"Multiple values for (\S+)\. ": "{0} has a preset already. Leave the + out.",
    r"Could not override '([^']*)'\..*\nTo append to your config use (.*)": (
        "{0} does not exist yet. Check its name, or add it with a plus: {1}"
    ),
    r"Could not override '([^']*)'\. No match": "There is no group of presets named {0}. Check its name.",
    r"BasicSweeper does not support": "An interval needs a sweeper that searches. Add hydra/sweeper=optuna.",
    r"Config group override must be a string or a list": "A preset is chosen by its name, as in mode=dpo.",
}


def as_user_error(error: Exception, sweep: str = SWEEP_HINT) -> UserError:
    """Reword what Hydra raised while it read a command. `sweep` is the advice on how to run several values."""
    text = str(error).strip()
    if isinstance(error, UserError):
        return error
    if isinstance(error, MissingConfigException):
        return _missing_preset(error)
    if isinstance(error, OverrideParseException):
        return UserError(
            f"{error.override} cannot be parsed. Check its brackets and its functions, and put text with symbols in "
            "quotes, as in \"key='a b'\"."
        )
    for pattern, message in _REWORDED.items():
        if found := re.search(pattern, text):
            return UserError(message.format(*found.groups(), sweep=sweep))
    for cause in (error, error.__cause__, error.__context__):
        if isinstance(cause, OmegaConfBaseException):
            return _invalid_value(cause, text.partition("Error merging override ")[2])
    if isinstance(error, ConfigCompositionException):
        return UserError(f"{' '.join(text.split()).rstrip('.')}. Check the overrides; --help shows their forms.")
    return UserError(f"Hydra cannot run this command: {text or type(error).__name__}")


@contextmanager
def hydra_errors_as_user_errors() -> Iterator[None]:
    """Make Hydra's command line raise its errors as UserErrors. By default it prints them and exits."""
    reporting = utils.run_and_report
    utils.run_and_report = lambda func: func()
    try:
        yield
    except Exception as error:  # a job reports its own errors, so this one is from Hydra
        raise as_user_error(error) from error
    finally:
        utils.run_and_report = reporting


def _missing_preset(error: MissingConfigException) -> UserError:
    path = str(error.missing_cfg_file or first_line(error))
    listed = re.search(r"Available options in '(.*)':", str(error))  # Hydra lists no options for a name in a list
    group = listed[1] if listed else path.partition("/")[0]
    name, options = path.removeprefix(f"{group}/"), error.options or presets(group)
    if not options:
        return UserError(f"The config {path} is not found. Check its name and its folder.")
    return UserError(
        f"There is no preset {group}={name}. {nearest(name, options)}"
        f"Choose one of: {', '.join(options)}. {_ALTERNATIVES.get(group, '')}".strip()
    )


def _invalid_value(error: OmegaConfBaseException, override: str) -> UserError:
    """The error for a value that the schema refuses. OmegaConf may not know the key, or may know only its last part."""
    key = override.partition("=")[0].lstrip("+~") or str(error.full_key or "")
    if not key or key.startswith("hydra"):
        return UserError(f"{override or key or 'The config'} is not valid: {first_line(error)}. Correct it.")
    error.full_key = key
    return explain(error)
