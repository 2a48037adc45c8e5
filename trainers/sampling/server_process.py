"""A vLLM server that the run starts itself, and that does not outlive it."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from trainers.sampling import supervisor

# With a launcher's variables, the server's torch.distributed would try to join the training ranks.
# With the allocator's expandable_segments, an older vLLM refuses to start in sleep mode.
_TRAINER_VARIABLE = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+|PYTORCH_(CUDA_)?ALLOC_CONF"
)
_ERROR = re.compile(r"\w+(Error|Exception): .*")
_LAST_LINES, _EARLIER_ERRORS, _LINE_LENGTH, _TAIL_BYTES = 15, 3, 400, 2**17


class ServerProcess:
    """Runs a command without a shell, and appends its output to `log`. `scratch` is removed if it is stopped."""

    def __init__(self, words: Sequence[str], variables: Mapping[str, str], log: Path, scratch: Path | None) -> None:
        inherited = {name: value for name, value in os.environ.items() if not _TRAINER_VARIABLE.fullmatch(name)}
        if os.sep in words[0]:  # vLLM builds kernels with its environment's ninja, which it looks for on the PATH
            inherited["PATH"] = os.pathsep.join([*os.get_exec_path(), str(Path(words[0]).absolute().parent)])
        with log.open("ab") as output:
            self.log, self._first_byte = log, output.tell()
            self._supervisor = subprocess.Popen(
                [sys.executable, "-I", "-S", supervisor.__file__, str(os.getpid()), str(scratch or ""), *words],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=inherited | dict(variables),
                start_new_session=True,  # Ctrl-C must not reach the server, which the run needs to finish its step
            )

    @property
    def has_ended(self) -> bool:
        return self._supervisor.poll() is not None

    def stop(self) -> None:
        self._supervisor.terminate()
        self._supervisor.wait()
        with suppress(ProcessLookupError, PermissionError):  # something may have killed the supervisor alone
            os.killpg(self._supervisor.pid, signal.SIGKILL)

    def last_output(self) -> str:
        """The end of the log, after the errors above it. vLLM prints a failure's cause many lines before it exits."""
        lines = []
        with suppress(OSError), self.log.open("rb") as stream:
            stream.seek(max(self._first_byte, self.log.stat().st_size - _TAIL_BYTES))
            lines = [line for line in stream.read().decode(errors="replace").splitlines() if line.strip()]
        earlier = (line for line in lines[:-_LAST_LINES] if "WARNING" not in line)
        errors = dict.fromkeys(found[0] for line in earlier if (found := _ERROR.search(line)))
        shown = [*list(errors)[-_EARLIER_ERRORS:], *["..."] * (len(lines) > _LAST_LINES), *lines[-_LAST_LINES:]]
        return "\n".join(f"  {line[:_LINE_LENGTH]}" for line in shown or ["(nothing)"])
