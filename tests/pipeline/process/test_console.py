import io
import queue
import threading
from contextlib import redirect_stdout
from types import SimpleNamespace

from rich.console import Console

from pipeline.process import console


def test_on_a_terminal_a_bar_shows_inside_another_and_goes_when_it_ends(monkeypatch):
    terminal = Console(file=io.StringIO(), force_terminal=True, width=80, color_system=None, _environ={})
    monkeypatch.setattr(console, "console", terminal)

    def shown(bar):
        with terminal.capture() as screen:
            terminal.print(bar.live.live.renderable)
        return screen.get()

    with console.progress("Step", 8, 2) as outer:
        outer(note="[loss]")
        with console.progress("Evaluation", 5) as inner:
            inner(4)
            both = shown(outer)
        alone = shown(outer)
    assert "3/8  [loss]" in both and "4/5" in both
    assert "3/8" in alone and "4/5" not in alone


def test_a_silence_is_broken_with_the_innermost_work_until_the_job_ends(monkeypatch):
    lines, threads = queue.Queue(), threading.active_count()
    monkeypatch.setattr(console, "_MAX_SILENCE", 0.01)
    monkeypatch.setattr("sys.stdout", SimpleNamespace(write=lambda text: lines.put(text.strip()), flush=int))

    def wait_for(start):
        return next(line for line in iter(lambda: lines.get(timeout=60), None) if line.startswith(start))

    with console.activity("Working"):
        with console.activity("Loading"):
            assert wait_for("Loading").endswith("so far")
        with console.progress("Step", 8, 2):
            assert wait_for("Step") == "Step 2/8"
        with redirect_stdout(captured := io.StringIO()):
            assert wait_for("Working").endswith("so far")
    assert not captured.getvalue() and threading.active_count() == threads


def test_bitsandbytes_does_not_ask_for_a_kernel_that_is_never_called(caplog):
    from bitsandbytes.backends.cpu import ops

    caplog.clear()
    console.route_warnings()
    ops.logger.warning("Failed to load CPU gemm_4bit_forward")
    ops.logger.error("A fault")
    assert caplog.messages == ["A fault"]
