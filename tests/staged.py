"""Whole jobs in the test's own process, composed quickly."""

from pipeline.config.arguments import for_hydra
from pipeline.config.command import Command
from pipeline.job import perform
from tests.harness.configs import compose_quickly


class QuickCommand(Command):
    def compose(self):
        return compose_quickly(self.overrides)


def perform_quickly(*arguments):
    command = QuickCommand.of(for_hydra(arguments))
    return perform(command.compose(), command)
