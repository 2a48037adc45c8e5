"""`python shrunk.py PACKAGES SCRIPT ARGUMENTS` runs the script on the preftune in PACKAGES, within the LIMITS."""

import functools
import os
import runpy
import sys
from pathlib import Path

LIMITS = runpy.run_path(str(Path(__file__).with_name("rules.py")))["LIMITS"]


def shrink(config):
    for key, most in LIMITS.items():
        *sections, name = key.split(".")
        if sections == ["mode"] and config.mode.name != "iterative":  # a run that goes on would refuse them
            continue
        section = functools.reduce(getattr, sections, config)
        if (value := getattr(section, name)) is not None:
            setattr(section, name, min(value, most))
        elif key.endswith("examples") and config.task == "train":
            setattr(section, name, most)


def main(packages, script, *arguments):
    # No checkout stays on the path, so all that the wheel lacks is missed.
    sys.path[:] = [packages, *(entry for entry in sys.path[1:] if not Path(entry, "pipeline", "job.py").exists())]
    os.environ["PYTHONPATH"] = packages
    os.dup2(os.open(os.environ["DOCS_INPUT"], os.O_RDONLY), 0)
    sys.stdin = os.fdopen(0, closefd=False)
    from pipeline.config import conversion

    assert Path(conversion.__file__).is_relative_to(packages)
    check = conversion.check_config

    def check_and_shrink(config):
        check(config)
        shrink(config)

    conversion.check_config = check_and_shrink
    sys.argv = [script, *arguments]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as end:  # the launcher waits for ever for a forked rank that exits in place of returning
        if end.code:
            raise


if __name__ == "__main__":
    main(*sys.argv[1:])
