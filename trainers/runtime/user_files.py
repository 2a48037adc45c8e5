"""Loads a user's Python file once per run. Its imports resolve as they would under `python file.py`."""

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
from trainers.runtime.digests import OUR_PACKAGES, is_user_module, module_digest

_POOL = re.compile(rb"ProcessPoolExecutor|\bPool\(")

_loaded: dict[Path, tuple[ModuleType, str]] = {}  # each file's module and digest
_cleanup = ExitStack()


def load_file(path: Path) -> ModuleType:
    """Load the file as a module. It is executed again only after an edit or after `unload_user_files`."""
    path = path.resolve()
    if path in _loaded and module_digest(_loaded[path][0]) == _loaded[path][1]:
        return _loaded[path][0]
    # Python's cached bytecode would miss an edit that keeps the file's size within one second.
    code, folder = compile(path.read_bytes(), path, "exec"), path.parent
    if str(folder) not in sys.path:  # added last, so that a file there cannot shadow a library that preftune imports
        sys.path.append(str(folder))
        _cleanup.callback(_remove_from_path, folder)
    importlib.invalidate_caches()
    earlier = _modules_in(folder)
    _cleanup.callback(_restore_modules, folder, earlier)
    spec = importlib.util.spec_from_file_location(_name_for(path), path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with _shadowing_imports(folder) as shadowed:
        exec(code, vars(module))
        for file in {path, *map(_file, _modules_in(folder).values())} if shadowed else ():
            _reject_late_imports(file, shadowed)
    new = [found for name, found in _modules_in(folder).items() if name not in earlier]
    for found in (*new, module):  # another reward term may name a file that this one imported
        _loaded[Path(str(found.__file__)).resolve()] = found, module_digest(found)
    return module


def unload_user_files() -> None:
    """Unload the files and the modules beside them, so that the next run starts without their state."""
    _loaded.clear()
    _cleanup.close()


def _name_for(path: Path) -> str:
    """The file's importable name, which a process pool's workers need, or a unique name if another module has it."""
    with suppress(ValueError):  # a module of that name has no spec
        spec = importlib.util.find_spec(path.stem) if "." not in path.stem else None
        if spec and spec.origin and Path(spec.origin).resolve() == path:
            return path.stem
    return f"_user_{xxhash.xxh32_hexdigest(bytes(path))}"


@contextmanager
def _shadowing_imports(folder: Path) -> Iterator[set[str]]:
    """Let the folder's modules shadow others of the same name, even imported ones such as preftune's `data`.

    Yields the shadowed names.
    """
    names = _names_in(folder)
    shadowed = {name for name in names & sys.modules.keys() if not _file(sys.modules[name]).is_relative_to(folder)}
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in shadowed}
    sys.path.insert(0, str(folder))
    for name in shadowed & _namespace_packages(folder):  # an import would prefer preftune's package in any path order
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(folder / name)]
    try:
        yield shadowed
    finally:
        _remove_from_path(folder)
        for name in [name for name in sys.modules if name.partition(".")[0] in shadowed]:
            del sys.modules[name]
        sys.modules.update(hidden)


def _reject_late_imports(file: Path, shadowed: set[str]) -> None:
    """Reject a file that imports a shadowed name after loading, when the name means the other module again."""
    tree = ast.parse(source := file.read_bytes())
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    late: list[tuple[ast.AST, str]] = [(function, "inside a function") for function in functions]
    for scope, how in [*late, (tree, "and uses a process pool")] if _POOL.search(source) else late:
        if names := sorted(_imported_in(scope) & shadowed):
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
    return (modules | _namespace_packages(folder)) - sys.stdlib_module_names - {"__main__"}


def _namespace_packages(folder: Path) -> set[str]:
    """The namespace packages (folders without an __init__.py) that have the name of one of preftune's packages."""
    return {
        name
        for name in OUR_PACKAGES
        if not any((folder / file).exists() for file in (f"{name}.py", f"{name}/__init__.py"))
        and any(any(folder.glob(f"{name}/{pattern}")) for pattern in ("*.py", "*/*.py"))
    }


def _modules_in(folder: Path) -> dict[str, ModuleType]:
    """The user's modules that have been imported from this folder."""
    names = _names_in(folder)
    files = {name: _file(module) for name, module in list(sys.modules.items()) if name.partition(".")[0] in names}
    local = [name for name, file in files.items() if file.match("*.py") and file.is_relative_to(folder)]
    return {name: sys.modules[name] for name in local if is_user_module(sys.modules[name])}


def _file(module: ModuleType) -> Path:
    file = getattr(module, "__dict__", {}).get("__file__")
    return Path(file).resolve() if file else Path()


def _restore_modules(folder: Path, earlier: dict[str, ModuleType]) -> None:
    for name in _modules_in(folder):
        del sys.modules[name]
    sys.modules.update(earlier)


def _remove_from_path(folder: Path) -> None:
    with suppress(ValueError):  # the file, or a Python caller, has set sys.path since
        sys.path.remove(str(folder))
