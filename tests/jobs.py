import json

from validation.cases import DEEPSPEED_DEFAULTS, ROOT

GIB = 2**30
LORA = ROOT / "examples" / "llama3-lora.yaml"
FULL = ROOT / "examples" / "qwen3-full.yaml"
DATA = ROOT / "tests" / "data"
A100 = ["--device", "a100-80gb"]
EIGHT_A100 = [*A100, "--devices", 8]
H200 = ["--device", "h200"]
# The stack on which most figures were traced. FlashAttention-2 runs on it, as it does not on the default one.
TRACED = ["--stack", "llamafactory=0.9.5,transformers=5.2.0,deepspeed=0.18.4,accelerate=1.10,peft=0.18.1,torch=2.13"]
ASCEND = [ROOT / "examples" / "ascend-offload.yaml", "--device", "ascend-910b1", "--devices", 8, "--host-memory", 1500]
ASCEND += TRACED
LLAMA_PARAMETERS = 8_030_261_248
QWEN_PARAMETERS = 8_190_735_360


def deepspeed(**zero):
    return DEEPSPEED_DEFAULTS | {"zero_optimization": zero}


def warning_ids(report):
    return [warning["id"] for warning in report["warnings"]]


def write_job(memplan, model="Qwen3-8B", tail="", **keys):
    """LoRA in bf16, one sample at a time, unless the keys say otherwise. `tail` is added as it stands."""
    usual = {"model_name_or_path": str(model), "stage": "sft", "do_train": True, "finetuning_type": "lora"}
    usual |= {"dataset": "my_data", "output_dir": "saves", "bf16": True, "per_device_train_batch_size": 1}
    lines = "".join(f"{key}: {json.dumps(value)}\n" for key, value in (usual | keys).items())
    return memplan.write("job.yaml", lines + tail).name


def write_model(memplan, folder="model", **keys):
    sizes = {"vocab_size": 1000, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    config = {"model_type": "llama", "dtype": "bfloat16", "num_attention_heads": 4} | sizes | keys
    memplan.write(f"{folder}/config.json", config)
    return folder


def message_of(report, warning_id):
    return next(warning["message"] for warning in report["warnings"] if warning["id"] == warning_id)
