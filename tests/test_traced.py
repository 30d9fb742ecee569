import pytest

from tests.jobs import A100, LORA, warning_ids
from validation import margin
from validation.cases import HELD_OUT_RUNS, read_cases, recorded_cases
from validation.compare import TOLERANCE, check, errors, options_for, real_readings
from validation.stack import named_stacks

CASES = recorded_cases()
# Sources whose `nvidia-smi` figures the margin does not cover: how many of them, and the largest shortfall in GiB.
KNOWN_SHORTFALLS = {
    "foundation-model-stack/fms-acceleration": (2, 3),
    "QwenLM/Qwen": (8, 3.5),
    "modelscope/ms-swift": (5, 4.5),
    "FlagOpen/FlagPerf": (3, 12.5),
}


def name_of(case):
    return case["id"]


@pytest.mark.parametrize("case", [case for case in CASES if "traced" in case], ids=name_of)
def test_every_phase_matches_the_real_stack(case):
    misses = {figure: error for figure, error in errors(check(case), case["traced"]).items() if abs(error) > TOLERANCE}
    assert misses == {}


@pytest.mark.parametrize("case", [case for case in CASES if "traced" not in case], ids=name_of)
def test_a_real_run_is_within_the_margin(case):
    report, readings = check(case), real_readings(case)
    assert report["verdict"] in ("fits", "tight")
    assert readings
    for reading in readings:
        assert reading.real - reading.simulated <= report["margin_bytes"], reading.meter
        assert reading.simulated == pytest.approx(reading.real, rel=0.02 if reading.meter == "allocated_bytes" else 0.1)


def test_every_recorded_case_names_its_whole_stack():
    libraries = {"transformers", "torch", "deepspeed", "peft", "accelerate", "liger-kernel"}
    for case in CASES:
        assert case["stack"].keys() >= libraries | {case.get("trainer", "llamafactory")}, case["id"]


@pytest.fixture(scope="module")
def setting():
    return margin.of_setting_runs()


@pytest.fixture(scope="module")
def held_out():
    return margin.of_held_out_runs()


@pytest.fixture
def cuda_margin(memplan):
    return memplan.json("check", LORA, *A100)["margin_bytes"]


def test_the_margin_follows_its_rule(setting, cuda_margin):
    assert cuda_margin == margin.derive(setting)


def test_a_margin_that_is_set_without_a_source_covers_that_source(setting):
    for shortfall in setting:
        others = [other for other in setting if other.source != shortfall.source]
        assert shortfall.bytes <= margin.derive(others), shortfall


def test_no_held_out_run_sets_the_margin():
    assert {run["id"] for run in read_cases(HELD_OUT_RUNS)}.isdisjoint(map(name_of, CASES))


def test_the_margin_covers_pytorchs_peaks_in_held_out_runs(held_out, cuda_margin):
    counted = [shortfall for shortfall in held_out if shortfall.meter != "device_bytes"]
    assert len(counted) > 20
    assert [shortfall for shortfall in counted if shortfall.bytes > cuda_margin] == []


def test_held_out_runs_pass_the_margin_no_further_than_is_known(held_out, cuda_margin):
    for source in {shortfall.source for shortfall in held_out}:
        most, largest_gib = KNOWN_SHORTFALLS.get(source, (0, 0))
        uncovered = [found for found in held_out if found.source == source and found.bytes > cuda_margin]
        assert len(uncovered) <= most, uncovered
        assert all(shortfall.bytes <= largest_gib * margin.GIB for shortfall in uncovered), uncovered


def test_only_stacks_that_were_not_traced_get_a_warning(memplan):
    for versions in named_stacks().values():
        assert warning_ids(memplan.json("check", LORA, *options_for({"devices": 1, "stack": versions}))) == []
    report = memplan.json("check", LORA, *A100, "--stack", "transformers==4.49.0.dev0")
    assert (warning_ids(report), report["stack"]["torch"]) == (["stack_not_traced"], "2.6.0")
