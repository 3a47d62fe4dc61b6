"""How `lmcast run` shows answers, and reads the turns of a chat."""

import contextlib
import sys
import time
from collections.abc import Generator, Iterator

from lmcast.cli.shared import note
from lmcast.errors import UsageError
from lmcast.runtime.chat import Chat
from lmcast.runtime.requests import Piece
from lmcast.runtime.runner import Runner
from lmcast.runtime.sampling import Sampling


def describe(runner: Runner) -> None:
    manifest = runner.manifest
    note(f"bundle: {runner.folder}, from {manifest.source.name}")
    note("settings: " + ", ".join(f"{name} {value}" for name, value in manifest.settings))
    note(f"target: {runner.engine.session.target.target}, on {runner.threads} threads")
    note(
        "memory: "
        + ", ".join(f"{name} {size / 1e6:.1f} MB" for name, size in manifest.buffers.items())
    )


def answer(runner: Runner, text: str, system: str | None, raw: bool, sampling: Sampling) -> None:
    if not raw and system is None and runner.tokenizer and not runner.tokenizer.template:
        note("warning: this model has no chat template, so the prompt is continued as raw text")
        raw = True
    if raw:
        generation = runner.generation(text, sampling)
        _show(runner.pieces(generation), len(generation.prompt), 0, sampling)
    else:
        _take_turn(Chat(runner, system), text, sampling)


def chat(runner: Runner, system: str | None, sampling: Sampling) -> None:
    if not (runner.tokenizer and runner.tokenizer.template):
        raise UsageError("this model has no chat template, so it cannot chat; use --raw with -p")
    conversation = Chat(runner, system)
    for line in _lines():
        if line in ("/exit", "/quit"):
            return
        try:
            if line == "/clear":
                conversation.clear()
            elif line:
                _take_turn(conversation, line, sampling)
        except UsageError as error:
            note(f"error: {error}")
        except KeyboardInterrupt:
            print(flush=True)


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.lstrip("\ufeff").strip() for line in sys.stdin)
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    note("/clear forgets the conversation, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        while True:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "").strip()
    note("")


def _take_turn(conversation: Chat, text: str, sampling: Sampling) -> None:
    turn = conversation.ask(text, sampling)
    if turn.dropped_turns:
        turns = "turn" if turn.dropped_turns == 1 else f"{turn.dropped_turns} turns"
        note(f"The context is full: dropped the oldest {turns}.")
    _show(turn.pieces, turn.prompt_tokens - turn.cached_tokens, turn.cached_tokens, sampling)


def _show(pieces: Generator[Piece, None, None], fed: int, cached: int, sampling: Sampling) -> None:
    times, reason = [time.perf_counter()], None
    with contextlib.closing(pieces):
        for piece in pieces:
            times.append(time.perf_counter())
            print(piece.text, end="", flush=True)
            reason = piece.finish_reason
    print(flush=True)
    drawn = len(times) - 1
    if reason == "length" and drawn != sampling.max_tokens:
        note("The answer was cut off, because the context is full.")
    if drawn:
        reused = f" (and {cached} cached)" if cached else ""
        note(f"prefill: {_rate(fed, times[1] - times[0])}{reused}")
        note(f"decode: {_rate(drawn - 1, times[-1] - times[1])}")


def _rate(tokens: int, seconds: float) -> str:
    return f"{tokens} tokens in {seconds:.2f} s" + (
        f", {tokens / seconds:.1f} tokens/s" if tokens else ""
    )
