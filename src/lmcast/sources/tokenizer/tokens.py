"""Reads the added and special tokens, which a checkpoint may list in any of four files."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Tokenizer

from lmcast.errors import SourceError
from lmcast.sources.folder import Folder

_OLDER_FILES = ("special_tokens_map.json", "added_tokens.json")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# Tokens that are new to the vocabulary get their ids in this order, and those of other roles next.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


@dataclass(frozen=True)
class TokenLists:
    """The added and special tokens of a checkpoint, gathered from all its files."""

    added: list[AddedToken]  # in the order of their ids
    named: dict[str, AddedToken]  # by their roles, such as bos_token
    extra: list[AddedToken]  # special ones that have no role

    @property
    def texts(self) -> dict[str, str]:
        """The text of each token that has a role, by that role."""
        return {role: token.content for role, token in self.named.items()}

    def unnormalised(self) -> "TokenLists":
        """Return these lists with tokens that are matched in the text as it was given."""

        def raw(token: AddedToken) -> AddedToken:
            flags = {flag: getattr(token, flag) for flag in _FLAGS}
            return AddedToken(token.content, **flags | {"normalized": False})

        named = {role: raw(token) for role, token in self.named.items()}
        return TokenLists(list(map(raw, self.added)), named, list(map(raw, self.extra)))


def read_token_lists(folder: Folder, settings: Mapping[str, Any], saved: Tokenizer) -> TokenLists:
    """Gather a checkpoint's added and special tokens.

    If the settings have `added_tokens_decoder`, the two older files are not read.
    """
    listed = settings.get("added_tokens_decoder")
    older = [folder.json(n) if listed is None else {} for n in _OLDER_FILES]
    try:
        named, extra = _special_tokens({**settings, **older[0]})
        special = {token.content for token in (*named.values(), *extra)}
        added = {
            int(id): AddedToken(text, normalized=text not in special, special=text in special)
            for text, id in older[1].items()
        }
        # Here `transformers` drops the tokens that only tokenizer.json has if it rebuilds the
        # tokenizer, and so gives those that follow the wrong ids. lmcast keeps them.
        added |= saved.get_added_tokens_decoder()
        added |= {int(id): _token(entry, False) for id, entry in (listed or {}).items()}
    except (ValueError, LookupError, TypeError, AttributeError) as cause:
        files = "tokenizer_config.json" + "".join(f" or {n}" for n in _OLDER_FILES if folder.has(n))
        raise SourceError(f"in {folder.path}, {files} lists a bad token: {cause!r}") from cause
    return TokenLists([added[id] for id in sorted(added)], named, extra)


def add_tokens(inner: Tokenizer, lists: TokenLists, resets_special_tokens: bool) -> None:
    """Add the listed tokens to a tokenizer, in the order that gives `transformers`' ids."""
    roles, known = set(lists.texts.values()), {token.content for token in lists.added}
    special = [*lists.named.values(), *lists.extra]
    present = set(map(repr, inner.get_added_tokens_decoder().values()))
    tokens = [token for token in lists.added if repr(token) not in present]
    for token in (token for token in tokens if token.content in roles):
        token.special = True
    inner.add_tokens(tokens + [token for token in special if token.content not in known])
    if resets_special_tokens:
        inner.add_tokens([AddedToken(token.content, special=True) for token in special])


def _special_tokens(settings: Mapping[str, Any]) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Return the special tokens that have a role, by role, and a list of the others."""
    roles = {role: settings.get(role) for role in _ROLES}
    roles |= {role: value for role, value in settings.items() if role.endswith("_token")}
    extra = settings.get("extra_special_tokens")
    roles |= settings.get("model_specific_special_tokens") or {}
    roles |= extra if isinstance(extra, dict) else {}
    if not (extra and isinstance(extra, list)):
        extra = settings.get("additional_special_tokens") or []
    named = {r: _token(v, True) for r, v in roles.items() if v and isinstance(v, str | dict)}
    return named, [_token(entry, True) for entry in extra]


def _token(entry: str | Mapping[str, Any], special: bool) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, special=special)
    flags = {flag: entry[flag] for flag in _FLAGS if flag in entry}
    return AddedToken(entry["content"], **(flags | {"special": True} if special else flags))
