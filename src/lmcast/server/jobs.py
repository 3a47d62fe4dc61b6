"""Turns what a request asks for, in whichever API, into generations for the engine.

Rendering the prompt, encoding images and compiling grammars are slow, so the server calls this in
worker threads.
"""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import msgspec

from lmcast.chat.conversation import Conversation
from lmcast.errors import OptionError, UsageError
from lmcast.runtime.prompts import EncodedPrompt, Prompt
from lmcast.runtime.requests import Generation
from lmcast.runtime.runner import Runner
from lmcast.runtime.sampling import Sampling
from lmcast.text.template import Message
from lmcast.text.tokenizer import Tokenizer

# The limits on one request.
MAX_CHOICES = 128
MAX_MESSAGES = 4096
MAX_STOPS, LONGEST_STOP = 16, 256
# With several choices, these bound the tokens of all their prompts, and the entries in all their
# lists of log probabilities. The context bounds those of a single choice.
MAX_PROMPT_TOKENS, MAX_LOGPROBS = 1 << 20, 250_000
MAX_PIXELS = 64_000_000  # of all its images together; decoding takes about 8 bytes a pixel


@dataclass(frozen=True)
class Task:
    """What a request asks for: `choices` answers to each of its prompts.

    An image in a conversation is a part of the type `image_url`, with a `url` and a `detail`.
    """

    prompts: Sequence[Prompt]
    sampling: Sampling
    choices: int = 1
    scores_prompts: bool = False  # whether their own tokens get log probabilities

    def __post_init__(self) -> None:
        if len(self.prompts) * self.choices > MAX_CHOICES:
            raise UsageError(
                f"the number of prompts times n is more than {MAX_CHOICES}; split the request"
            )
        if len(stops := self.sampling.stop) > MAX_STOPS or any(
            len(s) > LONGEST_STOP for s in stops
        ):
            limits = f"{MAX_STOPS} stop strings, of at most {LONGEST_STOP} characters each"
            raise OptionError("stop", f"a request may have at most {limits}")
        if len(self._messages) > MAX_MESSAGES:
            raise OptionError("messages", f"there are more than {MAX_MESSAGES} messages")

    @property
    def has_images(self) -> bool:
        contents = (m["content"] for m in self._messages if not isinstance(m["content"], str))
        return any(part["type"] == "image_url" for parts in contents for part in parts)

    @property
    def has_grammar(self) -> bool:
        tools = (isinstance(p, Conversation) and p.tool_use.tools for p in self.prompts)
        return self.sampling.has_format or any(tools)

    @property
    def _messages(self) -> list[Message]:
        return [m for p in self.prompts if isinstance(p, Conversation) for m in p.messages]


@dataclass(frozen=True)
class Job:
    """The generations that answer one request, and what its reply says of them."""

    model: str  # the name under which the model or its adapter is listed
    generations: Sequence[Generation] = ()  # each prompt's choices, one prompt after another
    choices: int = 1
    tokenizer: Tokenizer | None = None
    start: float = field(default_factory=time.perf_counter)
    ids: random.Random = field(default_factory=random.SystemRandom)  # draws the reply's ids

    @property
    def prompt_tokens(self) -> int:
        """The tokens of all the prompts. Each counts once, however many choices it has."""
        return sum(len(g.prompt.tokens) for g in self.generations[:: self.choices])

    @property
    def cached_tokens(self) -> int:
        return sum(g.cached_tokens for g in self.generations[:: self.choices])

    @property
    def generated_tokens(self) -> int:
        return sum(len(g.sequence.tokens) - len(g.prompt.tokens) for g in self.generations)

    @property
    def reasoning_tokens(self) -> int:
        return sum(g.decoder.reasoning_tokens for g in self.generations if g.decoder)

    def new_id(self, prefix: str) -> str:
        return prefix + self.ids.randbytes(12).hex()

    def bytes_of(self, token: int) -> bytes:
        return self.tokenizer.bytes_of(token) if self.tokenizer else str(token).encode()


def prepare(runner: Runner, task: Task, model: str, adapter: str | None, salt: bytes) -> Job:
    """Return a task's job. With a seed, a prompt's first choice is what it gets as the only one."""
    prompts, tokens = list[EncodedPrompt](), 0
    for prompt in task.prompts:
        prompts.append(runner.encode(for_runtime(prompt), adapter, salt))
        tokens += len(prompts[-1].tokens) * task.choices
        if len(prompts) * task.choices > 1 and tokens > MAX_PROMPT_TOKENS:
            raise UsageError(
                f"the prompts, each counted n times, have more than the limit of "
                f"{MAX_PROMPT_TOKENS:,} tokens; split the request"
            )
    sampling, generations = _within_logprobs(task, tokens), []
    constraint = runner.constraint(prompts[0], sampling)  # several prompts are all raw
    for encoded in prompts:
        for index in range(task.choices):
            seed = None if sampling.seed is None else sampling.seed + (index << 64)
            seeded = msgspec.structs.replace(sampling, seed=seed)
            generations.append(runner.generation(encoded, seeded, constraint))
            if task.scores_prompts:
                generations[-1].score_prompt()
    return Job(adapter or model, generations, task.choices, runner.tokenizer)


def _within_logprobs(task: Task, prompt_tokens: int) -> Sampling:
    """Return a task's sampling, with no more new tokens than the limit on log probabilities."""
    sampling, count = task.sampling, len(task.prompts) * task.choices
    if sampling.logprobs is None or count == 1:
        return sampling
    scored = prompt_tokens if task.scores_prompts else 0
    left = (MAX_LOGPROBS // (1 + sampling.logprobs) - scored) // count
    if left < 1:
        raise UsageError(
            f"the answer would list more than the limit of {MAX_LOGPROBS:,} log probabilities; "
            "split the request"
        )
    most = left if sampling.max_tokens is None else min(left, sampling.max_tokens)
    return msgspec.structs.replace(sampling, max_tokens=most)


def for_runtime(prompt: Prompt) -> Prompt:
    """Return a prompt with its images decoded, so that later code sees no path or URL.

    Adjacent texts in a message are joined with a line break, as llama.cpp and vLLM join them. The
    APIs allow any order of roles, so that is adapted to the chat template.
    """
    if not isinstance(prompt, Conversation):
        return prompt
    pixels_left = MAX_PIXELS

    def decoded(link: Message) -> dict[str, Any]:
        nonlocal pixels_left
        from lmcast.images.decode import decode

        if link["url"][:5].lower() != "data:":
            raise UsageError(
                "an image must be a data URL, because the server opens no files or links; "
                "send it as data:image/png;base64,..."
            )
        image = decode(link["url"], pixels_left)
        pixels_left -= image.width * image.height
        return {"type": "image_url", "image_url": {**link, "url": image}}

    def content(given: str | list[Message]) -> str | list[Message]:
        if isinstance(given, str):
            return given
        parts: list[Message] = []
        for is_text, run in groupby(given, lambda part: part["type"] == "text"):
            if is_text:
                parts.append({"type": "text", "text": "\n".join(part["text"] for part in run)})
            else:
                parts += (decoded(part["image_url"]) for part in run)
        is_plain = all(part["type"] == "text" for part in parts)
        return "".join(part["text"] for part in parts) if is_plain else parts

    messages = [{**message, "content": content(message["content"])} for message in prompt.messages]
    return replace(prompt, messages=messages, adapts_roles=True)
