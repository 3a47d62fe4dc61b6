"""Compiled families: pages, rings, convolution state, LongRoPE's switch, and a small pool."""

import numpy as np
import pytest
import torch
import transformers

import lmcast
from lmcast.ir.entry_points import OutputName
from lmcast.runtime.runner import Loading, Runner
from lmcast.runtime.sampling import Sampling
from lmcast.runtime.scheduler import Scheduler
from tests.checkpoints import random_ids, reference_logits, relative_error
from tests.families import FAMILIES, SWITCH
from tests.graphs import interpreted_logits, lowered

IDS = random_ids(600)
GREEDY = {"temperature": 0, "ignore_eos": True}
PROMPTS = [random_ids(length, seed=length) for length in (1, 300, 31, 65, 2, 129, 69, 250, 5, 40)]


def last_logits(runner):
    return runner.engine.executor.output(OutputName.LOGITS)[0].copy()


def decoded_logits(runner, prompt, count):
    """Return the tokens that greedy decoding gives, and the logits from which it drew each."""
    generation = runner.generation(prompt, Sampling(max_tokens=count, ignore_eos=True))
    steps = [(p.tokens[0], last_logits(runner)) for p in runner.pieces(generation)]
    return [token for token, _ in steps], np.stack([logits for _, logits in steps])


@pytest.mark.parametrize("case", FAMILIES)
def test_f32_matches_transformers_in_prefill_and_in_decode(family, built, case):
    runner = Runner(built(case, "f32", chunk=50), Loading(2))  # a chunk longer than the window
    assert relative_error(runner.logits(IDS), reference_logits(family(case), IDS)) < 1e-4
    tokens, logits = decoded_logits(runner, IDS[:230], 100)
    expected = reference_logits(family(case), IDS[:230] + tokens)[229:-1]
    assert relative_error(logits, expected) < 1e-4


@pytest.mark.parametrize("case", ["mistral", "phi3", "gemma4-small", "lfm2"])
def test_int4_is_bit_identical_across_chunks_threads_and_batches(built, case):
    """With three slots, each is also used again by a later request."""
    with (
        lmcast.load(built(case, chunk=640), threads=1) as plain,
        lmcast.load(built(case, chunk=7, batch=3), threads=3) as chunked,
    ):
        assert np.array_equal(chunked.logits(IDS), plain.logits(IDS))
        alone = [plain.generate(prompt, max_tokens=12, **GREEDY) for prompt in PROMPTS]
        assert chunked.generate_batch(PROMPTS, max_tokens=12, **GREEDY) == alone


def test_crossing_longropes_switch_rebuilds_the_cache_as_transformers_does(family, built):
    prompt = IDS[: SWITCH - 4]
    tokens, logits = decoded_logits(Runner(built("phi3", "f32", chunk=50)), prompt, 10)
    source = transformers.AutoModelForCausalLM.from_pretrained(family("phi3"))
    expected = source.generate(
        torch.tensor([prompt]),
        max_new_tokens=10,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert tokens == expected.sequences[0, len(prompt) :].tolist()
    assert relative_error(logits, torch.cat(expected.logits).numpy()) < 1e-4


@pytest.mark.parametrize("case", ["mistral", "lfm2", "phi3", "gemma4-small"])
def test_a_cached_prefix_gives_the_logits_of_a_cold_run_after_the_ring_has_wrapped(built, case):
    bundle, tokens, reused = built(case, chunk=7, batch=3), [], []
    warm, cold = Runner(bundle), Runner(bundle, Loading(cache_tokens=0))
    # Each prompt keeps this many tokens of the last sequence, and adds some of its own.
    for keep, new in [
        (0, 40),
        (35, 300),
        (322, 9),
        (329, 2),
        (320, 1),
        (319, 1),
        (150, 3),
        (60, 5),
    ]:
        prompt = tokens[:keep] + random_ids(new, seed=keep)
        warm.finish([answer := warm.generation(prompt, Sampling(max_tokens=3, ignore_eos=True))])
        assert np.array_equal(last_logits(warm), decoded_logits(cold, prompt, 3)[1][-1])
        tokens = answer.sequence.tokens
        reused.append(answer.cached_tokens)
    # The first 32 positions have another LongRoPE mode in the first prompt than in the second.
    assert reused[:6] == [0, 0 if case == "phi3" else 32, 320, 320, 320, 288]


@pytest.mark.parametrize("case", ["mistral", "lfm2", "qwen3.5"])
def test_what_a_slot_held_before_never_reaches_the_next_request(built, case):
    runner = Runner(built(case, chunk=7, batch=3))
    clean = runner.logits(IDS[:50])
    for name in ("state", "scratch"):
        runner.local.session._buffers[name][:] = 0xFF  # NaN
    assert np.array_equal(runner.logits(IDS[:50]), clean)


@pytest.mark.parametrize("case", ["qwen2", "lfm2", "qwen3.5"])
def test_a_small_pool_changes_no_answer(built, case, monkeypatch):
    options = {"max_tokens": 150, "temperature": 0.9, "seed": 1, "ignore_eos": True}
    with lmcast.load(built(case, chunk=640)) as roomy:
        expected = roomy.generate_batch(PROMPTS, **options)
    removed, remove = [], Scheduler.remove
    monkeypatch.setattr(Scheduler, "remove", lambda *both: (removed.append(1), remove(*both)))
    with lmcast.load(built(case, kv_tokens=640)) as tight:
        assert tight.generate_batch(PROMPTS, **options) == expected
    assert len(removed) > len(PROMPTS)  # so some were preempted


@pytest.mark.parametrize("kv", ["int8", "bf16"])
def test_a_narrow_cache_follows_the_interpreter_and_stays_near_float(family, built, kv):
    case, ids = "gemma4-31b", IDS[:300]
    with (
        lmcast.load(built(case, "f32", kv=kv, chunk=50), threads=1) as model,
        lmcast.load(built(case, "f32", kv=kv, chunk=3), threads=3) as chunked,
    ):
        found = model.logits(ids)
        assert np.array_equal(found, chunked.logits(ids))
    interpreted = interpreted_logits(lowered(family(case), kv=kv), ids, chunk=100)
    exact = reference_logits(family(case), ids)
    assert (
        20 * np.abs(found - interpreted).mean() < np.abs(found - exact).mean() < 0.05 * exact.std()
    )
