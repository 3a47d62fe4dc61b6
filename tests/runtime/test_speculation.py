"""Speculative decoding, which must change no answer."""

from random import Random

import msgspec
import pytest

import lmcast
from lmcast import UsageError
from lmcast.runtime import speculation
from lmcast.runtime.runner import Loading, Runner
from lmcast.runtime.sampling import Sampling
from lmcast.runtime.sequence import Sequence
from lmcast.runtime.speculation import Budgeted, PromptLookup
from tests.checkpoints import editing_json, random_ids

# A few tokens are far likelier than the rest, so that answers repeat themselves.
FEW = {"logit_bias": {3: 12, 4: 11}, "ignore_eos": True, "logprobs": 2}
SAMPLINGS = [Sampling(max_tokens=90, **FEW), Sampling(max_tokens=90, temperature=1, seed=5, **FEW)]
PROMPTS = [random_ids(length, seed=length) for length in (60, 3, 600, 33, 1)]


def answers(runner, sampling, prompts):
    runner.finish(generations := [runner.generation(prompt, sampling) for prompt in prompts])
    counts = (sum(run.accepted for run in generations), sum(run.drafted for run in generations))
    return [run.result() for run in generations], *counts


@pytest.mark.parametrize("case", ["mistral", "lfm2", "phi3", "qwen3.5"])
def test_no_answer_changes_by_a_bit_over_every_kind_of_state_and_longropes_switch(
    built, case, monkeypatch
):
    monkeypatch.setattr(speculation, "least_chance", lambda _: 1e-9)  # a random draft is never sure
    bundle = built(case, chunk=7, batch=3)
    plain = Runner(bundle)
    for loading, more in [
        (Loading(lookup=True), {}),
        (Loading(draft=bundle), {"logit_bias": {}}),
    ]:
        drafting, accepted, drafted = Runner(bundle, loading), 0, 0
        for sampling in (msgspec.structs.replace(base, **more) for base in SAMPLINGS):
            for prompts in (PROMPTS[:1], PROMPTS):
                found, *counts = answers(drafting, sampling, prompts)
                assert found == answers(plain, sampling, prompts)[0]
                accepted, drafted = accepted + counts[0], drafted + counts[1]
        assert 0 < accepted < drafted


def test_the_default_lookup_outlasts_a_sequence_that_ends_while_another_replays(built):
    options = {"logit_bias": {5: 100}, "max_tokens": 40}
    for room in range(8, 20):
        with lmcast.load(built("qwen3.5", chunk=7, batch=3), context=64, threads=1) as model:
            results = model.generate_batch([[5] * 20, [5] * (64 - room)], **options)
        assert [len(result.tokens) for result in results] == [40, room + 1]


def test_a_stop_string_or_the_last_token_may_fall_among_the_drafts(compiled, model):
    options = {"logit_bias": {3: 100}, "ignore_eos": True}
    with lmcast.load(compiled(), lookup=True) as drafting:
        assert answers(drafting._runner, Sampling(max_tokens=23, **options), [[3] * 30])[1] > 17
        for more in [{"max_tokens": 23}, {"stop": "$" * 17}]:
            pieces = list(drafting.stream([3] * 30, **options, **more))
            expected = model.generate([3] * 30, **options, **more)
            assert [token for piece in pieces for token in piece.tokens] == expected.tokens
            assert "".join(piece.text for piece in pieces) == expected.text
            assert [piece.tokens for piece in pieces] == [[token] for token in expected.tokens]


def test_a_draft_models_prefix_cache_is_separate_for_each_salt_too(compiled, monkeypatch):
    runner, drafts = Runner(compiled(), Loading(draft=compiled())), []
    engine = runner.engine._drafter._engine
    monkeypatch.setattr(
        engine, "add", lambda draft, add=engine.add: add(draft) or drafts.append(draft)
    )
    for salt in (b"a", b"a", b"b"):
        prompt = runner.encode(random_ids(100), salt=salt)
        runner.finish([runner.generation(prompt, Sampling(max_tokens=4, ignore_eos=True))])
    assert [draft.sequence.reused for draft in drafts] == [0, 96, 0]


def test_lookup_drafts_more_after_a_longer_match_and_less_in_a_batch():
    def drafts(matched, sequences):
        batch = [Sequence([*range(100), 500, *range(matched)]) for _ in range(sequences)]
        PromptLookup().propose(dict.fromkeys(batch, 100))
        assert batch[0].drafts == list(range(matched, matched + len(batch[0].drafts)))
        return len(batch[0].drafts)

    assert 0 == drafts(1, 1) < drafts(3, 1) < drafts(20, 1) > drafts(20, 8)


def decode_time(text, row_cost, proposing=0.0):
    """Return the time of decoding `text` with budgeted lookup, in steps without any drafting."""
    now, lookup = [0.0], PromptLookup()
    sequence, text = Sequence(text[:200]), text + [-1] * 16

    def slowly(most, propose=lookup.propose):
        now[0] += proposing
        propose(most)

    lookup.propose, budgeted = slowly, Budgeted(lookup, lambda: now[0])
    while len(sequence.tokens) < len(text) - 16:
        budgeted.propose({sequence: 100})
        drafts, sequence.drafts = sequence.drafts, []
        for draft in (*drafts, None):
            sequence.tokens.append(text[len(sequence.tokens)])
            if sequence.tokens[-1] != draft:
                break
        now[0] += 1 + row_cost * len(drafts)
        budgeted.end_step([], 1 + len(drafts))
    return now[0]


@pytest.mark.parametrize(("row_cost", "proposing"), [(0.1, 0), (0.9, 0), (0.25, 0.2)])
def test_the_default_lookup_loses_under_2_percent_whatever_a_row_costs(row_cost, proposing):
    random = Random(0)
    # Phrases recur, and what follows each is new, so that many drafts are made and then rejected.
    phrases = [[1, 2, 3], [1, 2, 4], [5, 6, 7, 8], [5, 6, 7, 9]]
    text = [token for new in range(10, 400) for token in (*random.choice(phrases), new)][:800]
    assert decode_time(text, row_cost, proposing) < 600 * 1.02


def test_the_default_lookup_keeps_most_of_its_gain_on_a_copied_text():
    assert decode_time(list(range(190)) * 4, row_cost=0.2) < 560 / 3


@pytest.mark.parametrize(
    ("options", "kind"),
    [({}, Budgeted), ({"lookup": True}, PromptLookup), ({"lookup": False}, None)],
)
def test_lookup_is_on_by_default_on_the_cpu(compiled, options, kind):
    with lmcast.load(compiled(), **options) as model:
        assert type(model._runner.engine._drafter) is (kind or type(None))


def test_a_draft_with_other_tokens_is_refused(compiled, checkpoint, tmp_path):
    with editing_json(checkpoint / "tokenizer.json") as tokenizer:
        tokenizer["model"]["vocab"] |= {"!": 1, '"': 0}
    with pytest.raises(UsageError, match="other tokens"):
        lmcast.load(compiled(), draft=lmcast.compile(checkpoint, tmp_path / "draft", quant="int4"))
