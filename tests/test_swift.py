import shlex
import subprocess

import pytest
import yaml

from tests.jobs import A100, EIGHT_A100, QWEN_PARAMETERS, warning_ids, write_model
from validation.cases import ROOT
from validation.launch_script import command_of

EXAMPLE = ROOT / "examples" / "swift-lora.yaml"
QWEN = "model=Qwen3-8B"
SHORT = ["--tokens", 64]
# What LoRA adds to one layer of Qwen3-8B for each unit of rank: q, k, v, o, gate, up and down.
LORA_OF_LAYER = 2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 12288)
MLP = 3 * 4096 * 12288


def check(memplan, line, *options):
    return memplan.json("check", *A100, *options, "--", line)


def small(memplan, *keys):
    """A tiny model, for tests of reading alone."""
    return [f"model={write_model(memplan)}", "max_length=256", "--trainer", "swift", *keys]


def test_all_linear_goes_together_with_adapters_on_both_ends(memplan):
    line = "swift sft --model Qwen3-8B --max_length 64 --target_modules all-linear embed_tokens lm_head"
    assert check(memplan, line)["parameters"]["trainable"] == 8 * (36 * LORA_OF_LAYER + 2 * (4096 + 151936))
    run = memplan.run("check", *EIGHT_A100, "--", line + " --deepspeed zero3")
    assert (run.returncode, "embedding is not modelled with ZeRO-3" in run.stderr) == (2, True)


def test_a_plan_keeps_an_adapter_on_the_embedding_away_from_zero3(memplan):
    line = "swift sft --model Qwen3-8B --max_length 8192 --target_modules all-linear all-embedding"
    plans = memplan.json("plan", *EIGHT_A100, "--device-memory", 24, "--", line)["plans"]
    assert plans and all(plan["report"]["peak"]["role_bytes"]["gathered_weights"] == 0 for plan in plans)


@pytest.mark.parametrize(("release", "stops"), [("3.12.1", False), ("4.6.0", True)])
def test_qwen3_vls_tower_trains_on_text_under_ddp_only_where_it_gets_a_blank_picture(memplan, release, stops):
    line = "NPROC_PER_NODE=2 swift sft --model Qwen3-VL-2B --max_length 64 --tuner_type full --freeze_vit false"
    report = check(memplan, line, "--images", 0, "--stack", f"ms-swift={release}")
    assert ("ddp_unused_parameters" in warning_ids(report)) == stops


def test_flash_attention_on_a_widened_tower_is_refused(memplan):
    line = "swift sft --model Qwen2.5-VL-3B --max_length 64 --tuner_type lora_llm --attn_impl flash_attn --torch_dtype "
    assert "float32 weights" in memplan.error("check", *A100, "--", line + "float16")
    assert check(memplan, line + "bfloat16")["verdict"] == "fits"


def test_zero3_init_flag_matters_only_before_accelerate_1(memplan):
    def run(flag, *options):
        launcher = {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 3, "zero3_init_flag": flag}}
        file = memplan.write("accelerate.yaml", yaml.safe_dump(launcher))
        return memplan.run("check", *small(memplan), *EIGHT_A100, "--accelerate", file, *options)

    assert (run(False).returncode, run(False).stdout) == (0, run(True).stdout)
    assert "zero3_init_flag" in run(False, "--stack", "accelerate=0.34.2").stderr


def test_a_config_and_a_command_give_the_same_report(memplan):
    flags = "--model Qwen/Qwen3-8B --torch_dtype bfloat16 --attn_impl flash_attn --tuner_type lora --lora_rank 16"
    flags += " --target_modules all-linear --max_length 4096 --packing true --per_device_train_batch_size 1"
    flags += " --gradient_accumulation_steps 8"
    expected = memplan.json("check", EXAMPLE, *A100)
    assert (expected["job"]["trainer"], expected["verdict"]) == ("swift", "fits")
    for line in (f"swift sft {EXAMPLE}", f"swift sft {flags}", f"python -m swift.cli.sft {flags}"):
        assert check(memplan, line) == expected


def test_flags_after_a_config_win(memplan):
    assert check(memplan, f"swift sft {EXAMPLE} --max_length 512")["job"]["max_length"] == 512


def test_the_defaults_are_rank_8_on_all_linear_layers_and_the_whole_context(memplan):
    report = memplan.json("check", QWEN, "tuner_backend=peft", *A100, *SHORT)
    assert report["parameters"]["trainable"] == 36 * 8 * LORA_OF_LAYER
    assert (report["job"]["max_length"], report["job"]["micro_batch"]) == (40960, 1)
    assert {"tuner_type", "max_length", "lora_rank"} <= set(report["job"]["assumed"])


def test_full_tuning_keeps_the_checkpoints_dtype(memplan):
    report = memplan.json("check", QWEN, "tuner_type=full", *A100, *SHORT)
    # Weights and Adam's two moments, each in 16 bits.
    assert report["tensors"]["resident_bytes"] == pytest.approx(3 * 2 * QWEN_PARAMETERS, rel=0.001)


@pytest.mark.parametrize(
    ("keys", "frozen"),
    [
        (["freeze_parameters=[model.embed_tokens]"], 151936 * 4096),
        (["freeze_parameters=[embed_tokens]"], 0),  # A listed name is the start of a parameter's.
        (["freeze_parameters_regex=mlp"], 36 * MLP),
        (["freeze_parameters_regex=mlp", "trainable_parameters=[model.layers.1.]"], 35 * MLP),
        (["freeze_parameters_regex=mlp", "trainable_parameters=[model.layers.1]"], 25 * MLP),  # also 10 to 19
    ],
)
def test_full_tuning_freezes_parameters_by_name(memplan, keys, frozen):
    report = memplan.json("check", QWEN, "tuner_type=full", *keys, *A100, *SHORT)
    assert report["parameters"]["trainable"] == QWEN_PARAMETERS - frozen


def test_a_pattern_takes_the_place_of_the_listed_targets(memplan):
    keys = ["tuner_type=lora", "target_modules=[q_proj]", r"target_regex=.*layers\.[01]\.mlp\..*_proj"]
    assert memplan.json("check", QWEN, *keys, *A100, *SHORT)["parameters"]["trainable"] == 2 * 8 * 3 * (4096 + 12288)


def test_lora_llm_adapts_the_decoder_and_trains_the_rest_whole(memplan):
    report = memplan.json("check", "model=Qwen3-VL-8B", "max_length=2048", "tuner_type=lora_llm", *A100)
    # Of its 8,767,123,696 parameters, the decoder's are those of Qwen3-8B.
    assert report["parameters"]["trainable"] == 36 * 8 * LORA_OF_LAYER + 8767123696 - QWEN_PARAMETERS
    assert "vision tower" in memplan.error("check", QWEN, "tuner_type=lora_llm", *A100)


@pytest.mark.parametrize(
    ("release", "key", "verdict"),
    [
        ("3.12.1", "train_type", "fits"),
        ("3.12.1", "tuner_type", "fits"),
        ("4.6.0", "tuner_type", "fits"),
        ("4.6.0", "train_type", "crash"),
    ],
)
def test_the_old_name_of_tuner_type_is_read_and_stops_a_new_release(memplan, release, key, verdict):
    report = memplan.json("check", *small(memplan, f"{key}=full"), *A100, "--stack", f"ms-swift={release}")
    assert (report["job"]["tuning"], report["verdict"]) == ("full", verdict)


@pytest.mark.parametrize(
    ("keys", "release", "evaluates"),
    [
        ([], "4.6.0", False),
        ([], "3.5.3", True),
        (["split_dataset_ratio=0.01"], "4.6.0", True),
        (["val_dataset=eval.jsonl"], "4.6.0", True),
        (["val_dataset=eval.jsonl", "save_strategy=no"], "4.6.0", False),
        (["eval_strategy=steps"], "4.6.0", False),
    ],
)
def test_it_evaluates_as_it_saves_if_there_is_data(memplan, keys, release, evaluates):
    report = memplan.json("check", *small(memplan, *keys), *A100, "--stack", f"ms-swift={release}")
    assert bool(report["tensors"]["phase_peak_bytes"].get("eval")) == evaluates


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ("", 1),
        ("CUDA_VISIBLE_DEVICES=3", 1),
        ("NPROC_PER_NODE=4", 4),
        ("NPROC_PER_NODE=2 CUDA_VISIBLE_DEVICES=4,5", 2),
        ("NNODES=2 NODE_RANK=0 NPROC_PER_NODE=8", 16),
    ],
)
def test_the_variables_count_the_ranks(memplan, variables, ranks):
    line = f"{variables} swift sft --model {write_model(memplan)} --max_length 256"
    assert check(memplan, line)["devices"] == ranks


def test_a_configs_own_variables_count_the_ranks_too(memplan):
    memplan.write("job.yaml", f"model: {write_model(memplan)}\nmax_length: 256\nENV:\n  NPROC_PER_NODE: 4\n")
    assert memplan.json("check", "job.yaml", *A100)["devices"] == 4
    assert check(memplan, "swift sft job.yaml")["devices"] == 4
    assert check(memplan, "NPROC_PER_NODE=2 swift sft job.yaml")["devices"] == 2


@pytest.mark.parametrize(
    "variables", ["CUDA_VISIBLE_DEVICES=0,1", "NPROC_PER_NODE=2 ASCEND_RT_VISIBLE_DEVICES=0,1,2,3"]
)
def test_spare_devices_mean_a_device_map(memplan, variables):
    assert "device_map" in memplan.error("check", *A100, "--", f"{variables} swift sft --model Qwen3-8B")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("sft --tuner_type adalora", "tuner_type"),
        ("sft --packing true", "attn_impl: flash_attn"),
        ("sft --task_type embedding", "task_type"),
        ("sft --use_galore true", "GaLore"),
        ("sft --quant_method hqq --quant_bits 4", "quant_method"),
        ("sft --quant_method bnb", "quant_bits"),
        ("sft --tuner_type full --quant_method bnb --quant_bits 4", "only through adapters"),
        ("sft --quant_method bnb --quant_bits 4 --deepspeed zero3", "bnb_4bit_quant_storage"),
        ("sft --target_modules q_proj,v_proj", "one name"),
        ("sft --fp16 true", "torch_dtype: float16"),
        ("sft --tuner_type full --torch_dtype float16", "unscale"),
        ("sft --beta 0.1", "swift rlhf"),
        ("sft --sequence_parallel_size 2", "do not divide"),
        ("sft --lora_ranks 8", "lora_rank"),
        ("rlhf --rlhf_type grpo", "rlhf_type"),
        ("rlhf --ref_model Qwen3-4B", "tuner_type: full"),
        ("infer", "only `swift sft`"),
    ],
)
def test_what_is_not_modelled_or_does_not_run_is_refused_by_name(memplan, flags, named):
    assert named in memplan.error("check", *A100, "--", f"swift {flags} --model Qwen3-8B")


def test_a_sequence_is_not_split_under_eager_attention(memplan):
    job = [QWEN, "max_length=256", "sequence_parallel_size=2", "attn_impl=eager", "--trainer", "swift"]
    assert "only under sdpa or flash_attn" in memplan.error("check", *job, *EIGHT_A100)


def test_lora_llm_needs_release_4(memplan):
    job = ["model=Qwen2.5-VL-3B", "max_length=256", "train_type=lora_llm", "--trainer", "swift"]
    assert "from 4.0 on" in memplan.error("check", *job, *A100, "--stack", "ms-swift=3.12.1")


def test_attention_is_eager_where_torch_has_no_sdpa(memplan):
    job = [*small(memplan), *A100, "--stack", "ms-swift=3.0.3,transformers=4.40.0,torch=2.0.1"]
    assert memplan.json("check", *job)["tensors"] == memplan.json("check", *job, "attn_impl=eager")["tensors"]


def test_an_empty_value_in_a_config_is_no_default(memplan):
    memplan.write("job.yaml", "model: Qwen3-8B\ntuner_type: lora\ndeepspeed:\n")
    assert "give it a value" in memplan.error("check", "job.yaml", *A100)


def test_kto_needs_its_accumulation_spelled_out(memplan):
    job = [*small(memplan, "rlhf_type=kto"), *A100]
    assert "kto_accumulation_missing" in warning_ids(memplan.json("check", *job))
    assert memplan.json("check", *job, "gradient_accumulation_steps=16")["verdict"] == "fits"


def test_a_stock_name_is_the_packaged_deepspeed_config(memplan):
    zero = {"stage": 2, "overlap_comm": False, "reduce_bucket_size": 2e8, "contiguous_gradients": True}
    memplan.write("ds.json", {"bf16": {"enabled": "auto"}, "zero_optimization": zero})
    stock, own = (
        memplan.json("check", QWEN, "tuner_type=full", f"deepspeed={name}", *EIGHT_A100, *SHORT)
        for name in ("zero2", "ds.json")
    )
    assert stock["tensors"] == own["tensors"]


def test_the_stock_fsdp_config_takes_over_the_checkpointing(memplan):
    report = memplan.json("check", *small(memplan, "fsdp=fsdp2"), *EIGHT_A100)
    assert (report["job"]["backend"], report["verdict"]) == ("fsdp", "fits")


def test_a_saved_adapter_decides_the_rank(memplan):
    memplan.write("saved/adapter_config.json", {"peft_type": "LORA", "r": 32, "target_modules": ["q_proj"]})
    report = memplan.json("check", QWEN, "adapters=saved", *A100, *SHORT)
    assert report["parameters"]["trainable"] == 36 * 32 * (4096 + 4096)


@pytest.mark.parametrize(
    "limit",
    [
        ["--env", "MAX_PIXELS=200704"],
        ["--env", "IMAGE_MAX_TOKEN_NUM=256"],
        ["max_pixels=200704"],
        ['model_kwargs={"max_pixels": 200704}'],
    ],
)
def test_each_limit_on_pixels_shrinks_a_picture(memplan, limit):
    job = ["model=Qwen2.5-VL-3B", "tuner_type=lora", "max_length=2048", "--tokens", 2048, *A100]
    shrunk = memplan.json("check", *job, *limit, "--image-size", 1120)
    assert shrunk["tensors"] == memplan.json("check", *job, "--image-size", 448)["tensors"]
    assert "unknown_variable" not in warning_ids(shrunk)


def test_the_npu_kernels_come_with_3_11_and_can_be_turned_off(memplan):
    def forward(release, *keys):
        job = ["model=Qwen3-0.6B", "max_length=2048", "gradient_checkpointing=false", "attn_impl=sdpa", *keys]
        stack = f"ms-swift={release},transformers=4.57.1"
        return memplan.json("check", *job, "--device", "ascend-910b2", "--stack", stack)["tensors"]["phase_peak_bytes"][
            "forward"
        ]

    assert forward("4.6.0") == forward("3.11.3") < forward("3.10.3") == forward("4.6.0", "enable_npu_model_patch=false")


def plan(memplan, *arguments):
    answer = memplan.json("plan", "--out", "planned", "--keep", "max_length", *arguments)
    return answer["plans"][0], memplan.folder / "planned"


def test_a_plan_starts_swift_with_its_config(memplan):
    best, folder = plan(
        memplan, *small(memplan, "tuner_type=full", "deepspeed=zero2", "dataset=a"), *A100, "--devices", 8
    )
    assert command_of(folder / "launch.sh")[:3] == ["swift", "sft", str(folder / "train.yaml")]
    assert "ms-swift==4.6.0" in (folder / "requirements.txt").read_text().split()
    again = memplan.json("check", folder / "launch.sh", *A100)
    assert (again["devices"], again["peak"]) == (8, best["report"]["peak"])


def test_a_plan_for_an_old_release_has_flags_under_their_old_names(memplan):
    system = "It's $(date) `now`"
    memplan.write(
        "job.yaml",
        yaml.safe_dump(
            {
                "model": write_model(memplan),
                "tuner_type": "full",
                "max_length": 256,
                "system": system,
                "dataset": ["a", "b#5"],
            }
        ),
    )
    _, folder = plan(memplan, "job.yaml", *A100, "--stack", "ms-swift=3.6.4")
    words = shlex.join(command_of(folder / "launch.sh"))
    for flag in (["--train_type", "full"], ["--system", system], ["--dataset", "a", "b#5"]):
        assert shlex.join(flag) in words


def test_a_plans_script_stops_where_spare_devices_would_mean_a_device_map(memplan, monkeypatch):
    _, folder = plan(memplan, *small(memplan), *A100, "--devices", 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    assert command_of(folder / "launch.sh")[0] == "swift"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    with pytest.raises(subprocess.CalledProcessError):
        command_of(folder / "launch.sh")


def test_a_plan_takes_over_a_configs_own_variables(memplan):
    variables = "ENV:\n  NPROC_PER_NODE: 4\n  MAX_PIXELS: 1000\n"
    memplan.write("job.yaml", f"model: {write_model(memplan)}\nmax_length: 256\n{variables}")
    _, folder = plan(memplan, "job.yaml", *A100, "--devices", 1)
    assert "ENV" not in yaml.safe_load((folder / "train.yaml").read_text())
    assert "export MAX_PIXELS='1000'\n" in (folder / "launch.sh").read_text()


def test_explore_writes_a_starter_for_each_method(memplan):
    answer = memplan.json("explore", write_model(memplan, max_position_embeddings=512), "--trainer", "swift", *A100)
    jobs = [method["plan"]["report"]["job"] for method in answer["methods"]]
    assert [job["trainer"] for job in jobs] == ["swift"] * 3
    assert [method["tuning"] for method in answer["methods"]] == ["full", "lora", "qlora"]


def test_samples_are_dealt_to_the_ranks_in_turn(memplan):
    # Row 9 is the fifth of rank 1, and so in its third batch of two. The Trainer's own loader would give it to rank 0.
    memplan.write("lengths.txt", "".join(f"{30000 if row == 9 else 16}\n" for row in range(16)))
    job = [
        QWEN,
        "max_length=32768",
        "per_device_train_batch_size=2",
        "gradient_accumulation_steps=1",
        "train_dataloader_shuffle=false",
    ]
    report = memplan.json("check", *job, *A100, "--devices", 2, "--lengths", "lengths.txt")
    assert {key: report["oom"][key] for key in ("step", "rank", "sample")} == {"step": 3, "rank": 1, "sample": 9}
