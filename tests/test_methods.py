"""What the recorded traces cannot show of the methods: tasks that are read from source, refusals, and crashes."""

import pytest

from tests.jobs import A100, GIB, LLAMA_PARAMETERS, LORA, QWEN_PARAMETERS, warning_ids, write_job, write_model

FULL = {"finetuning_type": "full", "pure_bf16": True, "optim": "adamw_torch"}
QWEN_EMBEDDING = 151_936 * 4096


def peak_of(report):
    return max(report["tensors"]["phase_peak_bytes"].values())


def write_task(memplan, **keys):
    return memplan.write("task.json", {"model_name_or_path": "Qwen3-8B", "template": "qwen3"} | keys)


def test_an_export_on_the_host_needs_ram_and_no_card(memplan):
    job = ["check", write_task(memplan, export_dir="merged"), "--device", "rtx-4060"]
    report = memplan.json(*job)
    assert (report["job"]["objective"], report["verdict"]) == ("export", "fits")
    assert report["peak"]["allocated_bytes"] == 0
    assert memplan.json(*job, "--host-memory", 2 * QWEN_PARAMETERS // GIB)["verdict"] == "host_oom"
    assert memplan.run(*job).stdout.startswith("Job: LLaMA-Factory export of Qwen3-8B")
    assert memplan.run(*job, "--html", "a.html", "--dot", "a.dot", "--snapshot", "a.pickle").returncode == 0


def test_an_export_on_the_card_holds_the_weights(memplan):
    job = write_task(memplan, export_dir="merged", export_device="auto")
    assert memplan.json("check", job, "--device", "rtx-4060")["verdict"] == "oom"
    assert memplan.json("check", job, *A100)["peak"]["role_bytes"]["weights"] >= 2 * QWEN_PARAMETERS


def test_a_chat_is_spread_over_the_cards(memplan):
    job = ["check", write_task(memplan, infer_backend="huggingface"), "--device", "rtx-3060"]
    assert memplan.json(*job)["verdict"] == "oom"
    report = memplan.json(*job, "--devices", 4)
    assert (report["verdict"], report["parameters"]["total"]) == ("fits", QWEN_PARAMETERS)
    assert 2 * QWEN_PARAMETERS / 4 < report["peak"]["role_bytes"]["weights"] < 2 * QWEN_PARAMETERS / 2


def test_a_prediction_caches_each_sample_of_its_batch(memplan):
    def peak(batch):
        keys = {"do_predict": True, "predict_with_generate": True, "per_device_eval_batch_size": batch}
        return peak_of(memplan.json("check", write_task(memplan, cutoff_len=1024, **keys), *A100))

    cache_of_a_sample = 2 * 36 * 8 * 128 * 2 * (1024 + 1024)
    assert peak(9) - peak(1) > 8 * cache_of_a_sample


def test_generation_may_go_on_past_max_new_tokens(memplan):
    def peak(**keys):
        job = write_job(memplan, eval_strategy="steps", predict_with_generate=True, cutoff_len=1024, **keys)
        return memplan.json("check", job, *A100)["tensors"]["phase_peak_bytes"]["eval"]

    assert peak(max_new_tokens=8, generation_max_length=4096) == peak(max_new_tokens=3072) > peak(max_new_tokens=8)


def test_added_tokens_train_both_embeddings(memplan):
    plain = memplan.json("check", write_job(memplan), *A100)["parameters"]["trainable"]
    added = memplan.json("check", write_job(memplan, add_special_tokens="<a>,<b>"), *A100)["parameters"]["trainable"]
    assert added - plain == 2 * (QWEN_EMBEDDING + 64 * 4096)


def test_unsloth_makes_no_logits(memplan):
    job = ["check", LORA, *A100, "--tokens", 8192, "cutoff_len=8192"]
    saved = peak_of(memplan.json(*job)) - peak_of(memplan.json(*job, "use_unsloth=true"))
    assert saved > 8192 * 128_256 * 4


def test_unsloth_may_swap_a_hub_name_for_a_larger_copy(memplan):
    job = ["check", LORA, *A100, "use_unsloth=true", "quantization_bit=4"]
    swapped = memplan.json(*job, "model_name_or_path=meta-llama/Llama-3.1-8B")
    named = memplan.json(*job, "model_name_or_path=unsloth/Llama-3.1-8B-bnb-4bit")
    assert "unsloth_swaps_checkpoint" in set(warning_ids(swapped)) - set(warning_ids(named))
    in_layers = LLAMA_PARAMETERS - 2 * 128_256 * 4096
    assert swapped["margin_bytes"] - named["margin_bytes"] == pytest.approx(in_layers * (2 - 0.5), rel=0.001)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"use_unsloth": True, "model": "gemma-3-4b"}, "torch.compile"),
        ({"use_unsloth": True, "finetuning_type": "full"}, "plain LoRA"),
        ({"use_galore": True}, "refuses it with LoRA"),
        (FULL | {"use_galore": True, "use_muon": True}, "keep one"),
        (FULL | {"use_muon": True, "deepspeed": "ds_z2_config.json"}, "whole matrices"),
        (FULL | {"use_apollo": True, "apollo_layerwise": True, "gradient_accumulation_steps": 2}, "one device"),
        ({"pissa_init": True, "quantization_bit": 4}, "without quantization"),
        ({"add_tokens": "<a>", "quantization_bit": 4}, "quantized model's vocabulary"),
        ({"fp8": True, "fp8_backend": "te"}, "FP8 training"),
        ({"use_badam": True}, "not modelled"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(memplan, keys, words):
    assert words in memplan.error("check", write_job(memplan, **keys), *A100)


def test_galore_stops_at_the_default_optimizer_and_the_plan_mends_that(memplan):
    job = write_job(memplan, write_model(memplan), finetuning_type="full", use_galore=True)
    report = memplan.json("check", job, *A100)
    assert (report["verdict"], "optimizer_not_offered" in warning_ids(report)) == ("crash", True)
    assert memplan.run("plan", job, *A100, "--out", "planned").returncode == 0
    assert memplan.json("check", "planned/train.yaml", *A100)["verdict"] == "fits"
    assert "use_galore: true" in (memplan.folder / "planned/train.yaml").read_text()


@pytest.mark.parametrize(
    ("model", "keys"), [("GLM-5", {}), ("GLM-4.1V-9B", {"stage": "pt", "finetuning_type": "full"})], ids=str
)
def test_ddp_waits_for_weights_that_get_no_gradient(memplan, model, keys):
    job = ["check", write_job(memplan, model, cutoff_len=64, **keys), *A100, "--device-memory", 4000]
    assert "ddp_unused_parameters" in warning_ids(memplan.json(*job, "--devices", 2))
    assert "ddp_unused_parameters" not in warning_ids(memplan.json(*job))


def test_sound_is_refused_where_it_is_not_modelled(memplan):
    job = write_job(memplan, "gemma-4-E2B", template="gemma4n")
    assert "sound is not modelled" in memplan.error("check", job, *A100, "--audio-seconds", 10)
    assert "takes only text" in memplan.error("check", LORA, *A100, "--audio-seconds", 10)


@pytest.mark.parametrize(
    ("typed", "name"), [("NVIDIA GeForce RTX 3060", "rtx-3060"), ("2080ti", "rtx-2080-ti"), ("RTX 4060", "rtx-4060")]
)
def test_a_small_card_is_known_by_the_name_that_its_owner_types(memplan, typed, name):
    assert (
        f"on {name}"
        in memplan.run("check", write_job(memplan, write_model(memplan), bf16=False), "--device", typed).stdout
    )


def test_the_list_of_models_has_their_sizes(memplan):
    assert ["Qwen3-8B", "qwen3", "8.19B"] in [line.split()[:3] for line in memplan.run("models").stdout.splitlines()]


@pytest.mark.parametrize(
    ("model", "key"),
    [
        ("OLMo-2-1124-7B", "enable_liger_kernel"),
        ("OLMo-2-1124-7B", "use_liger_kernel"),
        ("gemma-4-E2B", "use_liger_kernel"),
    ],
)
def test_liger_is_refused_where_it_applies_and_is_not_modelled(memplan, model, key):
    error = memplan.error("check", write_job(memplan, model, **{key: True}), *A100)
    assert key in error and "not modelled" in error


def test_liger_is_left_out_where_the_trainer_leaves_it_out(memplan):
    job = ["check", write_job(memplan, "gemma-4-E2B", cutoff_len=64), *A100]
    report = memplan.json(*job, "enable_liger_kernel=true")
    assert "liger_inactive" in warning_ids(report)
    assert report["tensors"] == memplan.json(*job)["tensors"]


@pytest.mark.parametrize(
    ("job", "with_sound"),
    [
        (["model_name_or_path=Qwen2.5-Omni-7B", "do_train=true", "video_fps=0.5"], ["use_audio_in_video=true"]),
        (["model=Qwen2.5-Omni-7B", "--trainer", "swift", "--env", "FPS=0.5"], ["--env", "USE_AUDIO_IN_VIDEO=true"]),
    ],
)
def test_the_sound_of_a_video_lasts_as_long_as_its_frames(memplan, job, with_sound):
    def tensors(*more):
        return memplan.json("check", *job, *more, *A100, "--tokens", 2048, "--video-frames", 8)["tensors"]

    assert tensors(*with_sound) == tensors("--audio-seconds", 16) != tensors()


def test_internvl_cuts_a_picture_into_tiles_as_the_trainer_says(memplan):
    def tensors(*job):
        return memplan.json("check", *job, *A100, "--tokens", 2048)["tensors"]

    factory = [write_job(memplan, "InternVL3-2B-hf", template="intern_vl"), "image_max_pixels=1000000"]
    swift = ["model=InternVL3-2B-hf", "--trainer", "swift"]
    one, five = ["--image-size", 448], ["--image-size", 448, "--images", 5]  # Four tiles come with a thumbnail.
    large = ["--image-size", 896]
    assert tensors(*factory, *large) == tensors(*factory, *one)
    assert tensors(*factory, "crop_to_patches=true", *large) == tensors(*factory, *five) != tensors(*factory, *one)
    assert tensors(*swift, *large) == tensors(*swift, *five)
    assert tensors(*swift, "--env", "MAX_NUM=1", *large) == tensors(*swift, *one)
    assert "INPUT_SIZE" in memplan.error("check", *swift, "--env", "INPUT_SIZE=896", *A100)


def test_the_original_internvl_runs_under_ms_swift_alone(memplan):
    report = memplan.json("check", write_job(memplan, "InternVL2-2B"), *A100)
    assert (report["verdict"], "model_cannot_load" in warning_ids(report)) == ("crash", True)
    report = memplan.json("check", "model=InternVL2-2B", "max_length=2048", "--trainer", "swift", *A100)
    rotary_tables = 24 * 2 * 32_768 * 128 * 2
    assert report["verdict"] == "fits"
    assert report["peak"]["role_bytes"]["weights"] >= 2 * report["parameters"]["total"] + rotary_tables


def test_peft_refuses_an_adapter_on_mambas_output(memplan):
    model = "Nemotron-3-Nano-30B-A3B"
    job = ["check", write_job(memplan, model, cutoff_len=64), *A100, "--stack"]
    assert "mamba_cannot_be_adapted" not in warning_ids(memplan.json(*job, "peft=0.18.1"))
    assert "mamba_cannot_be_adapted" in warning_ids(memplan.json(*job, "peft=0.20.0"))
    assert "mamba_cannot_be_adapted" not in warning_ids(memplan.json(*job, "peft=0.20.0", "lora_target=in_proj"))


@pytest.mark.parametrize(
    ("model", "keys", "crashes"),
    [  # Each was run under the tracer.
        ("Nemotron-3-Nano-30B-A3B", {}, True),
        ("Llama-4-Maverick-17B-128E", {}, True),
        ("gemma-3-4b", {}, True),
        ("gemma-3-4b", {"enable_liger_kernel": True}, False),
        ("gemma-3-4b", {"use_dft_loss": True}, False),
        ("gemma-4-26B-A4B", {}, False),
        ("Nemotron-3-Nano-30B-A3B", {"neat_packing": False}, False),
    ],
)
def test_some_models_cannot_take_the_mask_of_neat_packing(memplan, model, keys, crashes):
    job = write_job(memplan, model, **{"cutoff_len": 1024, "packing": True, "neat_packing": True} | keys)
    assert ("packed_mask_misread" in warning_ids(memplan.json("check", job, *A100))) == crashes


@pytest.mark.parametrize("model", ["gemma-4-E2B", "Llama-4-Maverick-17B-128E", "GLM-5"])
def test_flash_attention_is_refused_for_a_model_that_cannot_run_it(memplan, model):
    assert "flash_attn" in memplan.error("check", write_job(memplan, model, flash_attn="fa2"), *A100)


@pytest.mark.parametrize(("model", "first"), [("Llama-4-Maverick-17B-128E", "4.54"), ("Mistral-Small-3.1-24B", "4.52")])
def test_a_familys_early_code_is_refused(memplan, model, first):
    job = ["check", write_job(memplan, model, cutoff_len=64), *A100, "--stack"]
    assert f"use {first}" in memplan.error(*job, "transformers=4.51.3")
    assert memplan.json(*job, f"transformers={first}.1")["stack"]["transformers"] == f"{first}.1"


def test_omnis_speech_decoder_stops_zero3_unless_it_is_left_out(memplan):
    job = ["check", "model=Qwen2.5-Omni-7B", "max_length=64", "--trainer", "swift", *A100, "--devices", 2]
    assert memplan.json(*job, "deepspeed=zero2")["verdict"] == "fits"
    assert memplan.json(*job, "deepspeed=zero3")["verdict"] == "crash"
    assert memplan.json(*job, "deepspeed=zero3", "--env", "ENABLE_AUDIO_OUTPUT=0")["verdict"] == "fits"


def test_offloaded_checkpoints_stop_at_per_layer_embeddings_and_are_not_planned(memplan):
    job = write_job(memplan, "gemma-4-E2B", cutoff_len=256, use_unsloth_gc=True)
    report = memplan.json("check", job, *A100)
    assert (report["verdict"], "offloaded_layer_inputs" in warning_ids(report)) == ("crash", True)
    assert memplan.run("plan", job, *A100, "--out", "planned").returncode == 0
    assert memplan.json("check", "planned/train.yaml", *A100)["verdict"] == "fits"
    assert "checkpointing offloaded" not in memplan.run("explore", "gemma-4-E2B", "--device", "rtx-4090").stdout


@pytest.mark.parametrize(
    ("model", "keys", "leaks"),
    [
        ("gemma-4-31B", {"finetuning_type": "freeze", "freeze_trainable_layers": -2}, True),
        ("gemma-4-31B", {"finetuning_type": "freeze", "freeze_trainable_layers": -2, "use_unsloth_gc": True}, True),
        ("gemma-4-31B", {"finetuning_type": "freeze", "freeze_trainable_layers": 1}, False),
        ("gemma-4-31B", {"lora_target": "v_proj"}, True),  # Its full layers have no such projection.
        ("gemma-4-31B", {"lora_target": "q_proj,v_proj"}, False),
        ("gemma-4-E2B", {"finetuning_type": "freeze", "freeze_trainable_layers": -14}, True),
        ("gemma-4-E2B", {"finetuning_type": "freeze", "freeze_trainable_layers": -15}, False),  # 20 only borrow.
        ("gemma-4-E2B", {"lora_target": "k_proj"}, False),
    ],
)
def test_frozen_layers_that_share_keys_leak_after_a_reentrant_checkpoint(memplan, model, keys, leaks):
    job = [write_job(memplan, model, cutoff_len=256, **keys), "--device", "h200"]
    report = memplan.json("check", *job)
    assert (report["verdict"], "shared_keys_leak" in warning_ids(report)) == ("crash" if leaks else "fits", leaks)
    if leaks:
        assert memplan.run("plan", *job, "--out", "planned").returncode == 0
        assert memplan.json("check", "planned/train.yaml", "--device", "h200")["verdict"] == "fits"


def test_omni_cannot_be_a_reward_model(memplan):
    report = memplan.json("check", write_job(memplan, "Qwen2.5-Omni-7B", stage="rm", cutoff_len=64), *A100)
    assert (report["verdict"], "model_cannot_load" in warning_ids(report)) == ("crash", True)
