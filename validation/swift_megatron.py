"""Holds `megatron sft` to the memory that ms-swift's examples state, and writes that table of docs/accuracy.md.

Run as a module, it checks the key table and written plans against ms-swift's own parser.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from validation import stack
from validation.cases import ROOT, Case, model_config, read_cases, read_table
from validation.compare import MEMPLAN
from validation.launch_script import command_of

CASES = read_cases(ROOT / "validation" / "published-swift-megatron.jsonl")
MEASURED = [case for case in CASES if "used_gib" in case]
GIB = 2**30
# For the plans: a model, which is cut to four layers, its number of cards of 24 GiB, and its flags.
PLANNED = [
    ("Qwen2.5-7B", 4, "--max_length 8192 --packing true"),
    ("Qwen2.5-0.5B", 4, "--max_length 32768 --global_batch_size 4 --packing true"),
    ("Qwen3-32B", 4, "--max_length 2048 --global_batch_size 8"),
    ("Llama-3.1-70B", 2, "--max_length 16384 --tuner_type lora --target_modules linear_qkv linear_proj"),
    ("Qwen3-30B-A3B", 2, "--max_length 4096 --tuner_type lora --micro_batch_size 8"),
    ("Qwen1.5-MoE-A2.7B", 4, "--max_length 2048 --micro_batch_size 2 --padding_free false"),
    ("Qwen2.5-VL-3B", 2, "--max_length 2048 --freeze_vit false --max_pixels 1003520 --global_batch_size 2"),
    ("Qwen3-14B", 4, "--max_length 2048 --use_precision_aware_optimizer true --exp_avg_dtype bf16"),
    ("Qwen2.5-7B", 1, "--max_length 2048"),
    ("Qwen2.5-7B", 1, "--max_length 32768 --tuner_type lora"),
]
# ms-swift tells a model's type and template from its folder's name.
HUB_NAMES = {"Llama-3.1-70B": "Meta-Llama-3.1-70B", "Qwen2.5-VL-3B": "Qwen2.5-VL-3B-Instruct"}


def run_memplan(*arguments: Any) -> dict[str, Any]:
    run = subprocess.run([MEMPLAN, *map(str, arguments)], capture_output=True, text=True, check=False)
    if run.returncode not in (0, 1):
        raise RuntimeError(run.stderr.strip())
    return dict(json.loads(run.stdout))


def check(case: Case) -> dict[str, Any]:
    """On the card of ms-swift's benchmarks, since few of the examples name theirs."""
    words = [f"{name}={value}" for name, value in case["env"].items()]
    words += ["megatron", case["command"], "--model", case["model"]]
    for key, value in case["train"].items():
        words += [f"--{key}", *(value if isinstance(value, list) else [json.dumps(value).strip('"')])]
    options = ["--device", "a100-80gb", "--devices", case["devices"], "--stack", f"ms-swift={case['release']}"]
    options += ["--host-memory", 2048]  # None says how much RAM its node had.
    return run_memplan("check", "--json", *options, "--", *words)


def used_gib(report: dict[str, Any]) -> float:
    return float(max(rank["peak"]["device_bytes"] for rank in report["ranks"]) / GIB)


def error_of(case: Case) -> float:
    return float(used_gib(check(case)) / case["used_gib"] - 1)


def make_table() -> str:
    lines = ["| `megatron sft` | ms-swift | Devices | Stated, in GiB | memplan | Error | Verdict |", "|---" * 7 + "|"]
    for case in CASES:
        report = check(case)
        used = used_gib(report)
        stated = case.get("used_gib", f"at most {case.get('card_gib')}")
        error = f"{used / stated - 1:+.0%}" if "used_gib" in case else ""
        cells = [f"`{case['id']}`", case["release"], case["devices"], stated, f"{used:.1f}", error, report["verdict"]]
        lines.append("| " + " | ".join(map(str, cells)) + " |")
    return "\n".join(lines)


def write_plan(model: str, devices: int, flags: str, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the command that its script starts, and memplan's reading of that script."""
    weights = folder / HUB_NAMES.get(model, model)
    weights.mkdir(parents=True)
    (weights / "config.json").write_text(
        json.dumps(model_config({"model": model, "dimensions": {"num_hidden_layers": 4}}))
    )
    machine = ["--json", "--device", "rtx-4090", "--devices", devices]
    job = ["megatron", "sft", "--model", weights, "--dataset", "demo", "--num_train_epochs", 1, *flags.split()]
    run_memplan("plan", *machine, "--out", folder / "plan", "--", *job)
    script = folder / "plan" / "launch.sh"
    command = {"words": command_of(script)[1:], "variables": {}, "ranks": devices}
    return command, run_memplan("check", *machine, script)


def faults_of(parsed: dict[str, Any], report: dict[str, Any]) -> list[str]:
    if "error" in parsed:
        return [parsed["error"]]
    job = report["job"]
    pairs = {
        "micro_batch_size": job["micro_batch"],
        "max_length": job["max_length"],
        "tuner_type": job["tuning"],
    }
    faults = [f"{key} is {parsed[key]}, not {value}" for key, value in pairs.items() if parsed[key] != value]
    return faults + ([] if report["verdict"] == "fits" else [f"its script reads back as {report['verdict']}"])


def main() -> int:
    table = read_table(ROOT / "trainers" / "swift" / "megatron" / "keys.tsv")
    known = {key for row in table for key in row["keys"].split()}
    with tempfile.TemporaryDirectory() as scratch:
        plans = [write_plan(*job, Path(scratch, str(number))) for number, job in enumerate(PLANNED)]
        exchange = Path(scratch, "commands.json")
        exchange.write_text(json.dumps([command for command, _ in plans]))
        case = {"trainer": "swift", "stack": stack.newest_stack("swift")}
        stack.run_module("validation.tracer.swift_megatron", [exchange], case, Path(scratch, "log.txt"))
        answer = json.loads(exchange.read_text())
    faults = [f"keys.tsv lacks {key}" for key in answer["keys"] if key not in known]
    for job, parsed, (_, report) in zip(PLANNED, answer["parsed"], plans, strict=True):
        faults += [f"{job}: {fault}" for fault in faults_of(parsed, report)]
    print(*faults, f"{len(answer['keys'])} keys, {len(plans)} plans, {len(faults)} faults", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
