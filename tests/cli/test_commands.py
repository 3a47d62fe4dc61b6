"""The commands print only their result to standard output, and one message for a mistake."""

import io
import json
import resource
from pathlib import Path

import pytest

import lmcast
from lmcast import UsageError
from lmcast.cli import COMMANDS, application
from lmcast.cli.shared import with_optional_values
from lmcast.files import read_lines
from lmcast.native import host
from tests.checkpoints import editing_json, editing_tensors

FIXED = ("-n", 12, "--temp", 0, "--ignore-eos")


def assert_fails_cleanly(result, cause):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    (message,) = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert cause in message
    assert not result.stdout


def test_compile_shows_progress_and_writes_nothing_to_standard_output(cli, tiny, tmp_path):
    result = cli(
        "compile", tiny, "-o", tmp_path / "a/b", "--quant", "int4", "-c", 100, "-b", 9, "-j", 2
    )
    assert (result.returncode, result.stdout) == (0, "")
    assert "Compiling kernels" in result.stderr and "Checking kernels" in result.stderr
    settings = json.loads((tmp_path / "a/b/manifest.json").read_text())["settings"]
    assert (settings["context"], settings["chunk"]) == (100, 9)


def test_run_prints_only_the_answer_and_times_go_to_standard_error(cli, compiled, model):
    result = cli("run", compiled(), "-p", "hi", "--system", "Be brief.", *FIXED, "-t", 1, "-v")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    assert result.stdout == model.generate(messages, max_tokens=12, ignore_eos=True).text + "\n"
    assert all(word in result.stderr for word in ("load:", "prefill:", "decode:", "on 1 threads"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_raw_prompt_file_reads_the_same_in_any_encoding(cli, compiled, model, tmp_path, encoding):
    (tmp_path / "prompt.txt").write_bytes("café\r\nau lait\r\n".encode(encoding))
    result = cli("run", "-m", compiled(), "-f", tmp_path / "prompt.txt", "--raw", *FIXED)
    assert (
        result.stdout == model.generate("café\nau lait", max_tokens=12, ignore_eos=True).text + "\n"
    )


def test_a_chat_keeps_its_cache_survives_a_bad_turn_and_says_what_it_drops(cli, compiled):
    turns = ["a" * 250, "x" * 700, "b" * 250, "c" * 250, "/exit", "never read"]
    result = cli("run", compiled(), *FIXED, input="\n".join(turns))
    assert result.returncode == 0
    assert result.stderr.count("decode:") == 3
    assert all(text in result.stderr for text in ("cached", "too long", "dropped the oldest turn"))


def test_piped_input_reads_the_same_in_any_supported_encoding():
    def lines(encoding):
        stream = io.BufferedReader(io.BytesIO("café\r\nau lait".encode(encoding)))
        return list(read_lines(stream, "the input"))

    assert lines("utf-8-sig") == lines("utf-16") == ["café\n", "au lait"]
    for encoding in ("cp1252", "utf-16-be"):
        with pytest.raises(UsageError, match="the input is not UTF-8"):
            lines(encoding)


def test_load_refuses_to_compile_a_source_for_another_machine(tiny, compiled):
    for options in (
        {"os": "windows"},
        {"target": "neon" if host.machine() == "x86_64" else "avx2"},
    ):
        with pytest.raises(UsageError, match="goes with `lmcast compile`"):
            lmcast.load(tiny, **options)
    assert lmcast.load(compiled(), ngl=99).context == 640


def test_the_profile_lists_each_kernel_for_both_phases(cli, compiled, tmp_path):
    report = cli("run", compiled(), "-p", "hi", *FIXED, "--trace", tmp_path / "t.json").stderr
    assert report.count("GB/s  GMAC/s") == 2 and "cpu busy" in report
    head = next(line for line in report.splitlines() if " matmul (" in line)
    _, _, launches, bandwidth, rate, *_ = head.split()
    assert launches == "1" and float(bandwidth) >= 0 and float(rate) >= 0
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {"load", "step_1", "matmul"} <= {event["name"] for event in events}


def test_bench_reports_both_speeds(cli, compiled):
    report = json.loads(cli("bench", compiled(), "-p", 40, "-n", 8, "-d", 300, "--json").stdout)
    assert (report["prefill"]["tokens"], report["decode"]["tokens"], report["depth"]) == (
        40,
        8,
        300,
    )
    assert report["prefill"]["tokens_per_second"] > 0 < report["decode"]["tokens_per_second"]


def test_verify_passes_a_correct_bundle_and_fails_it_against_other_weights(
    cli, compiled, checkpoint
):
    result = cli("verify", compiled("f32"), "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["passed"], report["top1"]) == (0, True, 1)
    assert report["kl"] < 1e-8
    assert report["perplexity"] == pytest.approx(report["reference_perplexity"], rel=1e-4)

    with editing_tensors(checkpoint) as tensors:
        tensors["model.layers.0.mlp.down_proj.weight"] *= 1.2
    for name in ("config.json", "generation_config.json"):
        (checkpoint / name).write_text((checkpoint / name).read_text(), "utf-8-sig")
    result = cli("verify", compiled("f32"), "--source", checkpoint)
    assert result.returncode == 1
    assert "past the tolerance" in result.stderr and "top-1 agreement" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "-p", ""], "empty"),
        (["run", "-p", "x" * 700], "the context is 640"),
        (["run", "-p", "x", "--top-p", 2], "top_p"),
        (["run", "-p", "x", "-t", 0], "threads"),
        (["run", "-f", "absent.txt"], "absent.txt"),
        (["run", "-p", "x", "--quant", "int8"], "--quant would change its weights"),
        (["bench", "-d", 600], "needs a context of 1112"),
    ],
)
def test_a_users_mistake_is_one_message(cli, compiled, arguments, cause):
    assert_fails_cleanly(cli(*arguments, compiled()), cause)


def test_a_bad_source_or_bundle_is_one_message(cli, checkpoint, bundle, tmp_path):
    with editing_json(checkpoint / "config.json") as config:
        config["model_type"] = "mamba"
    assert_fails_cleanly(cli("compile", checkpoint, "-o", tmp_path / "out"), "'mamba'")
    (bundle / "weights.bin").unlink()
    assert_fails_cleanly(cli("run", bundle, "-p", "x"), "weights.bin is missing")
    offline = {"HF_HUB_OFFLINE": "1"}
    assert_fails_cleanly(
        cli("run", "nobody/nothing", "-p", "x", env=offline), "no folder nobody/nothing"
    )


def test_a_write_that_the_system_refuses_is_one_message(cli, tiny, compiled, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    compiled()
    result = cli("compile", tiny, "-o", tmp_path / "out", "--quant", "int4", preexec_fn=limit_files)
    assert_fails_cleanly(result, "File too large")
    assert not list(tmp_path.iterdir())
    with Path("/dev/full").open("w") as full:
        assert_fails_cleanly(
            cli("run", compiled(), "-p", "x", *FIXED, stdout=full), "No space left"
        )


def test_run_shows_a_long_prompts_progress_and_says_what_cut_the_answer(cli, compiled):
    result = cli("run", compiled(), "-p", "a" * 600, "--json-schema", "{}", "-n", 3, "--temp", 0)
    assert "reading the prompt: 256 of 606 tokens (42%)" in result.stderr
    assert "The answer was cut off, because it reached -n 3." in result.stderr
    result = cli("run", compiled(), "-p", "a", "--ignore-eos")
    assert "because the context is full" in result.stderr and "reading" not in result.stderr


def test_run_samples_as_the_model_advises_unless_told_otherwise(cli, checkpoint, model, tmp_path):
    with editing_json(checkpoint / "generation_config.json") as config:
        config |= {"do_sample": True, "temperature": 5, "top_k": 1, "repetition_penalty": 9.0}
    bundle = lmcast.compile(checkpoint, tmp_path / "bundle", quant="int4")
    for flags, penalty in (((), 9), (("--repeat-penalty", 1), 1)):
        options = {"repeat_penalty": penalty, "repeat_last_n": -1, "ignore_eos": True}
        expected = model.generate("Hi", max_tokens=90, **options).text
        found = cli("run", bundle, "--raw", "-p", "Hi", "-n", 90, "--ignore-eos", *flags).stdout
        assert found.splitlines() == f"{expected}\n".splitlines()


@pytest.mark.parametrize(
    ("line", "has_file"),
    [
        ("run --calibrate acme/tiny -p hi", False),
        ("compile --calibrate model.gguf -o out", False),
        ("serve --calibrate . other", False),
        ("run acme/tiny --calibrate", False),
        ("run --calibrate text.txt acme/tiny", True),
        ("run -m acme/tiny --calibrate text.txt", True),
    ],
)
def test_calibrate_never_takes_the_model_for_its_text(line, has_file):
    assert (with_optional_values(line.split(), application(COMMANDS)) == line.split()) == has_file


def test_a_write_that_fails_in_calibration_names_its_cause(cli, tiny, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    (text := tmp_path / "text.txt").write_text(" ".join(map(str, range(900))))
    options = "--quant", "int4", "--calibrate", text, "-o", tmp_path / "out"
    assert_fails_cleanly(cli("compile", tiny, *options, preexec_fn=limit_files), "File too large")
