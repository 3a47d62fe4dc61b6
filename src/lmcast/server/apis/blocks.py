"""The base of the replies that are a list of blocks: a thought, a text, and one for each call."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from lmcast.runtime.requests import Piece
from lmcast.server.apis.base import Json, Reply
from lmcast.server.jobs import Job

Kind: TypeAlias = Literal["thought", "text", "call"]


@dataclass
class Block:
    """One part of an answer, as far as it has come. A call's `text` is its arguments in JSON."""

    index: int
    kind: Kind
    id: str
    name: str = ""  # a call's function
    text: str = ""
    logprobs: list[Json] = field(default_factory=list)
    is_cut_off: bool = False


class BlockReply(Reply):
    """A reply whose stream opens each block, adds to it and closes it, and then opens the next."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.blocks: list[Block] = []
        self.is_cut_off, self._call = False, -1

    def opened(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def grown(self, block: Block, text: str, logprobs: list[Json]) -> list[Json]:
        raise NotImplementedError

    def closed(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def finished(self) -> Json:
        """Return the whole reply, once every block is closed."""
        raise NotImplementedError

    def events(self, index: int, piece: Piece) -> list[Json]:
        events = self._add("thought", piece.reasoning) if piece.reasoning else []
        if piece.text:
            events += self._add("text", piece.text, logprobs=self.logprob_entries(piece))
        for call in piece.tool_calls:
            is_new, self._call = call.index != self._call, call.index
            events += self._add("call", call.arguments, call.name, is_new)
        if piece.finish_reason:
            if not self.blocks:  # clients expect an answer to have some content
                events += self._add("text", "")
            self.is_cut_off = self.blocks[-1].is_cut_off = piece.finish_reason == "length"
            events += self.closed(self.blocks[-1])
        return events

    def whole(self) -> Json:
        self.events(0, self.whole_piece())
        return self.finished()

    def _add(
        self,
        kind: Kind,
        text: str,
        name: str = "",
        is_new: bool = False,
        logprobs: list[Json] | None = None,
    ) -> list[Json]:
        events, blocks = list[Json](), self.blocks
        if is_new or not blocks or blocks[-1].kind != kind:
            events += self.closed(blocks[-1]) if blocks else ()
            blocks.append(Block(len(blocks), kind, self.job.new_id(""), name))
            events += self.opened(blocks[-1])
        blocks[-1].text += text
        blocks[-1].logprobs += logprobs or ()
        return events + self.grown(blocks[-1], text, logprobs or []) if text else events
