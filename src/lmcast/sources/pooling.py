"""Reads how a checkpoint embeds or reranks, from the files of `sentence-transformers`.

Nothing is guessed. Without `modules.json`, a checkpoint is a reranker only if its config names a
classifier with one label, or if its chat template is written for a query and a document.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec

from lmcast.bundle.pooling import Dense, DenseActivation, Messages, Mode, Pooling
from lmcast.errors import SourceError, UsageError
from lmcast.formats import Stored
from lmcast.sources.checkpoint import MODULES_FILE, Checkpoint
from lmcast.sources.file import SourceFile
from lmcast.sources.folder import Folder
from lmcast.sources.safetensors import open_safetensors
from lmcast.sources.tokenizer import SETTINGS_FILE
from lmcast.text.tokenizer import Tokenizer

Value = TypeVar("Value")

_MODEL_FILE, _WEIGHTS = "config_sentence_transformers.json", "model.safetensors"
_TRANSFORMER_FILES = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")]
_MODES: dict[str, Mode] = {"cls": "cls", "mean": "mean", "lasttoken": "last"}
# Older files have a flag for each mode, which is `pooling_mode_` and its name or one of these.
_FLAGS = {"cls_token": "cls", "mean_tokens": "mean"}
_ACTIVATIONS: dict[str, DenseActivation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "GELU": "gelu",
    "SiLU": "silu",
}


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The name of its class, with its package's if that is not `sentence-transformers`."""
        is_known = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_known else self.type

    def file(self, name: str) -> str:
        return f"{self.path}/{name}"


class _Model(msgspec.Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class _Transformer(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False
    modality_config: dict[str, dict[str, Any]] = {}
    processing_kwargs: dict[str, dict[str, Any]] = {}


class _Dense(msgspec.Struct):
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: str = "sentence_embedding"


class _LogitScore(msgspec.Struct):
    true_token_id: int
    false_token_id: int | None = None


def with_pooling(checkpoint: Checkpoint, folder: Folder) -> Checkpoint:
    """Return a checkpoint with the pooling that its folder describes, and any dense layers."""
    if folder.has(MODULES_FILE):
        modules = _read(folder, MODULES_FILE, list[_Module])
        pooling = _from_modules(folder, modules, checkpoint.config)
    elif not (implied := _implied(checkpoint)):
        return checkpoint
    else:
        modules, pooling = [], implied
    own = _read(folder, next(filter(folder.has, _TRANSFORMER_FILES), ""), _Transformer)
    pooling = _with_input_settings(pooling, folder, own, checkpoint.config)
    dense = [folder.file(module.file(_WEIGHTS)) for module in modules if module.kind == "Dense"]

    def open_tensors() -> Mapping[str, Stored] | None:
        layers = {
            f"dense.{index}.{name.removeprefix('linear.')}": view.stored()
            for index, file in enumerate(dense)
            for name, view in open_safetensors(file).items()
        }
        return checkpoint.tensors and {**checkpoint.tensors, **layers}

    tokenizer = checkpoint.tokenizer
    return replace(
        checkpoint,
        pooling=pooling,
        tokenizer=tokenizer.lowercasing() if tokenizer and own.do_lower_case else tokenizer,
        open_tensors=open_tensors,
        other_files=list(dict.fromkeys([*checkpoint.other_files, *_read_files(folder, modules)])),
    )


def _read_files(folder: Folder, modules: list[_Module]) -> list[SourceFile]:
    """Return the files that the pooling has come from."""
    starts = (MODULES_FILE, SETTINGS_FILE, _MODEL_FILE, *_TRANSFORMER_FILES)
    starts += tuple(module.file("") for module in modules)
    return [file for name, file in folder.used.items() if name.startswith(starts)]


def _from_modules(folder: Folder, modules: list[_Module], config: Mapping[str, Any]) -> Pooling:
    """Return the pooling that a list of modules does, or raise SourceError if lmcast cannot."""
    kinds, model = [module.kind for module in modules], _read(folder, _MODEL_FILE, _Model)
    if model.model_type not in ("SentenceTransformer", "CrossEncoder"):
        _refuse(folder, _MODEL_FILE, f"a {model.model_type:.80} is not supported")
    if any(
        module.path in (".", "..") or Path(module.path).name != module.path
        for module in modules[1:]
    ):
        _refuse(folder, MODULES_FILE, "each module's path must name a folder beside it")
    if kinds == ["Transformer"] and _has_classifier(config):
        return Pooling(task="rerank", mode=None)
    if kinds == ["Transformer", "LogitScore"]:
        score = _read(folder, modules[1].file("config.json"), _LogitScore)
        answers = [id for id in (score.true_token_id, score.false_token_id) if id is not None]
        return Pooling(task="rerank", mode="last", answers=answers)
    dense = [module for module in modules if module.kind == "Dense"]
    expected = ["Transformer", "Pooling", *["Dense"] * len(dense)]
    if kinds not in (expected, [*expected, "Normalize"]):
        _refuse(
            folder,
            MODULES_FILE,
            f"the modules are {', '.join(kinds):.200}, but lmcast runs a Transformer, a Pooling, "
            "any Dense layers and then any Normalize",
        )
    settings = _read(folder, name := modules[1].file("config.json"), dict[str, Any], True)
    return Pooling(
        task="rerank" if model.model_type == "CrossEncoder" else "embed",
        mode=_mode(folder, name, settings),
        dense=[_dense(folder, module) for module in dense],
        normalises="Normalize" in kinds,
        dimensions=model.truncate_dim,
        pools_prompt=bool(settings.get("include_prompt", True)),
    )


def _mode(folder: Folder, file: str, settings: Mapping[str, Any]) -> Mode:
    flags = (k.removeprefix("pooling_mode_") for k, v in settings.items() if "_mode_" in k and v)
    given = settings.get("pooling_mode") or [_FLAGS.get(flag, flag) for flag in flags] or "mean"
    named = " and ".join(map(str, given)) if isinstance(given, list) else str(given)
    if named not in _MODES:
        _refuse(folder, file, f"the pooling is {named:.200}, but lmcast has {', '.join(_MODES)}")
    return _MODES[named]


def _dense(folder: Folder, module: _Module) -> Dense:
    layer = _read(folder, name := module.file("config.json"), _Dense, True)
    if not (activation := _ACTIVATIONS.get(layer.activation_function.rpartition(".")[2])):
        _refuse(folder, name, f"the activation {layer.activation_function:.80} is not supported")
    if layer.use_residual or layer.module_input_name != "sentence_embedding":
        _refuse(folder, name, "only a plain layer on the pooled vector is supported")
    if not folder.has(weights := module.file(_WEIGHTS)):
        raise SourceError(
            f"in {folder.name}, the weight file {weights} is missing; if a .bin file is there, "
            "`save_pretrained` in sentence-transformers converts it"
        )
    digest = folder.file(weights).digest
    return Dense(
        width=layer.out_features, has_bias=layer.bias, activation=activation, digest=digest
    )


def _implied(checkpoint: Checkpoint) -> Pooling | None:
    """Return the pooling of a reranker that has no `modules.json`, or None for any other model."""
    tokenizer = checkpoint.tokenizer
    messages = Messages() if tokenizer and _renders_pairs(tokenizer) else None
    if _has_classifier(checkpoint.config):
        return Pooling(task="rerank", mode=None, messages=messages)
    if not (tokenizer and messages):
        return None
    return Pooling(task="rerank", mode="last", answers=yes_and_no(tokenizer), messages=messages)


def yes_and_no(tokenizer: Tokenizer) -> list[int]:
    """Return the tokens with which a language model says whether a document answers a query."""
    ids = [id for word in ("yes", "no") if (id := tokenizer.token_id(word)) is not None]
    if len(ids) < 2:
        raise SourceError("this reranker's vocabulary lacks the token 'yes' or the token 'no'")
    return ids


def _has_classifier(config: Mapping[str, Any]) -> bool:
    """Return whether a config names a classifier of texts with one label, which is a score."""
    labels = config.get("id2label")
    count = len(labels) if isinstance(labels, dict) else config.get("num_labels")
    return "ForSequenceClassification" in str(config.get("architectures")) and count == 1


def _renders_pairs(tokenizer: Tokenizer) -> bool:
    """Return whether the chat template shows a query and a document, and no user's message."""
    if not (template := tokenizer.template) or "document" not in template.source:
        return False
    roles = ("user", "query", "document")
    try:
        text = template.render_plain([{"role": r, "content": f"<{r} probe>"} for r in roles])
    except UsageError:
        return False
    return [f"<{role} probe>" in text for role in roles] == [False, True, True]


def _with_input_settings(
    pooling: Pooling, folder: Folder, own: _Transformer, config: Mapping[str, Any]
) -> Pooling:
    """Return a pooling with the settings by which texts become tokens."""
    model, settings = _read(folder, _MODEL_FILE, _Model), folder.json(SETTINGS_FILE)
    longest = own.max_seq_length or settings.get("model_max_length")  # 1e30 stands for no limit
    if model.default_prompt_name not in (None, *model.prompts):
        _refuse(folder, _MODEL_FILE, "default_prompt_name is not one of the prompts")
    messages = pooling.messages
    if (modality := own.modality_config.get("message")) is not None:
        variables = own.processing_kwargs.get("chat_template", {})
        messages = Messages(takes_parts=modality.get("format") == "structured", variables=variables)
    is_bert = str(settings.get("tokenizer_class") or config.get("model_type"))[:4].lower() == "bert"
    inputs = settings.get("model_input_names")
    return pooling.changed(
        longest=longest if isinstance(longest, int) and 0 < longest < 2**31 else None,
        prompts={name: text or "" for name, text in model.prompts.items()},
        default_prompt=model.default_prompt_name,
        has_token_types="token_type_ids" in inputs if isinstance(inputs, list) else is_bert,
        messages=messages,
    )


def _read(folder: Folder, name: str, kind: type[Value], is_required: bool = False) -> Value:
    """Return a JSON file's content, or the defaults if it is absent and not required."""
    try:
        if is_required or (name and folder.has(name)):
            return msgspec.json.decode(folder.text(name), type=kind)
        return msgspec.convert({}, kind)
    except (msgspec.MsgspecError, RecursionError) as cause:
        raise SourceError(f"{folder.path / name} is not valid: {cause}") from cause


def _refuse(folder: Folder, file: str, finding: str) -> NoReturn:
    raise SourceError(f"in {folder.path / file}, {finding}")
