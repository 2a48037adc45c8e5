"""Runs many jobs in one launch, which spares each the start of its ranks: jobs.py JOBS.json."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))

from tests.support import run_in_process

if __name__ == "__main__":
    for folder, overrides in json.loads(Path(sys.argv[1]).read_text()).items():
        run_in_process(Path(folder), *overrides)
