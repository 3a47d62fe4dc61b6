"""The compile options, their limits and their defaults."""

import difflib
import math
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    PrivateAttr,
    ValidationError,
    field_validator,
)

from lmcast.bundle.fitting import MOST_KV_TOKENS
from lmcast.bundle.fixed import OFFLOAD_OPTIONS, listed, with_auto_implied
from lmcast.bundle.manifest import (
    AUTO,
    CPU,
    CPU_LAYOUT_DEVICES,
    KEPT,
    NATIVE,
    LoadLimits,
    Settings,
    canonical_device,
)
from lmcast.bundle.pooling import Task
from lmcast.devices.protocol import Device
from lmcast.devices.registry import arithmetic_of, find_device
from lmcast.errors import UsageError, explain
from lmcast.files import expanded
from lmcast.formats import weight_format
from lmcast.formats.arithmetic import UNSTATED, Arithmetic
from lmcast.formats.paged import ELEMENTS
from lmcast.ir.entry_points import Entry
from lmcast.ir.paged import BLOCK_SIZE, offered_ops
from lmcast.kernels.cpu.targets import TABLES, InstructionTable
from lmcast.native import host
from lmcast.nn.state import Limits
from lmcast.progress import Workers
from lmcast.quantise.recipe import read_recipe
from lmcast.units import read_count, read_size

# Float32 holds every position up to here exactly, which RoPE's angles rely on.
LONGEST_CONTEXT = 1 << 24

# The context that a plan shows, and that a bundle with fixed sizes gets, if none is given.
DEFAULT_CONTEXT = 4096

# The prompt rows in a step, by default. Each of a model's experts gets only a share of them.
DEFAULT_CHUNK, EXPERTS_CHUNK = 128, 512

# An encoder's step has this many rows by default, and a slot for a text in every few of them.
ENCODER_CHUNK, _ROWS_PER_SLOT = 512, 16

# A model with fewer parameters loses too much at four bits, so its default is int8.
SMALL_MODEL = 1e9

_LLAMA_CPP_NAMES = {"n_gpu_layers": "ngl", "gpu_layers": "ngl", "ctx_size": "context"}


def _known_format(name: str) -> str:
    if not weight_format(name):
        raise ValueError("expected a format such as f16, int8, int5g64 or nl4g32k")
    return name


def _file(name: object) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise ValueError("expected a file's path")
    return expanded(name).absolute()


def _source(name: object) -> str:
    """Return a source's whole path or, if there is no such file, its name as it was given."""
    path = _file(name)
    return name if isinstance(name, str) and not (name and path.exists()) else str(path)


def _adapter_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.:/@+-]{0,127}", name):
        raise ValueError("expected a name of letters, digits and . : / @ + - _")
    return name


def _op_kind(name: str) -> str:
    if name not in (kinds := [*offered_ops(), Entry.TOWER]):
        raise ValueError(f"expected one of {', '.join(kinds)}")
    return name


def _target(name: str) -> str:
    if name not in (NATIVE, *TABLES):
        raise ValueError(f"expected one of {NATIVE}, {', '.join(TABLES)}")
    return name


def _flag_or_file(value: object) -> bool | Path:
    return value if isinstance(value, bool) else _file(value)


Bytes = Annotated[int, BeforeValidator(read_size)]
Tokens = Annotated[int, BeforeValidator(read_count)]
File = Annotated[Path, PlainValidator(_file)]


class Options(BaseModel):
    """The compile options as the user gave them. None means a default that depends on the model."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    quant: Literal["f32", "f16", "bf16", "int8", "int6", "int5", "int4"] | None = None
    group: Literal[32, 64, 128] = 32
    activations: Literal["int8", "float"] = "int8"
    calibrate: Annotated[bool | Path, PlainValidator(_flag_or_file)] = False
    recipe: File | None = None
    size: Bytes | None = None
    formats: dict[str, Annotated[str, AfterValidator(_known_format)]] = {}  # from a recipe
    mmproj: File | None = None
    base: Annotated[str, PlainValidator(_source)] | None = None
    lora: dict[Annotated[str, AfterValidator(_adapter_name)], File] = Field(
        default={}, max_length=256
    )
    lora_base: Annotated[list[str], BeforeValidator(listed)] = []
    kv: Literal["f32", "f16", "bf16", "int8"] | None = None
    context: Tokens | None = Field(default=None, le=LONGEST_CONTEXT)  # 0 is the model's own
    batch: int = Field(default=8, ge=1, le=1024)
    chunk: int | None = Field(default=None, ge=1, le=8192)
    images: int = Field(default=4, ge=0, le=64)
    tower_tokens: Tokens | None = Field(default=None, ge=1)
    kv_tokens: Tokens | None = Field(default=None, ge=1, le=MOST_KV_TOKENS)
    memory: Bytes | None = None
    target: Annotated[list[Annotated[str, AfterValidator(_target)]], BeforeValidator(listed)] = []
    os: Annotated[list[Literal["linux", "macos", "windows"]], BeforeValidator(listed)] = []
    executable: bool = False
    device: Annotated[str, AfterValidator(canonical_device)] = CPU
    offload: Literal["all", "cost"] = "all"
    ngl: int = Field(default=-1, ge=-1)
    cpu_moe: bool = False
    n_cpu_moe: int = Field(default=0, ge=0)
    on_cpu: Annotated[list[Annotated[str, AfterValidator(_op_kind)]], BeforeValidator(listed)] = []
    split: Literal["layers"] | None = None
    shards: int = Field(default=1, ge=1, le=256)
    only: Annotated[list[str], BeforeValidator(listed)] = []
    stop_after: str | None = None
    sample_prompt: str | None = Field(default=None, min_length=1)
    jobs: int | None = Field(default=None, ge=1, le=1024)
    _weights_device: str | None = PrivateAttr(default=None)
    _given_device: Device | None = PrivateAttr(default=None)
    _resume_points: bool = PrivateAttr(default=True)
    _is_device_automatic: bool = PrivateAttr(default=False)
    _is_for_one_sequence: bool = PrivateAttr(default=False)
    _is_divided: bool = PrivateAttr(default=False)

    @field_validator("lora", mode="before")
    @classmethod
    def _named_paths(cls, lora: object) -> object:
        """Turn the command line's list of NAME=PATH into a mapping."""
        if not isinstance(lora, list | tuple | str):
            return lora
        pairs = [str(item).partition("=") for item in ([lora] if isinstance(lora, str) else lora)]
        if not all(path for _, _, path in pairs):
            raise ValueError("expected NAME=PATH")
        if len(named := {name: path for name, _, path in pairs}) < len(pairs):
            raise ValueError("two adapters have one name")
        return named

    @property
    def tables(self) -> list[InstructionTable]:
        """The instruction tables of the targets to build, best first.

        `native` brings only tables that this CPU can run, and only it is tuned for this CPU's
        vendor. It wins if the same target is also named.
        """
        named = [name for name in self.target if name != NATIVE]
        chosen = {n: TABLES[n] for name in named for n in (name, *TABLES[name].also_builds)}
        if NATIVE in self.target or not named:
            here = [t for t in TABLES.values() if not host.missing_features(t.machine, t.features)]
            for table in (t for t in here if t is here[0] or t.name in here[0].also_builds):
                chosen[table.name] = table.by_vendor.get(host.vendor(), table)
        return [chosen[name] for name in TABLES if name in chosen]

    @property
    def table(self) -> InstructionTable:
        """The best target's instruction table, which plans and listings show."""
        return self.tables[0]

    @property
    def systems(self) -> list[str]:
        """The operating systems to build for, by default this one."""
        return sorted(set(self.os)) or [host.system()]

    @property
    def makes_bundle(self) -> bool:
        """Whether the output is a bundle, and not the loose files of some programs."""
        return not self.only and self.stop_after is None

    @property
    def is_resizable(self) -> bool:
        """Whether the loader may choose the bundle's sizes, because no program depends on them."""
        device = self.device.partition(":")[0]
        return device in (CPU, *CPU_LAYOUT_DEVICES) and self.shards == 1 and not self.split

    @property
    def weights_device(self) -> str:
        """The device for which the weights' formats are chosen."""
        return self._weights_device or self.device

    @property
    def arithmetic(self) -> Arithmetic:
        """The formats that the device states, for which the weights are chosen."""
        if self.weights_device == CPU:
            return UNSTATED
        return arithmetic_of(self._given_device or find_device(self.weights_device))

    def new_device(self) -> Device | None:
        """Return the device to compile for, or None for the CPU alone."""
        return None if self.device == CPU else self._given_device or find_device(self.device)

    def for_device(self, device: Device) -> "Options":
        """Return the same options for a device that no name finds."""
        changed = self.model_copy(update={"device": device.name})
        changed._given_device = device
        return changed

    def for_weights_alone(self) -> "Options":
        """Return options that give the same weights, whole and laid out for the CPU."""
        whole = self.model_copy(update={"device": CPU, "shards": 1, "split": None, "memory": None})
        whole._weights_device = self.weights_device
        return whole

    def without_resume_points(self) -> "Options":
        """Return the same options for a plan whose state has no room for resume points."""
        smaller = self.model_copy()
        smaller._resume_points = False
        return smaller

    def for_one_sequence(self) -> "Options":
        """Return the same options, but with a KV pool that by default holds just one sequence."""
        smaller = self.model_copy()
        smaller._is_for_one_sequence = True
        return smaller

    @property
    def is_device_automatic(self) -> bool:
        """Whether `--device auto` has chosen the device."""
        return self._is_device_automatic

    @property
    def is_divided(self) -> bool:
        """Whether the options say already how much of the model fits the device."""
        return self._is_divided

    def divided(self, changes: Mapping[str, object]) -> "Options":
        """Return the options with the changes that make the model fit the device."""
        changed = self.model_copy(update=changes)
        changed._is_divided = True
        return changed

    def require_whole(self) -> None:
        """Raise UsageError if the options ask for loose files, and not for a whole bundle."""
        if not self.makes_bundle:
            raise UsageError(
                "--only and --stop-after make no bundle; they go with `lmcast compile`"
            )

    def workers(self, show: bool) -> Workers:
        return Workers(self.jobs or host.default_threads(), show)

    def limits(
        self,
        trained_context: int,
        bidirectional_rows: int = 0,
        image_positions: int = 0,
        widest_window: float = math.inf,
        has_experts: bool = False,
    ) -> Limits:
        """Return the sizes that the state must have room for.

        `bidirectional_rows` is how many rows of one image attend to each other, and
        `image_positions` how many positions one image takes in cross-attention's cache. No layer
        attends to more positions than `widest_window`.
        """
        trained_context = min(trained_context, LONGEST_CONTEXT)
        default = min(DEFAULT_CONTEXT, trained_context)
        context = default if self.context is None else self.context or trained_context
        if context > trained_context:
            warnings.warn(
                f"a context of {context} is past the model's own {trained_context}; "
                "answers may get worse beyond that",
                stacklevel=1,
            )
        has_pages = widest_window >= context
        sequences = 1 if self._is_for_one_sequence else self.batch
        tokens = (self.kv_tokens if has_pages else None) or sequences * (
            context + -context % BLOCK_SIZE
        )
        if tokens < context and self.context is not None:
            raise UsageError(
                f"--kv-tokens {tokens} cannot hold one sequence of --context {context}; "
                "raise the first, or lower the second"
            )
        if tokens < context:
            warnings.warn(f"the context is cut to {tokens}, to fit --kv-tokens", stacklevel=1)
        kv = ELEMENTS[self.kv or self.arithmetic.cache or ("f32" if self.quant == "f32" else "f16")]
        context = min(context, tokens)
        longest = max(context, trained_context) if self.is_resizable else context
        bidirectional_rows = min(bidirectional_rows, longest)
        # An image's rows come in one step, beside the rows of the sequences that are decoding.
        rows = max(self.batch, self._chunk(has_experts), bidirectional_rows + self.batch - 1)
        return Limits(
            kv,
            context,
            self.batch,
            rows,
            tokens,
            bidirectional_rows,
            self.images * image_positions,
            trained_context,
            self.is_resizable,
            has_experts,
            self.device == CPU and self.shards == 1 and not self.split,
            self._resume_points,
        )

    def encoder_limits(self, own_context: int, most_positions: int | None) -> Limits:
        """Return the sizes for an encoder, whose largest step holds its longest text."""
        context = self.context or own_context
        if most_positions and context > most_positions:
            raise UsageError(
                f"this model has learned {most_positions} positions, so --context cannot be more"
            )
        chunk = self.chunk or ENCODER_CHUNK
        kv = self.kv or self.arithmetic.cache or ("f32" if self.quant == "f32" else "f16")
        return Limits(
            ELEMENTS["f16" if kv == "int8" else kv],  # one layer's cache is small anyway
            context,
            max(self.batch, chunk // _ROWS_PER_SLOT),
            max(chunk, context, own_context * self.is_resizable),
            context,
            trained_context=own_context,
            is_resizable=self.is_resizable,
            whole_texts=True,
        )

    def require_generator(self, task: Task) -> None:
        """Raise UsageError if a model that pools is given an option that needs logits."""
        needy = {
            "calibrate": self.calibrate,
            "size": self.size,
            "split": self.split,
            "shards": self.shards > 1,
            "sample-prompt": self.sample_prompt,
        }
        if task != "generate" and (name := next(filter(needy.get, needy), None)):
            raise UsageError(f"--{name} is for models that generate text, and this one {task}s")

    def _chunk(self, has_experts: bool, is_encoder: bool = False) -> int:
        default = ENCODER_CHUNK if is_encoder else EXPERTS_CHUNK if has_experts else DEFAULT_CHUNK
        return self.chunk or default

    def resolve(
        self, limits: Limits, parameters: int, is_converted: bool, pools: bool = False
    ) -> Settings:
        """Return the bundle's settings, with the defaults that depend on the model filled in."""
        keeps = is_converted and not (self.calibrate or self.size)
        # A model that pools only ever prefills, so fewer bits would gain it no speed.
        usual = "int8" if parameters < SMALL_MODEL or pools else "int4"
        load_limits = LoadLimits(
            own_context=limits.trained_context,
            longest_context=limits.longest_context,
            context=None if self.context is None else limits.context,
            kv_tokens=self.kv_tokens,
            memory=self.memory,
        )
        return Settings(
            quant=self.quant or (KEPT if keeps else usual),
            activations=self.activations,
            calibrated=bool(self.calibrate),
            size=self.size,
            group=self.group,
            kv=limits.kv.name,
            context=limits.context,
            batch=self.batch,
            chunk=self._chunk(limits.has_experts, limits.whole_texts),
            images=self.images,
            tower_tokens=self.tower_tokens,
            kv_tokens=limits.kv_tokens,
            resume_points=limits.resume_points,
            lora=list(self.lora),
            load_limits=load_limits if limits.is_resizable else None,
            **self.model_dump(
                include={"device", "offload", *OFFLOAD_OPTIONS, "on_cpu", "split", "shards"}
            ),
        )


def read_options(given: Mapping[str, object]) -> Options:
    """Return the options for a compile, whose device is chosen here if that is left to lmcast."""
    options = options_as_given(given)
    named = {name: getattr(options, name) for name in options.model_fields_set}
    if with_auto_implied(named).get("device") == AUTO:
        from lmcast.devices.auto import best_device

        options = options.model_copy(update={"device": best_device()})
        options._is_device_automatic = True
    if options.device != CPU:
        return options
    # A rebuild would inherit these, and they would then move the bundle to a GPU.
    unused = (name for name in OFFLOAD_OPTIONS if name in named)
    return options.model_copy(update={name: Options.model_fields[name].default for name in unused})


def options_as_given(given: Mapping[str, object]) -> Options:
    """Check the given compile options, and add those of their recipe, which they override."""
    chosen = _with_lmcast_names({name: value for name, value in given.items() if value is not None})
    if "formats" in chosen:
        raise UsageError("bad compile option: formats belongs in a recipe")
    options = _checked(chosen, "bad compile option:")
    if options.recipe is None:
        return options
    written = _with_lmcast_names(read_recipe(options.recipe))
    if _checked(written, f"in the recipe {options.recipe},").recipe:
        raise UsageError(f"the recipe {options.recipe} names another; a recipe stands alone")
    if options.quant and written.get("formats"):
        warnings.warn("--quant applies only where the recipe gives no format", stacklevel=1)
    return _checked(written | chosen, "bad compile option:")


def _with_lmcast_names(options: Mapping[str, object]) -> dict[str, object]:
    """Return the options with llama.cpp's names for them replaced by lmcast's."""
    return {_LLAMA_CPP_NAMES.get(name, name): value for name, value in options.items()}


def _checked(options: Mapping[str, object], opening: str) -> Options:
    """Return validated options, or raise UsageError with a message that starts with `opening`."""
    for name in options.keys() - Options.model_fields.keys():
        near = difflib.get_close_matches(name, list(Options.model_fields), 1)
        hint = f"; is {near[0]} meant?" if near else ""
        raise UsageError(f"{opening} {name} is not known{hint}")
    if isinstance(formats := options.get("formats"), dict):
        for name in (name for name, value in formats.items() if isinstance(value, dict)):
            raise UsageError(f"{opening} the name that begins with {name} needs quotes around it")
        for name in (name for name in formats if name.replace("-", "_") in Options.model_fields):
            raise UsageError(f"{opening} {name} is an option, and belongs above [formats]")
    try:
        return Options.model_validate(options)
    except ValidationError as cause:
        raise UsageError(f"{opening} {explain(cause)}") from cause
