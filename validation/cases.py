"""A case is one JSON line: a job, and what a trace or a real run of it showed."""

import csv
import functools
import json
from pathlib import Path
from typing import Any

from validation.trainers import trainer_of

ROOT = Path(__file__).resolve().parent.parent
RECORDED = ROOT / "validation" / "recorded"
ESTIMATES = RECORDED / "deepspeed-estimates.json"
# Real runs. Only those that say `sets_margin` take part in setting it, as those in recorded/ do.
PUBLISHED_RUNS = ROOT / "validation" / "published-runs.jsonl"
Case = dict[str, Any]

DEEPSPEED_DEFAULTS = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_allow_untested_optimizer": True,
    "fp16": {"enabled": "auto"},
    "bf16": {"enabled": "auto"},
}
LINEAR_ATTENTION_KERNELS = {"flash-linear-attention": "0.5.0"}
TRL_STACK = {
    "trl": "0.24.0",
    "transformers": "5.2.0",
    "peft": "0.18.1",
    "accelerate": "1.10",
    "deepspeed": "0.18.4",
    "torch": "2.13",
    "liger-kernel": "0.8.0",
}
PATCHED_BY_NAME = {"qwen3_5": "Qwen3_5ForConditionalGeneration", "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"}
# What transformers needs and memplan does not.
QWEN2_VL_EXTRAS = {
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_start_token_id": 151652,
    "vision_end_token_id": 151653,
    "image_token_id": 151655,
    "video_token_id": 151656,
}


def read_cases(path: Path) -> list[Case]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def recorded_cases() -> list[Case]:
    return [case for path in sorted(RECORDED.glob("*.jsonl")) for case in read_cases(path)]


def write_cases(path: Path, cases: list[Case]) -> None:
    path.write_text("".join(json.dumps(case) + "\n" for case in cases))


def publisher(run: Case) -> str:
    """The repository or site that a real run comes from."""
    return str(run["source"]).removeprefix("https://").split(":")[0].split("@")[0].split(" ")[0]


def read_table(path: Path) -> list[dict[str, str]]:
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    return list(csv.DictReader(lines, delimiter="\t"))


@functools.cache
def catalog() -> dict[str, dict[str, Any]]:
    """The config.json of each built-in model."""
    return {row["name"]: json.loads(row["config"]) for row in read_table(ROOT / "model_specs" / "data" / "models.tsv")}


def merged(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    sections = {
        key: merged(config[key], value) for key, value in changes.items() if value and isinstance(config.get(key), dict)
    }
    return config | changes | sections


def model_config(case: Case) -> dict[str, Any]:
    config = merged(case.get("config") or catalog()[case["model"]], case.get("dimensions", {}))
    if config["model_type"] in ("qwen2_vl", "qwen2_5_vl"):
        config |= QWEN2_VL_EXTRAS
    if "thinker_config" in config:
        config = merged(config, {"thinker_config": {"vision_start_token_id": 151652}})
    config.pop("auto_map", None)  # The checkpoint's own code is not here, so transformers' runs.
    return {key: value for key, value in config.items() if (key, value) != ("quantization_config", None)}


def sees_images(config: dict[str, Any]) -> bool:
    return "vision_config" in config and config["model_type"].startswith("qwen")


def asks_for_flash_attention(train: dict[str, Any]) -> bool:
    names = ("fa2", "flash_attention_2", "flash_attn")
    return bool(train.get("flash_attention")) or any(value in names for value in train.values())


def is_trl(case: Case) -> bool:
    return case.get("trainer") == "trl"


def write_weights_header(config: dict[str, Any], folder: Path) -> None:
    """The tracer takes the checkpoint to have its config's dtype. This says so to a reader of the weights' file."""
    code = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}[config.get("dtype") or config["torch_dtype"]]
    header = json.dumps({"weight": {"dtype": code, "shape": [0], "data_offsets": [0, 0]}}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)


def write_job(case: Case, folder: Path) -> Path:
    """Writes the files that a user would have, and returns the training config."""
    (folder / "model").mkdir(parents=True, exist_ok=True)
    model = model_config(case)
    architecture = PATCHED_BY_NAME.get(model["model_type"], "ForCausalLM")
    (folder / "model" / "config.json").write_text(json.dumps(model | {"architectures": [architecture]}))
    train = trainer_of(case).own_keys(case, folder) | case["train"]
    if case.get("deepspeed"):
        config = DEEPSPEED_DEFAULTS | {"zero_optimization": case["deepspeed"]} | case.get("deepspeed_sections", {})
        (folder / "ds.json").write_text(json.dumps(config))
        train["deepspeed"] = str(folder / "ds.json")
    (folder / "train.yaml").write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in train.items()))
    return folder / "train.yaml"


def job_arguments(case: Case, config: Path) -> list[str]:
    """Names the job to memplan. These come last, since all that follows `--` is the trainer's own command."""
    return trainer_of(case).job_arguments(case, config)


def accelerate_options(case: Case, folder: Path) -> list[str]:
    """Writes the launcher's config, if the case has one, and returns the option that names it."""
    if not case.get("accelerate"):
        return []
    config = {"compute_environment": "LOCAL_MACHINE", "num_processes": case["devices"]} | case["accelerate"]
    (folder / "accelerate.json").write_text(json.dumps(config))
    return [f"--accelerate={folder}/accelerate.json"]
