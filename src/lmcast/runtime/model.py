"""`Model`, the public interface of a loaded bundle."""

import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

import numpy as np

from lmcast.bundle.pooling import Task
from lmcast.chat.conversation import Conversation, read_tool_use
from lmcast.errors import UsageError, naming
from lmcast.files import expanded
from lmcast.formats import Array
from lmcast.runtime import saved_state
from lmcast.runtime.embeddings import EncodedImage
from lmcast.runtime.pooling import Dimensions
from lmcast.runtime.prompts import EncodedPrompt, Prompt, is_messages
from lmcast.runtime.requests import Piece, Result
from lmcast.runtime.runner import Runner
from lmcast.runtime.sampling import Sampling, SamplingOptions, read_sampling
from lmcast.runtime.texts import Named, Texts, indexed


class ChatOptions(TypedDict, total=False):
    """The keywords that apply to a list of messages. `Model` explains them."""

    chat_template_kwargs: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    continue_final_message: bool | None


class PromptOptions(ChatOptions, total=False):
    """The keywords that every call with a prompt takes. `Model` explains them."""

    adapter: str | None


class Options(SamplingOptions, PromptOptions, total=False):
    """The keywords of `Model.generate`."""


class BatchOptions(SamplingOptions, ChatOptions, total=False):
    """The keywords of `Model.generate_batch`, beside `adapter`."""


class Model:
    """A loaded model, as `lmcast.load` returns it. `close`, or the end of a `with`, frees it.

    Any number of threads may call it at once, and their requests are batched together.

    A prompt is one of these:

    - a `str` of raw text, to which no chat template is applied;
    - a list of token ids;
    - a list of OpenAI-style messages, which go through the chat template;
    - a list of content parts, such as text and images, with no template around them;
    - a float array of embeddings, of shape [tokens, width].

    Every method that takes a prompt also takes `adapter`, which is one of the names in `adapters`.
    With messages, it takes these too:

    - `chat_template_kwargs`: variables for the chat template.
    - `tools`, `tool_choice`, `parallel_tool_calls`: the functions that the answer may call, as in
      OpenAI's API.
    - `reasoning_effort`: such as "low" or "high", for the chat template. "none" allows no thought.
    - `continue_final_message`: go on with the last message, which is the assistant's.

    A bad prompt or option raises UsageError, and the model stays usable.
    """

    def __init__(self, runner: Runner) -> None:
        self._open: Runner | None = runner

    @property
    def context(self) -> int:
        """The most tokens that a sequence can have, prompt and answer together."""
        return self._runner.manifest.settings.context

    @property
    def adapters(self) -> list[str]:
        """The names of the LoRA adapters that were compiled in, which `adapter` chooses from."""
        return list(self._runner.manifest.settings.lora)

    @property
    def task(self) -> Task:
        """What the model does: "generate", "embed" or "rerank"."""
        return self._runner.manifest.task

    @property
    def prompts(self) -> dict[str, str]:
        """The texts that an embedder or a reranker can put before the user's, by name."""
        pooling = self._runner.manifest.pooling
        return dict(pooling.prompts) if pooling else {}

    def tokenize(self, prompt: Prompt, **options: Unpack[PromptOptions]) -> list[int]:
        """Return the token ids that the model sees for a prompt, image placeholders included.

        The prompt may be longer than the context.
        """
        if self._runner.manifest.pooling and isinstance(prompt, str):
            return self._runner.prompts.text_tokenizer.encode(prompt)
        given = _with_options(prompt, options)
        return self._runner.prompts.encode(given, None, options.get("adapter")).tokens

    def logits(self, prompt: Prompt, **options: Unpack[PromptOptions]) -> Array:
        """Return the logits after each token of a prompt, as float32 [tokens, vocabulary]."""
        return self._runner.logits(self._encode(prompt, options))

    def hidden_states(self, prompt: Prompt, **options: Unpack[PromptOptions]) -> Array:
        """Return a prompt's hidden states, as float32 [1 + layers, tokens, width].

        The first entry holds the input embeddings. The others hold each layer's result, and the
        last comes before the final norm.
        """
        return self._runner.layers(self._encode(prompt, options))

    def encode_image(self, image: object, *, adapter: str | None = None) -> EncodedImage:
        """Run the image tower on an image, and return results that a prompt takes in its place.

        `image` is a path, a data URL, a file's bytes or a Pillow image. Raises UsageError if the
        model has no image tower.
        """
        prompts, encoder = self._runner.prompts, self._runner.images
        opened = prompts.open_image(image)
        assert encoder
        return EncodedImage(encoder.encode(opened, prompts.adapter(adapter)).copy(), opened.size)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """Continue a prompt, and return the whole answer.

        By default it takes the likeliest token each time, until an end token comes or the context
        is full. These keywords change that, and None stands for a default:

        - `max_tokens`: the most new tokens.
        - `temperature`, `top_k`, `top_p`, `min_p`: applied in this order. The defaults are 0, which
          takes the likeliest token, and 0, 1 and 0, which turn the three filters off.
        - `seed`: the same seed gives the same answer, whatever else is running.
        - `repeat_penalty`, `repeat_last_n`: penalise the last N tokens, as llama.cpp does. N is 64
          by default, and −1 means all.
        - `presence_penalty`, `frequency_penalty`: subtracted from the logit of each token that is
          already in the answer. The first counts once, and the second once for each occurrence.
        - `logit_bias`: maps token ids to numbers from −100 to 100, which are added to their logits.
        - `stop`: one string or several. The text ends before the first that appears.
        - `ignore_eos`: go on past end tokens.
        - `logprobs`: give each token's log probability, and list this many of the likeliest tokens
          at its position, up to 20.
        - `response_format`: hold the answer to JSON, or to a JSON schema, as in OpenAI's API.
        - `grammar`: hold the answer to a grammar in llama.cpp's GBNF.
        - `reasoning_budget`: end a thought after this many tokens.
        """
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        adapter: str | Sequence[str | None] | None = None,
        **options: Unpack[BatchOptions],
    ) -> list[Result]:
        """Answer any number of prompts together, and return their results in the same order.

        On the CPU, each answer is exactly the one that its prompt would get alone. The options are
        those of `generate`. `adapter` is one name for all the prompts, or a list with one for each.
        """
        if isinstance(prompts, str):
            raise UsageError("generate_batch takes a list of prompts; for one, use generate")
        adapters = [adapter] * len(prompts) if isinstance(adapter, str | None) else adapter
        if len(adapters) != len(prompts):
            raise UsageError(f"there are {len(adapters)} adapters for {len(prompts)} prompts")
        sampling, chat = _separated(options)
        generations = []
        for index, (prompt, name) in enumerate(zip(prompts, adapters, strict=True)):
            with naming(f"prompts[{index}]" if len(prompts) > 1 else None):
                encoded = self._encode(prompt, chat | {"adapter": name})
            generations.append(self._runner.generation(encoded, sampling))
        self._runner.finish(generations)
        return [generation.result() for generation in generations]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Piece, None, None]:
        """Continue a prompt, and yield one `Piece` of the answer for each decoding step.

        The options are those of `generate`. Closing the generator, or dropping it, ends the answer
        and frees its place in the batch.
        """
        (sampling, others), runner = _separated(options), self._runner
        return runner.pieces(runner.generation(self._encode(prompt, others), sampling))

    def embed(
        self,
        texts: Iterable[str],
        prompt_name: str | None = None,
        dimensions: int | None = None,
        *,
        truncate: bool = False,
        adapter: str | None = None,
    ) -> Array:
        """Return a vector for each text, as float32 [texts, width].

        `prompt_name` chooses one of the model's `prompts`, such as "query", to go before each
        text. `dimensions` keeps only a vector's first values. A text that is longer than the
        `context` raises UsageError, unless `truncate` is set. On the CPU, a text's vector is the
        same to the last bit whatever other texts come with it.
        """
        runner = self._runner
        encoder = Texts(runner.prompts, "embed", prompt_name, truncate)
        kept = Dimensions(runner.manifest, dimensions)
        encoded = list(encoder.passages(_named(texts, "texts")))
        vectors = np.empty((len(encoded), kept.count), np.float32)
        for row, vector in enumerate(runner.pooled(encoded, adapter)):
            vectors[row] = kept.of(vector)
        return vectors

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        prompt_name: str | None = None,
        *,
        truncate: bool = False,
        adapter: str | None = None,
    ) -> Array:
        """Return how well each document answers a query, as float32 [documents], in their order.

        A score is the model's logit, so a higher one is better, and its sigmoid is a probability.
        The other parameters are those of `embed`.
        """
        runner = self._runner
        encoder = Texts(runner.prompts, "rerank", prompt_name, truncate)
        encoded = list(encoder.pairs(query, _named(documents, "documents")))
        return np.array([score for (score,) in runner.pooled(encoded, adapter)], np.float32)

    def save_state(
        self, prompt: Prompt, path: str | os.PathLike[str], **options: Unpack[PromptOptions]
    ) -> None:
        """Compute a prompt, such as a long system message, and save its state for `load_state`.

        The file appears whole, and replaces nothing but a saved state. Only its owner can read it.
        """
        saved_state.save_state(self._runner, self._encode(prompt, options), expanded(path))

    def load_state(self, path: str | os.PathLike[str]) -> list[int]:
        """Put a saved state into the prefix cache, and return its prompt's token ids.

        A prompt that begins in the same way is then not computed again. A file that is damaged, or
        that another bundle has saved, raises UsageError.
        """
        return saved_state.load_state(self._runner, expanded(path))

    def close(self) -> None:
        """Stop the model's threads and free its memory. Any later use raises UsageError."""
        if self._open:
            self._open.engine.close()
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _encode(self, prompt: Prompt, options: Mapping[str, Any]) -> EncodedPrompt:
        return self._runner.encode(_with_options(prompt, options), options.get("adapter"))

    @property
    def _runner(self) -> Runner:
        if self._open is None:
            raise UsageError("the model is closed")
        self._open.engine.require_open()
        return self._open


def _named(texts: object, name: str) -> Iterable[Named]:
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise UsageError(f"{name} must be a list of str, and not one {type(texts).__name__}")
    return indexed(name, texts)


def _separated(options: Mapping[str, Any]) -> tuple[Sampling, dict[str, Any]]:
    """Return the sampling that some keywords ask for, and those of them that are for the prompt."""
    others = {name: options[name] for name in options.keys() & PromptOptions.__optional_keys__}
    return read_sampling({k: v for k, v in options.items() if k not in others}), others


def _with_options(prompt: Any, options: Mapping[str, Any]) -> Prompt:
    """Return a list of messages as a conversation with its options, and other prompts as given."""
    for name in options.keys() - PromptOptions.__optional_keys__:
        raise UsageError(f"{name} is not an option of a prompt")
    get = options.get
    if not is_messages(prompt):
        for name in filter(get, ("tools", "continue_final_message")):
            raise UsageError(f"{name} needs a prompt that is a list of messages")
        other: Prompt = prompt
        return other
    if not isinstance(effort := get("reasoning_effort"), str | None):
        raise UsageError(f'reasoning_effort must be a text such as "low", not {effort!r:.80}')
    use = read_tool_use(get("tools"), get("tool_choice"), get("parallel_tool_calls"))
    variables, continues = get("chat_template_kwargs") or {}, bool(get("continue_final_message"))
    return Conversation(prompt, use, variables, effort, continues)
