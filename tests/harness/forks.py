"""Python commands as forks of a server that has imported the libraries, which spares each about ten seconds."""

import multiprocessing
import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

from tests.harness import warm

_READ_AT_IMPORT = ("CUDA_", "HF_", "OMP_", "PYTHONPATH", "TRANSFORMERS_")
# The project sets this before it imports the library.
_PRESET = {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
# Importing lm-eval sets these. Forks are offline.
_FOR_DOWNLOADS = ("HF_XET_HIGH_PERFORMANCE", "HF_HUB_ENABLE_HF_TRANSFER")


def _import_settings(env):
    names = (name for name in _PRESET | env if name.startswith(_READ_AT_IMPORT) and name not in _FOR_DOWNLOADS)
    return {name: (_PRESET | env)[name] for name in names}


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="forks-")


class Server:
    """Starts with its first fork. multiprocessing has one server for a process, so make only one of these."""

    def __init__(self, env):
        self.env = _PRESET | env

    def suits(self, env):
        """Whether the libraries would be the same if they were imported under `env`."""
        return _import_settings(env) == _import_settings(self.env)

    def start(self, command, cwd, env):
        if not self.suits(env):
            raise ValueError(f"A fork cannot have other values of {_READ_AT_IMPORT} than its server.")
        forkserver.set_forkserver_preload([warm.__name__])
        own = {"PREFTUNE_TEST_FORK_SERVER": "1", "XDG_CACHE_HOME": _scratch().name}
        with patch.dict(os.environ, self.env | own, clear=True):
            forkserver.ensure_running()
        return Fork(command, cwd, env)


class Fork:
    """A running `python SCRIPT ...` or `python -m MODULE ...`. Leaving its block ends all that is left of it."""

    def __init__(self, command, cwd, env):
        self.command = [str(part) for part in command]
        folder = Path(tempfile.mkdtemp(dir=_scratch().name))
        self.outputs = [folder / "stdout", folder / "stderr"]
        for path in self.outputs:
            path.touch()
        self.process = multiprocessing.get_context("forkserver").Process(
            target=warm.become, args=(self.command[1:], cwd, env, self.outputs)
        )
        self.process.start()

    def wait(self, timeout):
        self.process.join(timeout)
        output, errors = (path.read_text(errors="replace") for path in self.outputs)
        if self.process.exitcode is None:
            raise TimeoutError(f"{self.command} still runs after {timeout} s:\n{output[-3000:]}{errors[-6000:]}")
        return subprocess.CompletedProcess(self.command, self.process.exitcode, output, errors)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()  # it may not have its own group yet
        self.process.join()
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
