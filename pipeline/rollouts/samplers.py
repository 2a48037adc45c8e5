"""A run's vLLM server: found fit before any weights load, and let go when the run ends."""

import logging
from pathlib import Path
from urllib.parse import urlsplit

import xxhash

from data.storage import user_path
from pipeline.process.console import say
from pipeline.runs.run import Run
from pipeline.setup.data import RunData
from trainers.models.builder import BUILD_VERSION, ModelBuilder, compute_precision
from trainers.models.files import policy_files
from trainers.sampling.serving import Serving
from trainers.sampling.vllm import VllmSampler
from trainers.scoring.loaded import LoadedModel

log = logging.getLogger("preftune")

_PROBE_ROWS = 64  # the longest prompt among so many is the one on which the server is compared with the policy
_samplers: dict[Run, VllmSampler] = {}


def prepare_engine(run: Run, data: RunData) -> None:
    """With `sampling.engine=vllm`, print the server's command, and refuse a server that is missing or unfit."""
    config = run.config
    if config.sampling.engine != "vllm" or run.earlier.status == "finished":
        return
    precision, version = compute_precision(config, run.ranks.device), run.summary.build_version or BUILD_VERSION
    builder = ModelBuilder(config, policy_files(config), data.vocabulary, config.model.lora, precision, version)
    serving = Serving.of(builder)
    say(f"Sampling on the vLLM server at {config.sampling.url}, which this command starts:\n  {serving.command}")
    if serving.merged_because:
        say(f"It is sent whole weights, with the adapter merged in, as {serving.merged_because}.")
    prompts = [example.prompt for corpus in (data.train, data.held_out) for example in corpus.examples(_PROBE_ROWS)]
    sampler = VllmSampler(serving, run.ranks, _weights_folder(run), max(prompts, key=len, default=[]), _remedy(serving))
    _samplers[run] = sampler
    run.at_end.callback(lambda: _samplers.pop(run).close())
    sampler.require_server()


def server_for(run: Run, model: LoadedModel) -> VllmSampler | None:
    """The run's sampler on vLLM, unless this model is sampled in the run's own processes."""
    if run.config.sampling.engine != "vllm":
        return None
    sampler, files = _samplers[run], model.builder.files
    if files == policy_files(run.config) or sampler.serving.can_hold(model.scorer.model.config):
        return sampler
    log.warning(f"{files.path} is built otherwise than the server's model, so the built-in sampler draws its replies.")
    return None


def _weights_folder(run: Run) -> Path:
    """A folder of this run alone, the same in each attempt."""
    own, elsewhere = run.folder.resolve(), run.config.sampling.folder
    if elsewhere is None:
        return own / ".vllm"
    return user_path(elsewhere).absolute() / f"preftune-{xxhash.xxh3_64_hexdigest(bytes(own))}"


def _remedy(serving: Serving) -> str:
    is_local = urlsplit(str(serving.config.sampling.url)).hostname in ("127.0.0.1", "localhost")
    elsewhere = "" if is_local else "\nOn another machine, give --host its address in your private network."
    return f"Start it as follows, wait until it is ready, and repeat the command:\n  {serving.command}{elsewhere}"
