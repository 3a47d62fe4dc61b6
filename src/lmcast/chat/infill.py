"""Prompts that ask a code model to fill in the middle, between a prefix and a suffix."""

from dataclasses import dataclass

from lmcast.errors import OptionError
from lmcast.text.tokenizer import Tokenizer

# The tokens before the prefix, before the suffix and before the middle.
_LAYOUTS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
)
# A middle may end with one of these, which a chat model's config need not list as an end token.
_ENDS = (
    "<|endoftext|>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<|repo_name|>",
    "<file_sep>",
    "▁<EOT>",
)


@dataclass(frozen=True)
class Infill:
    """The texts on both sides of a gap that the answer is to fill."""

    prefix: str
    suffix: str

    def text(self, tokenizer: Tokenizer) -> str:
        """Return the raw prompt. Raise OptionError if the model has no tokens for it."""
        added = tokenizer.added_tokens
        for layout in (layout for layout in _LAYOUTS if added.keys() >= set(layout)):
            prefix, suffix = (
                tokenizer.escape(tokenizer.escape(text), frozenset(layout))
                for text in (self.prefix, self.suffix)
            )
            return layout[0] + prefix + layout[1] + suffix + layout[2]
        if added.keys() >= {"[PREFIX]", "[SUFFIX]"}:  # Mistral's layout has the suffix first
            return f"[SUFFIX]{tokenizer.escape(self.suffix)}[PREFIX]{tokenizer.escape(self.prefix)}"
        raise OptionError(
            "suffix", "suffix is not supported by this model, which has no tokens to fill a middle"
        )


def infill_ends(tokenizer: Tokenizer) -> frozenset[int]:
    """Return the tokens that end a middle, beside the model's end tokens."""
    added = tokenizer.added_tokens
    layouts = (token for layout in _LAYOUTS for token in layout)
    return frozenset(added[text] for text in (*_ENDS, *layouts) if text in added)
