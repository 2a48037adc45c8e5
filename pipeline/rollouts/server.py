"""A run's vLLM server: starting it if `sampling.command` is set, and connecting to it."""

import shutil
import socket
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import xxhash

from data.errors import UserError
from data.storage import user_path
from pipeline.config.checks import NO_SERVER
from pipeline.process.console import activity, say
from pipeline.rollouts.placement import placed
from pipeline.runs.run import Run
from pipeline.runs.stored import SERVER_LOG
from pipeline.setup.run_data import RunData
from trainers.memory.devices import this_device
from trainers.models.builder import ModelBuilder
from trainers.models.precision import compute_precision
from trainers.models.roles import policy_files
from trainers.sampling.server_process import ServerProcess
from trainers.sampling.serving import ANOTHER_GPU, Serving
from trainers.sampling.supervisor import GRACE_SECONDS
from trainers.sampling.vllm import VllmSampler

SHARED_MEMORY = Path("/dev/shm")
_PROBE_ROWS = 64  # the server is compared with the policy on the longest prompt among this many
_HOST_COPIES = 4  # shared memory is used if the host could hold the weights this many times
_NO_SPARE_GPU = (
    "Training uses every GPU that it sees. Set sampling.colocate=true to share one with the server, "
    "or name another for it in CUDA_VISIBLE_DEVICES"
)


def connect(run: Run, data: RunData) -> VllmSampler:
    """A sampler on a server that suits the run. Both are closed when the run ends."""
    config, ranks = run.config, run.ranks
    if not (config.sampling.url or config.sampling.command):  # a resumed run is not given its stored command
        raise UserError(NO_SERVER)
    files, version = policy_files(config), run.summary.build_version
    precision = compute_precision(config, ranks.device, files, run.summary.inputs.get("train.precision"))
    unplaced = Serving.of(
        ModelBuilder(config, files, data.vocabulary, config.model.lora, precision, version),
        ranks.on_main(lambda: config.sampling.url or f"http://127.0.0.1:{_free_port()}"),
    )
    devices, share = ranks.on_main(lambda: ((found := placed(unplaced, run, data)).devices, found.share))
    serving = replace(unplaced, devices=devices, share=share)
    how = "which this run starts with" if config.sampling.command else "which you can start with"
    say(f"Sampling on the vLLM server at {serving.url}, {how}:\n  {serving.command}")
    if serving.merged_because:
        say(f"It is sent whole weights, with the adapter merged in, as {serving.merged_because}.")
    scratch = ranks.on_main(lambda: _shared_memory_folder(run, serving))
    prompts = [example.prompt for corpus in (data.train, data.held_out) for example in corpus.examples(_PROBE_ROWS)]
    probe = max(prompts, key=len, default=[])
    sampler = VllmSampler(serving, ranks, scratch or _weights_folder(run), probe, _remedy(serving))
    try:
        if config.sampling.command:
            ranks.on_main(lambda: _start(run, serving, sampler, scratch))
    finally:
        run.on_exit.callback(sampler.close)  # it is closed before the server stops
    with activity("Waiting for the vLLM server"):
        sampler.start()
    return sampler


def _start(run: Run, serving: Serving, sampler: VllmSampler, scratch: Path | None) -> None:
    variables, words = serving.invocation
    if variables.get("CUDA_VISIBLE_DEVICES") == ANOTHER_GPU:
        raise UserError(f"{_NO_SPARE_GPU}, as in sampling.command='CUDA_VISIBLE_DEVICES=1 vllm serve'.")
    if not shutil.which(words[0], path=variables.get("PATH")):
        raise UserError(
            f"sampling.command begins with {words[0]}, which is not a program here. "
            "Give its path, as in sampling.command='VLLM_ENVIRONMENT/bin/vllm serve'."
        )
    _require_unused(serving)
    process = ServerProcess(words, variables, run.folder / SERVER_LOG, scratch)
    run.on_exit.callback(process.stop)
    sampler.watch(process)
    say(f"The run has started the server, and will stop it. Its output goes to {process.log}.")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _require_unused(serving: Serving) -> None:
    """Another's server at the address must not be taken for the run's. That of a killed attempt is about to end."""
    deadline = time.monotonic() + min(serving.config.sampling.patience, GRACE_SECONDS + 1)
    with suppress(OSError):  # nothing listens there
        while True:
            socket.create_connection((serving.host, serving.port), timeout=1).close()
            if time.monotonic() > deadline:
                raise UserError(
                    f"A server is already at {serving.url}. Leave sampling.command out to use that server, "
                    "or leave sampling.url out to start one on a free port."
                )
            time.sleep(0.1)


def _folder_name(run: Run) -> str:
    return f"preftune-{xxhash.xxh3_64_hexdigest(bytes(run.folder.resolve()))}"


def _weights_folder(run: Run) -> Path:
    """A folder of this run alone, the same in each attempt."""
    elsewhere = run.config.sampling.folder
    return user_path(elsewhere).absolute() / _folder_name(run) if elsewhere else run.folder.resolve() / ".vllm"


def _shared_memory_folder(run: Run, serving: Serving) -> Path | None:
    """A new private folder in memory for full weights, if there is room and the run starts the server.

    Another server may not see this machine's shared memory, and nothing would free it after the run is killed.
    """
    settings, prefix = run.config.sampling, f"{_folder_name(run)}-"
    if not settings.command or settings.folder or serving.rank:
        return None
    device = this_device(run.ranks.device, run.ranks.size)
    with suppress(OSError):
        for left in SHARED_MEMORY.glob(f"{prefix}*"):  # by an attempt that was killed together with its server
            shutil.rmtree(left, ignore_errors=True)
        room = min(shutil.disk_usage(SHARED_MEMORY).free / 2, (device.host or 0) * device.neighbours / _HOST_COPIES)
        if serving.weight_bytes <= room:
            return Path(tempfile.mkdtemp(prefix=prefix, dir=SHARED_MEMORY))
    return None


def _remedy(serving: Serving) -> str:
    if serving.config.sampling.command:
        return f"Correct sampling.command if it is the cause, and repeat yours. The run ran:\n  {serving.command}"
    note = f"{_NO_SPARE_GPU}.\n" if serving.devices == ANOTHER_GPU else ""
    where = "" if serving.is_local else f" on {serving.host}"
    return f"{note}Start it{where} as follows, wait until it is ready, and repeat the command:\n  {serving.command}"
