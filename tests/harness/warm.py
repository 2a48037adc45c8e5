"""What the fork server holds, and how a fork of it stands in for a new Python process.

Only libraries are imported here. The project's modules read their rank and their terminal when they are imported, so
each fork imports them itself.
"""

import atexit
import gc
import importlib
import os
import runpy
import signal
import sys
from pathlib import Path

LIBRARIES = [
    "accelerate.commands.launch",
    "bs4",
    "datasets",
    "hydra",
    "peft",
    "plotly.graph_objects",
    "plotly.offline",
    "pydantic.type_adapter",
    "pytest",  # multiprocessing runs the parent's main script again in each fork
    "rich.progress",
    "torch._dynamo.repro.after_dynamo",  # this and the next are most of the import of bitsandbytes, which peft makes
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "torch.nn.attention.varlen",
    "transformers.conversion_mapping",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
]
_PATH = sys.path[1:]  # the first entry is the script's folder


def become(arguments, cwd, env, outputs):
    """Do what `python ARGUMENTS` would do, with stdout and stderr going to the two files."""
    os.setsid()  # so that the processes that it starts can be ended with it
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate(outputs, 1):
        with path.open("ab") as file:
            os.dup2(file.fileno(), number)
    _fork_ranks()
    _run(*arguments)


def _fork_ranks():
    """Have torchrun, which `accelerate launch` calls, fork its ranks. All else in both stays real."""
    from torch.distributed import run

    parser = run.get_args_parser()
    parser.set_defaults(run_path=True, start_method="fork")
    run.get_args_parser, run.run_script_path = lambda: parser, _run


def _run(script, *arguments):
    import numpy
    import torch

    # Processes that forgot to agree on a seed must not agree by inheritance.
    numpy.random.seed()
    torch.seed()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        if script == "-m":
            sys.argv, sys.path[:] = list(arguments), [str(Path.cwd()), *_PATH]
            runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[:] = [script, *arguments], [str(Path(script).resolve().parent), *_PATH]
            runpy.run_path(script, run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing leaves by os._exit


if "PREFTUNE_TEST_FORK_SERVER" in os.environ:
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    sys.modules.pop("accelerate.commands.launch")  # runpy warns of a module that is imported already
    # The first call, which is part of loading any model, compiles patterns for about a second.
    sys.modules["transformers.conversion_mapping"].get_checkpoint_conversion_mapping("llama")
    gc.freeze()  # or each fork's first collection would copy all that was imported
    gc.enable()
