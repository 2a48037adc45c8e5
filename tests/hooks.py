"""A callback through which a test acts after each step of a run in its own process."""

from contextlib import contextmanager

CALLBACK = "callbacks=[tests.hooks:act]"
_actions = []


class Crash(BaseException):
    """Ends a run as a kill would, without saving. An ordinary error in a callback saves the step first."""


def act(step, metrics, model):
    for action in _actions:
        action(model)


@contextmanager
def after_steps(count, action):
    """Runs with CALLBACK call `action(model)` after the `count`th step that they take within the block."""
    steps = []

    def counted(model):
        steps.append(None)
        if len(steps) == count:
            action(model)

    _actions.append(counted)
    try:
        yield
    finally:
        _actions.remove(counted)


def crash(model):
    raise Crash
