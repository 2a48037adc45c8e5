"""A quick program for sampling.command: `relay.py PORT serve ...` passes its --port on to the stand-in at PORT.

Like vLLM it has a child, and this one ignores SIGTERM. Its first line of output says how it was started.
"""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress


def copy(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    child = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 120"])
    names = [name for name in os.environ if name.startswith(("VLLM_", "MASTER_", "MINE")) or name.endswith("RANK")]
    started = {"pids": [os.getpid(), child.pid], "words": sys.argv[2:], "variables": sorted(names)}
    print(json.dumps(started), flush=True)
    with socket.create_server(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1]))) as listener:
        while client := listener.accept()[0]:
            server = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
            for ends in ((client, server), (server, client)):
                threading.Thread(target=copy, args=ends, daemon=True).start()
