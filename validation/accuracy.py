"""Writes the tables in docs/accuracy.md from the recorded cases and today's memplan."""

import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from validation import compare, long_runs, margin, megatron, real_runs
from validation.cases import ESTIMATES, ROOT, Case, model_config, recorded_cases
from validation.cut_down import EXPERT_COUNTS
from validation.random_methods import OPTIMIZERS
from validation.stack import DEFAULT_STACK, named_stacks, stack_name
from validation.trainers import name_of

PAGE = ROOT / "docs" / "accuracy.md"
METERS = {"allocated_bytes": "Peak allocated", "reserved_bytes": "Peak reserved", "device_bytes": "`nvidia-smi`"}
UNMEASURED = (
    "Ascend's attention kernels, and most of [its workspaces](ascend.md)",
    "SDPA's choice of kernel on cards other than the A100",
    "Qwen (1), Baichuan2, ChatGLM3 and glm-4-9b, whose code is their own; Gemma 3's tower; gpt-oss's MXFP4 weights",
    "GPTQ, AWQ and FP8 checkpoints; paged optimizers; video frames; Liger before 0.6.2",
    "InternLM, and InternVL without `-hf`, whose code is their own; Mamba's fused kernels",
    "Unsloth; export; prediction without training; chat on several cards; metrics on several ranks",
    "NVMe offload",
    "Ring attention; ms-swift on Megatron; releases of a trainer that have no row above",
    "`use_v1_kernels` on Ascend; FSDP's saving and resuming",
    "Host RAM beyond the resident tensors: pinned rounding, loading, saving, resuming",
    "ZeRO-1 and 2 ranks other than rank 0",
)
OTHER_TRAINERS = {
    "trl": ("TRL", "trl"),
    "swift": ("ms-swift", "ms-swift"),
    "axolotl": ("Axolotl", "axolotl"),
    "transformers": ("A script of one's own, on transformers", "transformers"),
}
Test = Callable[[Case], bool]


class Sample(NamedTuple):
    error: float
    estimator_error: float | None


def trains(key: str, *values: object) -> Test:
    return lambda case: case["train"].get(key) in values


def zero_stage(*stages: int) -> Test:
    return lambda case: bool(case["deepspeed"]) and case["deepspeed"]["stage"] in stages


def offloads(section: str) -> Test:
    return lambda case: section in (case["deepspeed"] or {})


def has_dimension(*keys: str) -> Test:
    def test(case: Case) -> bool:
        config = model_config(case)
        return any(key in config or key in config.get("text_config", {}) for key in keys)

    return test


def fsdp_version(case: Case) -> int:
    """0 without FSDP."""
    if "fsdp" in case["train"]:
        return int(case["train"].get("fsdp_config", {}).get("version", 1))
    settings = case.get("accelerate", {}).get("fsdp_config")
    return int(settings.get("fsdp_version", 1)) if settings else 0


def on_stack(name: str) -> Test:
    return lambda case: stack_name(case) == name


def title_of_stack(name: str) -> str:
    title = "transformers {transformers}, LLaMA-Factory {llamafactory}, DeepSpeed {deepspeed}, PEFT {peft}"
    return title.format_map(named_stacks()[name]) + (" (the default)" if name == DEFAULT_STACK else "")


def other_trainers() -> dict[str, Test]:
    """A row for each traced release of each."""

    def runs_on(trainer: str, library: str, version: str) -> Test:
        return lambda case: name_of(case) == trainer and case["stack"][library] == version

    rows = {}
    for trainer, (title, library) in OTHER_TRAINERS.items():
        for versions in named_stacks(trainer).values():
            rows[f"{title} {versions[library]}"] = runs_on(trainer, library, versions[library])
    return rows


def traced_features() -> dict[str, Test]:
    has_delta_rule = has_dimension("linear_key_head_dim")
    features: dict[str, Test] = {
        "**All LLaMA-Factory jobs**": lambda case: True,
        "Full-size models": lambda case: "dimensions" not in case,
        "Full tuning": trains("finetuning_type", "full"),
        "Freeze tuning": trains("finetuning_type", "freeze"),
        "LoRA": trains("finetuning_type", "lora"),
        "SDPA": trains("flash_attn", "sdpa", "auto", None),
        "FlashAttention-2": trains("flash_attn", "fa2"),
        "Eager attention": trains("flash_attn", "disabled"),
        "No checkpointing": trains("disable_gradient_checkpointing", True),
        "Evaluation": trains("eval_strategy", "steps"),
        "Mixtures of experts": has_dimension(*EXPERT_COUNTS),
        "Gated delta rule, in PyTorch": lambda case: has_delta_rule(case) and "kernels" not in case,
        "Gated delta rule, flash-linear-attention": lambda case: "kernels" in case,
        "Vision-language models": has_dimension("vision_config"),
        "QLoRA": trains("quantization_bit", 4, 8),
        "DoRA": trains("use_dora", True),
        "`dpo`, `kto`, `rm`": trains("stage", "dpo", "kto", "rm"),
        "Liger": trains("enable_liger_kernel", True),
        "Offloaded checkpoints": trains("use_unsloth_gc", True),
        "Non-reentrant checkpoints": trains("use_reentrant_gc", False),
        "Packing": trains("packing", True),
        "8-bit AdamW, Adafactor, SGD": trains("optim", *OPTIMIZERS),
        "Chat": trains("infer_backend", "huggingface"),
        "One device": lambda case: not case["deepspeed"] and case["devices"] == 1,
        "DDP": lambda case: (
            not case["deepspeed"] and case["devices"] > 1 and "accelerate" not in case and not fsdp_version(case)
        ),
        "FSDP 1": lambda case: fsdp_version(case) == 1,
        "FSDP 2": lambda case: fsdp_version(case) == 2,
        "AutoTP": lambda case: "tensor_parallel" in case.get("deepspeed_sections", {}),
        "ZeRO-0": zero_stage(0),
        "ZeRO-1 and 2": zero_stage(1, 2),
        "ZeRO-3": zero_stage(3),
        "Optimizer offload": offloads("offload_optimizer"),
        "Parameter offload": offloads("offload_param"),
    }

    def of_llamafactory(test: Test) -> Test:
        return lambda case: name_of(case) == "llamafactory" and test(case)

    stacks = {title_of_stack(name): on_stack(name) for name in named_stacks()}
    return {name: of_llamafactory(test) for name, test in features.items()} | stacks | other_trainers()


def row(feature: str, evidence: str, samples: list[Sample]) -> str:
    def spread(errors: list[float], digits: int) -> str:
        return f"{statistics.median(errors):.{digits}%} | {max(errors):.{digits}%}" if errors else "– | –"

    estimated = [sample.estimator_error for sample in samples if sample.estimator_error is not None]
    ours = spread([sample.error for sample in samples], 2)
    return f"| {feature} | {evidence} | {len(samples)} | {ours} | {len(estimated)} | {spread(estimated, 0)} |"


def make_table() -> str:
    estimates = json.loads(ESTIMATES.read_text())
    cases = recorded_cases()

    def sample(case: Case, error: float, peak: int) -> Sample:
        return Sample(abs(error), abs(estimates[case["id"]] / peak - 1) if case["id"] in estimates else None)

    lines = ["| Feature | Evidence | Cases | Median | Worst | Estimator: cases | Median | Worst |", "|---" * 8 + "|"]
    readings = [reading for case in cases for reading in compare.real_readings(case)]
    for meter, name in METERS.items():
        if chosen := [sample(r.case, r.simulated / r.real - 1, r.real) for r in readings if r.meter == meter]:
            lines.append(row(name, "real hardware, published", chosen))

    traced = [
        (case, sample(case, compare.worst_error(case)[1], max(case["traced"]["phase_peak_bytes"].values())))
        for case in cases
        if "traced" in case
    ]
    for feature, applies in traced_features().items():
        lines.append(row(feature, "traced", [found for case, found in traced if applies(case)]))
    lines += [row(feature, "read from source", []) for feature in UNMEASURED]
    return "\n".join([*lines, "", "## Megatron", "", megatron.make_tables()])


def make_tables() -> list[str]:
    """In the order of the page."""
    return [
        make_table(),
        long_runs.make_table(),
        real_runs.lengths_table(),
        real_runs.error_table(),
        margin.make_table(),
        real_runs.verdict_table(),
    ]


def replace_tables(page: Path, *tables: str) -> None:
    """Fills the page's marked places in order."""
    start, end = "<!-- table: make accuracy -->", "<!-- end of table -->"
    marked = (f"{start}\n{table}\n{end}" for table in tables)
    page.write_text(re.sub(f"{start}.*?{end}", lambda _: next(marked), page.read_text(), flags=re.DOTALL))
    print(*tables, sep="\n\n")
