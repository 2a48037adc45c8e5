"""How the blocks of README.md and docs/*.md are run. To make a new block pass, this is the file to change.

A page runs in a folder of its own: its shell blocks from top to bottom in one bash, and then its Python blocks in one
Python. A block whose first line is `# NAME.EXT`, or whose fence has `title="NAME"`, is saved under that name instead.

| The block needs | Add it to |
|---|---|
| a data file, a hub model or a hub dataset | stand_ins.py |
| a judge, a vLLM server or an upload | servers.py |
| a run or a file that the page does not make | BEFORE |
| a smaller number to end soon | LIMITS, or REPLACED if it is no key of the config |
| a program or a machine that the tests lack | NOT_RUN. The arguments of preftune are checked all the same |
"""

# The shell has only these programs, and preftune, python, accelerate and those of NOT_RUN.
TOOLS = ["cat", "cp", "echo", "env", "grep", "head", "ln", "ls", "mkdir", "mktemp", "printf", "tail", "which"]

# Patterns of the commands that are not run, each with the reason.
NOT_RUN = {
    r"^(pip|source|python3? -m venv) ": "it installs, or chooses an environment",
    r"^make |^python -m (benchmarks|docs)\.": "it is a checkout's tool, which has tests of its own",
    r"^hf ": "it needs the hub",
    r"^sbatch |=submitit_slurm": "it needs Slurm",
    r" --machine_rank ": "it needs a second machine",
    r"^(vllm|llama-server|ollama|tensorboard|mlflow|wandb|jupyter) |^python llama\.cpp/": "it is not ours",
    r"https?://(?!127\.0\.0\.1:8000/v1)": "it needs a server at that address",
}

# The pages that are for a checkout. Only they may say `python train.py`.
OF_A_CHECKOUT = ("architecture.md", "performance.md")

# Python blocks that are not run, by a pattern of their text.
PYTHON_NOT_RUN = {
    r"^(DPO|GRPO)Trainer\(": "it is TRL's code",
    r"https?://|hub\.id=|wandb\.mode=online": "it needs a server or an account",
}

_SFT = "preftune mode=sft data=hh run_dir=outputs/sft\n"
_DPO = "preftune data=hh run_dir=outputs/dpo\n"

# Shell commands that run before a page's own.
BEFORE = {
    "install.md": "mkdir models; ln -s ../HuggingFaceTB/SmolLM2-135M-Instruct models/smollm2; ln -s hub datasets",
    "evaluating.md": _SFT + _DPO,
}

# Each run's settings are checked as the page gives them, and then lowered to these.
LIMITS = {
    "data.max_examples": 16,
    "data.max_eval_examples": 4,
    "mode.prompts": 16,
    "mode.rounds": 2,
    "sampling.max_new_tokens": 32,
    "train.batch_size": 8,
    "train.max_steps": 4,
    "train.save_every": 1,
}

# Text of a shell block that gives way to other text before it is run.
REPLACED = {
    "checkpoints/step-500": "checkpoints/step-1",
    "hydra/sweeper=optuna": "hydra/sweeper=optuna hydra.sweeper.n_trials=2",
    "wandb.mode=online": "wandb.mode=offline",
}
