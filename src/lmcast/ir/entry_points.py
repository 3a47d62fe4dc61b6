"""The names of a model's entry points, and of their inputs and outputs.

An entry point is a graph that the runtime can run. The graphs, the manifest, the Python runtime
and the C runtime all take these names from here.
"""

from enum import StrEnum


class Entry(StrEnum):
    """An entry point of a model."""

    STEP = "step"  # one step of the text model, on a table of rows
    TOWER = "tower"  # one run of the image tower, whose rows are patches
    CROSS = "cross"  # stores the keys and values that cross-attention takes from an image
    DRAFT = "draft"  # the head for multi-token prediction, on the rows of a step

    def tensor_name(self, name: str) -> str:
        """Return the graph's name for an input or output. Only a step's have no prefix."""
        return str(name) if self is Entry.STEP else f"{self}.{name}"

    def short_name(self, tensor_name: str) -> str:
        """Return the name of an input or output without this entry point's prefix."""
        return tensor_name.removeprefix(f"{self}.")


class InputName(StrEnum):
    """An input that the runtime fills. Each is one int32 for each row, unless it says otherwise.

    An entry point has only the inputs that its graph reads. It also has a block table for each
    kind of state, and a tower has whichever further inputs its tiler gives.
    """

    TOKENS = "tokens"
    POSITIONS = "positions"  # the row's position in its sequence
    # M-RoPE's position of the row along each axis. They differ only within an image.
    ROPE_TIME = "rope_time"
    ROPE_HEIGHT = "rope_height"
    ROPE_WIDTH = "rope_width"
    SLOTS = "slots"  # the row's sequence, as a row of the block tables
    WANTED = "wanted"  # the indices of the rows that get results
    ADAPTERS = "adapters"  # the row's LoRA adapter, counted from 1, or 0 for none
    WANTED_ADAPTERS = "wanted_adapters"  # the same for each wanted row
    LONG_ROPE = "long_rope"  # 1 if the row's sequence is past LongRoPE's original length
    GIVEN = "given"  # 1 if the row's embedding is given, and its token is not looked up
    EMBEDDINGS = "embeddings"  # float32: the given embedding, or a row of the tower's results
    FIRSTS = "firsts"  # the first position that the row attends to, where that is not causal
    LASTS = "lasts"  # the last position that the row attends to, where that is not causal
    AFTER_IMAGE = "after_image"  # 1 if the sequence has an image at or before the row
    PIXELS = "pixels"  # float32: the values of a patch
    TABLE = "table"  # the block table of a tower's or an encoder's keys and values
    ENDS = "ends"  # in an encoder, the last position of the row's text
    PLACES = "places"  # the row's entry in a table of learned positions
    TOKEN_TYPES = "token_types"  # 1 if the row is of the second text of a pair
    POOLED_FROM = "pooled_from"  # the first position of the row's text that is pooled


# The positions by which M-RoPE rotates, in the order of its axes.
MROPE_INPUTS = InputName.ROPE_TIME, InputName.ROPE_HEIGHT, InputName.ROPE_WIDTH


class OutputName(StrEnum):
    """An output that a run may ask for. It has a row for each wanted row, by default of float32."""

    LOGITS = "logits"
    POOLED = "pooled"  # in place of logits, a text's vector or a pair's score
    TOKEN = "token"  # int32: the greedy token, or −1 if a logit is not finite; only a GPU gives it
    HIDDEN = "hidden"  # the embedding and each layer's result, as [rows, 1 + layers, width]
    LAST_LAYER = "last_layer"  # the last layer's result for all of a step's rows, wanted or not
    DRAFT_LOGITS = "draft_logits"  # the draft head's prediction of the token after the next
    DRAFT_HIDDEN = "draft_hidden"  # the draft head's result, from which it predicts one further
    RESULTS = "results"  # the tower's embeddings for the text model
