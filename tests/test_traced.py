import pytest

from tests.jobs import A100, LORA, warning_ids
from validation.cases import recorded_cases
from validation.compare import TOLERANCE, check, errors, options_for, real_readings
from validation.stack import named_stacks
from validation.trainers import trainer_of

CASES = recorded_cases()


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
        assert case["stack"].keys() >= libraries | set(trainer_of(case).LIBRARIES), case["id"]


def test_only_stacks_that_were_not_traced_get_a_warning(memplan):
    for versions in named_stacks().values():
        assert warning_ids(memplan.json("check", LORA, *options_for({"devices": 1, "stack": versions}))) == []
    report = memplan.json("check", LORA, *A100, "--stack", "transformers==4.49.0.dev0")
    assert (warning_ids(report), report["stack"]["torch"]) == (["stack_not_traced"], "2.6.0")
