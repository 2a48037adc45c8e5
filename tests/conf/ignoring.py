"""Makes the product ignore each key in turn, and runs the key's guard: python -m tests.conf.ignoring [KEY ...]

It fails unless every guard passes as the product is, and fails without its key.
"""

import io
import os
import sys
from contextlib import ExitStack, redirect_stdout
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
from omegaconf import OmegaConf

from pipeline.config import conversion
from pipeline.config.layers import SHORTHANDS
from pipeline.config.overrides import is_within
from tests.conf.guards import GUARDS, files_with
from tests.staged import perform_quickly
from tests.support import launch


def _reset(section, name, *rest):
    if isinstance(section, dict):
        for entry in section.values():
            _reset(entry, *rest)
    elif rest:
        _reset(getattr(section, name), *rest)
    else:
        setattr(section, name, getattr(OmegaConf.to_object(OmegaConf.structured(type(section))), name))


def ignoring(key):
    """A block in which the key has its default, whatever is typed. The config's checks still see what was typed."""

    resolve, check = conversion.resolved, conversion.check_config

    def resolve_without(raw, *overrides):
        if any(is_within(key, shorthand) for shorthand in SHORTHANDS):  # a source or a term reads it in this step
            OmegaConf.update(raw, key, None)
        return resolve(raw, *overrides)

    def check_and_reset(config):
        check(config)
        _reset(config, *key.split("."))

    def launch_without(cwd, *arguments, **options):
        return launch(cwd, *(item for item in arguments if not item.startswith(f"{key}=")), **options)

    def perform_without(*arguments):
        return perform_quickly(*(item for item in arguments if not item.startswith(key.removesuffix("NAME"))))

    patches = ExitStack()
    for module in ("tests.support", "pipeline.composing"):
        patches.enter_context(patch(f"{module}.resolved", resolve_without))
    patches.enter_context(patch("pipeline.config.conversion.check_config", check_and_reset))
    patches.enter_context(patch("tests.conf.test_job_keys.launch", launch_without))
    patches.enter_context(patch("tests.conf.test_job_keys.perform_quickly", perform_without))
    return patches


def run_guards(*keys):
    """pytest's exit code and what it printed. It runs in this process, so that torch is imported once."""
    tests = dict.fromkeys(f"{files_with(GUARDS[key])[0]}::{GUARDS[key]}" for key in keys)
    with redirect_stdout(io.StringIO()) as output:
        code = pytest.main(["-x", "-q", "--tb=line", "-p", "no:cacheprovider", *tests])
    return code, output.getvalue()


def main(keys):
    code, output = run_guards(*keys)
    if code != pytest.ExitCode.OK:
        return f"{output}\nThe guards must pass before any key is ignored."
    unguarded = []
    for key in keys:
        with ignoring(key):
            code, output = run_guards(key)
        caught = code == pytest.ExitCode.TESTS_FAILED and "1 failed" in output  # not an error in a fixture
        cause = next((line for line in output.splitlines() if line.startswith("E ")), "")
        print(f"{key}: {'caught' if caught else 'NOT CAUGHT'} {cause[1:120].strip()}", flush=True)
        unguarded += [] if caught else [key]
    print(f"{len(keys) - len(unguarded)} of {len(keys)} keys are guarded.")
    return f"Not guarded: {', '.join(unguarded)}" if unguarded else None


if __name__ == "__main__":
    # Without their keys, runs would fill the user's own cache and download the default model.
    with TemporaryDirectory() as cache, patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        os.environ["XDG_CACHE_HOME"] = cache
        sys.exit(main(sys.argv[1:] or list(GUARDS)))
