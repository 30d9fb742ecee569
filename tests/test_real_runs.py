"""The margins and the verdicts, against runs that others have published."""

import pytest

from tests.jobs import FULL
from validation import margin, real_runs

# Sources whose driver's figures the margin does not cover: how many of them, and the largest shortfall in GiB.
KNOWN_SHORTFALLS = {
    "foundation-model-stack/fms-acceleration": (5, 6.1),
    "QwenLM/Qwen": (8, 2),
    "modelscope/ms-swift": (5, 4.5),
    "FlagOpen/FlagPerf": (3, 12.5),
}
JOBS = {
    "plain": [FULL],
    "deepspeed": [FULL, "deepspeed=ds_z3_config.json"],
    "fsdp": [FULL, "fsdp=full_shard"],
    "megatron": ["model_name_or_path=Qwen3-8B", "finetuning_type=full", "bf16=true", "--env", "USE_MCA=1"],
}


def uncovered(is_of_driver):
    return [
        each
        for each in margin.shortfalls()
        if not each.sets_margin
        and (each.meter == "device_bytes") == is_of_driver
        and each.bytes > margin.derive(each.platform, each.back_end)
    ]


@pytest.mark.parametrize(("platform", "device"), [("cuda", "a100-80gb"), ("ascend", "ascend-910b3")])
@pytest.mark.parametrize("back_end", JOBS)
def test_each_margin_follows_its_rule(memplan, platform, device, back_end):
    report = memplan.json("check", *JOBS[back_end], "--device", device, "--devices", 8)
    assert report["margin_bytes"] == margin.derive(platform, back_end)


def test_the_margins_cover_pytorchs_peaks_in_the_runs_that_did_not_set_them():
    assert sum(not each.sets_margin and each.meter != "device_bytes" for each in margin.shortfalls()) > 20
    assert uncovered(is_of_driver=False) == []


def test_the_drivers_figures_pass_the_margin_no_further_than_is_known():
    found = uncovered(is_of_driver=True)
    for source in {each.source for each in found}:
        most, largest_gib = KNOWN_SHORTFALLS.get(source, (0, 0))
        sizes = [each.bytes / margin.GIB for each in found if each.source == source]
        assert len(sizes) <= most and max(sizes) <= largest_gib, (source, sizes)


def test_no_run_that_ran_out_as_its_settings_say_is_called_safe():
    found = real_runs.verdicts(ran_out=True, is_like_its_job=True)
    assert found.total() > 10
    assert found["fits"] == 0


def test_pytorchs_peaks_under_trl_are_within_3_percent():
    runs = [run for run in real_runs.all_runs() if run.case.get("trainer") == "trl" and "published" in run.case]
    assert len(runs) > 25
    assert [run.case["id"] for run in runs if abs(run.errors()["allocated_bytes"]) > 0.03] == []


def test_the_drivers_figure_follows_published_runs_of_varying_lengths():
    runs = real_runs.runs_of_varying_lengths()
    assert len(runs) == 8
    assert real_runs.median_driver_error(runs) <= 0.15
