"""A conversation that keeps its cache between turns, and forgets the oldest when it must."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lmcast.errors import UsageError
from lmcast.runtime.prompts import PromptTooLong, TooManyImages
from lmcast.runtime.requests import Generation, Piece
from lmcast.runtime.runner import Runner
from lmcast.runtime.sampling import Sampling
from lmcast.runtime.scheduler import Sequence
from lmcast.text.parts import with_images
from lmcast.text.template import Message

if TYPE_CHECKING:
    from lmcast.runtime.pictures import Picture


@dataclass(frozen=True)
class Turn:
    pieces: Generator[Piece, None, None]
    prompt_tokens: int
    cached_tokens: int  # of the prompt's, those that need not be run again
    dropped_turns: int


class Chat:
    def __init__(self, runner: Runner, system: str | None = None) -> None:
        self._runner = runner
        self._system: list[Message] = (
            [] if system is None else [{"role": "system", "content": system}]
        )
        self._turns: list[tuple[Message, Message]] = []
        self._sequence = Sequence()

    def clear(self) -> None:
        self._turns.clear()

    def ask(self, text: str, sampling: Sampling, pictures: Iterable[Picture] = ()) -> Turn:
        """Start an answer. What is read of it joins the conversation. An error changes nothing."""
        if not text.strip():
            raise UsageError("the prompt is empty")
        question = {"role": "user", "content": with_images(text, pictures)}
        context = self._runner.manifest.settings.context
        limit = context - min(context // 4, sampling.max_tokens or context)  # room for the answer
        for dropped in range(len(self._turns) + 1):
            history = [message for turn in self._turns[dropped:] for message in turn]
            try:
                prompt = self._runner.encode([*self._system, *history, question])
            except (PromptTooLong, TooManyImages):
                if not history:
                    raise
            else:
                if len(prompt.tokens) <= limit or not history:
                    break
        generation = self._runner.generation(prompt, sampling, self._sequence)
        del self._turns[:dropped]
        cached = self._runner.engine.reusable(self._sequence, prompt)
        return Turn(self._answer(question, generation), len(prompt.tokens), cached, dropped)

    def _answer(self, question: Message, generation: Generation) -> Generator[Piece, None, None]:
        answer = ""
        pieces = self._runner.pieces(generation)
        try:
            for piece in pieces:
                answer += piece.text
                yield piece
        finally:
            pieces.close()
            self._turns.append((question, {"role": "assistant", "content": answer}))
