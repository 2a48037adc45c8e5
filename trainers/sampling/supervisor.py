"""Runs a command, and ends it and its children when asked to, or when the process that started this one has died.

It runs as a script that leads a process group, and imports nothing from preftune. Its arguments are its parent's pid,
a folder to remove when it ends the command (or an empty string), and the command.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

GRACE_SECONDS = 10  # from SIGTERM to SIGKILL


def supervise(parent: int, scratch: str, command: list[str]) -> None:
    received, is_stopped = list[int](), False
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, frame: received.append(number))
    try:
        child = subprocess.Popen(command)
        while child.poll() is None and not received and os.getppid() == parent:
            time.sleep(0.05)
        is_stopped = bool(received)
        os.killpg(0, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            print(f"The command ended with the code {child.wait(GRACE_SECONDS)}.", flush=True)
    except OSError as error:
        print(f"The command could not be run: {error}", flush=True)
    finally:
        if scratch and (is_stopped or os.getppid() != parent):  # else the parent may be writing there, and removes it
            shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)  # this process too


if __name__ == "__main__":
    supervise(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
