"""A chat's turns resume from kept state, although its template drops their thoughts."""

import shutil
from pathlib import Path

import pytest

import lmcast
from lmcast.bundle.fitting import SizeOptions, fit
from lmcast.ir.entry_points import OutputName
from lmcast.runtime.executors import Wrapper
from lmcast.runtime.runner import Loading, Runner
from lmcast.runtime.sampling import Sampling
from tests.checkpoints import editing_json, random_ids
from tests.families import WINDOW
from tests.graphs import planned
from tests.native import unoptimised

pytestmark = pytest.mark.filterwarnings("ignore:a context of 2048 is past")

TEMPLATES = Path(__file__).parents[3] / "shared" / "data" / "templates"
DROPS_THOUGHTS = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant><think>{% endif %}"
)
SYSTEM = {"role": "system", "content": "Answer in whole sentences, and think first. " * 3}
THOUGHT = 8 * WINDOW


class Counting(Wrapper):
    """Counts the rows that run, and fails the step that `failing` counts down to."""

    rows, failing = 0, -1

    def run(self, entry, rows, wanted, outputs):
        super().run(entry, rows, wanted, outputs)
        self.rows, self.failing = self.rows + rows, self.failing - 1
        if self.failing == 0:
            raise KeyboardInterrupt


def with_template(source, folder, template, **options):
    """Compile a copy of a checkpoint that has another chat template."""
    copy = shutil.copytree(source, folder / "source")
    with editing_json(copy / "tokenizer_config.json") as settings:
        settings["chat_template"] = template
    with unoptimised():
        return lmcast.compile(copy, folder / "bundle", quant="int4", context=2048, **options)


def answer(runner, prompt, tokens):
    """Return an answer's tokens with the bytes of its last logits, and the prompt's length."""
    sampling = Sampling(max_tokens=tokens, temperature=0, ignore_eos=True)
    runner.finish([generation := runner.generation(prompt, sampling)])
    logits = runner.engine.executor.output(OutputName.LOGITS)[0].tobytes()
    return (generation.result().tokens, logits), len(generation.prompt.tokens)


def check_chats(bundle, batch):
    """Hold a chat of five turns and then a second chat, and check which rows they compute."""
    warm = Runner(bundle, Loading(1, sizes=SizeOptions(batch=batch)))
    cold, counter = Runner(bundle, Loading(1, cache_tokens=0)), warm.engine.wrap_executor(Counting)

    def skipped(messages):
        before = counter.rows
        found, length = answer(warm, messages, THOUGHT)
        assert found == answer(cold, messages, THOUGHT)[0]
        return length + THOUGHT - 1 - (counter.rows - before), length

    messages, last_length = [SYSTEM], 0
    for turn in range(5):
        messages.append({"role": "user", "content": f"Question {turn}: " + "why? " * (9 + turn)})
        reused, length = skipped(messages)
        assert reused >= last_length - 64
        thought = {"reasoning_content": "Hmm.", "thinking": "Hmm."}
        messages.append({"role": "assistant", "content": f"Because of {turn}.", **thought})
        last_length = length
    other = [SYSTEM, {"role": "user", "content": "Something else. " * 9}]
    first, second = (warm.encode(chat).tokens for chat in (messages[:2], other))
    shared = next(index for index, token in enumerate(first) if token != second[index])
    assert skipped(other)[0] >= shared - 64 > 32


@pytest.mark.parametrize(
    "case", ["qwen3.5", "gpt-oss", pytest.param("lfm2", marks=pytest.mark.slow)]
)
def test_a_turn_computes_only_what_follows_the_last_prompt(family, tmp_path, case):
    check_chats(with_template(family(case), tmp_path, DROPS_THOUGHTS, chunk=16), batch=1)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize(
    ("case", "template"),
    [
        ("qwen3.5", "Qwen3.5-4B"),
        ("qwen3.5", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
        ("qwen3.5", "ibm-granite-granite-4.0"),
        ("gpt-oss", "openai-gpt-oss-120b"),
        ("gemma4-31b", "google-gemma-4-31B-it"),
    ],
)
def test_published_templates_resume_too(family, tmp_path, case, template, batch):
    text = (TEMPLATES / f"{template}.jinja").read_text()
    check_chats(with_template(family(case), tmp_path, text), batch)


def test_a_step_that_fails_sends_its_sequence_back_to_a_resume_point(built):
    bundle, prompt = built("qwen3.5", chunk=7, batch=3), random_ids(100)
    runner, sampling = Runner(bundle), Sampling(max_tokens=20, temperature=0, ignore_eos=True)
    counter = runner.engine.wrap_executor(Counting)
    runner.engine.add(generation := runner.generation(prompt, sampling))
    while len(generation.pieces) < 5:
        runner.engine.step()
    counter.failing, before = 1, counter.rows
    with pytest.raises(KeyboardInterrupt):
        runner.engine.step()
    while runner.engine.step():
        pass
    (tokens, logits), _ = answer(Runner(bundle), prompt, 20)
    assert generation.result().tokens == tokens
    assert runner.engine.executor.output(OutputName.LOGITS)[0].tobytes() == logits
    assert counter.rows - before == 1 + 119 - 96


def test_resume_points_count_in_the_plan_and_give_way_to_a_tight_budget(family, built):
    block = 2 * 4 * (6 * 14 * 19 + 3 * (2 * 28 + 6 * 19))  # two layers' matrices and last inputs
    report = planned(family("qwen3.5"), batch=3, context=640)
    assert (
        report.parts["kv_cache"]["recurrent state: 3 running, and 5 for resume points"]
        == (3 + 3 + 2) * block
    )

    bundle = built("qwen3.5", chunk=7, batch=3)
    manifest = Runner(bundle).manifest
    roomy = fit(manifest, SizeOptions(context=640, kv_tokens=640), None, "").manifest
    with pytest.warns(UserWarning, match="resume points would take"):
        sizes = SizeOptions(640, 640, memory=sum(roomy.sizes.values()) - block)
        tight = Runner(bundle, Loading(sizes=sizes))
    assert [s.blocks for s in tight.manifest.state if s.kind == "recurrent"] == [3]
    ids = random_ids(70)
    assert answer(tight, ids, 40) == answer(tight, ids, 40) == answer(Runner(bundle), ids, 40)
