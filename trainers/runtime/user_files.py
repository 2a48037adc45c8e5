"""Loading a user's Python file once for a run, with the imports that `python file.py` would give it."""

import ast
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import ModuleType

import xxhash

from data.errors import UserError
from trainers.runtime.digests import OUR_PACKAGES, is_the_users, module_digest

_POOL = re.compile(rb"ProcessPoolExecutor|\bPool\(")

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
    with _searched_first(folder) as taken:
        exec(code, vars(module))
        for file in {path, *map(_file, _modules_in(folder).values())} if taken else ():
            _refuse_late_use(file, taken)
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
def _searched_first(folder: Path) -> Iterator[set[str]]:
    """Let the folder's modules come before others of their names, even imported ones such as preftune's `data`.

    It gives the names that are so taken over.
    """
    beside = _names_in(folder)
    taken = {name for name in beside & sys.modules.keys() if not _file(sys.modules[name]).is_relative_to(folder)}
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in taken}
    sys.path.insert(0, str(folder))
    for name in taken & _bare_folders(folder):  # an import would prefer preftune's package, wherever it is on the path
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(folder / name)]
    try:
        yield taken
    finally:
        _leave_path(folder)
        for name in [name for name in sys.modules if name.partition(".")[0] in taken]:
            del sys.modules[name]
        sys.modules.update(hidden)


def _refuse_late_use(file: Path, taken: set[str]) -> None:
    """Refuse a file that would look for one of these modules after loading, when its name is the other's again."""
    tree = ast.parse(source := file.read_bytes())
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    late: list[tuple[ast.AST, str]] = [(function, "inside a function") for function in functions]
    for scope, how in [*late, (tree, "and uses a process pool")] if _POOL.search(source) else late:
        if names := sorted(_imported_in(scope) & taken):
            raise UserError(
                f"{file.name} imports `{names[0]}` {how}, where that name means a module of preftune or another "
                f"that is loaded already. Rename your `{names[0]}`, as to `my_{names[0]}`."
            )


def _imported_in(scope: ast.AST) -> set[str]:
    nodes = list(ast.walk(scope))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


def _names_in(folder: Path) -> set[str]:
    modules = {found.name for found in pkgutil.iter_modules([str(folder)])}
    return (modules | _bare_folders(folder)) - sys.stdlib_module_names - {"__main__"}


def _bare_folders(folder: Path) -> set[str]:
    """The folders of Python files without an __init__.py that are named as one of preftune's packages."""
    return {
        name
        for name in OUR_PACKAGES
        if not any((folder / file).exists() for file in (f"{name}.py", f"{name}/__init__.py"))
        and any(any(folder.glob(f"{name}/{pattern}")) for pattern in ("*.py", "*/*.py"))
    }


def _modules_in(folder: Path) -> dict[str, ModuleType]:
    """The user's modules that have been imported from this folder."""
    beside = _names_in(folder)
    files = {name: _file(module) for name, module in list(sys.modules.items()) if name.partition(".")[0] in beside}
    names = [name for name, file in files.items() if file.match("*.py") and file.is_relative_to(folder)]
    return {name: sys.modules[name] for name in names if is_the_users(sys.modules[name])}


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
