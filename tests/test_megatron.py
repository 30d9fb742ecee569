import statistics

import pytest
import yaml

from tests.jobs import FULL, LLAMA_PARAMETERS, ROOT, deepspeed, warning_ids
from validation import megatron

LARGE = [ROOT / "examples" / "llama3-megatron.yaml", "--device", "h100-sxm", "--devices", 16384]
JOB = ["model_name_or_path=Llama-3.1-8B", "finetuning_type=full", "bf16=true", "cutoff_len=4096", "use_mca=true"]
JOB += [
    "per_device_train_batch_size=1",
    "gradient_accumulation_steps=16",
    "bias_activation_fusion=true",
    "--device",
    "h200",
]
MOE = ["model_name_or_path=Qwen3-30B-A3B", "moe_token_dispatcher_type=alltoall", "use_distributed_optimizer=true"]
TENSOR, PIPELINE, EXPERT = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
LAYER = 218_112_000
EMBEDDING = 128_256 * 4096
# In 16 bits: the inputs and outputs of two norms, the query, the key, the value, attention's output, and SwiGLU's.
SAVED_BY_LAYER = 4096 * 2 * (4 * 4096 + 4096 + 2 * 1024 + 4096 + 3 * 14336)


def check(memplan, *settings, devices=8):
    return memplan.json("check", *JOB[:-2], *settings, *JOB[-2:], "--devices", devices)


def activations(rank):
    return rank["peak"]["role_bytes"]["activations"]


def test_published_runs_on_b200_are_met():
    errors = [abs(megatron.errors_of(case)[0]) for case in megatron.ON_B200]
    assert len(errors) == 43
    assert statistics.median(errors) <= 0.02


@pytest.mark.parametrize(("sharded", "each"), [("false", 18), ("true", 6 + 12 / 4)])
def test_states_are_cut_by_tensor_ranks_and_the_optimizers_by_the_rest(memplan, sharded, each):
    report = check(memplan, f"{TENSOR}=2", f"use_distributed_optimizer={sharded}")
    assert report["parameters"]["total"] == LLAMA_PARAMETERS
    assert report["tensors"]["resident_bytes"] == pytest.approx(each * LLAMA_PARAMETERS / 2, rel=0.001)


def test_an_earlier_stage_holds_more_micro_batches(memplan):
    ranks = check(memplan, f"{PIPELINE}=4")["ranks"]
    assert [(rank["rank"], rank["stage"], rank["binds"]) for rank in ranks] == [
        (0, 0, True),
        (2, 1, False),
        (6, 3, False),
    ]
    assert [rank["resident_bytes"] / 18 for rank in ranks] == pytest.approx(
        [8 * LAYER + EMBEDDING, 8 * LAYER, 8 * LAYER + EMBEDDING], rel=0.001
    )
    assert [activations(rank) / (8 * SAVED_BY_LAYER) for rank in ranks[:2]] == pytest.approx([4, 3], rel=0.03)


def test_interleaving_holds_the_warm_up_of_all_chunks(memplan):
    first = check(memplan, f"{PIPELINE}=4", "virtual_pipeline_model_parallel_size=2")["ranks"][0]
    assert activations(first) / (4 * SAVED_BY_LAYER) == pytest.approx(2 * 3 + 4 + 1, rel=0.03)


def test_uneven_stages_hold_the_layers_that_they_are_given(memplan):
    stages = "additional_configs={num_layers_in_first_pipeline_stage: 5, num_layers_in_last_pipeline_stage: 7}"
    ranks = check(memplan, f"{PIPELINE}=4", stages)["ranks"]
    assert [rank["resident_bytes"] / 18 for rank in ranks] == pytest.approx(
        [5 * LAYER + EMBEDDING, 10 * LAYER, 7 * LAYER + EMBEDDING], rel=0.001
    )


def test_recomputation_keeps_each_layers_input(memplan):
    peak = check(memplan, f"{TENSOR}=2", "sequence_parallel=true", "recompute_granularity=full")["peak"]
    assert peak["role_bytes"]["checkpoints"] == 32 * 4096 * 4096 * 2 / 2


def test_experts_are_spread_and_their_optimizer_is_sharded_over_fewer_ranks(memplan):
    report = check(memplan, *MOE, f"{EXPERT}=8", devices=16)
    experts = 48 * 128 * 3 * 2048 * 768
    dense = report["parameters"]["total"] - experts
    assert report["tensors"]["resident_bytes"] == pytest.approx(
        dense * (6 + 12 / 16) + experts / 8 * (6 + 12 / 2), rel=0.001
    )
    assert "experts_assumed_balanced" in warning_ids(report)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ([f"{TENSOR}=3"], "does not divide the 32 heads; on 8 devices, these divide"),
        ([f"{TENSOR}=16"], "tensor 1, 2, 4, 8; pipeline 1, 2, 4, 8"),
        ([f"{PIPELINE}=5"], "the 32 layers cannot be dealt out"),
        ([f"{TENSOR}=4", f"{PIPELINE}=4"], "--devices 8: not a multiple"),
        ([*MOE, f"{EXPERT}=3"], "expert 1, 2, 4, 8"),
        (["finetuning_type=lora", "--env", "USE_MCA=1"], "only full"),
        (["optimizer_cpu_offload=true"], "optimizer_cpu_offload"),
        (["additional_configs={hidden_dropout: 0.1}", "--env", "USE_MCA=1"], "hidden_dropout"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused_with_those_that_do(memplan, settings, cause):
    assert cause in memplan.error("check", *JOB[:-2], *settings, *JOB[-2:], "--devices", 8)


@pytest.mark.parametrize(
    "model",
    ["Qwen2-VL-7B", "Qwen3-VL-30B-A3B", "Qwen3.5-9B", "Qwen3-Next-80B-A3B"],
)
def test_other_families_are_split_without_losing_a_weight(memplan, model):
    def resident(*settings):
        job = [
            f"model_name_or_path={model}",
            "sequence_parallel=true",
            "freeze_vision_tower=false",
            "freeze_multi_modal_projector=false",
        ]
        report = check(memplan, *job, *settings, devices=4)
        return sum(rank["resident_bytes"] for rank in report["ranks"]) / 18 / report["parameters"]["total"]

    assert resident() == pytest.approx(1, rel=0.001)
    assert 0.5 <= resident(f"{TENSOR}=2") < 0.56


def test_the_text_names_the_stage_that_binds(memplan):
    (line,) = [line for line in memplan.run("check", *LARGE).stdout.splitlines() if "← the fullest" in line]
    assert "stage 1, from rank 1024" in line  # the first has a layer fewer: 16 × 7 against 15 × 8


@pytest.mark.parametrize("job", [LARGE, [FULL, "--device", "a100-40gb", "--devices", 8, "--allow", "megatron"]])
def test_a_plan_keeps_the_global_batch_and_means_what_it_simulated(memplan, job):
    def global_batch(config):
        train = yaml.safe_load(config.read_text())
        split = train.get(TENSOR, 1) * train.get(PIPELINE, 1) * train.get("context_parallel_size", 1)
        return train["per_device_train_batch_size"] * train.get("gradient_accumulation_steps", 1) * job[4] / split

    plan = memplan.json("plan", *job, "--out", "out", "--keep", "flash_attn,enable_liger_kernel")["plans"][0]
    assert plan["env"]["USE_MCA"] == "1"
    assert "export USE_MCA='1'" in (memplan.folder / "out" / "launch.sh").read_text()
    variables = [f"--env={name}={value}" for name, value in plan["env"].items()]
    assert memplan.json("check", "out/train.yaml", *job[1:5], *variables) == plan["report"]
    assert global_batch(memplan.folder / "out" / "train.yaml") == global_batch(job[0])


def test_a_kept_size_stays_and_compare_finds_the_fewest_devices(memplan):
    assert all(TENSOR not in plan["changes"] for plan in memplan.json("plan", *LARGE, "--keep", TENSOR)["plans"])
    options = memplan.json("compare", *JOB[:-2], f"{TENSOR}=8", "--device", "a100-80gb")["options"]
    assert min(option["devices"] for option in options) == 2  # 18 bytes a parameter are 135 GiB


def test_autotp_cuts_the_layers_and_is_refused_where_it_does_not_divide(memplan):
    memplan.write("ds.json", deepspeed(stage=2) | {"tensor_parallel": {"autotp_size": 4}})
    job = ["check", FULL, "model_name_or_path=Llama-3.1-8B", "deepspeed=ds.json", "--device", "h200", "--devices"]
    resident = memplan.json(*job, 8)["tensors"]["resident_bytes"]
    assert resident == pytest.approx((32 * LAYER / 4 + 2 * EMBEDDING) * (2 + 12 / 2), rel=0.001)
    assert "use 1, 2" in memplan.error(*job, 6)
