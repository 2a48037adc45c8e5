"""A job's surroundings: the launcher's settings, signals, and how it ends when something is wrong."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import FrameType
from typing import NoReturn

import psutil

from conf.schema import Config
from data.errors import UserError, first_line
from data.storage import is_disk_full
from pipeline.process.console import is_first_rank, printable
from trainers.runtime.memory import is_out_of_memory

_UNSUPPORTED = {
    "ACCELERATE_USE_FSDP": "accelerate's FSDP plugin is not used. Launch with --multi_gpu and set parallel=fsdp.",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed is not supported. Launch with --multi_gpu and set parallel=fsdp.",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM is not supported. Launch with --multi_gpu and set parallel=fsdp.",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "A parallelism config is not supported. Remove it and set parallel=fsdp.",
}
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")
_NOTICES = (signal.SIGUSR2, signal.SIGUSR1)  # a scheduler sends one before a time limit or a pre-emption
STOPS = (signal.SIGINT, signal.SIGTERM, *_NOTICES)
_received: list[int] = []  # every signal that this job has had
_deferred: list[list[int]] = []  # those that wait, for each block that defers them


class Interrupted(BaseException):
    """A signal asked the run to leave."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}")
        self.signal_number, self.exit_code = signal_number, 128 + signal_number


class Abandoned(Interrupted):
    """A signal has cut a reward short, which may have left threads behind. All ranks raise it together."""


def is_one_of_many() -> bool:
    """Whether this process was launched as one of several ranks."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def apply_launch_settings(config: Config) -> None:
    """Apply what `accelerate launch` was told to the config, or refuse it. Nothing is ignored."""
    for name, problem in _UNSUPPORTED.items():
        if os.environ.get(name, "").lower() in ("1", "true"):
            raise UserError(problem)
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        raise UserError("A dynamo backend is not supported. Launch with --dynamo_backend no.")
    if os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1") != "1":
        raise UserError("Leave out --gradient_accumulation_steps: train.batch_size is the whole step's size.")
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if precision == "bf16" and config.train.precision != "fp32":
        config.train.precision = "bf16"
    elif precision != "no":
        raise UserError(
            f"--mixed_precision {precision} does not go with train.precision={config.train.precision}. "
            "Launch with --mixed_precision no, and set train.precision to fp32 or bf16."
        )


@contextmanager
def handling(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Send the signals that stop a run to `handler` while the block runs. Only the main thread can."""

    def handle(number: int, frame: FrameType | None) -> None:
        _received.append(number)
        handler(number, frame)

    with ExitStack() as stack:
        for number in STOPS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) is not None:  # a handler that Python did not install cannot be put back
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise Interrupted(number)


def signals_interrupt() -> AbstractContextManager[None]:
    """Make a signal raise Interrupted at once, as outside the loop there is nothing to save."""
    _received.clear()
    return handling(_interrupt)


@contextmanager
def signals_deferred() -> Iterator[list[int]]:
    """Yields the signals received, for the loop to act on between steps."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        # A launcher may pass one signal on twice, so only a lone process takes a second as impatience.
        if received and number == signal.SIGINT and not is_one_of_many():
            raise Interrupted(number)
        received.append(number)

    _deferred.append(received)
    try:
        with handling(note):
            yield received
    finally:
        _deferred.pop()


def waiting_signal() -> int:
    """A signal that has been deferred, or 0."""
    return max((number for received in _deferred for number in received), default=0)


def _pass_on_notice() -> None:
    """Give a scheduler's notice to the launcher's own handler, with which submitit requeues the job."""
    if not set(_NOTICES).isdisjoint(_received):
        for number in _NOTICES:
            if callable(handler := signal.getsignal(number)):
                handler(number, None)


@contextmanager
def exits_refused() -> Iterator[None]:
    """Turn an exit in a user's function into an error, as it would pass for success."""
    real_exit, process = os._exit, os.getpid()

    def never_with_zero(status: int) -> NoReturn:
        if status == 0 and os.getpid() == process:  # a worker that the function has forked may end so
            raise SystemExit(status)
        real_exit(status)

    os._exit = never_with_zero
    try:
        yield
    except SystemExit as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = [frame for frame in frames if not frame.filename.startswith(("<frozen", __file__))][-1]
        raise UserError(
            f"{place.name} ({place.filename}, line {place.lineno}) called exit({error.code!r}) before the run "
            "was finished. Make it return its values."
        ) from error
    finally:
        os._exit = real_exit


def cause_of(error: BaseException) -> str | None:
    """A few lines for the user, or None for a fault of the program, which deserves its traceback."""
    cause = _cause(error)
    return cause and "\n".join([cause, *getattr(error, "__notes__", [])])


def _cause(error: BaseException) -> str | None:
    if isinstance(error, UserError):
        return f"Error: {error}"
    if isinstance(error, Interrupted):
        return f"{error}."
    if is_out_of_memory(error):
        return (
            f"Error: out of memory ({first_line(error)})\n"
            "These need less and keep the result: a lower train.micro_tokens or sampling.batch_tokens, "
            "train.gradient_checkpointing=true, parallel=fsdp on several GPUs.\n"
            "These need less and change it: train.optimizer=adamw_8bit, model.lora.rank=16, with that "
            "model.quantization=nf4, a lower data.max_length. task=plan estimates what each needs."
        )
    if is_one_of_many() and any(sign in str(error) for sign in _LOST_PEER):
        return "Leaving, as another rank has ended; its message gives the cause."
    if is_disk_full(error):
        return f"Error: {first_line(error)}. Free some disk space under run_dir and cache_dir, then repeat the command."
    return None


def report(error: BaseException) -> None:
    """Print an error's cause, or its traceback if it is a fault of the program."""
    cause = cause_of(error)
    if cause is None or os.environ.get("HYDRA_FULL_ERROR") == "1":
        print(printable("".join(traceback.format_exception(error))), end="", file=sys.stderr)
    if cause:
        rank = f"[rank {os.environ.get('RANK')}] " if is_one_of_many() else ""
        print(rank + printable(cause), file=sys.stderr, flush=True)


def tell_other_ranks(error: BaseException) -> None:
    """Let the other ranks, if there are any, know that this one has failed."""
    if is_one_of_many():
        from trainers.distributed.failures import post_failure

        post_failure(printable(cause_of(error) or repr(error)))


def leave(error: BaseException) -> NoReturn:
    """Report an error, tell the other ranks of it, and end the process."""
    report(error)
    code = error.exit_code if isinstance(error, Interrupted) else 1
    tell_other_ranks(error)
    if is_one_of_many():
        # In a sweep Hydra would move this rank on to the next job, and a clean exit can wait on the others.
        if not is_first_rank():
            time.sleep(1)  # if rank 0 failed too, let it record that before the launcher ends it
        exit_at_once(code, with_children=isinstance(error, Abandoned))
    _pass_on_notice()
    if isinstance(error, Abandoned) and _would_linger():
        exit_at_once(code, with_children=True)
    sys.exit(code)


def _would_linger() -> bool:
    """Whether a normal exit would wait for a thread or a process. It waits for a pool's threads even if daemons."""
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    has_thread = any(not thread.daemon or thread.name.startswith(("asyncio_", "ThreadPool")) for thread in others)
    return has_thread or bool(multiprocessing.active_children())


def exit_at_once(code: int, *, with_children: bool) -> NoReturn:
    """End the process without waiting for its threads and, if asked, end the processes that it has started."""
    sys.stdout.flush()
    sys.stderr.flush()
    for child in psutil.Process().children(recursive=True) if with_children else ():
        with suppress(psutil.Error):
            child.kill()
    os._exit(code)
