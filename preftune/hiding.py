"""preftune's packages have common names, so a user's module of the same name can hide one. This module detects that."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_PACKAGES = ("conf", "data", "pipeline", "trainers")


def import_own_packages() -> None:
    """Import the packages, so that no later change of folder can hide them. No code of the user's is run."""
    if problems := [problem for name in _PACKAGES if (problem := _problem(name))]:
        message = "\n".join(problems)
        raise SystemExit(f"Error: {message}") if _is_the_command() else ImportError(message, name="preftune")
    for name in _PACKAGES:
        import_module(name)


def _problem(name: str) -> str | None:
    """What hides a package of ours, with the remedy."""
    ours = ROOT / name / "__init__.py"
    if name in sys.modules:
        module = sys.modules[name]
        file, folders = getattr(module, "__file__", None), getattr(module, "__path__", [])
    elif spec := find_spec(name):
        file, folders = spec.origin, spec.submodule_search_locations or []
    else:
        return f"preftune's package `{name}` is missing from {ROOT}. Install preftune again."
    if file and Path(file).resolve() == ours.resolve():
        return None
    place = next(iter(folders), file) or f"A module named {name}"
    hides = f"{place} hides preftune's own package `{name}`"
    if "site-packages" in Path(place).parts:
        return f"{hides}. Install preftune in an environment without it."
    if name in sys.modules:
        return f"{hides}, as it is imported already. Rename it, as to my_{name}, and restart Python or the kernel."
    return f"{hides}. Rename it, as to my_{name}, or work from another folder."


def _is_the_command() -> bool:
    """Whether this process is the command, whose mistakes get no traceback."""
    script = sys.argv[0] if sys.argv else ""
    return Path(script).name in ("preftune", "preftune.exe") or (script == "-m" and "preftune" in sys.orig_argv)
