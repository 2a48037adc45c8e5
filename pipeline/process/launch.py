"""The launcher's settings, signal handling, and how a job reports an error and exits."""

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
from pipeline.process.console import is_main_rank, printable
from trainers.runtime.memory import is_out_of_memory

_UNSUPPORTED = {
    "ACCELERATE_USE_FSDP": "accelerate's FSDP plugin is not used. Launch with --multi_gpu and set parallel=fsdp.",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed is not supported. Launch with --multi_gpu and set parallel=fsdp.",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM is not supported. Launch with --multi_gpu and set parallel=fsdp.",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "A parallelism config is not supported. Remove it and set parallel=fsdp.",
}
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")
# A scheduler sends a notice before a time limit or a pre-emption. Windows has none, and it alone has Ctrl-Break.
_NOTICES = [getattr(signal, name) for name in ("SIGUSR2", "SIGUSR1") if hasattr(signal, name)]
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGBREAK", signal.SIGTERM), *_NOTICES}
_received: list[int] = []  # every signal that this job has had
_deferred: list[list[int]] = []  # the deferred signals of each active `defer_signals` block


class Interrupted(BaseException):
    """A signal asked the run to stop."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}")
        self.signal_number, self.exit_code = signal_number, 128 + signal_number


class Abandoned(Interrupted):
    """A signal interrupted a reward call, which may have left threads running. All ranks raise this together."""


def is_distributed() -> bool:
    """Whether this process was launched as one of several ranks."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def apply_launch_settings(config: Config) -> None:
    """Apply the options of `accelerate launch` to the config, and reject unsupported ones. None is ignored."""
    for name, problem in _UNSUPPORTED.items():
        if os.environ.get(name, "").lower() in ("1", "true"):
            raise UserError(problem)
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        raise UserError("A dynamo backend is not supported. Launch with --dynamo_backend no.")
    if os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1") != "1":
        raise UserError("Leave out --gradient_accumulation_steps: train.batch_size is the whole step's size.")
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if precision in ("bf16", "fp16") and config.train.precision in ("auto", precision):
        config.train.precision = precision
    elif precision != "no":
        raise UserError(
            f"--mixed_precision {precision} does not go with train.precision={config.train.precision}. "
            "Launch with --mixed_precision no, and set train.precision to fp32, bf16 or fp16."
        )


@contextmanager
def handle_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Send the stop signals to `handler` within the block. Outside the main thread this does nothing."""

    def handle(number: int, frame: FrameType | None) -> None:
        _received.append(number)
        handler(number, frame)

    with ExitStack() as stack:
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) is not None:  # a handler installed outside Python cannot be restored
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise Interrupted(number)


def interrupt_on_signals() -> AbstractContextManager[None]:
    """Make a stop signal raise Interrupted at once. Outside the training loop there is nothing to save."""
    _received.clear()
    return handle_signals(_interrupt)


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Collect stop signals in the yielded list, so that the training loop can act on them between steps."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C stops at once, but only in a single process, since a launcher may forward a signal twice.
        if received and number == signal.SIGINT and not is_distributed():
            raise Interrupted(number)
        received.append(number)

    _deferred.append(received)
    try:
        with handle_signals(note):
            yield received
    finally:
        _deferred.pop()


def deferred_signal() -> int:
    """A signal that has been deferred, or 0."""
    return max((number for received in _deferred for number in received), default=0)


def _forward_notice() -> None:
    """Forward a scheduler's notice to the launcher's own handler, with which submitit requeues the job."""
    if not set(_NOTICES).isdisjoint(_received):
        for number in _NOTICES:
            if callable(handler := signal.getsignal(number)):
                handler(number, None)


@contextmanager
def forbid_exit() -> Iterator[None]:
    """Turn an exit in a user function into an error, since it would look like a successful run."""
    real_exit, process = os._exit, os.getpid()

    def checked_exit(status: int) -> NoReturn:
        if status == 0 and os.getpid() == process:  # a forked worker may exit with 0
            raise SystemExit(status)
        real_exit(status)

    os._exit = checked_exit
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
    """A short explanation for the user, or None for a bug, which is shown with its traceback."""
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
    if is_distributed() and any(sign in str(error) for sign in _LOST_PEER):
        return "Leaving, as another rank has ended; its message gives the cause."
    if is_disk_full(error):
        return f"Error: {first_line(error)}. Free some disk space under run_dir and cache_dir, then repeat the command."
    return None


def report(error: BaseException) -> None:
    """Print an error's explanation, or its traceback if it is a bug."""
    cause = cause_of(error)
    if cause is None or os.environ.get("HYDRA_FULL_ERROR") == "1":
        print(printable("".join(traceback.format_exception(error))), end="", file=sys.stderr)
    if cause:
        rank = f"[rank {os.environ.get('RANK')}] " if is_distributed() else ""
        print(rank + printable(cause), file=sys.stderr, flush=True)


def tell_other_ranks(error: BaseException) -> None:
    """Let the other ranks, if there are any, know that this one has failed."""
    if is_distributed():
        from trainers.distributed.failures import post_failure

        post_failure(printable(cause_of(error) or repr(error)))


def leave(error: BaseException) -> NoReturn:
    """Report an error, tell the other ranks of it, and end the process."""
    report(error)
    code = error.exit_code if isinstance(error, Interrupted) else 1
    tell_other_ranks(error)
    if is_distributed():
        # In a sweep Hydra would move this rank on to the next job, and a clean exit can wait on the others.
        if not is_main_rank():
            time.sleep(1)  # if rank 0 failed too, let it record that before the launcher ends it
        hard_exit(code, with_children=isinstance(error, Abandoned))
    _forward_notice()
    if isinstance(error, Abandoned) and _exit_would_block():
        hard_exit(code, with_children=True)
    sys.exit(code)


def _exit_would_block() -> bool:
    """Whether a normal exit would wait for a thread or a process. It waits even for a pool's daemon threads."""
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    has_thread = any(not thread.daemon or thread.name.startswith(("asyncio_", "ThreadPool")) for thread in others)
    return has_thread or bool(multiprocessing.active_children())


def hard_exit(code: int, *, with_children: bool) -> NoReturn:
    """Exit without waiting for threads. With `with_children`, kill the child processes first."""
    sys.stdout.flush()
    sys.stderr.flush()
    for child in psutil.Process().children(recursive=True) if with_children else ():
        with suppress(psutil.Error):
            child.kill()
    os._exit(code)
