import re

import pytest

from tests.jobs import A100, DATA, EIGHT_A100, GIB, LORA, TRACED, deepspeed, warning_ids
from validation.cases import catalog, read_table

LATE_OOM = [DATA / "late-oom.yaml", "--device", "l40s", "--device-memory", 47.38, "--devices", 3, *TRACED]
KERNELS = ["--stack", "flash-linear-attention=0.5.0"]
VISION = [LORA, "model_name_or_path=Qwen2.5-VL-7B", "template=qwen2_vl"]


def model(name):
    return [LORA, f"model_name_or_path={name}"]


@pytest.mark.parametrize("row", read_table(DATA / "parameters.tsv"), ids=lambda row: row["name"])
def test_parameters_are_counted_exactly(memplan, row):
    report = memplan.json("check", *model(row["name"]), "cutoff_len=64", *A100, "--device-memory", 1)
    assert report["parameters"]["total"] == int(row["parameters"])


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-32B", "Qwen2.5-32B"),
        ("google/gemma-3-4b-it", "gemma-3-4b"),
        ("Qwen/Qwen2.5-VL-7B-Instruct", "Qwen2.5-VL-7B"),
        ("THUDM/glm-4-9b-chat", "glm-4-9b"),
        ("baichuan-inc/Baichuan2-13B-Chat", "Baichuan2-13B"),
    ],
)
def test_a_model_is_known_by_its_usual_names(memplan, alias, name):
    assert memplan.json("check", *model(alias), *A100)["model"]["name"] == name


def test_an_unknown_family_can_be_taken_for_the_nearest(memplan):
    memplan.write("new/config.json", catalog()["Qwen3-8B"] | {"model_type": "qwen3x"})
    assert "--assume-family qwen3 " in memplan.error("check", *model("new"), *A100)
    report = memplan.json("check", *model("new"), *A100, "--assume-family", "qwen3")
    assert warning_ids(report) == ["family_assumed"]
    assert report["peak"] == memplan.json("check", *model("Qwen3-8B"), *A100)["peak"]


def test_the_job_that_died_at_step_128(memplan):
    report = memplan.json("check", *LATE_OOM)
    assert report["verdict"] == "oom"
    assert 0 < report["max_tokens"] < 7656
    assert "quantization_inactive" in warning_ids(report)
    forward = memplan.json("check", *LATE_OOM, "--tokens", 7650)["tensors"]["phase_peak_bytes"]["forward"]
    assert forward / GIB == pytest.approx(38.79 + 7.08, rel=0.005)


def test_the_job_that_died_in_evaluation(memplan):
    report = memplan.json("check", DATA / "eval-batch.yaml", *A100, "--devices", 16, "--stack", "transformers=4.41.0")
    assert (report["verdict"], report["peak"]["phase"]) == ("oom", "eval")
    assert report["oom"]["tried_bytes"] / GIB == pytest.approx(22.5, rel=0.005)
    assert "eval_batch_default" in warning_ids(report)


def test_a_chat_ends_at_the_context_or_where_the_cache_fills_the_card(memplan):
    job = ["check", DATA / "chat.yaml", "--device", "a40"]
    report = memplan.json(*job)
    assert report["verdict"] == "fits"
    assert memplan.json(*job, "--device-memory", 80)["max_tokens"] == 8192
    assert report["peak"]["role_bytes"]["weights"] / GIB == pytest.approx(26.4, abs=0.05)
    small = memplan.json(*job, "--device-memory", 32)
    cache_of_a_token = 2 * 40 * 5120 * 2
    assert 0 < small["max_tokens"] < (small["capacity_bytes"] - 26.4 * GIB) / cache_of_a_token
    assert "Conversations of up to 8,192 tokens" in memplan.run(*job, "--device-memory", 80).stdout
    assert "nothing to plan" in memplan.error("plan", *job[1:])


def test_the_fallback_of_linear_attention_says_what_the_kernels_save(memplan):
    job = ["check", *model("Qwen3.5-4B"), "disable_gradient_checkpointing=true", *A100]
    plain, fused = memplan.json(*job), memplan.json(*job, *KERNELS)
    (message,) = [warning["message"] for warning in plain["warnings"] if warning["id"] == "linear_attention_fallback"]
    saved = (plain["peak"]["allocated_bytes"] - fused["peak"]["allocated_bytes"]) / GIB
    assert saved > 1
    assert float(re.search(r"save (\S+) GiB", message)[1]) == pytest.approx(saved, abs=0.051)
    assert "linear_attention_fallback" not in warning_ids(fused)


def test_pictures_cost_memory_up_to_their_limit(memplan):
    def forward(*options):
        job = [*VISION, "freeze_vision_tower=false", "disable_gradient_checkpointing=true", *options, *A100]
        return memplan.json("check", *job, "--tokens", 4096)["tensors"]["phase_peak_bytes"]["forward"]

    assert forward("--image-size", 448) < forward("--image-size", 768) == forward("--image-size", 4000)
    assert forward("--image-size", 448) < forward("--image-size", 448, "--images", 3)
    assert forward("--video-frames", 8) < forward("--video-frames", 32)


@pytest.mark.parametrize(("name", "bits"), [("Qwen2.5-Coder-1.5B-GPTQ-Int4", 4 + 20 / 128), ("Qwen3-8B-FP8", 16)])
def test_a_quantized_checkpoint_holds_its_layers_in_so_many_bits(memplan, name, bits):
    """A group of 128 has a 16-bit scale and a 4-bit zero. LLaMA-Factory widens FP8 as it loads."""
    config = catalog()[name]
    report = memplan.json("check", *model(name), *A100)
    embeddings = config["vocab_size"] * config["hidden_size"] * (1 if config["tie_word_embeddings"] else 2)
    expected = 2 * embeddings + (report["parameters"]["total"] - embeddings) * bits / 8
    trained = 12 * report["parameters"]["trainable"]
    assert report["tensors"]["resident_bytes"] - trained == pytest.approx(expected, rel=0.01)


def test_paged_optimizer_state_is_outside_the_allocator(memplan):
    def tensors(optimizer):
        return memplan.json("check", LORA, "finetuning_type=freeze", f"optim={optimizer}", *A100)["tensors"]

    plain, paged = tensors("adamw_torch"), tensors("paged_adamw_32bit")
    moments = 8 * 2 * 218_112_000  # of the last two layers
    assert plain["resident_bytes"] - paged["resident_bytes"] == pytest.approx(moments, rel=0.001)


def test_heads_of_256_get_the_flash_kernel_on_ada_cards_too(memplan):
    # PyTorch's sdp_utils.cpp rules it out there only from 193 to 224, or with dropout.
    job = ["check", LORA, "model_name_or_path=gemma-2b", "disable_gradient_checkpointing=true", "--tokens", 4096]
    assert memplan.json(*job, "--device", "l40s")["tensors"] == memplan.json(*job, *A100)["tensors"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["quantization_bit=4", "finetuning_type=full"], "only through adapters"),
        (["quantization_bit=8", "deepspeed=ds_z3_config.json"], "under ZeRO-3"),
        (["model_name_or_path=Qwen2-VL-2B-AWQ", "deepspeed=ds_z3_config.json"], "under ZeRO-3"),
        (["quantization_bit=4", "use_dora=true"], "use_dora"),
        (["pure_bf16=true", "deepspeed=ds_z3_config.json"], "pure_bf16"),
        (["stage=dpo", "neat_packing=true"], "needs stage: sft"),
        (["stage=dpo", "finetuning_type=full", "deepspeed=adam.json"], "reference model"),
        (["model_name_or_path=Qwen3-VL-4B", "--stack", "torch=2.9.1,transformers=5.2.0"], "3-D convolution"),
        (["--image-size", 448], "takes only text"),
    ],
)
def test_what_the_real_stack_refuses_is_refused_with_the_reason(memplan, arguments, reason):
    memplan.write("adam.json", deepspeed(stage=2) | {"optimizer": {"type": "AdamW"}})
    assert reason in memplan.error("check", LORA, *arguments, *EIGHT_A100)
