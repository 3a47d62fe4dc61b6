"""`lmcast eval` on a real model, against `transformers` and against lm-evaluation-harness."""

import json
import math
import random
import re
import shlex
import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest
import torch
import transformers

import lmcast
from tests.serving import serving

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (resources.files("lmcast.checks") / "verify.txt").read_text(encoding="utf-8")
RECIPE = re.search(r"^lm_eval .*", (Path(__file__).parents[1] / "docs/eval.md").read_text(), re.M)[
    0
]
TASK = """
task: mine
dataset_path: json
dataset_kwargs: {data_files: {test: task.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: prompt
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}, {metric: acc_norm}]
"""


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return lmcast.compile(MODEL, tmp_path_factory.mktemp("harness") / "smol", quant="f32")


def test_the_perplexity_is_that_of_transformers(cli, smol, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    (found,) = json.loads(cli("eval", smol, "-f", tmp_path / "text.txt", "--json").stdout)["models"]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    with torch.inference_mode():
        losses = [model(w, labels=w).loss * (w.shape[1] - 1) for w in ids.split(512, dim=1)]
    expected = math.exp(sum(losses) / (ids.shape[1] - len(losses)))
    print(f"{found['tokens']} tokens: {found['perplexity']}, and {expected} in transformers")
    assert len(losses) > 1 and found["perplexity"] == pytest.approx(expected, rel=1e-3)


def harness_results(folder, line):
    """Run the harness on the task in a folder, which also holds the bundle."""
    (folder / "mine.yaml").write_text(TASK)
    words = [*shlex.split(line.replace("arc_easy", "mine")), "--include_path", "."]
    subprocess.run([sys.executable, "-m", *words, "--output_path", "out"], cwd=folder, check=True)
    return json.loads(
        max(folder.glob("out/*/results*.json"), key=lambda path: path.name).read_text()
    )["results"]["mine"]


def test_the_accuracy_is_that_of_the_harness_on_the_server_and_on_transformers(cli, smol):
    rng, words, folder = random.Random(0), TEXT.split(), smol.parent
    with (folder / "task.jsonl").open("w") as file:
        for _ in range(200):
            at, count = rng.randrange(60, len(words) - 3), rng.randint(1, 3)
            starts = rng.sample([at, *rng.sample(range(at - 1), 3)], 4)
            row = {
                "prompt": " ".join(words[at - rng.randint(1, 60) : at]),
                "choices": [" ".join(words[start : start + count]) for start in starts],
                "answer": starts.index(at),
            }
            print(json.dumps(row), file=file)
    (found,) = json.loads(cli("eval", smol, "-f", folder / "task.jsonl", "--json").stdout)["models"]
    with serving(smol, key=None) as server:
        served = harness_results(folder, RECIPE.replace("8000", str(server.port)))
    direct = f"lm_eval --tasks mine --device cpu --model_args pretrained={MODEL},dtype=float32"
    print(found, served)
    for results in (served, harness_results(folder, f"{direct} --batch_size 16")):
        assert 0.3 < found["accuracy"] == results["acc,none"] < 1
        assert found["accuracy_norm"] == results["acc_norm,none"]
        assert found["accuracy_error"] == pytest.approx(results["acc_stderr,none"])
