import pytest

from tests.jobs import (
    A100,
    ASCEND,
    EIGHT_A100,
    FULL,
    GIB,
    LLAMA_PARAMETERS,
    LORA,
    QWEN_PARAMETERS,
    deepspeed,
    warning_ids,
)

TWO_A100 = [*A100, "--devices", 2]  # torchrun brings expandable segments, which waste next to nothing


def test_a_clean_job_fits_without_warnings(memplan):
    report = memplan.json("check", LORA, *A100)
    assert (report["schema"], report["verdict"], report["oom"], report["warnings"]) == (1, "fits", None, [])
    assert report["parameters"] == {"total": LLAMA_PARAMETERS, "trainable": 20_971_520}
    peak = report["peak"]
    tensors = max(report["tensors"]["phase_peak_bytes"].values())
    assert tensors <= peak["allocated_bytes"] <= peak["reserved_bytes"] < peak["device_bytes"]
    assert sum(peak["role_bytes"].values()) == pytest.approx(peak["allocated_bytes"], rel=0.005)
    assert peak["role_bytes"]["checkpoints"] == 32 * 2048 * 4096 * 2
    assert [(rank["rank"], rank["peak"], rank["binds"]) for rank in report["ranks"]] == [(0, peak, True)]


def test_the_verdict_and_the_exit_status_follow_the_card(memplan):
    needed = memplan.json("check", LORA, *TWO_A100)["peak"]["device_bytes"] / GIB
    for spare, verdict, status in [(2.1, "fits", 0), (1, "tight", 0), (-1, "oom", 1)]:
        arguments = ["check", LORA, *TWO_A100, "--margin", 2, "--device-memory", needed + spare]
        assert memplan.json(*arguments)["verdict"] == verdict
        assert memplan.run(*arguments).returncode == status


def test_the_ascend_job_that_died_after_days(memplan):
    report = memplan.json("check", *ASCEND)
    assert report["verdict"] == "oom"
    assert report["model"] == {"name": "Qwen2.5-32B", "source": "catalog"}
    assert max(report["tensors"]["phase_peak_bytes"].values()) / GIB == pytest.approx(80, rel=0.05)
    assert report["tensors"]["phase_peak_bytes"]["setup"] / GIB == pytest.approx(2.95, abs=0.01)
    assert report["tensors"]["resident_bytes"] / GIB == pytest.approx(0.05, abs=0.015)
    assert 0 < report["max_tokens"] < 32768
    assert report["oom"]["tried_bytes"] == pytest.approx(32768 * 152064 * 4, rel=0.001)
    assert "float32[32768, 152064]" in report["oom"]["tensor"]


def test_the_ascend_jobs_host_memory_is_as_its_log_shows(memplan):
    """The log is from January 2025, when torch_npu pinned exact sizes."""
    then = memplan.json("check", *ASCEND[:-1], ASCEND[-1] + ",torch_npu=2.1.0")["host"]
    assert then["before_first_step_bytes"] / GIB == pytest.approx(490, rel=0.01)
    assert memplan.json("check", *ASCEND)["host"]["before_first_step_bytes"] > then["before_first_step_bytes"]


def test_the_text_leads_with_the_answer(memplan):
    job, *lines = memplan.run("check", *ASCEND).stdout.splitlines()
    assert job.startswith("Job: ")
    assert lines[0].startswith("Does not fit: needs ")
    assert lines[0].endswith("on each of 8 × ascend-910b1")
    assert lines[1].startswith("Fails in the forward pass")
    assert lines[4].split()[:3] == ["logits", "and", "loss"]
    assert lines[-1].startswith("hint: ")


@pytest.mark.parametrize(
    "job",
    [
        [LORA, *A100],
        [LORA, *TWO_A100],
        [LORA, "--device", "rtx-4090"],
        [LORA, "flash_attn=disabled", *A100],
        [LORA, "model_name_or_path=Llama-2-7b", "cutoff_len=40000", "--device", "a100-40gb"],
        [FULL, "deepspeed=ds_z2_config.json", *EIGHT_A100],
        ASCEND,
    ],
)
def test_max_tokens_fits_and_much_more_does_not(memplan, job):
    longest = memplan.json("check", *job)["max_tokens"]
    assert memplan.json("check", *job, f"cutoff_len={longest}")["verdict"] == "fits"
    assert memplan.json("check", *job, f"cutoff_len={longest * 3 // 2}")["verdict"] in ("tight", "oom")
    assert memplan.json("check", *job, f"cutoff_len={longest * 2}")["verdict"] == "oom"


def test_fixed_segments_near_the_limit_get_a_warning_and_a_plan_that_cures_it(memplan):
    longest = memplan.json("check", LORA, *A100)["max_tokens"]
    assert warning_ids(memplan.json("check", LORA, f"cutoff_len={longest}", *A100)) == ["fragmentation_risk"]
    plan = memplan.json("plan", LORA, f"cutoff_len={longest}", *A100, "--goal", "change")["plans"][0]
    assert (plan["changes"], list(plan["env"]), warning_ids(plan["report"])) == ({}, ["PYTORCH_CUDA_ALLOC_CONF"], [])


def test_max_tokens_is_close_where_segments_expand(memplan):
    longest = memplan.json("check", LORA, *TWO_A100)["max_tokens"]
    assert memplan.json("check", LORA, f"cutoff_len={longest * 102 // 100}", *TWO_A100)["verdict"] != "fits"


def test_max_tokens_ends_at_the_context_and_at_zero(memplan):
    assert memplan.json("check", LORA, "model_name_or_path=Llama-2-7b", *A100)["max_tokens"] == 4096
    report = memplan.json("check", LORA, "model_name_or_path=Llama-2-70b", *A100)
    assert (report["max_tokens"], report["oom"]["phase"]) == (0, "setup")


def test_the_worst_batch_has_a_padding_mask(memplan):
    def backward(*options):
        report = memplan.json("check", LORA, "disable_gradient_checkpointing=true", *A100, *options)
        return report["tensors"]["phase_peak_bytes"]["backward"]

    assert backward() == backward("--tokens", 2047) > backward("--tokens", 2048) + 32 * 2048 * 2048 * 2


def test_grouped_heads_on_an_old_card_are_worst_without_a_mask(memplan):
    job = ["check", LORA, "bf16=false", "fp16=true", "cutoff_len=8192", "--device", "v100-32gb"]
    scores = 32 * 8192 * 8192 * 4
    assert memplan.json(*job)["peak"]["allocated_bytes"] > 2 * LLAMA_PARAMETERS + 2 * scores


def test_evaluation_can_be_the_peak(memplan):
    report = memplan.json("check", LORA, "eval_strategy=steps", "cutoff_len=8192", *A100)
    assert (report["verdict"], report["oom"]["phase"], report["peak"]["phase"]) == ("oom", "eval", "eval")
    assert warning_ids(report) == ["eval_batch_default"]


def test_zero2_reports_the_fullest_rank(memplan):
    """A rank holds the whole gradient of each matrix that reaches into its partition, so the ranks differ."""
    report = memplan.json("check", FULL, "model_name_or_path=Qwen2.5-7B", "deepspeed=ds_z2_config.json", *EIGHT_A100)
    peaks = {rank["rank"]: rank["peak"]["allocated_bytes"] for rank in report["ranks"]}
    assert report["peak"]["allocated_bytes"] == max(peaks.values()) > peaks[0]


def test_the_host_is_judged_only_when_its_size_is_given(memplan):
    job = ["check", FULL, "deepspeed=ds_z3_offload_config.json", "cutoff_len=1024", *EIGHT_A100]
    report = memplan.json(*job)
    assert report["verdict"] == "fits"
    assert report["host"]["peak_bytes"] > 20 * QWEN_PARAMETERS
    small = memplan.json(*job, "--host-memory", 128)
    assert (small["verdict"], small["max_tokens"]) == ("host_oom", 0)
    assert memplan.json(*job, "--nodes", 4)["host"]["peak_bytes"] < report["host"]["peak_bytes"] / 3


def test_pinned_memory_is_rounded_up_to_a_power_of_two(memplan):
    def before_first_step(pins):
        memplan.write("ds.json", deepspeed(stage=2, offload_optimizer={"device": "cpu", "pin_memory": pins}))
        return memplan.json("check", FULL, "deepspeed=ds.json", *A100)["host"]["before_first_step_bytes"]

    # Masters, their gradients and a 16-bit copy, for the matrices and for the norms; and a buffer for the embedding.
    exact = (4 + 4 + 2) * QWEN_PARAMETERS + 151936 * 4096 * 2
    rounded = (32 + 32 + 16) * GIB + (2 + 2 + 1) * 2**20 + 2 * GIB
    assert before_first_step(True) - before_first_step(False) == rounded - exact


def test_zero3_gathers_the_model_on_one_host_to_save_it(memplan):
    def host(gathers):
        memplan.write("ds.json", deepspeed(stage=3, stage3_gather_16bit_weights_on_model_save=gathers))
        return memplan.json("check", FULL, "deepspeed=ds.json", *A100, "--devices", 64)["host"]

    assert host(True)["phase"] == "save"
    assert host(True)["peak_bytes"] - host(False)["peak_bytes"] == pytest.approx(2 * QWEN_PARAMETERS, rel=0.001)


@pytest.mark.parametrize("setting", ["resume_from_checkpoint=saves/checkpoint-5", "load_best_model_at_end=true"])
def test_reading_a_checkpoint_passes_the_optimizer_through_the_host(memplan, setting):
    def host(*overrides):
        return memplan.json("check", FULL, "deepspeed=ds_z3_config.json", *overrides, *EIGHT_A100)["host"]

    with_optimizer = host()["before_first_step_bytes"] + 12 * QWEN_PARAMETERS
    assert host(setting)["peak_bytes"] >= 0.999 * with_optimizer > host()["peak_bytes"]


def test_nvme_holds_the_optimizer_and_the_parameters(memplan):
    drive = {"device": "nvme", "nvme_path": "/nvme"}
    memplan.write("ds.json", deepspeed(stage=3, offload_optimizer=drive, offload_param=drive | {"max_in_cpu": 0}))
    report = memplan.json("check", FULL, "deepspeed=ds.json", *EIGHT_A100)
    assert report["host"]["nvme_bytes"] == pytest.approx((16 + 2) * QWEN_PARAMETERS, rel=0.001)
    assert "offload_param.buffer_size" in memplan.error("check", FULL, "deepspeed=ds.json", *A100)


def test_torchrun_overwrites_the_allocators_settings(memplan):
    job = ["check", LORA, *TWO_A100, "--env", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False"]
    overwritten, kept = memplan.json(*job), memplan.json(*job, "--env", "OPTIM_TORCH=0")
    assert (warning_ids(overwritten), warning_ids(kept)) == (["allocator_settings_overwritten"], [])
    assert overwritten["peak"] == memplan.json("check", LORA, *TWO_A100)["peak"]
    assert kept["peak"]["reserved_bytes"] != overwritten["peak"]["reserved_bytes"]


def test_hccl_holds_twice_its_buffer_size(memplan):
    job = ["check", LORA, "--device", "ascend-910b3", "--devices", 8]
    larger = memplan.json(*job, "--env", "HCCL_BUFFSIZE=712")
    assert memplan.json(*job)["capacity_bytes"] - larger["capacity_bytes"] == GIB
