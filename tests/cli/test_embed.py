"""The commands on embedders and rerankers."""

import json
import shutil

import numpy as np
import pytest

import lmcast
from lmcast.cli.passages import read_passages
from lmcast.files import text_file
from tests.checkpoints import editing_tensors
from tests.pooling import QUERY, TEXTS

LINES = [text.replace("\n", " ") for text in TEXTS]


@pytest.fixture(scope="module")
def vectors(pooling):
    with lmcast.load(pooling("bert")) as model:
        return model.embed(LINES)


def test_embed_writes_a_row_for_each_line_of_a_file_in_any_form(cli, pooling, vectors, tmp_path):
    rows = [json.dumps({"id": 1, "text": x} if n % 2 else x) for n, x in enumerate(LINES)]
    (tmp_path / "a.txt").write_bytes("\r\n".join(LINES).encode("utf-16"))
    (tmp_path / "b.jsonl").write_text("\n\n".join(rows) + "\n", encoding="utf-8-sig")
    for file in (tmp_path / "a.txt", tmp_path / "b.jsonl", "/dev/stdin"):  # each replaces the last
        given = "embed", pooling("bert"), "-f", file, "-o", tmp_path / "out.npy"
        done = cli(*given, input="\n".join(LINES) + "\n")
        assert done.returncode == 0 and "6/6" in done.stderr, done.stderr
        assert np.load(tmp_path / "out.npy").tobytes() == vectors.tobytes()


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "a\rb\r\nc", ["a\rb", "c"]),
        ("a.txt", '{"text": "a"}', ['{"text": "a"}']),
        ("rows", '{"text": "a"}', ["a"]),
        ("rows", "{braces} are text", ["{braces} are text"]),
    ],
)
def test_a_file_has_as_many_texts_as_lines(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content.encode())
    with text_file(tmp_path / name) as file:
        assert [passage.text for passage in read_passages(file, "text")] == expected


def test_embed_names_a_bad_line_and_spoils_no_file(cli, pooling, tmp_path):
    (tmp_path / "long.txt").write_text("a\n" + "b " * 200)
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}\n{"body": "b"}')
    np.save(mine := tmp_path / "mine.npy", np.arange(3))
    for file, output, message in [
        ("long.txt", "new.npy", "line 2 of {} is too long"),
        ("rows.jsonl", "new.npy", "line 2 of {} must be a string, or an object"),
        ("long.txt", "mine.npy", "not written by lmcast"),
        ("long.txt", "long.txt", "is the source itself"),
    ]:
        done = cli("embed", pooling("bert"), "-f", tmp_path / file, "-o", tmp_path / output)
        assert done.returncode == 1 and message.format(tmp_path / file) in done.stderr, done.stderr
    assert len(list(tmp_path.iterdir())) == 3 and list(np.load(mine)) == [0, 1, 2]
    given = "-f", tmp_path / "long.txt", "-o", mine, "--truncate", "--force", "--dimensions", 5
    assert cli("embed", pooling("bert"), *given).returncode == 0
    assert np.load(mine).shape == (2, 5)


def test_rerank_prints_the_best_first(cli, pooling, tmp_path):
    (file := tmp_path / "texts").write_text("\n".join(LINES), encoding="utf-8")
    with lmcast.load(pooling("bert-rerank")) as model:
        scores = model.rerank(QUERY, LINES)
    order, given = np.argsort(-scores), ("rerank", pooling("bert-rerank"), "-q", QUERY, "-f", file)
    printed = [line.split("\t") for line in cli(*given).stdout.splitlines()]
    assert [(score, int(index)) for score, index, _ in printed] == [
        (f"{scores[index]:.4f}", index) for index in order
    ]
    (best,) = json.loads(cli(*given, "--json", "-n", 1).stdout)["results"]
    assert best == {"index": order[0], "relevance_score": scores.max(), "text": LINES[order[0]]}


def test_plan_and_bench_know_that_an_embedder_only_prefills(cli, pooler, pooling, tmp_path):
    plan = cli("plan", pooler("gemma"), "--html", tmp_path / "plan.html")
    assert "0 bytes  KV cache" in plan.stdout and "Decode" not in plan.stdout, plan.stderr
    assert "Decode" not in (tmp_path / "plan.html").read_text()
    speeds = json.loads(cli("bench", pooling("bert"), "--json").stdout)
    assert speeds["prefill"]["tokens"] == 512 and speeds["decode"] is None


def test_commands_for_the_other_kind_of_model_give_one_message(cli, pooling, compiled, tmp_path):
    (file := tmp_path / "texts.txt").write_text("a")
    for arguments, message in [
        (("run", pooling("bert")), "is an embedding model, and cannot chat"),
        (("export", pooling("bert"), "-o", tmp_path / "a.gguf"), "and this one embeds"),
        (("embed", compiled(), "-f", file, "-o", tmp_path / "a.npy"), "cannot embed texts"),
    ]:
        done = cli(*arguments)
        assert done.returncode == 1 and done.stderr.count("error:") == 1 and message in done.stderr


@pytest.mark.parametrize("case", ["roberta", "gemma", "bert-rerank", "qwen3-rerank"])
def test_verify_passes_a_right_bundle(pooling, case):
    from lmcast import api
    from lmcast.checks.origin import Sought
    from lmcast.checks.verify_pooling import verify_pooling
    from lmcast.runtime.runner import Loading

    runner = api.open_runner(pooling(case), Loading(), False, {})
    report = verify_pooling(runner, None, Sought(None, None, None, ""), None)
    assert report.passed and report.error < 1e-4 and report.checked == ["digests", "tokens"], report


def test_verify_fails_against_other_weights(cli, pooler, pooling, tmp_path):
    with editing_tensors(other := shutil.copytree(pooler("bert"), tmp_path / "other")) as tensors:
        tensors["encoder.layer.1.output.dense.weight"] *= 2
    done = cli("verify", pooling("bert"), "--source", other)
    assert done.returncode == 1 and "is past the tolerance" in done.stderr
    assert "least cosine" in done.stdout
