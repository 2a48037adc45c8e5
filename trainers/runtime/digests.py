"""Digests of user code, which let a resumed run detect that a function was edited."""

import inspect
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import xxhash
from dill.detect import freevars, nestedglobals

# Starts the digest of a function in memory, and names the version of its algorithm. Runs store it with the digest.
FUNCTION_PREFIX = "v2:"
OUR_PACKAGES = ("conf", "data", "pipeline", "trainers")
_PLAIN = (str, bytes, int, float, complex, type(None), PurePath, range)
_MAX_VALUES = 1_000_000  # the most values that one function's digest visits


def module_digest(module: ModuleType) -> str:
    """Hash a module's source file, and those of the user modules that it imports, directly or indirectly."""
    modules = [module] if _source_file(module) else []
    for found in modules:
        for value in list(vars(found).values()):
            home = inspect.getmodule(value)
            if home and home not in modules and is_user_module(home):
                modules.append(home)
    digests = sorted(xxhash.xxh3_128_digest(Path(_source_file(found)).read_bytes()) for found in modules)
    return xxhash.xxh3_128_hexdigest(b"".join(digests))


def _source_file(module: ModuleType) -> str:
    """A module's source file, or an empty string for a module without one and for preftune's own modules."""
    file = vars(module).get("__file__") or ""
    return file if module.__name__.partition(".")[0] not in OUR_PACKAGES and Path(file).is_file() else ""


def is_user_module(module: ModuleType) -> bool:
    return bool(_source_file(module)) and _is_user_file(_source_file(module))


def _is_user_file(file: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    ours = [Path(__file__).parents[2] / name for name in OUR_PACKAGES]
    return not is_installed and not any(map(Path(file).is_relative_to, [Path(sysconfig.get_path("stdlib")), *ours]))


def function_digest(function: Callable[..., Any]) -> str:
    """Hash a function in memory: its code, and the plain values and user code that it refers to.

    Its location is ignored, so running a notebook cell again does not change the digest. For a library's object,
    such as a model or a client, only the type is hashed.
    """
    digest, found = xxhash.xxh3_128(), [function]
    seen: set[int] = set()  # `found` keeps every value alive, so no id is reused
    for value in found:
        if isinstance(value, _PLAIN):
            digest.update(f"{hex(value) if isinstance(value, int) else ascii(value)},".encode())
        elif id(value) not in seen and len(found) < _MAX_VALUES:
            parts = list(_dependencies(value))
            if not isinstance(value, tuple | frozenset):  # the compiler may or may not share equal constants
                seen.add(id(value))
            digest.update(f"{type(value).__name__}:{len(parts)},".encode())
            found += parts
    return FUNCTION_PREFIX + digest.hexdigest()


def _dependencies(value: Any) -> Iterator[Any]:
    """The values that a value's behaviour depends on."""
    if isinstance(value, dict):
        yield from (part for item in list(value.items()) for part in item)
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(ascii(item) for item in list(value) if isinstance(item, (*_PLAIN, tuple)))
    elif isinstance(value, re.Pattern):
        yield from (value.pattern, value.flags)
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords, vars(value))
    elif isinstance(value, MethodType | staticmethod | classmethod):
        yield from (value.__func__, getattr(value, "__self__", None))
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
    elif isinstance(value, FunctionType):
        yield from (value.__name__, value.__defaults__, value.__kwdefaults__, vars(value), *freevars(value).values())
        if _is_user_file(value.__code__.co_filename):
            used = list(map(value.__globals__.get, sorted(nestedglobals(value.__code__))))
            yield from (value.__code__, *used)
            # A module's values may have been set since its file ran.
            for module in (each for each in used if isinstance(each, ModuleType) and is_user_module(each)):
                yield from map(vars(module).get, _names_in(value.__code__))
    elif isinstance(value, ModuleType):
        yield module_digest(value) if is_user_module(value) else value.__name__
    elif isinstance(value, type):
        yield value.__name__
        if _is_user_class(value):
            yield value.__bases__
            yield {name: item for name, item in vars(value).items() if callable(item) or not name.startswith("__")}
    elif type(value).__module__ == "numpy" and hasattr(value, "tobytes") and not value.dtype.hasobject:
        yield xxhash.xxh3_128_digest(value.tobytes())
    else:
        own = getattr(value, "__dict__", {})
        yield from (type(value), own if _is_user_class(type(value)) else own.get("__wrapped__"))


def _names_in(code: CodeType) -> list[str]:
    nested = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return [*code.co_names, *nested]


def _is_user_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or module is None or is_user_module(module)
