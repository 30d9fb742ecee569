import json

import pytest
import yaml

from tests.jobs import A100, EIGHT_A100, GIB, LLAMA_PARAMETERS, message_of, warning_ids
from validation.cases import ROOT
from validation.launch_script import command_of

EXAMPLE = ROOT / "examples" / "axolotl-qlora.yaml"
CUT = "axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"
LIGER = "axolotl.integrations.liger.LigerPlugin"
LORA = {"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_linear": True}
FSDP1 = {"fsdp": ["full_shard", "auto_wrap"], "fsdp_config": {"fsdp_use_orig_params": False}}
# Llama 3.2 1B.
WIDTH, VOCABULARY, LAYERS, PARAMETERS = 2048, 128256, 16, 1_235_814_400


def job(memplan, model="Llama-3.2-1B", **keys):
    usual = {"base_model": model, "datasets": [{"path": "data"}], "learning_rate": 1e-4, "sequence_len": 256}
    return memplan.write("job.yml", yaml.safe_dump(usual | keys))


def check(memplan, *options, **keys):
    return memplan.json("check", job(memplan, **keys), *(options if "--device" in options else (*A100, *options)))


def release(version):
    return ["--stack", f"axolotl={version}"]


def test_a_config_and_its_commands_give_the_same_report(memplan):
    expected = memplan.json("check", EXAMPLE, "micro_batch_size=1", "sample_packing=false", *A100, "--devices", 2)
    assert (expected["job"]["trainer"], expected["verdict"]) == ("axolotl", "fits")
    for command in (
        f"axolotl train {EXAMPLE} --micro-batch-size 1 --no-sample-packing --num-processes 2",
        f"axolotl train --micro-batch-size=1 {EXAMPLE} --sample_packing False -- --num_processes 2",
        f"axolotl train {EXAMPLE} --micro-batch-size 1 --no-sample-packing --launcher torchrun -- --nproc_per_node=2",
    ):
        assert memplan.json("check", *A100, "--", command)["peak"] == expected["peak"]


def test_the_defaults_are_full_tuning_in_bfloat16(memplan):
    report = check(memplan, model="Llama-3.1-8B", flash_attention=True)
    assert report["parameters"]["trainable"] == LLAMA_PARAMETERS
    assert report["peak"]["role_bytes"]["weights"] == pytest.approx(2 * LLAMA_PARAMETERS, rel=0.001)
    assert (report["stack"]["axolotl"], report["stack"]["transformers"]) == ("0.21.0", "5.20.1")


def test_the_embeddings_stay_in_float32_without_flash_attention(memplan):
    weights = check(memplan)["peak"]["role_bytes"]["weights"]
    assert weights == pytest.approx(2 * PARAMETERS + 2 * VOCABULARY * WIDTH, rel=0.001)


@pytest.mark.parametrize(
    ("transformers", "axolotl"), [("4.36.2", "0.3.0"), ("4.41.2", "0.4.0"), ("4.48.3", "0.7.0"), ("5.3.0", "0.15.0")]
)
def test_transformers_dates_the_release(memplan, transformers, axolotl):
    assert check(memplan, "--stack", f"transformers={transformers}", bf16=True)["stack"]["axolotl"] == axolotl


def test_a_key_that_the_release_or_a_plugin_lacks_does_nothing(memplan):
    plain = check(memplan, *release("0.9.0"), gradient_checkpointing=True)
    for keys in ({"activation_offloading": True}, {"liger_fused_linear_cross_entropy": True}):
        report = check(memplan, *release("0.9.0"), gradient_checkpointing=True, **keys)
        assert report["peak"] == plain["peak"]
        assert next(iter(keys)) in message_of(report, "key_ignored")


@pytest.mark.parametrize(
    ("version", "dropout", "are_on"),
    [("0.9.0", 0, False), ("0.13.1", 0, True), ("0.13.1", 0.1, False), ("0.21.0", 0.1, True)],
)
def test_the_lora_kernels_turn_themselves_on(memplan, version, dropout, are_on):
    keys = LORA | {"lora_dropout": dropout}
    off = check(memplan, *release(version), **keys, lora_mlp_kernel=False)["tensors"]
    assert (check(memplan, *release(version), **keys)["tensors"] != off) == are_on


def test_a_pattern_matches_whole_names(memplan):
    keys = {"adapter": "lora", "lora_r": 8, "lora_target_modules": r"model\.layers\.[\d]+\.self_attn\.(q|o)_proj"}
    assert check(memplan, **keys)["parameters"]["trainable"] == LAYERS * 2 * 8 * (WIDTH + WIDTH)
    assert "whole name" in memplan.error("check", job(memplan, **keys | {"lora_target_modules": "q_proj"}), *A100)


@pytest.mark.parametrize(
    ("optimizer", "bytes_each"), [("adamw_torch_8bit", 1 + 4 / 256), ("adamw_torch_4bit", 0.5 + 4 / 128)]
)
def test_torchao_keeps_two_quantized_moments(memplan, optimizer, bytes_each):
    resident = check(memplan, flash_attention=True, optimizer=optimizer)["tensors"]["resident_bytes"]
    assert resident == pytest.approx((2 + 2 * bytes_each) * PARAMETERS, rel=0.002)


def test_lean_losses_spare_the_logits(memplan):
    def peak(**keys):
        report = check(memplan, sequence_len=8192, gradient_checkpointing=True, flash_attention=True, **LORA, **keys)
        return max(report["tensors"]["phase_peak_bytes"].values()) - report["tensors"]["resident_bytes"]

    logits = 2 * 8192 * VOCABULARY
    assert peak(plugins=[CUT]) < logits < peak(chunked_cross_entropy=True) < 4 * logits < peak()


@pytest.mark.parametrize("key", ["pad_to_sequence_len", "sample_packing"])
def test_short_samples_save_nothing_where_rows_are_filled(memplan, key):
    short, full = (check(memplan, "--tokens", tokens, sequence_len=1024, **{key: True}) for tokens in (64, 1000))
    assert short["tensors"] == full["tensors"]


def test_only_its_own_command_sets_the_allocator(memplan):
    config = job(memplan)
    module = ["--", "accelerate", "launch", "--num_processes=1", "-m", "axolotl.cli.train", config]
    own = memplan.json("check", config, *A100)["peak"]
    assert memplan.json("check", *A100, "--env", "PYTORCH_ALLOC_CONF=expandable_segments:True", *module)["peak"] == own
    assert memplan.json("check", *A100, *module)["peak"] != own


def test_a_stock_deepspeed_file_is_known_by_its_name(memplan):
    report = check(memplan, *EIGHT_A100, deepspeed="deepspeed_configs/zero3_bf16_cpuoffload_all.json")
    assert "stock_deepspeed_assumed" in warning_ids(report)
    assert report["tensors"]["resident_bytes"] < 2 * PARAMETERS < report["tensors"]["host_resident_bytes"] * 8


def test_fsdp_1_runs_until_0_19_and_a_plan_moves_it(memplan):
    assert check(memplan, *EIGHT_A100, *release("0.13.1"), **FSDP1)["verdict"] == "fits"
    report = check(memplan, *EIGHT_A100, **FSDP1)
    assert (report["verdict"], "fsdp1_removed" in warning_ids(report)) == ("crash", True)
    memplan.json("plan", job(memplan, **FSDP1), *EIGHT_A100, "--out", "planned")
    written = yaml.safe_load((memplan.folder / "planned" / "train.yaml").read_text())
    assert (written["fsdp_version"], "fsdp" in written) == (2, False)
    assert memplan.json("check", "planned/train.yaml", *EIGHT_A100)["verdict"] == "fits"


def test_the_kernels_stop_a_model_with_a_joint_projection(memplan):
    report = check(memplan, model="Phi-3-mini-4k", **LORA)
    assert (report["verdict"], "lora_kernels_unsupported" in warning_ids(report)) == ("crash", True)
    assert check(memplan, model="Phi-3-mini-4k", **LORA, lora_mlp_kernel=True)["verdict"] == "fits"


def test_zero3_builds_in_float32_while_the_precision_is_auto(memplan):
    auto, named = (
        check(memplan, *EIGHT_A100, **LORA, deepspeed=f"deepspeed_configs/{name}.json")
        for name in ("zero3", "zero3_bf16")
    )
    assert ["weights_in_float32" in warning_ids(report) for report in (auto, named)] == [True, False]
    extra = auto["peak"]["role_bytes"]["weights"] - named["peak"]["role_bytes"]["weights"]
    assert extra == pytest.approx(2 * PARAMETERS / 8, rel=0.02)
    config = job(memplan, flash_attention=True, deepspeed="deepspeed_configs/zero3.json")
    assert "fails on the float32 weights" in memplan.error("check", config, *EIGHT_A100)


def test_a_reward_model_under_zero3_is_refused_and_never_planned(memplan):
    keys = {"reward_model": True, "model_type": "AutoModelForSequenceClassification", "num_labels": 1}
    config = job(memplan, deepspeed="deepspeed_configs/zero3_bf16.json", **keys)
    assert "use ZeRO-2 or FSDP" in memplan.error("check", config, *EIGHT_A100)
    assert memplan.json("check", config, *EIGHT_A100, *release("0.13.1"))["verdict"] == "fits"
    said = memplan.run("plan", job(memplan, "Qwen3-32B", **keys), *EIGHT_A100, "--out", "plan").stdout
    assert ("ZeRO-2" in said, "ZeRO-3" in said) == (True, False)


def test_fsdp1_is_refused_beside_a_lora_kernel(memplan):
    older = [*EIGHT_A100, *release("0.13.1")]
    assert "under FSDP 1" in memplan.error("check", job(memplan, **LORA, **FSDP1, lora_qkv_kernel=True), *older)
    assert check(memplan, *older, **LORA, **FSDP1, lora_qkv_kernel=False)["job"]["backend"] == "fsdp"


def test_offloading_puts_its_wrapper_into_the_names_of_unfrozen_parameters(memplan):
    keys = {"gradient_checkpointing": True, "unfrozen_parameters": ["model.norm", "model.layers.0.input_layernorm"]}
    assert check(memplan, **keys)["parameters"]["trainable"] == 2 * WIDTH
    assert check(memplan, **keys, activation_offloading=True)["parameters"]["trainable"] == WIDTH


def test_quantized_loading_is_in_doubt_where_the_16_bit_weights_do_not_fit(memplan):
    keys = LORA | {"adapter": "qlora", "load_in_4bit": True, "gradient_checkpointing": True, "model": "Qwen3-14B"}
    older, card = release("0.15.0"), ["--device", "rtx-4090"]
    options = [
        [*older, *card],
        [*older, *card, "--env", "HF_DEACTIVATE_ASYNC_LOAD=1"],
        [*release("0.16.0"), *card],
        older,
    ]
    assert [check(memplan, *each, **keys)["verdict"] for each in options] == ["tight", "fits", "fits", "fits"]


def test_only_the_unfrozen_parameters_train(memplan):
    names = ["^model.embed_tokens.weight$[:100]", "model.layers.1[0-9].self_attn.o_proj"]
    assert check(memplan, unfrozen_parameters=names)["parameters"]["trainable"] == WIDTH * (VOCABULARY + 6 * WIDTH)
    assert "nothing to train" in memplan.error("check", job(memplan, unfrozen_parameters=["layers.0"]), *A100)
    assert "with an adapter" in memplan.error("check", job(memplan, **LORA, unfrozen_parameters=names), *A100)


def test_a_pattern_that_would_backtrack_without_end_is_answered(memplan):
    keys = LORA | {"lora_target_linear": False, "lora_target_modules": "((.*)*)*!"}
    assert "matches no module" in memplan.error("check", job(memplan, **keys), *A100)


def test_qlora_under_fsdp_1_is_a_crash_only_from_0_20_on(memplan):
    keys = LORA | FSDP1 | {"adapter": "qlora", "load_in_4bit": True}
    reports = [check(memplan, *EIGHT_A100, *release(version), **keys) for version in ("0.19.0", "0.20.0")]
    assert [report["verdict"] for report in reports] == ["fits", "crash"]


@pytest.mark.parametrize(
    ("version", "given", "reshards"),
    [("0.13.1", False, True), ("0.15.0", None, False), ("0.21.0", None, True), ("0.21.0", False, False)],
)
def test_fsdp_2_reshards_as_transformers_reads_the_key(memplan, version, given, reshards):
    section = {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "reshard_after_forward": given}
    run = memplan.run("check", job(memplan, fsdp_version=2, fsdp_config=section), *EIGHT_A100, *release(version))
    assert "FSDP 2" in run.stdout
    assert ("without resharding" not in run.stdout) == reshards


def test_context_parallelism_divides_the_activations(memplan):
    def activations(**keys):
        keys |= {"sequence_len": 16384, "attn_implementation": "flash_attention_2", "gradient_checkpointing": True}
        tensors = check(memplan, *EIGHT_A100, **LORA, **keys)["tensors"]
        return tensors["phase_peak_bytes"]["backward"] - tensors["resident_bytes"]

    assert activations(context_parallel_size=4) == pytest.approx(activations() / 4, rel=0.02)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"rl": "grpo"}, "rl"),
        ({"tiled_mlp": True}, "tiled_mlp"),
        ({"optimizer": "muon"}, "optimizer"),
        ({"attn_implementation": "flex_attention"}, "attn_implementation"),
        ({"plugins": ["axolotl.integrations.kd.KDPlugin"]}, "KDPlugin"),
        ({"plugins": [CUT, LIGER], "liger_fused_linear_cross_entropy": True}, "only one"),
        (LORA | {"load_in_4bit": True}, "adapter: qlora"),
        (LORA | {"peft_use_dora": True}, "lora_mlp_kernel"),
        ({"activation_offloading": True}, "gradient_checkpointing"),
        ({"model_config": {"num_hidden_layers": 2}}, "num_hidden_layers"),
        ({"sequence_length": 8192}, "sequence_len"),
        ({"per_device_train_batch_size": 8}, "per_device_train_batch_size"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(memplan, keys, named):
    assert named in memplan.error("check", job(memplan, **keys), *A100)


def test_an_older_release_stops_at_two_jobs_that_the_newest_runs(memplan):
    reward = LORA | {"reward_model": True, "lora_dropout": 0.0, "model_type": "AutoModelForSequenceClassification"}
    kto = {"rl": "kto", "micro_batch_size": 2, "remove_unused_columns": False}
    kto["deepspeed"] = "deepspeed_configs/zero3_bf16.json"
    for keys, named in ((reward, "lora_mlp_kernel"), (kto, "KTO's reference")):
        assert named in memplan.error("check", job(memplan, **keys), *EIGHT_A100, *release("0.13.1"))
        assert check(memplan, *EIGHT_A100, **keys)["verdict"] == "fits"


def test_frozen_layers_stop_the_older_zero3(memplan):
    keys = {"gradient_checkpointing": True, "deepspeed": "deepspeed_configs/zero3_bf16.json"}
    older = [*EIGHT_A100, *release("0.13.1")]
    assert "zero3_checkpoint_error" in warning_ids(check(memplan, *older, unfrozen_parameters=["model.norm"], **keys))
    assert "zero3_checkpoint_error" not in warning_ids(check(memplan, *older, **keys))


def test_kto_trains_adapters_that_a_pass_without_gradients_has_cast(memplan):
    keys = LORA | {"adapter": "qlora", "load_in_4bit": True, "rl": "kto", "remove_unused_columns": False}
    report = check(memplan, *release("0.13.1"), micro_batch_size=2, **keys)
    assert report["peak"]["role_bytes"]["optimizer"] == pytest.approx(8 * report["parameters"]["trainable"], rel=0.02)


def test_offloading_reentrant_checkpoints_beside_moved_weights_is_at_best_tight(memplan):
    keys = LORA | {"adapter": "qlora", "load_in_4bit": True, "gradient_checkpointing": True, "reward_model": True}
    zero = {"deepspeed": {"zero_optimization": {"stage": 1}, "bf16": {"enabled": True}}}
    report = check(memplan, activation_offloading=True, **keys, **zero)
    assert (report["verdict"], "offloaded_layers_pile_up" in warning_ids(report)) == ("tight", True)
    assert check(memplan, **keys, **zero)["verdict"] == "fits"
    assert check(memplan, activation_offloading=True, **keys)["verdict"] == "fits"


def test_patterns_that_would_freeze_the_adapters_too_are_named(memplan):
    config = job(memplan, unfrozen_parameters=["^model.language_model.*", "^lm_head.*"], **LORA)
    run = memplan.run("check", config, *A100)
    assert (run.returncode, "learns nothing" in run.stderr) == (2, True)


def test_a_reference_pass_on_float32_shards_is_refused_for_the_older_zero3(memplan):
    older = [*EIGHT_A100, "--stack", "axolotl=0.13.1,deepspeed=0.18.4"]
    config = job(memplan, rl="dpo", deepspeed="deepspeed_configs/zero3.json", **LORA)
    assert "zero3_bf16.json" in memplan.error("check", config, *older)
    assert check(memplan, *older, rl="dpo", deepspeed="deepspeed_configs/zero3_bf16.json", **LORA)["verdict"] == "fits"


def test_zero3_in_the_launchers_config_alone_is_refused(memplan):
    launcher = {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 3}}
    file = memplan.write("accelerate.yaml", yaml.safe_dump(launcher))
    run = memplan.run("check", job(memplan), *EIGHT_A100, "--accelerate", file)
    assert (run.returncode, "Axolotl stops at ZeRO-3" in run.stderr) == (2, True)


def test_a_plan_is_written_in_axolotls_keys_and_reads_back(memplan):
    config = job(memplan, sequence_len=8192, micro_batch_size=4, **LORA)
    card = [*A100, "--device-memory", 16]
    assert memplan.json("check", config, *card)["verdict"] == "oom"
    plan = memplan.json("plan", config, *card, "--out", "planned")["plans"][0]
    folder = memplan.folder / "planned"
    written = yaml.safe_load((folder / "train.yaml").read_text())
    assert written["micro_batch_size"] * written["gradient_accumulation_steps"] == 4
    assert command_of(folder / "launch.sh")[-3:] == ["-m", "axolotl.cli.train", str(folder / "train.yaml")]
    assert "axolotl==0.21.0" in (folder / "requirements.txt").read_text()
    assert memplan.json("check", folder / "launch.sh", *card)["peak"] == plan["report"]["peak"]
    assert plan["report"]["peak"]["allocated_bytes"] < 16 * GIB


def test_explore_starts_from_a_config_for_each_method(memplan):
    methods = memplan.json("explore", "Llama-3.2-1B", "--trainer", "axolotl", "--device", "rtx-4090")["methods"]
    assert [method["tuning"] for method in methods if method["plan"]] == ["full", "lora", "qlora"]
    assert "axolotl" in json.dumps(methods[0]["plan"]["report"]["stack"])


def test_the_lora_kernels_stop_at_olmos_attention(memplan):
    assert "lora_kernels_unsupported" in warning_ids(check(memplan, model="Olmo-3-7B", **LORA))
    assert check(memplan, model="Olmo-3-7B", lora_mlp_kernel=True, **LORA)["verdict"] == "fits"


def test_ligers_mlp_fits_gemma_4s_wider_layers_only_from_liger_0_8_1(memplan):
    config = job(memplan, "gemma-4-E2B", plugins=[LIGER], liger_glu_activation=True)
    assert "too narrow" in memplan.error("check", config, *A100, "--stack", "axolotl=0.17.0")
    assert memplan.json("check", config, *A100, "--stack", "axolotl=0.21.0")["verdict"] == "fits"


def test_all_linear_layers_are_not_advised_where_they_are_what_fails(memplan):
    message = memplan.error("check", job(memplan, "gemma-4-E2B", **LORA), *A100)
    assert "language model alone" in message
    assert "lora_target_linear: true" not in message


def test_ligers_parts_are_refused_for_a_family_whose_kernels_are_not_modelled(memplan):
    config = job(memplan, "Olmo-3-7B", plugins=[LIGER], liger_rms_norm=True)
    assert "liger_rms_norm" in memplan.error("check", config, *A100)


def test_sparse_attention_stops_at_a_packed_batch(memplan):
    def warnings(packs):
        return warning_ids(check(memplan, model="GLM-5", attn_implementation="sdpa", sample_packing=packs))

    assert "model_cannot_load" in set(warnings(True)) - set(warnings(False))


def test_mamba_layers_are_packed_only_with_their_kernels(memplan):
    def warnings(*stack):
        return warning_ids(check(memplan, *stack, model="Nemotron-3-Nano-30B-A3B", sample_packing=True))

    assert "model_cannot_load" in set(warnings()) - set(warnings("--stack", "mamba-ssm=2.2.5"))


def test_a_reward_model_needs_a_classifier_in_transformers(memplan):
    assert "no classifier" in memplan.error("check", job(memplan, "granite-3.1-8b", reward_model=True), *A100)
    assert "no classifier" in memplan.error("check", *A100, "--", "trl reward --model_name_or_path granite-3.1-8b")
