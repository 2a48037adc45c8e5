"""Resolves a user function from its name in the config: imported, or given by a Python caller."""

import importlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from data.errors import UserError, first_line
from data.storage import user_path
from trainers.runtime.digests import function_digest, module_digest
from trainers.runtime.process_state import preserve_process_state
from trainers.runtime.user_files import load_file, unload_user_files

_GIVEN = re.compile(r"<(reward|loss|callbacks|tools|environment|agent)>:(\w+)")
_given: dict[str, Callable[..., Any]] = {}  # the functions of the Python call that is running
_digests: dict[str, str] = {}
_original_digests: dict[str, str] = {}  # maps a function's digest after a run to its digest before that run


def given_name(keyword: str, word: str) -> str:
    """The config's name for a function that was given as the argument `keyword`."""
    return f"<{keyword}>:{word}"


@contextmanager
def functions_given(functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Make these functions available by name within the block only, since the caller may redefine them later."""
    _given.update(functions)
    _digests.clear()
    try:
        yield
    finally:
        # A function may change its own state, such as a call counter or a cache. That is not an edit.
        _original_digests.update({function_digest(_given[name]): _digests[name] for name in _given if name in _digests})
        _given.clear()


def import_function(name: str, setting: str, *other_kinds: type) -> Callable[..., Any]:
    """The function or class that is named as package.module:function, package.module.function or file.py:function.

    An instance of `other_kinds` will do too.
    """
    if given := _GIVEN.fullmatch(name):
        return _given_function(name, setting, *given.groups())
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not source or name.endswith(".py"):
        raise UserError(f"{setting}={name} names no function. Write package.module:function or file.py:function.")
    # The console script leaves the working folder off sys.path. It is added last, so a data/ there shadows nothing.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        with preserve_process_state():
            module = load_file(user_path(source)) if source.endswith(".py") else importlib.import_module(source)
    except SystemExit:
        raise UserError(
            f"{setting}={name} calls sys.exit() as it is imported. "
            "Put a script's code under `if __name__ == '__main__':`."
        ) from None
    except UserError as error:
        raise UserError(f"{setting}={name}: {error}") from None
    except Exception as error:
        raise UserError(
            f"{setting}={name} cannot be imported: {type(error).__name__}: {first_line(error)}. "
            "Check the name, and that the module runs."
        ) from error
    function: Any = getattr(module, attribute, None)
    if not (callable(function) or isinstance(function, other_kinds)):
        raise UserError(f"{setting}={name}: {source} has no function {attribute}. Check the name.")
    _digests[name] = module_digest(module) if hasattr(module, "__file__") else function_digest(function)
    return function


def _given_function(name: str, setting: str, keyword: str, word: str) -> Callable[..., Any]:
    if name not in _given:
        argument, override = f"{keyword}={word}", f"{setting}=FILE.py:NAME"
        if keyword in ("callbacks", "tools"):  # a list
            argument, override = f"{keyword}=[{word}]", f"'{setting}=[FILE.py:NAME]'"
        raise UserError(
            f"{setting}={name} is a function that was given in Python, and a run does not store functions. "
            f"Give it again, as in preftune.train(..., {argument}), or set {override}."
        )
    if name not in _digests:
        digest = function_digest(_given[name])
        _digests[name] = _original_digests.get(digest, digest)
    return _given[name]


def code_digest(name: str) -> str | None:
    """The digest of a function at its last import, or None if it has not been imported."""
    return _digests.get(name)


@cache
def import_once(name: str, setting: str) -> Callable[..., Any]:
    """The function as this run first imported it, so that editing its file cannot change it between two rounds."""
    return import_function(name, setting)


def forget_user_code() -> None:
    """Make the next run in this process import its loss and its rewards again."""
    import_once.cache_clear()
    unload_user_files()
