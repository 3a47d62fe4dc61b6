import json
import random
import re
from dataclasses import replace
from importlib import resources
from unittest import mock

import numpy as np
import pytest

import lmcast
from lmcast.bundle.read import open_bundle
from lmcast.checks import npu
from lmcast.checks.conformance import conform, sample_formats
from lmcast.devices.npu.check import CheckFile, run_check
from lmcast.devices.npu.chip import read_chip
from lmcast.devices.npu.driver import Simulator
from lmcast.devices.npu.encode import decode, encode, machine_of
from lmcast.devices.npu.isa import Convert, Engine, Fence, Map, Multiply, Narrow, Repeat, Spread
from lmcast.devices.npu.program import NpuProgram
from lmcast.devices.npu.runtime import NpuRuntime
from lmcast.devices.npu.simulator import SimulationError
from lmcast.devices.protocol import Context
from lmcast.reports.profile.totals import Totals
from lmcast.runtime.model import Model
from lmcast.runtime.runner import Loading, Runner
from lmcast.trace import NO_TRACE
from tests.checkpoints import divergence, editing_json, random_ids, relative_error
from tests.graphs import planned
from tests.marks import slow
from tests.vision import asking, random_image

SMALL = (resources.files("lmcast.devices.npu") / "chips/small.toml").read_text()
OPTIONS = {"batch": 2, "chunk": 24, "context": 256}


def chip_file(folder, **changes):
    """Return the small chip as a device, with keys changed. `l2_size` is `size` in `[l2]`."""
    text = SMALL
    for key, value in changes.items():
        table, _, name = key.partition("_")
        start = "" if key == "queue_depth" else rf"\[{table}\].*?\n"
        name = key if key == "queue_depth" else name
        text = re.sub(rf"(?s)({start}{name} = )[^\n]*", rf"\g<1>{json.dumps(value)}", text, count=1)
    (path := folder / "chip.toml").write_text(text)
    return f"npu:{path}"


@pytest.mark.parametrize(
    ("device", "formats"),
    [
        ("npu", sample_formats()),
        *(pytest.param(d, None, marks=pytest.mark.slow) for d in ("npu", "npu:large")),
    ],
)
def test_every_op_conforms(device, formats):
    outcomes = list(conform(device, formats))
    assert not any(outcome.failed for outcome in outcomes), outcomes
    assert sum(bool(outcome.passed) for outcome in outcomes) == 16


def test_a_check_that_leaves_out_every_output_does_not_pass(built, monkeypatch):
    bundle = built("phi3", device="npu:small", split=None, **OPTIONS)
    monkeypatch.setattr("lmcast.devices.npu.check._MAX_LIMIT", 0)
    results = list(npu.check(bundle, "*"))
    assert results and all(result.left_out and not result.passed for result in results)


@pytest.mark.parametrize("split", [None, "layers"])
@pytest.mark.parametrize("chip", ["small", "large"])
@pytest.mark.parametrize("case", ["lfm2-vl", slow("gemma4-causal"), "phi3"])
def test_check_files_pass(built, case, chip, split):
    results = list(npu.check(built(case, device=f"npu:{chip}", split=split, **OPTIONS), "*"))
    assert results and all(result.passed for result in results), results


@pytest.mark.parametrize("split", [None, "layers"])
def test_one_program_serves_every_token_of_a_batch_with_an_image(built, split):
    prompts, greedy = [asking(random_image(30, 21), "What?"), random_ids(90)], {"max_tokens": 9}
    with (
        lmcast.load(built("lfm2-vl", device="npu:small", split=split, **OPTIONS)) as model,
        lmcast.load(built("lfm2-vl", device="onnx", activations="float")) as other,
    ):
        assert divergence(model.logits(prompts[0]), other.logits(prompts[0])) < 1e-5
        assert model.generate_batch(prompts, **greedy) == other.generate_batch(prompts, **greedy)


@pytest.fixture(scope="module")
def simulated(built):
    """A prefill program's instructions, and a function that runs others on its check file."""
    bundle = open_bundle(built("phi3", device="npu:small", split=None, **OPTIONS))
    files = bundle.device_programs()[bundle.manifest.device_programs["step_24"]]
    runtime = NpuRuntime(
        Simulator(), Context.of(bundle.manifest.device, bundle.folder / "device.bin", 1, NO_TRACE)
    )
    program, check = NpuProgram.read(files), CheckFile.from_bytes(files["check.npz"])
    start, counters = runtime.run, {}

    def run(instructions, timing_only=False):
        changed = replace(program, binary=encode(machine_of(program.binary), instructions))
        if timing_only:
            return changed.time(check.input).cycles
        with mock.patch.object(runtime, "run", lambda *given: counters.update(start(*given))):
            run_check(runtime, changed, check)
        return counters["simulated cycles"]

    instructions = list(decode(program.binary))
    assert encode(machine_of(program.binary), instructions) == program.binary
    return instructions, run


def changed(instructions, index, waits=None, **fields):
    old = instructions[index]
    new = replace(
        old, fields=old.fields._replace(**fields), waits=old.waits if waits is None else waits
    )
    return [*instructions[:index], new, *instructions[index + 1 :]]


def first(instructions, kind):
    return [isinstance(instruction.fields, kind) for instruction in instructions].index(True)


def test_timing_without_values_gives_the_same_cycles(simulated):
    instructions, run = simulated
    assert run(instructions) == run(instructions, timing_only=True) > 0


def test_removing_any_wait_before_the_first_loop_is_a_race(simulated):
    """This shows that the simulator sees each hazard, and that no wait is redundant."""
    instructions, run = simulated
    tried = 0
    for index, instruction in enumerate(instructions[: first(instructions, Fence | Repeat)]):
        for engine in instruction.waits:
            others = {e: distance for e, distance in instruction.waits.items() if e != engine}
            with pytest.raises(SimulationError, match="a race with instruction"):
                run(changed(instructions, index, others), timing_only=True)
            tried += 1
    assert tried > 20


def test_an_overlapped_allocation_is_caught_even_where_it_is_synchronised(simulated):
    instructions, run = simulated
    norm = instructions[first(instructions, Map)].fields  # put its sums where its input rows are
    for index in range(first(instructions, Convert)):
        fields = instructions[index].fields
        moved = {
            o: norm.a for o in "yab" if isinstance(fields, Map) and getattr(fields, o) == norm.y
        }
        instructions = changed(instructions, index, **moved)
    with pytest.raises(SimulationError, match="an overlapped allocation: byte 0 of L1"):
        run(instructions)


def test_the_simulator_stops_on_other_faults(simulated):
    instructions, run = simulated
    multiply, spread = first(instructions, Multiply), first(instructions, Spread)
    for fault, wrong in {
        "an uninitialised read": changed(instructions, multiply, x=60_000),
        "out of bounds: .* of L1": changed(instructions, multiply, y=65_532),
        "out of bounds: .* of L2": changed(instructions, spread, l2=-32),
        "a deadlock": changed(instructions, spread, {Engine.MATRIX: -1}),
        "out of its range": changed(instructions, spread, down=99),
    }.items():
        with pytest.raises(SimulationError, match=fault):
            run(wrong)


@pytest.mark.parametrize("seed", range(10))
def test_a_random_chip_gives_right_answers_or_says_what_does_not_fit(family, tmp_path, seed):
    pick = random.Random(seed).choice
    chip = chip_file(
        tmp_path,
        queue_depth=pick([1, 3, 64]),
        tiles_rows=pick([1, 3, 5]),
        tiles_columns=pick([1, 2, 7]),
        tiles_l1=pick([300, 1500, 5000, 40_000]),
        matrix_width=pick([1, 12, 64]),
        matrix_weights=pick([["int8", "bf16"], ["int4", "int8", "f16"]]),
        matrix_activations=pick([["bf16"], ["int8", "bf16"]]),
        l2_size=pick([1000, 9000, 50_000, 500_000]),
        dram_latency=pick([0, 900]),
    )
    case = pick(["lfm2", "gemma4-31b", "qwen2"])
    try:
        bundle = lmcast.compile(
            family(case), tmp_path / "out", quant="int4", device=chip, **OPTIONS | {"batch": 1}
        )
    except lmcast.DeviceError as error:
        assert re.search(
            r"the result of \w+, f\d+\S*\[.*cannot fit L[12].* needs [\d,]+ bytes", str(error)
        )
    else:
        assert all(result.passed for result in npu.check(bundle, "*"))


def test_a_chip_with_only_int8_leaves_attention_to_the_cpu(tiny, tmp_path):
    chip = chip_file(tmp_path, matrix_activations=["int8"], vector_functions=["exp"])
    places = {place.op: place for place in planned(tiny, device=chip, batch=1).placement("step")}
    assert places["rms_norm"].reason == "the vector unit has no rsqrt"
    assert (places["attention"].device, places["matmul"].device) == ("cpu", "npu")


def test_a_large_prefill_is_rounded_to_int8_and_still_passes(tiny, tmp_path):
    slow = chip_file(tmp_path, tiles_rows=1, tiles_columns=1, matrix_depth=1, matrix_width=1)
    bundle = lmcast.compile(tiny, tmp_path / "out", device=slow, **OPTIONS | {"batch": 1})
    assert f"x_type={Narrow.INT8.name.lower()} " in "\n".join(npu.listing(bundle, "step_24"))
    assert all(result.passed for result in npu.check(bundle, "*"))


@pytest.mark.parametrize("chip", ["small", "large"])
def test_two_layers_of_phi3_mini_reach_the_roofline_as_the_scheduler_expects(
    family, tmp_path, chip
):
    (path := tmp_path / "config.json").write_text((family("qwen3") / "config.json").read_text())
    with editing_json(path) as config:
        config |= {"hidden_size": 3072, "intermediate_size": 8192, "head_dim": 96}
        config |= {"num_attention_heads": 32, "num_key_value_heads": 32}
    reports = planned(path, device=f"npu:{chip}", quant="int4", batch=1).reports
    for name, least in {"step_1": 0.85, "step_128": 0.7}.items():
        assert least < reports[name]["share_of_roofline"] < 1 < reports[name]["compression"]
        assert abs(reports[name]["estimated_cycles"] / reports[name]["cycles"] - 1) < 0.05


def test_the_commands_read_a_bundle_and_the_page_has_a_timeline(cli, built, tmp_path):
    bundle = built("phi3", device="npu:small", split=None, **OPTIONS)
    listing = cli("npu", "disasm", bundle, "step_1").stdout
    assert all(word in listing for word in ("multiply", "unpack", "repeat", "wait scatter-"))
    assert re.match(r"step_2 +ok .* simulated cycles", cli("npu", "check", bundle, "step_2").stdout)
    cli("plan", bundle, "--html", tmp_path / "plan.html")
    assert "The timeline of step_24" in (tmp_path / "plan.html").read_text()
    with pytest.raises(lmcast.UsageError, match="no program on the NPU is named 'head'"):
        list(npu.check(bundle, "head"))


def test_programs_compiled_with_only_pass_their_checks(tiny, tmp_path):
    lmcast.compile(tiny, tmp_path, device="npu", split="layers", only=["layer0_*_1"], **OPTIONS)
    results = list(npu.check(tmp_path, "*"))
    assert results and all(result.passed for result in results), results


def test_a_chip_file_reads_as_editors_save_it_and_a_mistake_is_named(tmp_path):
    (path := tmp_path / "chip.toml").write_bytes(SMALL.replace("\n", "\r\n").encode("utf-16"))
    assert read_chip(str(path)) == read_chip("small")
    for name in ("small", "large"):
        machine = read_chip(name).machine
        assert machine.tiles * machine.depth * machine.width >= 64 * machine.dram_bandwidth
    path.write_text(SMALL.replace("lanes", "lane"))
    with pytest.raises(
        lmcast.UsageError, match=r"vector.lanes is missing; vector.lane is not known"
    ):
        read_chip(str(path))


def test_a_chip_with_bf16_and_no_f16_keeps_its_attention(family, built, tmp_path):
    chip, ids = chip_file(tmp_path, matrix_weights=["int8", "bf16"]), random_ids(60)
    options = {"device": chip, "split": "layers", **OPTIONS}
    report = planned(family("lfm2-vl"), **options)
    places = {(place.op, place.device) for g in report.graphs for place in report.placement(g)}
    assert report.manifest.settings.kv == "bf16"
    assert {device for op, device in places if op in ("attention", "matmul")} == {"npu"}

    bundle = lmcast.compile(family("lfm2"), tmp_path / "out", quant="int4", **options)
    assert all(result.passed for result in npu.check(bundle, "*"))
    twin = built("lfm2", device="onnx", activations="float", kv="bf16")
    with lmcast.load(bundle) as model, lmcast.load(twin) as other:
        assert divergence(model.logits(ids), other.logits(ids)) < 1e-4


@pytest.mark.parametrize("split", [None, "layers"])
def test_the_plan_adds_up_to_the_cycles_that_a_run_takes(cli, built, tmp_path, split):
    bundle = built("lfm2-vl", device="npu:small", split=split, **OPTIONS)
    speed = json.loads(cli("plan", bundle, "--json").stdout)["speed"]
    assert list(speed) == ["decode", "decode_full", "prefill", "image"]
    assert speed["decode"]["device"] < speed["decode_full"]["device"] < speed["prefill"]["device"]
    for timing in speed.values():
        assert sum(timing["cycles"].values()) == pytest.approx(timing["device"] * 1e9, rel=1e-3)
        assert timing["cycles"].keys() >= {"matmul", "attention", "rms_norm"}

    runner = Runner(bundle, Loading(profile=True))
    Model(runner).generate(random_ids(255), max_tokens=1)
    cycles = Totals(runner.profile, runner.manifest).counters["simulated cycles"]
    assert speed["prefill"]["device"] * 1e9 == pytest.approx(cycles, rel=0.1)


def test_the_plan_says_how_fast_the_model_is_and_whether_it_fits(tiny, tmp_path):
    text = "\n".join(planned(tiny, device="npu", **OPTIONS).lines())
    assert re.search(r"The model fits: .*The first token comes .*Cycles by kind of op", text, re.S)
    assert "ceiling" not in text
    small = chip_file(tmp_path, dram_size="100kB")
    assert "The model DOES NOT FIT" in "\n".join(planned(tiny, device=small, **OPTIONS).lines())
    with pytest.warns(UserWarning, match=r"needs .* on npu, which has 100"):
        lmcast.compile(tiny, tmp_path / "out", device=small, stop_after="graph", **OPTIONS)


def test_a_split_bundles_folders_have_their_programs_names(built):
    bundle = open_bundle(built("phi3", device="npu:small", split="layers", **OPTIONS))
    names = {program.name for program in bundle.manifest.split_programs}
    assert {folder.partition(".")[0] for folder in bundle.device_programs()} == names


def test_a_vendor_replaces_the_encoder_and_the_driver(cli, built, tmp_path):
    bundle, ids = built("phi3", device="acme", split=None, **OPTIONS), random_ids(30)
    plain = built("phi3", device="npu:large", split=None, **OPTIONS)
    with lmcast.load(bundle) as model, lmcast.load(plain) as simulated:
        assert np.array_equal(model.logits(ids), simulated.logits(ids))
    assert all(result.passed for result in npu.check(bundle, "*"))
    assert "; Acme" in list(npu.listing(bundle, "step_1"))
    assert "doorbells" in cli("run", bundle, "-p", "a", "-n", 1, "--profile", cwd=tmp_path).stderr


@pytest.mark.parametrize("split", [None, "layers"])
def test_check_files_come_from_a_real_prompt(family, tmp_path, split):
    options = {"device": "npu", "split": split, "sample_prompt": "Hi", **OPTIONS, "chunk": 64}
    bundle = open_bundle(lmcast.compile(family("lfm2"), tmp_path / "out", **options))
    assert all(result.passed for result in npu.check(bundle.folder, "*"))
    with lmcast.load(bundle.folder) as model:
        (expected,) = model.logits([{"role": "user", "content": "Hi"}])[-1:]
    name = "final_1" if split else "step_1"
    check = CheckFile.from_bytes(bundle.device_programs()[name]["check.npz"])
    (logits,) = (x[0] for x in check.output.values() if x.shape[1:] == expected.shape)
    assert relative_error(logits, expected) < 5e-3
    with pytest.raises(lmcast.UsageError, match=r"has \d+ tokens and must fit one --chunk"):
        lmcast.compile(family("lfm2"), tmp_path / "out", **options | {"sample_prompt": "x y" * 99})
