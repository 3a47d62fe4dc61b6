"""The terminal side of `lmcast run`: it prints answers and reads the user's messages."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import sys
import time
from collections.abc import Generator, Iterator
from functools import partial
from io import BufferedReader
from typing import TYPE_CHECKING, cast

from lmcast.chat.parts import with_images
from lmcast.cli.shared import note
from lmcast.errors import UsageError
from lmcast.files import read_lines
from lmcast.runtime.chat import Chat
from lmcast.runtime.lengths import PromptTooLong
from lmcast.runtime.prompts import TooManyImages
from lmcast.runtime.requests import Generation, Piece
from lmcast.runtime.runner import Runner
from lmcast.runtime.sampling import Sampling

if TYPE_CHECKING:
    from lmcast.runtime.images import PromptImage

_LONG_PROMPT = 500  # tokens. A shorter one shows its progress only once it has taken a second.


def describe(runner: Runner) -> None:
    """Print the bundle's source, settings, target, device and memory use to standard error."""
    manifest = runner.manifest
    note(f"bundle: {runner.folder}, from {manifest.source.name}")
    note(f"settings: {manifest.settings.in_words}")
    note(f"target: {runner.local.session.target}, on {runner.threads} threads")
    if manifest.device:
        note(f"device: {runner.hardware}")
    note(
        "memory: "
        + ", ".join(f"{name} {size / 1e6:.1f} MB" for name, size in manifest.sizes.items())
    )


class Terminal:
    """A conversation in the terminal. Attached images are sent with the next message."""

    def __init__(self, conversation: Chat, sampling: Sampling, verbose: bool) -> None:
        self._conversation, self._runner = conversation, conversation.runner
        self._sampling, self._verbose = sampling, verbose
        self._attached: list[PromptImage] = []
        self._progress = _Progress()

    def attach(self, path: str) -> None:
        """Open an image, and hold it for the next message."""
        with self._runner.part("preparing images"):
            self._attached.append(image := self._runner.prompts.open_image(path))
        if self._verbose:
            note("{}: {} × {} as {}".format(path[:200], *image.size, image.layout))

    def answer(self, text: str, raw: bool) -> None:
        """Print the answer to one prompt. With `raw`, the chat template is not applied."""
        tokenizer = self._runner.tokenizer
        if not raw and not self._conversation.system and tokenizer and not tokenizer.template:
            note("warning: this model has no chat template, so the prompt is continued as raw text")
            raw = True
        if raw:
            prompt = self._runner.encode(
                with_images(text, self._attached), self._conversation.adapter
            )
            generation = self._runner.generation(prompt, self._sampling)
            self._report_images()
            self._show(self._runner.pieces(generation, self._progress.show), generation)
        else:
            self._take_turn(text)

    def chat(self) -> None:
        """Answer messages and slash commands from standard input, until it ends or says /exit."""
        if not (self._runner.tokenizer and self._runner.tokenizer.template):
            raise UsageError(
                "this model has no chat template, so it cannot chat; use --raw with -p"
            )
        for line in iter(partial(self._next_line, _input_lines()), None):
            if line in ("/exit", "/quit"):
                return
            try:
                if line == "/clear":
                    self._conversation.clear()
                    self._attached.clear()
                elif line.partition(" ")[0] == "/image":
                    self.attach(_unquoted_path(line.removeprefix("/image").strip()))
                    note("The image will be sent with your next message.")
                elif line:
                    self._take_turn(line)
            except UsageError as error:
                note(f"error: {error}")
                if self._attached and isinstance(error, PromptTooLong | TooManyImages):
                    self._attached.clear()
                    note("The images for that message were dropped.")
            except KeyboardInterrupt:
                print(flush=True)

    def _take_turn(self, text: str) -> None:
        turn = self._conversation.ask(text, self._sampling, self._attached, self._progress.show)
        self._report_images()
        if turn.dropped_turns:
            turns = "turn" if turn.dropped_turns == 1 else f"{turn.dropped_turns} turns"
            note(f"The context is full: dropped the oldest {turns}.")
        self._show(turn.pieces, turn.generation)

    def _show(self, pieces: Generator[Piece, None, None], generation: Generation) -> None:
        with self._runner.part("printing"):
            _print_answer(pieces, generation, self._sampling, self._progress)

    def _next_line(self, lines: Iterator[str]) -> str | None:
        with self._runner.part("waiting for input"):
            return next(lines, None)

    def _report_images(self) -> None:
        for image in self._attached:
            note(f"image: {image.layout.tokens} tokens in {image.seconds:.2f} s")
        self._attached = []


def _unquoted_path(text: str) -> str:
    """Return a typed path without the quoting that a terminal adds to a dropped file."""
    if not text:
        raise UsageError("/image takes the path of an image, as in /image photo.jpg")
    with contextlib.suppress(ValueError):
        if not os.path.exists(text) and len(words := shlex.split(text)) == 1:  # noqa: PTH110
            return words[0]
    return text


def _input_lines() -> Iterator[str]:
    """Yield each line of standard input, with a prompt and line editing if it is a terminal."""
    if not sys.stdin.isatty():
        yield from map(str.strip, read_lines(cast(BufferedReader, sys.stdin.buffer), "the input"))
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    note(
        "/image FILE attaches an image, /clear starts a new chat, Ctrl-C stops an answer, "
        "and Ctrl-D exits."
    )
    with contextlib.suppress(EOFError):
        while True:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "").strip()
    note("")


class _Progress:
    """Shows on standard error how much of a long prompt has been read.

    A terminal gets one line that is rewritten and at last erased, and a file one for each tenth.
    """

    def __init__(self) -> None:
        self._start, self._tenths, self._width = 0.0, 0, 0

    def show(self, generation: Generation) -> None:
        self._start = self._start or time.perf_counter()
        done, total = generation.sequence.computed, len(generation.prompt.tokens)
        is_long = total - generation.cached_tokens > _LONG_PROMPT
        if done >= total or not (is_long or time.perf_counter() - self._start > 1):
            return
        text = f"reading the prompt: {done:,} of {total:,} tokens ({100 * done // total}%)"
        if sys.stderr.isatty():
            print(f"\r{text}", end="", file=sys.stderr, flush=True)
            self._width = len(text)
        elif 10 * done // total > self._tenths:
            note(text)
            self._tenths = 10 * done // total

    def close(self) -> None:
        """Erase the line, and be ready for another prompt."""
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)
        self._start, self._tenths, self._width = 0.0, 0, 0


class _Printer:
    """Prints a thought to standard error, and the text and a line for each call to the output."""

    def __init__(self) -> None:
        self._is_thinking = self._has_text = False
        self._calls = 0

    def show(self, piece: Piece) -> None:
        if piece.reasoning:
            heading, self._is_thinking = "" if self._is_thinking else "thought: ", True
            print(heading + piece.reasoning, end="", file=sys.stderr, flush=True)
        if piece.text or piece.tool_calls:
            self._end_thought()
        text, self._has_text = piece.text, self._has_text or bool(piece.text)
        for call in piece.tool_calls:
            if call.index == self._calls:
                text += "}\n" if self._calls else "\n" if self._has_text else ""
                text += f'{{"name": {json.dumps(call.name)}, "arguments": '
                self._calls += 1
            text += call.arguments
        print(text, end="", flush=True)

    def end(self) -> None:
        self._end_thought()
        print("}" if self._calls else "", flush=True)

    def _end_thought(self) -> None:
        if self._is_thinking:
            note("\n")
        self._is_thinking = False


def _print_answer(
    pieces: Generator[Piece, None, None],
    generation: Generation,
    sampling: Sampling,
    progress: _Progress,
) -> None:
    """Print an answer as it is generated, and then its speeds to standard error."""
    times, reason, printer = [time.perf_counter()], None, _Printer()
    with contextlib.closing(pieces), contextlib.closing(progress):
        for piece in pieces:
            progress.close()
            times.append(time.perf_counter())
            printer.show(piece)
            reason = piece.finish_reason
    printer.end()
    prompt_tokens, cached = len(generation.prompt.tokens), generation.cached_tokens
    prefilled, generated = prompt_tokens - cached, len(generation.sequence.tokens) - prompt_tokens
    if reason == "length":
        is_limited = generated == sampling.max_tokens
        cause = f"it reached -n {generated}" if is_limited else "the context is full"
        note(f"The answer was cut off, because {cause}.")
    if generated:
        reused = f" (and {cached} cached)" if cached else ""
        note(f"prefill: {_rate(prefilled, times[1] - times[0])}{reused}")
        note(f"decode: {_rate(generated - 1, times[-1] - times[1])}")
    if generation.drafted:
        note(f"speculation: {generation.accepted} of {generation.drafted} draft tokens accepted")


def _rate(tokens: int, seconds: float) -> str:
    return f"{tokens} tokens in {seconds:.2f} s" + (
        f", {tokens / seconds:.1f} tokens/s" if tokens else ""
    )
