import pytest

from validation import accuracy, diff, launch_script, stack, trial
from validation.cases import RECORDED, read_cases, write_job
from validation.compare import check, errors
from validation.events import read_events, summarize
from validation.random_jobs import draw_job

MIB = 2**20


def events(*rows):
    return read_events("".join("\t".join(map(str, row)) + "\n" for row in rows))


def test_the_diff_finds_a_tensor_that_lives_too_long():
    start = [("m", 0, 0, "forward"), ("a", 1, 8 * MIB, "first"), ("a", 2, 16 * MIB, "second")]
    traced = events(*start, ("a", 3, 32 * MIB, "third"))
    simulated = events(*start, ("f", 1, 8 * MIB, ""), ("a", 3, 32 * MIB, "third"))
    text = diff.describe(traced, simulated, 4 * MIB)
    assert "They part at allocation 2" in text
    assert "forward: traced 56.0 MiB, memplan 48.0 MiB" in text
    assert "traced  has 1 more of 8.0 MiB; its latest: first" in text
    assert "They agree" in diff.describe(traced, traced, 4 * MIB)


def test_skipping_repeated_steps_changes_no_peak(tmp_path):
    for number in range(40):
        case = draw_job(0, number)
        whole = summarize(diff.simulate(write_job(case, tmp_path), case))
        short = check(case)["tensors"]
        for phase, peak in whole["phase_peak_bytes"].items():
            assert abs(short["phase_peak_bytes"][phase] - peak) < 8192, (case["id"], phase)  # the batches' rounding


def test_a_wrong_figure_is_a_miss():
    case = read_cases(RECORDED / "full-size.jsonl")[0]
    case["traced"]["phase_peak_bytes"]["backward"] *= 2
    assert round(errors(check(case), case["traced"])["backward"], 2) == -0.5


def test_the_accuracy_tables_are_current():
    for table in accuracy.make_tables():
        assert table in accuracy.PAGE.read_text(), "run `make accuracy`"


@pytest.mark.parametrize(
    ("packages", "libraries"),
    [([], []), (["deepspeed", "liger-kernel"], ["liger-kernel-0.8.7", "triton"]), (["bitsandbytes"], ["bitsandbytes"])],
)
def test_the_parsers_get_the_packages_that_a_plan_adds(monkeypatch, tmp_path, packages, libraries):
    given = []
    monkeypatch.setattr(stack, "fork_module", lambda module, arguments, case, log: given.append(case))
    case = {"train": {}, "devices": 1, "stack": stack.named_stacks()["5.6"]}
    trial.parse_plan(trial.WrittenPlan(tmp_path, {"packages": packages}), case, tmp_path / "log")
    assert stack.optional_libraries(*given) == libraries


def test_a_launch_script_gives_up_its_command(tmp_path):
    script = tmp_path / "launch.sh"
    script.write_text('here=$(dirname "$0")\nexec trl sft --config "$here/my job.yaml" "$@"\n')
    assert launch_script.command_of(script) == ["trl", "sft", "--config", f"{tmp_path}/my job.yaml"]
    script.write_text("true\n")
    with pytest.raises(ValueError, match="starts none of trl"):
        launch_script.command_of(script)
