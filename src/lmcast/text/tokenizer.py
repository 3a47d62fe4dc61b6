"""Text to token ids and back, as a checkpoint's `tokenizer.json` defines it."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import tokenizers

from lmcast.errors import UsageError
from lmcast.text.template import ChatTemplate


class Tokenizer:
    def __init__(
        self, definition: str, special_tokens: Mapping[str, str], template: ChatTemplate | None
    ) -> None:
        """`special_tokens` maps roles such as `bos_token` to their text."""
        self.definition, self.special_tokens, self.template = definition, special_tokens, template
        self._inner = tokenizers.Tokenizer.from_str(definition)
        # Files saved during training often still ask for these.
        self._inner.no_truncation()
        self._inner.no_padding()

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        """With `add_special`, a tokenizer that adds BOS gives one, even if the text has it too."""
        try:
            text.encode()
        except UnicodeEncodeError as cause:
            raise UsageError(
                f"the prompt is not valid Unicode at character {cause.start}"
            ) from cause
        encoding = self._inner.encode(text, add_special_tokens=add_special)
        ids: list[int] = encoding.ids
        is_doubled = len(ids) > 1 and ids[0] == ids[1] and encoding.sequence_ids[0] is None
        return ids[1:] if is_doubled else ids

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens give no text, and nor do a padded vocabulary's extra ids."""
        text: str = self._inner.decode(ids, skip_special_tokens=True)
        return text

    def token(self, id: int) -> str | None:
        found: str | None = self._inner.id_to_token(id) if 0 <= id < 2**32 else None
        return found

    def token_id(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(token)
        return found

    @cached_property
    def longest_token(self) -> int:
        """In characters. It bounds how much text can fit a context."""
        return max(map(len, self._inner.get_vocab()), default=1)
