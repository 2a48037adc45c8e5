import re

import pytest

from pipeline.reporting.diagnoses import diagnose
from pipeline.runs.stored import StoredRun

SETTING = r"\+?[a-z][\w.]*=[\w+-]+(?:\.\d[\de-]*)?"


def remedies(result):
    return {found.title: found.remedy for found in diagnose(StoredRun.read(result.folder))}


@pytest.fixture
def follow(run):
    """Makes a run that gets the diagnosis `title`, and one more for each set of keys that its advice offers.

    The keys are added to the command as they stand in the text, but for the words in `fill`. Unless `ends` is false,
    each set must end the diagnosis. Returns all the runs.
    """

    def start(title, *settings, rows=None, fill=(), ends=True):
        wrong = run(*settings, rows=rows)
        fixed = []
        for keys in re.findall(rf"{SETTING}(?: {SETTING})*", remedies(wrong)[title]):
            for word, value in dict(fill).items():
                keys = keys.replace(word, str(value))
            fixed.append(run(*settings, *keys.split(), rows=rows))
        assert not ends or [title in remedies(result) for result in fixed] == [False] * len(fixed)
        return wrong, *fixed

    return start
