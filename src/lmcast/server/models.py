"""The models that a server offers. They are loaded on first use, and unloaded to make room."""

import asyncio
import contextlib
import gc
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from lmcast.bundle.configs import own_sampling
from lmcast.bundle.pooling import Task
from lmcast.bundle.read import Bundle
from lmcast.errors import UsageError
from lmcast.runtime.prompts import Prompts
from lmcast.runtime.runner import Runner
from lmcast.server.errors import ApiError, api_error
from lmcast.server.loop import EngineLoop


@dataclass(eq=False)
class ServedModel:
    """One model of a server. Its bundle's manifest has the sizes that it is loaded with."""

    names: tuple[str, ...]  # the first is the one that is listed
    bundle: Bundle
    load: Callable[[], Runner] | None  # None if it stays loaded
    runner: Runner | None = None
    created: float = field(default_factory=time.time)
    last_use: float = 0
    # Each request is in one of these two sets, until it ends.
    users: set[object] = field(default_factory=set)
    waiting: set[object] = field(default_factory=set)
    loading: asyncio.Task[None] | None = None
    is_leaving: bool = False  # whether new requests must wait, because it is to be unloaded

    @property
    def name(self) -> str:
        return self.names[0]

    @cached_property
    def own_sampling(self) -> dict[str, float]:
        return own_sampling(self.bundle)

    @property
    def size(self) -> int:
        """The bytes that it takes when it is loaded and its KV cache is full."""
        return sum(self.bundle.manifest.sizes.values())

    @property
    def prompts(self) -> Prompts:
        """Its encoder of prompts, which it has while it is loaded."""
        assert self.runner
        return self.runner.prompts

    @property
    def requests(self) -> int:
        return len(self.users) + len(self.waiting)


class Models:
    """Owns the models, their memory and the thread that steps them. Call it from the event loop.

    The loaded models take at most `budget` bytes together, unless one alone takes more.
    """

    def __init__(self, models: Sequence[ServedModel], budget: float = math.inf) -> None:
        self.all, self._budget, self.loop = models, budget, EngineLoop()
        self.loop.engines = frozenset(model.runner.engine for model in models if model.runner)
        self.listed: dict[str, ServedModel] = {}  # each model's name, followed by its adapters'
        for model in models:
            for name in (model.name, *model.bundle.manifest.settings.lora):
                if name in self.listed:
                    raise UsageError(
                        f"two models or adapters are both named {name}; give a model another name "
                        "with --alias"
                    )
                self.listed[name] = model
        self._turn, self._released = asyncio.Lock(), asyncio.Event()

    def find(self, name: str | None, task: Task = "generate") -> tuple[ServedModel, str | None]:
        """Return the model that a request names, and its adapter if any.

        None names the first that does the `task`.
        Raise a 404 ApiError for any other name. It is only compared, and never opened.
        """
        if not name:
            return min(self.all, key=lambda model: model.bundle.manifest.task != task), None
        for spelling in (name, name.removesuffix(":latest")):  # Ollama's clients add that tag
            if model := self.listed.get(spelling):
                return model, None if spelling == model.name else spelling
            if len(found := [model for model in self.all if spelling in model.names]) == 1:
                return found[0], None
        message = f"the model {name!r:.80} is not served; use one of: {', '.join(self.listed)}"
        raise ApiError(404, message, "model_not_found", "model")

    @contextlib.asynccontextmanager
    async def using(self, model: ServedModel) -> AsyncIterator[Runner]:
        """Keep a model loaded within the block. Requests that wait for one load all share it."""
        request = object()
        (model.users if model.runner and not model.is_leaving else model.waiting).add(request)
        try:
            if request in model.waiting:
                model.loading = model.loading or asyncio.create_task(self._load(model))
                await asyncio.shield(model.loading)
            assert model.runner
            yield model.runner
        finally:
            model.users.discard(request)
            model.waiting.discard(request)
            model.last_use = time.monotonic()
            self._released.set()

    async def unload_if_idle(self, model: ServedModel) -> None:
        """Unload a model that no request is using, unless a load is deciding what has to go."""
        if model.runner and model.load and not model.requests and not self._turn.locked():
            async with self._turn:
                await self._unload(model)

    async def _load(self, model: ServedModel) -> None:
        """Load a model when its turn comes. Loads go in the order in which they were asked for."""
        try:
            async with self._turn:
                if model.load and not model.runner and await self._make_room(model):
                    model.runner = await asyncio.to_thread(model.load)
                    self.loop.engines |= {model.runner.engine}
                model.users |= model.waiting
                model.waiting.clear()
        except Exception as cause:
            if model.waiting:  # it is no fault of the request's, whatever the kind of error
                reason = api_error(cause)
                raise ApiError(500, f"{model.name} could not be loaded: {reason}") from cause
        finally:
            model.loading = None

    async def _make_room(self, newcomer: ServedModel) -> bool:
        """Unload models until another fits, and return whether any request still waits for it.

        The least recently used go, idle ones first. A busy one first finishes its running requests.
        """
        while newcomer.waiting and (loaded := [model for model in self.all if model.runner]):
            if newcomer.size + sum(model.size for model in loaded) <= self._budget:
                break
            leaving = min(loaded, key=lambda model: (bool(model.users), model.last_use))
            leaving.is_leaving = True
            while leaving.users and newcomer.waiting:
                self._released.clear()
                await self._released.wait()
            leaving.is_leaving = False
            if newcomer.waiting:
                await self._unload(leaving)
        return bool(newcomer.waiting)

    async def _unload(self, model: ServedModel) -> None:
        """Free the memory of a model that no request is using."""
        assert model.runner
        model.is_leaving = True
        self.loop.engines -= {model.runner.engine}
        try:
            await asyncio.to_thread(model.runner.engine.close)
        finally:
            model.runner, model.is_leaving = None, False
        gc.collect()  # its buffers are in reference cycles, and must go before the next are made
