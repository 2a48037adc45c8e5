"""Train language models on preferences, from a script or a notebook. docs/python.md is the reference.

```python
run = preftune.train("mode=dpo", "model.lora.rank=16", data=rows, run_dir="outputs/a")
run.summary["eval"], run.metrics, run.folder, run.model_path
```
"""

from preftune.hiding import import_own_packages

import_own_packages()

from data.errors import StopTraining, UserError  # noqa: E402
from preftune.calls import compare, evaluate, generate, inspect, score, train  # noqa: E402
from preftune.results import Comparison, Run, load  # noqa: E402

__all__ = [
    "Comparison",
    "Run",
    "StopTraining",
    "UserError",
    "compare",
    "evaluate",
    "generate",
    "inspect",
    "load",
    "score",
    "train",
]
