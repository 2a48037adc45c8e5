"""Two hosts: network namespaces that reach only each other, over one cable. The machine's own network is untouched.

As a script, `hosts.py PID ARGUMENTS...` does what `python ARGUMENTS...` would, in the namespaces of that process.
"""

import ctypes
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[3]
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for examples


class Unavailable(Exception):
    pass


class Hosts:
    def __init__(self, stack):
        self.pids = []
        for number in range(2):  # a cable needs both its ends in one user namespace
            unshare = [*self._enter(0), "unshare", "--net"] if number else ["unshare", "--map-root-user", "--net"]
            holder = subprocess.Popen([*unshare, "sh", "-c", "echo; cat"], stdin=-1, stdout=-1, stderr=-1)
            if not stack.enter_context(holder).stdout.readline():
                raise Unavailable(holder.stderr.read().decode())
            self.pids.append(holder.pid)
        self.ip(0, f"link add cable type veth peer name cable netns {self.pids[1]}")
        for number, address in enumerate(ADDRESSES):
            for step in (f"address add {address}/24 dev cable", "link set lo up", "link set cable up"):
                self.ip(number, step)

    def _enter(self, number):
        return ["nsenter", f"--target={self.pids[number]}", "--user", "--net", "--preserve-credentials"]

    def ip(self, number, arguments):
        subprocess.run([*self._enter(number), "ip", *arguments.split()], check=True)

    @contextmanager
    def launched(self, folder, script, *arguments, **env):
        """Start two ranks on each host, as launch/many_nodes.yaml says. Yields both launchers."""
        from tests.support import FORKS, environment

        launcher = ["-m", "accelerate.commands.launch", "--config_file", ROOT / "launch" / "many_nodes.yaml"]
        launcher += ["--num_processes", 4, "--main_process_ip", ADDRESSES[0], "--machine_rank"]
        env = environment(GLOO_SOCKET_IFNAME="cable", **env)
        with ExitStack() as stack:
            lines = [[sys.executable, __file__, self.pids[at], *launcher, at, script, *arguments] for at in range(2)]
            yield [stack.enter_context(FORKS.start(line, folder, env)) for line in lines]


if __name__ == "__main__":
    from tests.harness.warm import _run

    for kind in ("user", "net"):
        if ctypes.CDLL(None, use_errno=True).setns(os.open(f"/proc/{sys.argv[1]}/ns/{kind}", os.O_RDONLY), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")
    _run(*sys.argv[2:])
