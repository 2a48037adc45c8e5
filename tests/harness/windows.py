"""Runs a script under some of Windows' rules, on Linux: python windows.py SCRIPT ARGUMENTS

The names that Windows lacks are missing for the project's code. Libraries keep them, as they know that this is Linux.
An open or mapped file cannot be deleted, replaced or moved, some characters are refused in file names, and text files
default to Windows-1252 with CRLF. Paths keep their forward slashes.
"""

import builtins
import errno
import io
import os
import re
import runpy
import signal
import sys
from contextlib import suppress
from pathlib import Path

_PROJECT = tuple(str(Path(__file__).parents[2] / name) for name in ("conf", "data", "pipeline", "preftune", "train"))
_POSIX_ONLY = {
    signal: r"SIG(?!(ABRT|FPE|ILL|INT|SEGV|TERM|_DFL|_IGN)$)\w+|ITIMER_\w+|[gs]etitimer|alarm|pause|pthread_\w+",
    os: r"fork\w*|register_at_fork|killpg|[gs]et(e?[ug]id|sid|pgid|pgrp|priority)|nice|sched_\w+|uname|sysconf|statvfs"
    r"|f?chown|fchmod|fdatasync|sync|lockf|mkfifo|pread|pwrite|posix_\w+|wait[34]"
    r"|WNOHANG|O_(DIRECTORY|NOFOLLOW|NONBLOCK)",
}
_REFUSED_NAME = re.compile(r'.*[<>:"|?*\\\x00-\x1f].*|(con|prn|aux|nul|com\d|lpt\d)(\..*)?', re.IGNORECASE)
_open = io.open


def _hide(module, pattern):
    hidden = {name: vars(module).pop(name) for name in list(vars(module)) if re.fullmatch(pattern, name)}

    def find(name):
        if name not in hidden or sys._getframe(1).f_code.co_filename.startswith(_PROJECT):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return hidden[name]

    module.__getattr__ = find


def _in_use():
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if descriptor.is_file():
                yield str(descriptor.readlink())
    yield from (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text("utf-8").splitlines())


def _require_unused(path, folder=-1):
    whole = os.path.realpath(Path(f"/proc/self/fd/{folder}" if folder >= 0 else "", os.fsdecode(path)))
    if any(f"{file}/".startswith(f"{whole}/") for file in _in_use()):
        raise PermissionError(errno.EACCES, "The file is being used by a process", whole)


def _require_valid(path):
    if not isinstance(path, int) and any(map(_REFUSED_NAME.fullmatch, os.fsdecode(path).split("/"))):
        raise OSError(errno.EINVAL, "The file name is incorrect", path)


def _audit(event, arguments):
    if event == "os.remove":
        _require_unused(*arguments)
    elif event == "os.rename":
        _require_valid(arguments[1])
        _require_unused(arguments[0], arguments[2])
        _require_unused(arguments[1], arguments[3])
    elif event in ("open", "os.mkdir"):
        _require_valid(arguments[0])


def _open_as_windows(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, *others, **options):
    if "b" not in mode:
        encoding = "cp1252" if encoding in (None, "locale") else encoding
        newline = "\r\n" if newline is None and "r" not in mode else newline
    return _open(file, mode, buffering, encoding, errors, newline, *others, **options)


def _rename_without_replacing(source, target, **options):
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, "The file already exists", target)
    os.replace(source, target, **options)  # noqa: PTH105


if __name__ == "__main__":
    signal.SIGBREAK = signal.SIGQUIT
    for module, pattern in _POSIX_ONLY.items():
        _hide(module, f"(?!SIGBREAK)({pattern})")
    sys.addaudithook(_audit)
    io.open = builtins.open = _open_as_windows
    os.rename = _rename_without_replacing
    del sys.argv[0], sys.path[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
