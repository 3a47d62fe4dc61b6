"""The text that a model writes for its own calibration."""

from collections.abc import Sequence
from pathlib import Path

from lmcast.runtime.prompts import Encoded
from lmcast.runtime.runner import Loading, Runner
from lmcast.runtime.sampling import Sampling


def sample(bundle: Path, prompts: Sequence[list[int]], length: int, seed: int) -> list[list[int]]:
    """Each prompt, continued to `length` tokens. The weights are mapped, and not read in."""
    runner = Runner(bundle, Loading(cache_tokens=0, map_weights=True))
    try:
        generations = [
            runner.generation(
                Encoded(ids),
                Sampling(
                    max_tokens=length - len(ids),
                    temperature=1,
                    top_p=0.98,
                    seed=own,
                    ignore_eos=True,
                ),
            )
            for own, ids in enumerate(prompts, seed)
        ]
        runner.finish(generations)
        return [ids + each.result().tokens for ids, each in zip(prompts, generations, strict=True)]
    finally:
        runner.engine.close()
