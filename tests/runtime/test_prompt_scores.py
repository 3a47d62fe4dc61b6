"""Prompts that are scored share the work on a common prefix, and that changes no score."""

import pytest

from lmcast.runtime.executors.recording import RecordingExecutor
from lmcast.runtime.runner import Loading, Runner
from lmcast.runtime.sampling import Sampling
from tests.checkpoints import random_ids

SHARED = random_ids(300)
PROMPTS = [SHARED + random_ids(count, count) for count in (3, 5, 20, 21, 40)]


def scored(runner, prompts, top=1, salt=b""):
    sampling = Sampling(max_tokens=1, logprobs=top)
    requests = [runner.generation(runner.encode(ids, salt=salt), sampling) for ids in prompts]
    for request in requests:
        request.score_prompt()
    runner.finish(requests)
    return [(request.prompt_logprobs, request.result()) for request in requests]


@pytest.mark.parametrize("case", ["qwen2", "gemma3", "qwen3.5", "phi3"])
@pytest.mark.parametrize("is_together", [True, False])
def test_scores_with_a_shared_prefix_have_the_bits_of_a_cold_run(built, case, is_together):
    bundle = built(case, "f32", chunk=50)
    expected, runner = scored(Runner(bundle, Loading(cache_tokens=0)), PROMPTS), Runner(bundle)
    runs = runner.engine.wrap_executor(RecordingExecutor).runs
    groups = [PROMPTS] if is_together else [[ids] for ids in PROMPTS]
    assert [each for group in groups for each in scored(runner, group)] == expected
    assert [len(logprobs) for logprobs, _ in expected] == [len(ids) - 1 for ids in PROMPTS]
    assert sum(run.rows for run in runs) < 0.4 * sum(map(len, PROMPTS))


def test_scores_are_not_shared_across_next_tokens_lists_or_salts(built):
    bundle = built("qwen2", "f32", chunk=50)
    cold, runner = Runner(bundle, Loading(cache_tokens=0)), Runner(bundle)
    runs = runner.engine.wrap_executor(RecordingExecutor).runs
    for ids, top in (([*SHARED[:64], 1], 1), ([*SHARED[:64], 2], 1), ([*SHARED[:64], 2], 3)):
        assert scored(runner, [ids], top) == scored(cold, [ids], top)
    runs.clear()
    scored(runner, [[*SHARED[:64], 2]], salt=b"another client")
    assert sum(run.rows for run in runs) == 65
