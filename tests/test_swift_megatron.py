"""ms-swift's `megatron sft`. The expected sizes are arithmetic on the models' dimensions."""

import statistics

import pytest
import yaml

from tests.jobs import LLAMA_PARAMETERS, ROOT, message_of, warning_ids
from validation import swift_megatron
from validation.launch_script import command_of

TENSOR, PIPELINE, EXPERT = (f"--{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
FULL = "--recompute_granularity full --recompute_method uniform --recompute_num_layers"
AWARE = "--use_precision_aware_optimizer true"
OFFLOAD = "--optimizer_cpu_offload true"
LAYER, EMBEDDING, HIDDEN, WIDTH = 218_112_000, 128_256 * 4096, 4096, 14336
TOKENS = 2048


def job(flags, model="Llama-3.1-8B"):
    return ["--", "megatron", "sft", "--model", model, "--max_length", TOKENS, *flags.split()]


def check(memplan, flags="", *options, model="Llama-3.1-8B", devices=8):
    return memplan.json("check", "--device", "h200", "--devices", devices, *options, *job(flags, model))


def peak_of(report, role):
    return report["peak"]["role_bytes"][role]


def test_the_memory_that_the_examples_state_is_met():
    # The quicker half, which has dense models and experts, offload, LoRA and a vision tower.
    cases = [case for case in swift_megatron.MEASURED if case["devices"] <= 4 and "air" not in case["id"]]
    assert len(cases) == 11
    assert statistics.median(abs(swift_megatron.error_of(case)) for case in cases) <= 0.1


def test_the_defaults_are_full_tuning_of_the_models_whole_context(memplan):
    report = memplan.json(
        "check", "--device", "h200", "--", "NPROC_PER_NODE=4", "megatron", "pt", "--model", "Llama-3-8B"
    )
    read = report["job"]
    assert (read["trainer"], read["backend"], read["tuning"]) == ("swift", "megatron", "full")
    assert (read["max_length"], read["micro_batch"]) == (8192, 1)
    assert {"global_batch_size", "recompute_granularity"} <= set(read["assumed"])
    stand_ins = 2 * LAYER  # for the gradients that are added straight into the buffer, one of each shape
    assert report["tensors"]["resident_bytes"] == pytest.approx((6 + 12 / 4) * LLAMA_PARAMETERS + stand_ins, rel=0.001)


@pytest.mark.parametrize(
    ("flags", "resident", "in_step"),
    [
        ("--use_distributed_optimizer false", 18, 0),
        ("--torch_dtype float16", 4 + 12 / 8, 4 / 8),
        (AWARE, 6 + 10 / 8, 0),
        (f"{AWARE} --main_grads_dtype bf16 --exp_avg_dtype bf16 --exp_avg_sq_dtype fp8", 4 + 5 / 8, 8 / 8),
        (OFFLOAD, 6 + 4 / 8, 0),
        (f"{OFFLOAD} {AWARE}", 6, 0),
        (f"{OFFLOAD} {AWARE} --optimizer_offload_fraction 0.25", 6 + 9 / 8, 0),
    ],
)
def test_the_optimizers_bytes_for_each_parameter(memplan, flags, resident, in_step):
    tensors = check(memplan, flags + " --gradient_accumulation_fusion false")["tensors"]
    assert tensors["resident_bytes"] / LLAMA_PARAMETERS == pytest.approx(resident, abs=0.005)
    assert tensors["phase_peak_bytes"]["optimizer_step"] / LLAMA_PARAMETERS == pytest.approx(
        resident + in_step, abs=0.005
    )


def test_the_host_takes_offloaded_masters_moments_and_gradients(memplan):
    tensors = check(memplan, f"{OFFLOAD} {AWARE}")["tensors"]
    assert tensors["host_resident_bytes"] == pytest.approx(16 * LLAMA_PARAMETERS / 8, rel=0.02)


def test_joined_projections_share_an_adapter_of_which_one_side_is_cut(memplan):
    whole, cut = 4 * HIDDEN, 6144 + HIDDEN + 2 * WIDTH + WIDTH  # the widths of the sides, in each layer
    report = check(memplan, f"--tuner_type lora --lora_rank 256 --gradient_accumulation_fusion false {TENSOR} 2")
    assert report["parameters"]["trainable"] == 32 * 256 * (whole + cut)
    of_adapters = (6 + 12 / 4) * 32 * 256 * (whole + cut / 2)
    assert report["tensors"]["resident_bytes"] == pytest.approx(LLAMA_PARAMETERS + of_adapters, rel=0.001)


@pytest.mark.parametrize(
    ("targets", "of_layer"),
    [
        ("all-linear", 2048 + 5120 + 4096 + 2048 + 128 * (2048 + 1536 + 768 + 2048)),
        ("linear_proj linear_fc2", 4096 + 2048 + 128 * (768 + 2048)),
    ],
)
def test_each_expert_has_an_adapter(memplan, targets, of_layer):
    flags = f"--tuner_type lora --target_modules {targets} {EXPERT} 8 {FULL} 1"
    assert check(memplan, flags, model="Qwen3-30B-A3B")["parameters"]["trainable"] == 48 * 8 * of_layer


def test_half_of_the_experts_do_not_fit_a_small_card(memplan):
    flags = f"--tuner_type lora {EXPERT} 2"
    report = memplan.json("check", "--device", "rtx-4090", "--devices", 4, *job(flags, "Qwen3-30B-A3B"))
    assert report["verdict"] == "oom"
    assert report["tensors"]["resident_bytes"] > 48 * 64 * 3 * 2048 * 768 * 2


@pytest.mark.parametrize(("together", "checkpoints"), [(1, 32), (4, 8), (8, 4)])
def test_layers_may_share_a_checkpoint(memplan, together, checkpoints):
    report = check(memplan, f"--tuner_type lora --max_length 32768 {FULL} {together} --cross_entropy_loss_fusion false")
    assert peak_of(report, "checkpoints") == checkpoints * 32768 * HIDDEN * 2


def test_a_recomputed_mlp_keeps_only_its_input(memplan):
    plain, lean = (check(memplan, f"--recompute_modules core_attn {more}") for more in ("", "mlp"))
    saved = plain["tensors"]["phase_peak_bytes"]["forward"] - lean["tensors"]["phase_peak_bytes"]["forward"]
    assert saved == pytest.approx(32 * TOKENS * 3 * WIDTH * 2, rel=0.01)


@pytest.mark.parametrize(
    "flags",
    [
        "--decoder_first_pipeline_num_layers 20",
        "--pipeline_model_parallel_layout Et*20|(tt)*6,L",
        "--pipeline_model_parallel_layout E(t*10|)*2t*10|ttL --global_batch_size 16",
    ],
)
def test_uneven_stages(memplan, flags):
    ranks = check(memplan, f"{PIPELINE} 2 --gradient_accumulation_fusion false {flags}", devices=2)["ranks"]
    assert [rank["resident_bytes"] / 18 for rank in ranks] == pytest.approx(
        [20 * LAYER + EMBEDDING, 12 * LAYER + EMBEDDING], rel=0.001
    )


def test_a_further_token_takes_a_layer_and_the_embeddings_on_the_last_stage(memplan):
    flags = f"{PIPELINE} 2 --gradient_accumulation_fusion false --mtp_num_layers 1"
    last = check(memplan, flags, devices=2)["ranks"][-1]
    assert last["resident_bytes"] / 18 == pytest.approx(17 * LAYER + 2 * EMBEDDING + 2 * HIDDEN**2, rel=0.001)


def test_a_padded_batch_has_a_square_mask(memplan):
    flags = f"--max_length 16384 --micro_batch_size 2 {FULL} 1 --padding_free"
    padded, joined = (check(memplan, f"{flags} {value}")["tensors"]["phase_peak_bytes"] for value in ("false", "true"))
    assert padded["forward"] - joined["forward"] == pytest.approx(2 * 16384**2, rel=0.03)


def test_a_classifier_and_new_tokens_change_the_parameters(memplan):
    classifier = check(memplan, "--task_type seq_cls --num_labels 3")["parameters"]["total"]
    assert classifier == LLAMA_PARAMETERS - EMBEDDING + 3 * HIDDEN
    memplan.write("tokens.txt", "<a> <b>\n<c>\n")
    assert check(memplan, "--new_special_tokens tokens.txt")["parameters"]["total"] == LLAMA_PARAMETERS + 256 * HIDDEN


def test_the_names_of_release_3_bring_its_defaults(memplan):
    memplan.write("converted/args.json", {"model": "Llama-3.1-8B"})
    words = f"megatron sft --load converted --save out --train_type full --max_length {TOKENS} --finetune true"
    old = memplan.json("check", "--device", "h200", "--devices", 8, "--", *words.split())
    assert "3.12" in message_of(old, "trainer_version_assumed")
    assert "key_not_in_version" not in warning_ids(old)
    assert (
        old["tensors"]
        == check(memplan, "--cross_entropy_loss_fusion false --apply_rope_fusion true --save_safetensors true")[
            "tensors"
        ]
    )
    assert old["tensors"] != check(memplan)["tensors"]


def test_a_config_is_known_by_its_keys(memplan):
    read = memplan.json("check", ROOT / "examples" / "swift-megatron.yaml", "--device", "h200", "--devices", 4)["job"]
    assert (read["trainer"], read["backend"], read["tuning"], read["max_length"]) == ("swift", "megatron", "lora", 4096)


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("Llama-3.1-8B", "--global_batch_size 12", "not a multiple of micro_batch_size × the 8 data-parallel ranks"),
        ("Llama-3.1-8B", f"{TENSOR} 3", "does not divide the 32 heads"),
        ("Llama-3.1-8B", "--recompute_granularity full", "recompute_method"),
        ("Llama-3.1-8B", "--recompute_num_layers 2", "selective recomputation refuses it"),
        ("Llama-3.1-8B", "--exp_avg_dtype bf16", "needs use_precision_aware_optimizer"),
        ("Llama-3.1-8B", "--fp16 true", "set torch_dtype"),
        ("Llama-3.1-8B", "--fp8_format e4m3", "8 or 4 bits is not modelled"),
        ("Llama-3.1-8B", "--optimizer muon", "muon"),
        ("Llama-3.1-8B", "--num_layers 2", "config.json has the change"),
        ("Llama-3.1-8B", "--deepspeed zero3", "this key is for"),
        ("Llama-3.1-8B", "--tuner_type lora --target_modules q_proj", "linear_qkv"),
        ("Llama-3.1-8B", f"{PIPELINE} 2 --pipeline_model_parallel_layout Et*31|L", "each of the model's layers"),
        ("Llama-3.1-8B", f"{PIPELINE} 2 --pipeline_model_parallel_layout (t*99999999)*999999", "write E, t, m and L"),
        ("Qwen3-30B-A3B", f"{TENSOR} 2", "sequence_parallel"),
        (
            "Qwen3-30B-A3B",
            f"--tuner_type lora {TENSOR} 2 --sequence_parallel true --expert_tensor_parallel_size 2",
            "LoRA on the experts needs it to be 1",
        ),
        ("gemma-2-9b", "", "does not run gemma2 models on Megatron"),
    ],
)
def test_refusals_name_their_cause(memplan, model, flags, cause):
    assert cause in memplan.error("check", "--device", "h200", "--devices", 8, *job(flags, model))


@pytest.mark.parametrize("command", ["rlhf", "export"])
def test_other_commands_are_refused(memplan, command):
    assert f"megatron {command}" in memplan.error(
        "check", "--device", "h200", "--", "megatron", command, "--model", "x"
    )


def plan(memplan, flags, *options, devices):
    """Of a model of 8 layers, whose states take 47 GiB on a card of 24."""
    config = swift_megatron.model_config({"model": "Llama-3.1-8B", "dimensions": {"num_hidden_layers": 8}})
    memplan.write("model/config.json", config)
    machine = ["--device", "rtx-4090", "--devices", devices, *options]
    assert memplan.json("check", *machine, *job(flags, "model"))["verdict"] == "oom"
    memplan.json("plan", *machine, "--out", "planned", *job(flags, "model"))
    script = memplan.folder / "planned" / "launch.sh"
    again = memplan.json("check", "--device", "rtx-4090", *options, script)
    assert (again["verdict"], again["job"]["max_length"]) == ("fits", TOKENS)
    assert f"NPROC_PER_NODE='{devices}'" in script.read_text()
    return command_of(script), yaml.safe_load((script.parent / "train.yaml").read_text())


def test_a_plan_keeps_the_global_batch_and_starts_megatron(memplan):
    command, train = plan(memplan, "--global_batch_size 32 --micro_batch_size 2", devices=4)
    assert command[:2] == ["megatron", "sft"]
    assert command[2].endswith("train.yaml")
    assert train["global_batch_size"] == 32
    assert train.get(TENSOR[2:], 1) * train.get(PIPELINE[2:], 1) > 1
    assert "optimizer_cpu_offload" not in train


def test_a_plan_offloads_where_no_layout_fits_and_release_3_gets_flags(memplan):
    command, _ = plan(memplan, "--train_type full --save out", "--stack", "ms-swift=3.9.3", devices=2)
    flags = dict(zip(command[2::2], command[3::2], strict=True))
    assert (flags["--optimizer_cpu_offload"], flags["--train_type"], flags["--save"]) == ("true", "full", "out")


def test_compare_raises_the_global_batch_only_as_far_as_the_devices_need(memplan):
    options = ["--device", "h200", "--devices", "2,8"]
    found = memplan.json("compare", *options, *job("--global_batch_size 4", "Qwen2.5-0.5B"))["options"]
    assert sorted((option["devices"], option["global_batch"]) for option in found) == [(2, 8), (8, 8)]
    assert all(option["plan"] for option in found)
