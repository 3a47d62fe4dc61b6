"""A loaded bundle, as users see it."""

from collections.abc import Generator, Sequence
from typing import Self, Unpack

from lmcast.errors import UsageError
from lmcast.formats import Array
from lmcast.runtime.embeddings import EncodedImage
from lmcast.runtime.prompts import Prompt
from lmcast.runtime.requests import Piece, Result
from lmcast.runtime.runner import Runner
from lmcast.runtime.sampling import SamplingOptions, read_sampling


class Model:
    """Made by `lmcast.load`.

    A prompt is raw text, a list of token ids, a list of messages, a list of content parts with no
    template around them, or a float array of embeddings.
    """

    def __init__(self, runner: Runner) -> None:
        self._open: Runner | None = runner

    @property
    def context(self) -> int:
        """The most tokens in a sequence."""
        return self._runner.manifest.settings.context

    def tokenize(self, prompt: Prompt) -> list[int]:
        """The ids that the model sees, image placeholders included."""
        return self._runner.prompts.encode(prompt, None).tokens

    def logits(self, prompt: Prompt) -> Array:
        """Float32 [tokens, vocabulary]."""
        return self._runner.logits(prompt)

    def hidden_states(self, prompt: Prompt) -> Array:
        """Float32 [1 + layers, tokens, width]: the input embeddings, then each layer's result."""
        return self._runner.layers(prompt)

    def encode_image(self, image: object) -> EncodedImage:
        """Run the tower on a path, a data URL, a file's bytes or a Pillow image."""
        picture, pictures = self._runner.prompts.open_picture(image), self._runner.pictures
        assert pictures
        return EncodedImage(pictures.encode(picture).copy(), picture.size)

    def generate(self, prompt: Prompt, **options: Unpack[SamplingOptions]) -> Result:
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(
        self, prompts: Sequence[Prompt], **options: Unpack[SamplingOptions]
    ) -> list[Result]:
        """Any number of prompts. Each gets the answer that it would get alone."""
        if isinstance(prompts, str):
            raise UsageError("generate_batch takes a list of prompts; for one, use generate")
        sampling = read_sampling(options)
        generations = [self._runner.generation(prompt, sampling) for prompt in prompts]
        self._runner.finish(generations)
        return [generation.result() for generation in generations]

    def stream(
        self, prompt: Prompt, **options: Unpack[SamplingOptions]
    ) -> Generator[Piece, None, None]:
        """One piece a step. Closing the generator, or dropping it, frees the sequence's slot."""
        return self._runner.pieces(self._runner.generation(prompt, read_sampling(options)))

    def close(self) -> None:
        """Stop the threads and free the memory."""
        if self._open:
            self._open.engine.close()
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _runner(self) -> Runner:
        if self._open is None:
            raise UsageError("the model is closed")
        return self._open
