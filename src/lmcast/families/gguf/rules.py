"""The key rules that several text models share, apart from RoPE's."""

from dataclasses import dataclass

from lmcast.families.gguf.keys import Export, Rule, TextKeys, Values
from lmcast.nn.config import ACTIVATIONS, FULL, SLIDING, Activation, Config

WINDOW_KEY, PATTERN_KEY = "attention.sliding_window", "attention.sliding_window_pattern"
_WIDTH_KEY, SHARED_WIDTH_KEY = "expert_feed_forward_length", "expert_shared_feed_forward_length"


def _read_sizes(keys: TextKeys, fields: Values) -> Values:
    is_tied = "output.weight" not in keys.file.tensors
    has_bias = keys.any_layer_has("attn_output.bias") or keys.any_layer_has("attn_q.bias")
    # A model with experts in every layer need not state the width of a plain MLP.
    expert_width = keys.by_layer(_WIDTH_KEY)[:1] if keys.has(_WIDTH_KEY) else []
    return {
        "vocab_size": keys.file.shape("token_embd.weight" if is_tied else "output.weight")[0],
        "tie_word_embeddings": is_tied,
        "hidden_size": keys.width,
        "intermediate_size": keys.by_layer("feed_forward_length", *expert_width)[0],
        "num_hidden_layers": keys.layers,
        "num_attention_heads": keys.heads,
        "num_key_value_heads": max(keys.by_layer("attention.head_count_kv", keys.heads)) or 1,
        "head_dim": keys.head_size,
        "max_position_embeddings": keys.context,
        "attention_bias": has_bias,
        "num_local_experts": keys.integer("expert_count", 0),
        "pad_token_id": None,
    }


def _write_sizes(config: Config, export: Export) -> Values:
    # Where layers differ, these keys describe the global layers, of which the last layer is one.
    heads, kv_heads, head_size = config.heads(config.num_hidden_layers - 1)
    return {
        "block_count": config.num_hidden_layers,
        "context_length": export.context,
        "vocab_size": config.vocab_size,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
    }


# The sizes that every text model has.
SIZES = Rule(_read_sizes, _write_sizes)


@dataclass(frozen=True)
class DraftLayers:
    """A rule for the multi-token-prediction layers, which `block_count` includes."""

    field: str

    def read(self, keys: TextKeys, fields: Values) -> Values:
        if not 0 <= (count := keys.integer("nextn_predict_layers", 0)) < keys.layers:
            keys.fail(f"nextn_predict_layers is {count}, but block_count is {keys.layers}")
        return {"num_hidden_layers": keys.layers - count, self.field: count}

    def write(self, config: Config, export: Export) -> Values:
        return {}


def _require_heads_fill_width(config: Config, export: Export) -> Values:
    heads, _, head_size = config.heads(0)
    if heads * head_size != config.hidden_size:
        export.refuse("has heads that are together as wide as the model")
    return {}


# For an architecture whose query projection llama.cpp takes to be square.
HEADS_FILL_WIDTH = Rule(write=_require_heads_fill_width)


@dataclass(frozen=True)
class Experts:
    """A rule for the numbers of experts. Its fields name those of the config."""

    count: str = "num_local_experts"
    active: str = "num_experts_per_tok"
    width: str | None = None  # None if it is `intermediate_size`, and has no key of its own

    def read(self, keys: TextKeys, fields: Values) -> Values:
        if not (count := keys.integer("expert_count", 0)):
            return {}
        found = {self.count: count, self.active: keys.integer("expert_used_count")}
        return found | ({self.width: max(keys.by_layer(_WIDTH_KEY))} if self.width else {})

    def write(self, config: Config, export: Export) -> Values:
        if not (routing := config.routing):
            return {}
        width = {_WIDTH_KEY: getattr(config, self.width)} if self.width else {}
        return {"expert_count": routing.count, "expert_used_count": routing.active} | width


@dataclass(frozen=True)
class Fixed:
    """A rule for a config field that has no key, because llama.cpp builds one value in."""

    field: str
    value: object

    def read(self, keys: TextKeys, fields: Values) -> Values:
        return {self.field: self.value}

    def write(self, config: Config, export: Export) -> Values:
        if (found := getattr(config, self.field)) != self.value:
            export.refuse(f"always has {self.field} = {self.value}, and not {found}")
        return {}


# The value of `expert_gating_func` for scores that are sigmoids.
SIGMOID_GATING = 2


@dataclass(frozen=True)
class FixedActivation:
    """A rule that refuses to export any MLP activation but the one that llama.cpp builds in.

    No key holds the activation, so the config's default must be this one too.
    """

    field: str
    activation: Activation

    def read(self, keys: TextKeys, fields: Values) -> Values:
        return {}

    def write(self, config: Config, export: Export) -> Values:
        found = getattr(config, self.field, self.activation)
        if ACTIVATIONS[found] != ACTIVATIONS[self.activation]:
            export.refuse(f"does not have the activation {found}")
        return {}


@dataclass(frozen=True)
class SlidingWindow:
    """A rule for the fields `sliding_window` and `layer_types`."""

    # If the file gives no pattern, every `period`-th layer is global. With 0, all layers slide.
    period: int = 0
    # Whether llama.cpp applies the window in this architecture.
    is_applied: bool = False

    def read(self, keys: TextKeys, fields: Values) -> Values:
        window = keys.integer(WINDOW_KEY, 0)
        if keys.has(PATTERN_KEY, list):
            pattern = keys.by_layer(PATTERN_KEY)
        else:
            period = keys.integer(PATTERN_KEY, self.period)
            pattern = [not period or (layer + 1) % period for layer in range(keys.layers)]
        types = [SLIDING if window and slides else FULL for slides in pattern]
        return {"sliding_window": window or None, "layer_types": types}

    def write(self, config: Config, export: Export) -> Values:
        windows = [config.window(layer) or 0 for layer in range(config.num_hidden_layers)]
        if not (window := max(windows)):
            return {}
        if not self.is_applied and window < export.context:
            export.differences.append(
                "ignores the sliding window, which matters unless you export with "
                f"--context {window}"
            )
        return {WINDOW_KEY: window, PATTERN_KEY: list(map(bool, windows))}
