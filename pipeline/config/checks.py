"""Refusing impossible settings before anything loads."""

import math
import operator
import re
import shlex
import sys
from collections.abc import Iterator
from urllib.parse import urlsplit

from conf.schema import Config, Data, Reward, Term
from data.errors import UserError
from pipeline.config.settings import settings
from pipeline.config.usage import is_set, is_used, unused_key_problems

_BOUNDS = {
    "least": (operator.ge, "at least"),
    "most": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
_TRACKERS = ("tensorboard", "mlflow")
_VLLM_MIN_TEMPERATURE, _VLLM_MAX_TEMPERATURE = 0.01, 2  # vLLM also accepts 0
_SECRET = re.compile(r"--(api[-_]key|hf[-_]token)\b|\b\w*(KEY|TOKEN|SECRET|PASSWORD)=")
_LOGIN = re.compile(
    r"://\S*:\S*@|Bearer\s|(\s--?|[?&])((api|access|auth|client)[-_]?)?(token|key|secret|password)[= ]", re.IGNORECASE
)
_SHELL_OPERATOR = re.compile(r"[&|;]+|\d?[<>].*|&>.*")
NO_SERVER = (
    "sampling.engine=vllm needs the server's address, as in sampling.url=http://127.0.0.1:8000, or a command that "
    "starts one, as in sampling.command='vllm serve'. Put any API key in the environment variable VLLM_API_KEY."
)


def check_config(config: Config) -> None:
    """Raise one UserError that lists every impossible setting."""
    problems = [
        *_value_problems(config),
        *unused_key_problems(config),
        *_task_problems(config),
        *_data_problems(config.data),
        *length_problems(config),
        *_training_problems(config),
        *_reward_problems(config.reward),
        *_sampling_problems(config),
        *_vllm_problems(config),
        *_agent_problems(config),
        *_teacher_problems(config),
    ]
    if problems:
        raise UserError("\n".join(problems))


def _value_problems(config: Config) -> Iterator[str]:
    """Check each value against the choices and bounds of its field."""
    for name, value, item in settings(config):
        rules = item.metadata
        if value == "":
            yield f"{name} is empty. Give it a value."
        elif isinstance(value, float) and not math.isfinite(value):
            yield f"{name}={value} is not a finite number."
        elif "choices" in rules and value not in rules["choices"]:
            yield f"{name}={value} is unknown. Choose one of: {', '.join(map(str, rules['choices'])).lower()}."
        elif value is not None:
            for rule, (holds, words) in _BOUNDS.items():
                if rule in rules and not holds(value, rules[rule]):
                    yield f"{name}={value} is impossible: it must be {words} {rules[rule]}."


def _task_problems(config: Config) -> Iterator[str]:
    if config.task == "export" and not (config.checkpoint or config.run_dir):
        yield "task=export needs a checkpoint. Set run_dir=RUN for its last, or checkpoint=RUN/checkpoints/step-N."
    if config.task == "report" and not config.run_dir:
        yield "task=report needs a folder. Set run_dir to a run's folder or a sweep's root."
    if config.task == "compare" and not config.runs:
        yield "task=compare needs runs. Name their folders or a sweep's root, as in 'runs=[outputs/a,outputs/b]'."
    if config.task == "score" and not config.reward.terms:
        yield "task=score needs a reward. Set reward=model reward.path=..., or see docs/online-rl.md."
    if config.task in ("generate", "score"):
        yield from _row_task_problems(config)
    if unknown := set(config.trackers or ()) - set(_TRACKERS):
        yield f"trackers takes {' and '.join(_TRACKERS)}, not {min(unknown)}. For wandb, set wandb.mode=online."


def _row_task_problems(config: Config) -> Iterator[str]:
    task, wanted = f"task={config.task}", config.generate
    if config.mode.has_teacher or config.mode.trains_reward_model:
        yield f"{task} does not go with mode={config.mode.name}. Leave the mode out, and name the model in model.path."
    if config.data.eval_path and not config.data.path:
        yield f"{task} reads data.path, and no held-out rows. Name the file there."
    if wanted.keep != "all" and not config.has_reward:
        yield f"generate.keep={wanted.keep} compares rewards. Set reward=..., or leave it out."
    if wanted.keep != "all" and (wanted.samples < 2 or config.sampling.temperature == 0):
        yield (
            f"generate.keep={wanted.keep} compares a row's samples, so they must differ. "
            "Set generate.samples to 2 or more, and sampling.temperature above 0."
        )


def _data_problems(data: Data) -> Iterator[str]:
    if not data.sources:
        yield "No dataset is named. Set data=hh, or data.path=FILE."
    for name, source in data.sources.items():
        if source.path is None:
            key = "data.path" if name == "local" else f"data.sources.{name}.path"
            yield f"The source {name} has no path. Set {key} to a file, a folder or a hub id."
    unweighted = [name for name, source in data.sources.items() if source.weight is None]
    if 0 < len(unweighted) < len(data.sources):
        yield f"Give a weight to every source or to none. Set data.sources.{unweighted[0]}.weight too."


def length_problems(config: Config) -> Iterator[str]:
    """Check the token limits against each other. A limit that is still `auto` is checked once it is chosen."""
    data, samples = config.data, config.samples and (config.task != "chat" or config.mode.is_online)
    if "data.max_length" in config.auto:
        return
    if data.min_prompt_length >= data.max_length:
        yield (
            f"data.max_prompt_length={data.min_prompt_length} leaves no room for a completion. "
            f"Set it below data.max_length={data.max_length}."
        )
    if samples and "sampling.max_new_tokens" not in config.auto and config.sampling.max_new_tokens >= data.max_length:
        yield (
            f"sampling.max_new_tokens leaves no room for a prompt in data.max_length={data.max_length}. "
            "Lower it, or raise data.max_length if the model's context allows."
        )


def _training_problems(config: Config) -> Iterator[str]:
    mode, train = config.mode, config.train
    if mode.beta == 0 and not mode.samples_each_step:
        yield f"mode.beta={mode.beta} is impossible: it must be above 0."
    if (kind := config.model.quantization) != "none":
        if not config.model.lora.rank and config.task in ("train", "plan"):
            yield f"Weights in {kind} cannot be trained. Set model.lora.rank=16 to train adapters beside them."
        if config.shards:
            yield (
                f"parallel={config.parallel} cannot shard weights in {kind}. "
                "Set parallel=ddp, or leave model.quantization out."
            )
    if (train.precision, train.optimizer) == ("fp16", "adamw_bf16"):
        yield "train.optimizer=adamw_bf16 does not go with train.precision=fp16. Set train.optimizer=adamw_8bit."
    if train.warmup_ratio and train.warmup_steps:
        yield "train.warmup_ratio and train.warmup_steps both set the warm-up. Leave one of them out."
    if config.model.lora.dora and kind != "none":
        yield f"model.lora.dora rescales the base's matrices, which it cannot do in {kind}. Leave one of the two out."
    betas = train.betas
    if len(betas) != 2 or not all(isinstance(beta, float) and 0 <= beta < 1 for beta in betas):
        yield f"train.betas={betas} is impossible. Give two numbers from 0 to below 1, as in 'train.betas=[0.9,0.95]'."
    if type(train.gradient_checkpointing) is int:  # 1 equals True, and so is among the choices
        yield f"train.gradient_checkpointing={train.gradient_checkpointing} is unknown. Choose auto, true or false."
    if train.patience and not (train.eval_every or "train.eval_every" in config.auto or mode.has_rounds):
        yield "train.patience counts evaluations, and none comes before the last step. Set train.eval_every above 0."
    if train.keeps_best and config.metric and not config.metric.startswith("eval/"):
        yield f"train.keep_best needs a held-out metric, not metric={config.metric}. Name one such as eval/loss."


def _reward_problems(reward: Reward) -> Iterator[str]:
    for name, term in reward.terms.items():
        kinds = sum(kind is not None for kind in (term.path, term.function, term.column, term.url))
        if kinds != 1:
            key = {"model": "reward.path", "function": "reward.function", "judge": "reward.url"}.get(name)
            yield f"The reward {name} needs {key or 'exactly one of path, function, column and url'}. Set it."
        if term.url or (name == "judge" and not kinds):
            yield from _judge_problems(term, reward.prefix(name))


def _judge_problems(term: Term, prefix: str) -> Iterator[str]:
    if not term.model:
        yield f"A judge needs {prefix}model. Set it to the model's name on the server."
    if not term.rubric:
        yield f"A judge needs {prefix}rubric. Set it to a file that says what makes a completion good."
    if term.url and not _is_plain_url(term.url):
        yield (  # the message does not quote the url, which may hold a secret
            f"{prefix}url is not a plain address. Write it as http://HOST:PORT/v1 or https://HOST/v1, "
            f"and put any key in the variable that {prefix}api_key_env names, because the config is saved."
        )
    if term.api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*|[a-z_]+", term.api_key_env):
        yield f"{prefix}api_key_env takes the name of an environment variable, such as JUDGE_KEY, and not the key."


def _sampling_problems(config: Config) -> Iterator[str]:
    mode, sampling = config.mode, config.sampling
    if config.learns_from_reward and not config.has_reward and config.task != "inspect":
        yield f"mode={mode.name} needs a reward. Set reward=model reward.path=..., or see docs/online-rl.md."
    if sampling.min_first_tokens > sampling.max_first_tokens:
        yield "sampling.min_first_tokens is above sampling.max_first_tokens. Lower it."
    if mode.has_rounds:
        compares = mode.processor != "csft" and mode.threshold is None and config.task != "chat"
    else:
        compares = config.weighs_samples and config.task in ("train", "plan")
    if compares and ((mode.samples < 2 and not mode.algorithm) or sampling.temperature == 0):
        yield (
            f"With {mode.description}, a prompt's samples are compared, so they must differ. "
            "Set mode.samples to 2 or more, and sampling.temperature above 0."
        )


def _agent_problems(config: Config) -> Iterator[str]:
    agent = config.agent
    if agent.function and (agent.tools or agent.environment or agent.mcp):
        yield "agent.function runs its own tools. Leave out agent.tools, agent.environment and agent.mcp."
    if agent and config.data.chat is False:
        yield "An agent's turns need the chat template. Leave data.chat out."
    if agent and config.mode.has_rounds and config.mode.processor == "csft":
        yield "mode.processor=csft rewrites prompts, which an episode's later turns depend on. Set mode.processor=rs."
    if agent.mcp and (
        _SECRET.search(agent.mcp) or _LOGIN.search(agent.mcp) if agent.starts_server else not _is_plain_url(agent.mcp)
    ):
        yield (
            "agent.mcp may hold a key, and the config is saved. Give a plain address or command. "
            "A command inherits the run's environment variables, and an address is sent MCP_API_KEY as a bearer token."
        )


def _teacher_problems(config: Config) -> Iterator[str]:
    mode, teacher, temperature = config.mode, config.teacher, config.sampling.temperature
    if not mode.has_teacher or config.task in ("chat", "export", "report", "compare", "generate", "score"):
        return
    if not (teacher.path or teacher.url or teacher.context or config.task == "inspect"):
        yield f"mode={mode.name} needs a teacher. Set teacher.path=MODEL, teacher.url=URL or teacher.context=COLUMN."
    if teacher.path and teacher.url:
        yield "teacher.path and teacher.url each name a teacher. Leave one of them out."
    if teacher.quantization != "none" and config.shards:
        yield f"parallel={config.parallel} cannot shard a teacher in {teacher.quantization}. Set parallel=ddp."
    if teacher.url and not _is_plain_url(teacher.url):
        yield "teacher.url is not a plain address. Write it as http://HOST:PORT, and put any key in VLLM_API_KEY."
    elif teacher.url and _server_of(teacher.url) == _server_of(config.sampling.url or ""):
        yield "The server at sampling.url is given the student's weights. Set teacher.url to another server."
    if teacher.url and temperature != 1:
        yield "A server gives the teacher's distribution at a temperature of 1 only. Leave sampling.temperature out."
    elif temperature == 0:
        yield f"mode={mode.name} compares distributions at sampling.temperature, so it must be above 0. Leave it out."
    needing = {"A reward": config.reward.terms, "An agent": config.agent, "mode.beta": mode.beta}
    for name in (name for name, is_given in needing.items() if is_given and mode.on_policy < 1):
        yield f"{name} needs the student to sample for every row. Leave it out, or leave mode.on_policy out."


def _server_of(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1").replace("//localhost", "//127.0.0.1")


def _vllm_problems(config: Config) -> Iterator[str]:
    sampling = config.sampling
    if sampling.engine != "vllm" or not is_used("sampling.engine", config):
        return
    if not (_is_plain_url(sampling.url) if sampling.url else sampling.command):
        yield NO_SERVER
    if sampling.command:
        yield from _command_problems(sampling.command, sampling.url)
    if sampling.colocate and sampling.ahead:
        yield "With sampling.colocate the server sleeps during training, and sampling.ahead needs it then. Choose one."
    if sampling.temperature and not _VLLM_MIN_TEMPERATURE <= sampling.temperature <= _VLLM_MAX_TEMPERATURE:
        yield (
            f"vLLM takes a sampling.temperature of 0, or from {_VLLM_MIN_TEMPERATURE} to {_VLLM_MAX_TEMPERATURE}. "
            "Change it, or set sampling.engine=builtin."
        )
    for key in ("sampling.top_p", "sampling.top_k", "sampling.min_p"):
        if config.weighs_samples and config.task in ("train", "plan") and is_set(key, config):
            yield (
                f"With {key}, vLLM's log-probabilities are over the nucleus, which would bias mode={config.mode.name}. "
                f"Leave {key} out, or set sampling.engine=builtin."
            )


def _command_problems(command: str, url: str | None) -> Iterator[str]:
    """No message quotes the command, which may hold a key."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        yield f"sampling.command cannot be split into words: {error}. Quote it as in a shell."
        return
    if all(re.match(r"\w+=", word) for word in words):
        yield "sampling.command names no program. Write it as in sampling.command='vllm serve'."
    elif not url and ("serve" not in words or any(word.partition("=")[0] == "--port" for word in words)):
        yield (
            "A sampling.command with --port, or without the word serve, chooses its own port. "
            "Give the run that address, as in sampling.url=http://127.0.0.1:8000."
        )
    if any(map(_SHELL_OPERATOR.fullmatch, words)):
        yield "sampling.command is run without a shell, so it takes no &&, | or >. Put those in a script, and name it."
    if problem := key_problem(command):
        yield problem
    if sys.platform == "win32":
        yield "sampling.command does not work on Windows. Start the server in WSL, and set sampling.url."


def key_problem(command: str) -> str | None:
    if not _SECRET.search(command):
        return None
    return (
        "sampling.command holds a key, and the config is saved. Set it in the run's environment, "
        "as VLLM_API_KEY or HF_TOKEN, which the server inherits."
    )


def _is_plain_url(url: str) -> bool:
    """Whether the url names an HTTP server and holds nothing that might be a secret. It is stored with the run."""
    try:
        parts = urlsplit(url)
        has_host = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_host and url.isprintable() and set(url).isdisjoint("@?# ")
