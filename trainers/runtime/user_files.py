"""Loading a user's Python file once for a run, with the imports that `python file.py` would give it."""

import importlib.util
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import ModuleType

import xxhash

from trainers.runtime.digests import is_the_users, module_digest

_loaded: dict[Path, tuple[ModuleType, str]] = {}  # each with its digest
_undo = ExitStack()


def load_file(path: Path) -> ModuleType:
    """The file as a module. It is run again only if it has been edited, or after `forget_files`."""
    path = path.resolve()
    if path in _loaded and module_digest(_loaded[path][0]) == _loaded[path][1]:
        return _loaded[path][0]
    # Python's cached bytecode would miss an edit that keeps the file's size within one second.
    code, folder = compile(path.read_bytes(), path, "exec"), path.parent
    if str(folder) not in sys.path:  # last, so that a file there hides no library from preftune
        sys.path.append(str(folder))
        _undo.callback(_leave_path, folder)
    importlib.invalidate_caches()
    earlier = _modules_in(folder)
    _undo.callback(_restore_modules, folder, earlier)
    spec = importlib.util.spec_from_file_location(_name_for(path), path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with _searched_first(folder):
        exec(code, vars(module))
    new = [found for name, found in _modules_in(folder).items() if name not in earlier]
    for found in (*new, module):  # another term may name a file that this one has imported
        _loaded[Path(str(found.__file__)).resolve()] = found, module_digest(found)
    return module


def forget_files() -> None:
    """Unload the files and the modules beside them, so that the next run starts without their state."""
    _loaded.clear()
    _undo.close()


def _name_for(path: Path) -> str:
    """The name under which `import` finds the file, as a process pool's workers must, unless another module has it."""
    with suppress(ValueError):  # a module of that name has no spec
        spec = importlib.util.find_spec(path.stem) if "." not in path.stem else None
        if spec and spec.origin and Path(spec.origin).resolve() == path:
            return path.stem
    return f"_user_{xxhash.xxh32_hexdigest(bytes(path))}"


@contextmanager
def _searched_first(folder: Path) -> Iterator[None]:
    """Let the folder's modules come before others of their names, even imported ones such as preftune's `data`."""
    beside = _names_in(folder)
    taken = {name for name in beside & sys.modules.keys() if not _file(sys.modules[name]).is_relative_to(folder)}
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in taken}
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        _leave_path(folder)
        for name in [name for name in sys.modules if name.partition(".")[0] in taken]:
            del sys.modules[name]
        sys.modules.update(hidden)


def _names_in(folder: Path) -> set[str]:
    return {found.name for found in pkgutil.iter_modules([str(folder)])} - sys.stdlib_module_names - {"__main__"}


def _modules_in(folder: Path) -> dict[str, ModuleType]:
    """The user's modules that have been imported from this folder."""
    beside = _names_in(folder)
    named = {name: module for name, module in list(sys.modules.items()) if name.partition(".")[0] in beside}
    sources = {name: module for name, module in named.items() if _file(module).match("*.py")}
    return {
        name: module
        for name, module in sources.items()
        if _file(module).is_relative_to(folder) and is_the_users(module)
    }


def _file(module: ModuleType) -> Path:
    file = getattr(module, "__dict__", {}).get("__file__")
    return Path(file).resolve() if file else Path()


def _restore_modules(folder: Path, earlier: dict[str, ModuleType]) -> None:
    for name in _modules_in(folder):
        del sys.modules[name]
    sys.modules.update(earlier)


def _leave_path(folder: Path) -> None:
    with suppress(ValueError):  # the file, or a Python caller, has set sys.path since
        sys.path.remove(str(folder))
