"""`lmcast batch` answers every row that it can, and goes on after a kill."""

import json
import subprocess
import sys
import time

import pytest


def request(id, content, **more):
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": content}], **more}
    return json.dumps(
        {"custom_id": id, "method": "POST", "url": "/v1/chat/completions", "body": body}
    )


def results(path):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    for row in filter(lambda row: row["response"], rows):
        row["response"]["body"].pop("created", None)
    return rows


def texts(path):
    bodies = {row["custom_id"]: row["response"]["body"] for row in results(path) if row["response"]}
    return {id: body["choices"][0]["message"]["content"] for id, body in bodies.items()}


@pytest.fixture
def batch(cli, compiled, tmp_path):
    """A function that answers some lines, and returns the process and the output's path."""

    def run(lines, *options, name="in.jsonl", output="out.jsonl", encoding="utf-8"):
        (tmp_path / name).write_text("\r\n".join(lines), encoding)
        files = "-f", tmp_path / name, "-o", tmp_path / output
        return cli("batch", compiled(), *files, "-n", 12, *options), tmp_path / output

    return run


@pytest.mark.slow
def test_200_rows_that_are_killed_twice_give_the_answers_of_one_run(cli, compiled, tmp_path):
    rows = (request(f"r{n}", f"Row {n % 7}", max_tokens=300, ignore_eos=True) for n in range(200))
    (source := tmp_path / "in.jsonl").write_text("\n".join(rows))
    whole, killed = tmp_path / "whole.jsonl", tmp_path / "killed.jsonl"
    arguments = "batch", compiled(), "-f", source, "--seed", 5, "-o"
    assert cli(*arguments, whole).returncode == 0

    def count():
        return killed.read_bytes().count(b"\n") if killed.exists() else 0

    for least in (20, 90):
        with subprocess.Popen(
            [sys.executable, "-m", "lmcast", *map(str, arguments), killed]
        ) as process:
            while count() < least:
                assert process.poll() is None
                time.sleep(0.005)
            process.kill()
        assert count() < 200
        with killed.open("ab") as file:
            file.write(b'{"id":"batch_req_0a')  # as if it had been killed in the middle of a line
    done = count()
    assert f"has {done} of the 200 results already" in cli(*arguments, killed).stderr
    assert results(killed) == results(whole) and len(set(texts(whole).values())) == 200


def test_a_bad_row_gets_its_own_error_and_is_tried_again_once_it_is_mended(batch):
    lines = [
        request("a", "Hi"),
        '{"custom_id": "b", ',
        "",
        request("a", "Again"),
        request("long", "x" * 700),
        request("hot", "Hi", temperature=3),
        json.dumps({"custom_id": "e", "url": "/v1/files", "body": {}}),
        "[1]",
        json.dumps({"custom_id": "r", "url": "/v1/responses", "body": {"input": "Hi"}}),
    ]
    process, output = batch(lines, encoding="utf-16")
    assert process.returncode == 0 and "warning: 6 of them are errors" in process.stderr
    causes = (
        "not valid JSON",
        "that of line 1",
        "too long",
        "temperature",
        "POST to",
        "must be a text",
    )
    first, *errors, last = results(output)
    for row, line, cause in zip(errors, (2, 4, 5, 6, 7, 8), causes, strict=True):
        assert (
            row["error"]["message"].startswith(f"line {line}: ")
            and cause in row["error"]["message"]
        )
    assert last["response"]["body"]["object"] == "response"

    process, _ = batch([lines[0], request("b", "Hi"), lines[-1]])
    assert "has 2 of the 3" in process.stderr and results(output)[0] == first
    assert [row["error"] for row in results(output)] == [None] * 3


def test_a_rows_seed_comes_from_its_id_and_plain_prompts_are_a_users_messages(batch):
    plain = texts(batch(["Hi", "{Hi}"], output="plain")[1])
    rows = [request("line-2", "{Hi}"), request("x", "Hi"), '{"id": "line-1", "prompt": "Hi"}']
    found = texts(batch(rows, output="rows")[1])
    assert found == plain | {"x": found["x"]} and found["x"] != plain["line-1"]
    assert texts(batch(["Hi"], "--seed", 1, output="other")[1])["line-1"] != plain["line-1"]


def test_other_results_and_other_files_are_left_alone(batch, tmp_path):
    _, output = batch(["Hi"])
    (notes := tmp_path / "notes").write_text("My notes")
    before = output.read_text()
    for process, _ in (batch(["Hi"], "--seed", 1), batch(["Hi"], output="notes")):
        assert process.returncode == 1 and "left alone" in process.stderr
    assert (output.read_text(), notes.read_text()) == (before, "My notes")
    assert "requests itself" in batch(["Hi"], "--force", output="in.jsonl")[0].stderr
    assert batch(["Hi"], "--seed", 1, "--force")[0].returncode == 0 and output.read_text() != before
