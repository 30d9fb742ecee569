import json

import pytest

from tests.jobs import A100, LORA, warning_ids

FLAGS = "--stage sft --model_name_or_path Qwen/Qwen3-8B --do_train --bf16 True --cutoff_len=1024 --flash_attn"
FLAGS += " --per_device_train_batch_s 2 --lora-target q_proj,v_proj --report_to none wandb --no_use_reentrant_gc"
SAME = "model_name_or_path=Qwen3-8B bf16=true cutoff_len=1024 flash_attn=fa2 per_device_train_batch_size=2"
SAME += " lora_target=q_proj,v_proj use_reentrant_gc=false"


@pytest.mark.parametrize(
    ("launcher", "devices"),
    [
        ("", 1),
        ("llamafactory-cli train", 1),
        ("CUDA_VISIBLE_DEVICES=0,1,2 llamafactory-cli train", 3),
        ("torchrun --nnodes 2 --nproc_per_node=8 --standalone src/train.py", 16),
        ("deepspeed --include localhost:2,3 src/train_bash.py", 2),
        ("accelerate launch --num_processes 4 src/train.py", 4),
    ],
)
def test_a_pasted_command_means_what_its_config_does(memplan, launcher, devices):
    expands = ["--env", "OPTIM_TORCH=0"] * ("src/" in launcher)  # Only llamafactory-cli sets the allocator up.
    expected = memplan.json("check", *SAME.split(), *A100, "--devices", devices, *expands)
    del expected["job"]  # It lists what was assumed.
    command = f"{launcher} {FLAGS}"
    for words in (command.split(), [command.replace(" --", " \\\n  --")]):
        report = memplan.json("check", *A100, "--", *words)
        assert {field: report[field] for field in expected} == expected


def test_what_stands_before_the_dashes_wins(memplan):
    pasted = ["CUDA_VISIBLE_DEVICES=0,1", "llamafactory-cli", "train", LORA, "cutoff_len=512", "lora_rank=16"]
    run = memplan.run("check", "cutoff_len=256", *A100, "--devices", 4, "--json", "--", *pasted)
    assert json.loads(run.stdout) == memplan.json(
        "check", LORA, "cutoff_len=256", "lora_rank=16", *A100, "--devices", 4
    )


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{FLAGS} --cutoff_len $LENGTH", "$LENGTH"),
        (f"{FLAGS} --per_device 2", "could be"),
        (f"accelerate launch --config_file fsdp.yaml src/train.py {FLAGS}", "fsdp.yaml: cannot be read"),
        ("llamafactory-cli webui", "only `train`, `chat` and `export`"),
        (f"{FLAGS} --pipeline_model_parallel_size 4", "Megatron"),
    ],
)
def test_a_pasted_command_is_refused_with_the_cause(memplan, command, cause):
    assert cause in memplan.error("check", *A100, "--", *command.split())


def test_training_goes_on_with_a_saved_adapters_own_settings(memplan):
    job = ["check", LORA, "adapter_name_or_path=saved", *A100]
    assert warning_ids(memplan.json(*job)) == ["adapter_assumed"]
    memplan.write("saved/adapter_config.json", {"peft_type": "LORA", "r": 64, "target_modules": ["q_proj"]})
    report = memplan.json(*job)
    assert (report["parameters"]["trainable"], warning_ids(report)) == (32 * 64 * (4096 + 4096), [])
    fresh = memplan.json("check", LORA, *A100)
    assert memplan.json(*job, "create_new_adapter=true")["parameters"] == fresh["parameters"]


def test_a_chat_merges_its_adapter_as_it_loads(memplan):
    memplan.write("saved/adapter_config.json", {"r": 64, "target_modules": ["q_proj"]})
    job = ["check", "model_name_or_path=Llama-3.1-8B", "infer_backend=huggingface", *A100]
    plain, merged = (memplan.json(*job, *more)["tensors"] for more in ([], ["adapter_name_or_path=saved"]))
    assert merged["resident_bytes"] == plain["resident_bytes"]
    adapter, updates = 4 * 32 * 64 * (4096 + 4096), 2 * 4 * 4096 * 4096
    assert merged["phase_peak_bytes"]["setup"] - plain["phase_peak_bytes"]["setup"] == adapter + updates
    assert "merging an adapter into quantized" in memplan.error(
        *job, "adapter_name_or_path=saved", "quantization_bit=4"
    )
