"""The arguments and options that several commands take, and printing to standard error."""

import functools
import inspect
import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer
from typer.main import get_command

from lmcast.errors import UsageError
from lmcast.files import expanded

SourceArgument = Annotated[
    str, Argument(metavar="SOURCE", help="A Hugging Face id, a model folder or a GGUF file.")
]
ModelArgument = Annotated[
    str | None,
    Argument(
        metavar="MODEL",
        help="A compiled bundle, or a Hugging Face id, a model folder or a GGUF file, which is "
        "compiled into the cache on first use.",
    ),
]
ModelOption = Annotated[
    str | None, Option("-m", "--model", metavar="MODEL", help="Another way to give MODEL.")
]
Threads = Annotated[
    int | None,
    Option(
        "-t",
        "--threads",
        min=-1,
        help="The number of CPU threads. Default: the physical performance cores that this "
        "process may use.",
    ),
]
ImageFiles = Annotated[
    list[str] | None,
    Option("--image", metavar="FILE", help="An image to give to the model. May be repeated."),
]
ImageMaxTokens = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Lower each image's detail until it takes at most N tokens."),
]
Lookup = Annotated[
    bool | None,
    Option(
        "--lookup/--no-lookup",
        help="Use speculative decoding by prompt lookup, which takes draft tokens from earlier "
        "text in the sequence. Default: on the CPU, for as long as it saves time.",
    ),
]
Draft = Annotated[
    str | None,
    Option(
        "-md",
        "--model-draft",
        metavar="MODEL",
        help="Use speculative decoding, with this smaller model as the draft model.",
    ),
]
Mtp = Annotated[
    bool,
    Option(
        "--mtp",
        help="Use speculative decoding, with the model's own head for multi-token prediction.",
    ),
]
Mmap = Annotated[
    bool,
    Option(
        "--mmap",
        help="Leave the weights mapped from their file, so that processes share one copy. "
        "Decoding is a little slower.",
    ),
]
ReasoningEffort = Annotated[
    str | None,
    Option(
        metavar="LEVEL",
        help="How hard the model thinks, such as low or high, if its chat template knows of that. "
        "none allows no thought.",
    ),
]
ReasoningBudget = Annotated[
    int, Option(min=-1, metavar="N", help="End a thought after N tokens. -1 sets no limit.")
]
Adapter = Annotated[
    str | None, Option(metavar="NAME", help="Use the adapter that --lora gave this name.")
]
Only = Annotated[
    list[str] | None,
    Option(
        metavar="GLOB",
        help="Write only the files of the programs whose names match. May be repeated.",
    ),
]
SamplePrompt = Annotated[
    str | None,
    Option(
        metavar="TEXT",
        help="Take each program's sample inputs, or its check file, from this prompt and not at "
        "random.",
    ),
]
Force = Annotated[
    bool,
    Option("--force", help="Overwrite an output even if it was edited or not written by lmcast."),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]

_COMPILE_OPTIONS = {
    "quant": Annotated[
        str | None,
        Option(
            help="The format of the weights: f32, f16, bf16, int8, int6, int5 or int4. Default: "
            "int8 under 1B parameters, else int4; a GGUF, ONNX or quantised source keeps its "
            "values."
        ),
    ],
    "group": Annotated[
        int | None,
        Option(help="How many quantised weights share a scale: 32, 64 or 128. Default: 32."),
    ],
    "activations": Annotated[
        str | None,
        Option(
            help="The format of the activations in matmuls with quantised weights: int8 or float. "
            "Default: int8."
        ),
    ],
    "calibrate": Annotated[
        str | None,
        Option(
            metavar="[FILE]",
            help="Calibrate the quantisation on the text in FILE or, without FILE, on text that "
            "the model generates.",
        ),
    ],
    "size": Annotated[
        str | None,
        Option(
            metavar="BYTES",
            help="Choose a format for each matrix, for the best quality whose weights fit in this "
            "size, such as 4GB.",
        ),
    ],
    "recipe": Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="A TOML file of compile options and of formats for individual matrices.",
        ),
    ],
    "mmproj": Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="The file with a GGUF model's image tower. Default: the one in the same folder.",
        ),
    ],
    "base": Annotated[
        str | None,
        Option(
            metavar="SOURCE",
            help="For a PEFT adapter, the model to merge it into. Default: the one that it names.",
        ),
    ],
    "lora": Annotated[
        list[str] | None,
        Option(
            metavar="NAME=PATH",
            help="Include a PEFT LoRA adapter unmerged, which requests select by NAME. May be "
            "repeated.",
        ),
    ],
    "lora_base": Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Accept adapters that give NAME as their base model, because it is another name "
            "for this model. May be repeated.",
        ),
    ],
    "kv": Annotated[
        str | None,
        Option(
            help="The format of the KV cache: f32, f16, bf16 or int8. Default: the one that the "
            "device states, or else f32 with --quant f32, or else f16."
        ),
    ],
    "context": Annotated[
        str | None,
        Option(
            "-c",
            "--context",
            "--ctx-size",
            metavar="N",
            help="The longest sequence in tokens, such as 8192 or 32k, or 0 for the model's own. "
            "Default: as much of the model's own as fits in memory when it is loaded.",
        ),
    ],
    "batch": Annotated[int | None, Option(help="How many sequences can run at once. Default: 8.")],
    "chunk": Annotated[
        int | None,
        Option(
            "-b",
            "--chunk",
            help="How many prompt tokens one step prefills. Default: 128, or 512 with experts.",
        ),
    ],
    "images": Annotated[
        int | None,
        Option(
            help="How many images one sequence may hold, in a model with cross-attention. For any "
            "model, 0 leaves out the image tower. Default: 4."
        ),
    ],
    "tower_tokens": Annotated[
        int | None,
        Option(
            metavar="N",
            help="The most tokens for one image that the tower has room for, in a model that takes "
            "images of any size. Larger images are scaled down. Default: 2048.",
        ),
    ],
    "kv_tokens": Annotated[
        str | None,
        Option(
            metavar="N",
            help="How many tokens the KV cache holds, for all sequences together. "
            "Default: batch × context, or as much of that as fits in memory.",
        ),
    ],
    "memory": Annotated[
        str | None,
        Option(
            metavar="BYTES",
            help="A total memory budget, such as 4GiB. The KV cache gets what the rest leaves.",
        ),
    ],
    "target": Annotated[
        list[str] | None,
        Option(
            help="The CPU to compile for: native, x86-64, avx2, avx-vnni, avx512, avx512-vnni, "
            "amx, aarch64, neon or portable. May be repeated. Default: native."
        ),
    ],
    "os": Annotated[
        list[str] | None,
        Option(
            help="The operating system to compile for: linux, macos or windows. May be repeated. "
            "Default: this one."
        ),
    ],
    "device": Annotated[
        str | None,
        Option(
            "--device",
            "-dev",
            help="The device to run on: cpu, auto (the best GPU that is ready), cuda[:N], "
            "webgpu[:N], opencl[:N], onnx[:PROVIDER], npu[:FILE], plugin:LIBRARY or a "
            "plug-in's name. Default: cpu, or auto with -ngl.",
        ),
    ],
    "offload": Annotated[
        str | None,
        Option(
            help="Which ops go to the device: all (every op that it supports) or cost (only where "
            "the estimated gain outweighs the transfers). Default: all."
        ),
    ],
    "ngl": Annotated[
        int | None,
        Option(
            "-ngl",
            "--n-gpu-layers",
            "--gpu-layers",
            help="Put at most this many layers, the last ones, on the device. With no --device, "
            "it means --device auto.",
        ),
    ],
    "cpu_moe": Annotated[
        bool | None, Option("-cmoe", "--cpu-moe", help="Keep all experts on the CPU.")
    ],
    "n_cpu_moe": Annotated[
        int | None,
        Option(
            "-ncmoe",
            "--n-cpu-moe",
            metavar="N",
            help="Keep the experts of the first N layers on the CPU.",
        ),
    ],
    "on_cpu": Annotated[
        list[str] | None,
        Option(
            metavar="KIND",
            help="Keep a kind of op, such as attention, on the CPU. Give tower for the image "
            "tower. May be repeated.",
        ),
    ],
    "split": Annotated[
        str | None,
        Option(
            metavar="layers",
            help="Split each layer into small programs of fixed shape, for toolchains that take "
            "only such graphs.",
        ),
    ],
    "shards": Annotated[
        int | None, Option(help="How many MPI ranks to divide the model among. Default: 1.")
    ],
    "jobs": Annotated[
        int | None,
        Option(
            "-j",
            "--jobs",
            help="How many compile jobs run in parallel. Default: one for each core.",
        ),
    ],
}


# Stands for `--calibrate` without a file. No real argument can contain a NUL character.
_NO_FILE = "\0"


def with_optional_values(arguments: list[str], app: Typer) -> list[str]:
    """Give a bare `--calibrate` a placeholder value, since Typer has no optional option values.

    It is bare before another option or a folder, and before a word without which no model is named.
    """

    def is_bare(following: str) -> bool:
        is_other = following.startswith("-") or expanded(following).is_dir()
        return is_other or not _names_model(arguments, app)

    return [
        f"{word}={_NO_FILE}" if word == "--calibrate" and is_bare(following) else word
        for word, following in pairwise([*arguments, "-"])
    ]


def _names_model(arguments: list[str], app: Typer) -> bool:
    """Return whether a command line, read as it stands, gives its command a model or a source."""
    if not (command := getattr(get_command(app), "commands", {}).get(arguments[0])):
        return True
    found = command.make_context(arguments[0], arguments[1:], resilient_parsing=True).params
    return any(found.get(name) for name in found if name.startswith(("model", "source")))


def with_compile_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the compile options to a command, which receives them as one dict named `options`."""

    @functools.wraps(command)
    def wrapper(**arguments: object) -> None:
        options = {name: arguments.pop(name) for name in _COMPILE_OPTIONS}
        if options["calibrate"] == _NO_FILE:
            options["calibrate"] = True
        command(options=options, **arguments)

    signature = inspect.signature(command)
    declared = [
        parameter for parameter in signature.parameters.values() if parameter.name != "options"
    ]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _COMPILE_OPTIONS.items()
    ]
    wrapper.__dict__["__signature__"] = signature.replace(parameters=declared + added)
    wrapper.__annotations__ = {
        parameter.name: parameter.annotation for parameter in declared + added
    }
    return wrapper


def chosen_model(argument: str | None, option: str | None) -> str:
    """Return the model named by MODEL or by -m. Raise UsageError unless exactly one is given."""
    if (argument is None) == (option is None):
        raise UsageError("name one model: a bundle, a folder, a GGUF file or a Hugging Face id")
    return argument or option or ""


def model_files(model: str) -> list[Path]:
    """Return the files of a model that is given as a path, which no output may replace."""
    path = expanded(model)
    return [file for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file()]


def none_if_minus_one(value: int | None) -> int | None:
    """Return None for −1, which llama.cpp's flags use for "no limit" and "automatic"."""
    return None if value == -1 else value


def note(text: str) -> None:
    """Print a line to standard error."""
    print(text, file=sys.stderr, flush=True)
