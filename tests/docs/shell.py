"""A page's shell blocks in a real bash, which hands each program that they call to the test."""

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass

from tests.docs.pages import blocks
from tests.docs.rules import BEFORE, NOT_RUN, TOOLS

_PRELUDE = """
set -euo pipefail
hand_over() {
  cat >"$BOX/input"
  env -0 >"$BOX/environment"
  printf '%s\\0' "$PLACE" "$@" >"$BOX/call"
  echo >&"$ASK"
  read -r -u "$ANSWER"
  cat "$BOX/output"
}
command_not_found_handle() { hand_over "$@"; }
preftune() { hand_over preftune "$@"; }
source() { hand_over source "$@"; }
"""
_SHELLS = ("bash", "sh", "shell")


@dataclass(frozen=True)
class Call:
    place: str
    words: list[str]
    environment: dict[str, str]  # the variables that the page sets
    input: str

    def __str__(self):
        return f"{self.place}: {shlex.join(self.words)}"

    @property
    def is_run(self):
        line = " ".join([*self.words, *self.environment.values()])
        return not any(re.search(pattern, line) for pattern in NOT_RUN)


def is_shell(block):
    """Whether it is marked so, or has no mark and shows a command that the tests know."""
    starts = [r"^(\w+=\S+ )*(preftune|python|accelerate) ", *NOT_RUN]
    unmarked = not block.language and any(re.search(start, block.text, re.MULTILINE) for start in starts)
    return not block.file and (block.language in _SHELLS or unmarked)


def script(path):
    parts = [f"PLACE='BEFORE of {path.name}'", BEFORE.get(path.name, "")]
    for block in blocks(path):
        if block.file:
            name = shlex.quote(block.file)
            parts.append(f"mkdir -p {shlex.quote(os.path.dirname(block.file) or '.')}")  # noqa: PTH120
            parts.append(f"printf %s {shlex.quote(block.text)} >{name}")
        elif is_shell(block):
            parts += [f"PLACE='{block.place}'", block.text]
    return "\n".join(parts)


def follow(text, folder, answer):
    """Run a script in `folder`. `answer` gets each Call, and returns what that prints."""
    (box := folder / ".shell").mkdir()
    for tool in TOOLS:
        (box / tool).symlink_to(shutil.which(tool))
    (box / "preftune").touch(0o755)  # for `which` to find
    (box / "script").write_text(_PRELUDE + text)
    (asked, ask), (answered, reply) = os.pipe(), os.pipe()
    own = {"PATH": str(box), "HOME": str(folder), "BOX": str(box), "ASK": str(ask), "ANSWER": str(answered)}
    with (box / "printed").open("w") as printed:
        options = {"stdin": subprocess.DEVNULL, "stdout": printed, "stderr": printed, "pass_fds": (ask, answered)}
        bash = subprocess.Popen([shutil.which("bash"), box / "script"], cwd=folder, env=own, **options)
    os.close(ask)
    os.close(answered)
    with bash, os.fdopen(asked) as questions, os.fdopen(reply, "w") as replies:  # bash ends when these close
        for _ in questions:
            place, *words = (box / "call").read_text().split("\0")[:-1]
            variables = dict(item.split("=", 1) for item in (box / "environment").read_text().split("\0")[:-1])
            variables = {name: value for name, value in variables.items() if name not in (*own, "PWD", "SHLVL", "_")}
            (box / "output").write_text(answer(Call(place, words, variables, (box / "input").read_text())))
            print(file=replies, flush=True)
    assert bash.returncode == 0, (box / "printed").read_text()[-3000:]
