import json
import statistics

import pytest

from tests.jobs import A100, EIGHT_A100, FULL, LLAMA_PARAMETERS, LORA
from validation import speed
from validation.cases import read_cases
from validation.compare import check

RUNS = read_cases(speed.RUNS)


@pytest.fixture(scope="module")
def estimates():
    return [check(run)["tokens_per_second"] for run in RUNS]


@pytest.fixture(scope="module")
def fit():
    return speed.fit()


def test_the_constants_and_the_tables_are_those_of_the_fit(fit):
    assert fit.data == json.loads(speed.CONSTANTS.read_text()), "run `make accuracy`"
    assert fit.table in speed.PAGE.read_text(), "run `make accuracy`"


def test_a_source_that_is_left_out_of_the_fit_is_still_estimated_well(fit):
    assert fit.data["error_median"] <= 0.12
    assert fit.data["error_p90"] <= 0.35


def test_the_median_published_run_is_within_a_fifth(estimates):
    errors = [abs(estimate / speed.measured(run) - 1) for estimate, run in zip(estimates, RUNS, strict=True)]
    assert statistics.median(errors) <= 0.2


def test_published_pairs_are_put_in_order(estimates):
    pairs = speed.clear_pairs(RUNS)
    assert len(pairs) > 50
    assert sum(estimates[faster] > estimates[slower] for faster, slower in pairs) >= 0.9 * len(pairs)


def test_a_plain_job_reaches_a_good_part_of_the_cards_peak(memplan):
    # Forward, recomputation and the inputs' gradients: 6 operations a token for each weight but the embeddings.
    operations = 6 * (LLAMA_PARAMETERS - 2 * 128_256 * 4096)
    assert 0.25 < memplan.json("check", LORA, *A100)["tokens_per_second"] * operations / 312e12 < 1


def test_an_estimate_names_what_no_published_run_supports(memplan):
    def unmeasured(*arguments):
        return memplan.json("check", *arguments)["speed"]["unmeasured"]

    assert unmeasured(FULL, "deepspeed=ds_z3_config.json", *EIGHT_A100) == []
    assert unmeasured(LORA, "use_dora=true", "--device", "l40s") == ["l40s", "DoRA"]


def test_a_described_card_has_a_speed_only_with_its_rates(memplan):
    card = "memory_gib: 80\ncompute_capability: 8.0\n"
    memplan.write("bare.yaml", card)
    memplan.write("rated.yaml", card + "matmul_tflops: 264.5\nmemory_gb_per_s: 2039\n")
    bare, rated, known = (
        memplan.json("check", LORA, "--device", name) for name in ("bare.yaml", "rated.yaml", A100[1])
    )
    assert (bare["tokens_per_second"], bare["speed"]) == (None, None)
    assert rated["tokens_per_second"] == pytest.approx(known["tokens_per_second"])
