"""A conversation with a model, which drops its oldest turns when the context fills up."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from lmcast.chat.conversation import Conversation
from lmcast.chat.parts import with_images
from lmcast.errors import UsageError
from lmcast.runtime.lengths import PromptTooLong
from lmcast.runtime.prompts import TooManyImages
from lmcast.runtime.requests import Generation, Piece, Result
from lmcast.runtime.runner import OnWait, Runner
from lmcast.runtime.sampling import Sampling
from lmcast.text.template import Message

if TYPE_CHECKING:
    from lmcast.runtime.images import PromptImage

_DEFAULT_SETTINGS = Conversation([])


@dataclass(frozen=True)
class Turn:
    """An answer that has been started. It is generated as `pieces` is read."""

    pieces: Generator[Piece, None, None]
    generation: Generation
    dropped_turns: int  # how many of the oldest turns were forgotten to make room for it


class Chat:
    """A system message and the turns so far, for `lmcast run`."""

    def __init__(
        self,
        runner: Runner,
        system: str | None = None,
        adapter: str | None = None,
        settings: Conversation = _DEFAULT_SETTINGS,
    ) -> None:
        """Start with no turns. Each prompt is `settings`, with the messages so far."""
        runner.prompts.adapter(adapter)  # refuses an unknown name now, and not at the first turn
        self.runner, self.adapter, self._settings = runner, adapter, settings
        self.system: list[Message] = (
            [] if system is None else [{"role": "system", "content": system}]
        )
        self._turns: list[tuple[Message, Message]] = []

    def clear(self) -> None:
        """Forget every turn, and keep the system message."""
        self._turns.clear()

    def ask(
        self,
        text: str,
        sampling: Sampling,
        images: Iterable[PromptImage] = (),
        on_wait: OnWait | None = None,
    ) -> Turn:
        """Start the answer to a user's message.

        As much of the answer as the caller reads joins the conversation. If this call raises an
        error, the conversation is unchanged.
        """
        if not text.strip():
            raise UsageError("the prompt is empty")
        question = {"role": "user", "content": with_images(text, images)}
        context = self.runner.manifest.settings.context
        limit = context - min(context // 4, sampling.max_tokens or context)  # room for the answer
        for dropped in range(len(self._turns) + 1):
            history = [message for turn in self._turns[dropped:] for message in turn]
            messages = [*self.system, *history, question]
            try:
                prompt = self.runner.encode(
                    replace(self._settings, messages=messages), self.adapter
                )
            except (PromptTooLong, TooManyImages):
                if not history:
                    raise
            else:
                if len(prompt.tokens) <= limit or not history:
                    break
        generation = self.runner.generation(prompt, sampling)
        del self._turns[:dropped]
        pieces = self.runner.pieces(generation, on_wait)
        return Turn(self._answer(question, pieces), generation, dropped)

    def _answer(
        self, question: Message, pieces: Generator[Piece, None, None]
    ) -> Generator[Piece, None, None]:
        read: list[Piece] = []
        try:
            for piece in pieces:
                read.append(piece)
                yield piece
        finally:
            pieces.close()
            self._turns.append((question, Result.of(read).message))
