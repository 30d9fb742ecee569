"""Holds `check --lengths` to the real Trainer's data loader, and the batches that it blames to the tracer."""

import json
import random
import subprocess
from pathlib import Path
from typing import Any

from validation import stack
from validation.cases import RECORDED, Case, write_job
from validation.compare import MEMPLAN
from validation.random_methods import OLD_STACKS

RECORD = RECORDED / "batches.json"
SAMPLES = 150
TOLERANCE = 0.01
COMMON = {"cutoff_len": 4096, "num_train_epochs": 2.5, "bf16": True}
JOBS: list[Case] = [
    {
        "id": "instructions",
        "model": "Qwen2.5-1.5B",
        "devices": 3,
        "deepspeed": {"stage": 3},
        "train": COMMON
        | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "val_size": 0.1, "flash_attn": "fa2"},
    },
    {
        "id": "preferences",
        "model": "Qwen3-0.6B",
        "devices": 2,
        "train": COMMON
        | {
            "stage": "dpo",
            "per_device_train_batch_size": 1,
            "gradient_accumulation_steps": 2,
            "seed": 7,
            "data_seed": 11,
        },
    },
    {
        "id": "in-order",
        "model": "Llama-3.2-1B",
        "devices": 4,
        "deepspeed": {"stage": 2},
        "train": COMMON
        | {
            "finetuning_type": "full",
            "per_device_train_batch_size": 4,
            "disable_shuffling": True,
            "dataloader_drop_last": True,
        },
    },
    {
        "id": "one-rank",
        "model": "Qwen3-0.6B",
        "devices": 1,
        "train": COMMON
        | {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "max_steps": 30, "cutoff_len": 1024},
    },
]


def write_dataset(case: Case, folder: Path) -> None:
    generator = random.Random(case["id"])

    def text() -> str:
        return " ".join(generator.choices(["red", "green", "blue"], k=1 + int(generator.lognormvariate(4.5, 1))))

    is_paired = case["train"].get("stage") == "dpo"
    keys = ["instruction", *(["chosen", "rejected"] if is_paired else ["output"])]
    columns = {"prompt": "instruction"} | (
        {"chosen": "chosen", "rejected": "rejected"} if is_paired else {"response": "output"}
    )
    info = {"data": {"file_name": "data.json", "ranking": is_paired, "columns": columns}}
    (folder / "data.json").write_text(json.dumps([{key: text() for key in keys} for _ in range(SAMPLES)]))
    (folder / "dataset_info.json").write_text(json.dumps(info))


def run_trainer(case: Case, folder: Path) -> Case:
    """Adds the lengths file's lines, and the Trainer's batches: each is its step, its rank and its lengths."""
    folder.mkdir(parents=True)
    write_dataset(case, folder)
    settings = case["train"] | {"model_name_or_path": str(folder / "tiny"), "template": "default", "do_train": True}
    settings |= {
        "dataset": "data",
        "dataset_dir": str(folder),
        "output_dir": str(folder / "saves"),
        "report_to": "none",
    }
    settings |= {"use_cpu": True, "ddp_backend": "gloo", "bf16": False, "flash_attn": "auto", "save_strategy": "no"}
    config = folder / "tiny.json"
    config.write_text(json.dumps(settings))
    for task in ("lengths", case["devices"]):
        stack.run_module("validation.tracer.loader", [config, task], case, folder / "log.txt")
    batches = [
        batch for rank in range(case["devices"]) for batch in json.loads((folder / f"rank{rank}.json").read_text())
    ]
    return case | {"lengths": (folder / "lengths.txt").read_text().splitlines(), "batches": batches}


def arguments_for(case: Case, folder: Path) -> list[str]:
    config = write_job(case, folder)
    (folder / "lengths.txt").write_text("\n".join(case["lengths"]))
    versions = ",".join(f"{name}={version}" for name, version in case["stack"].items())
    return [
        "check",
        str(config),
        f"--lengths={folder}/lengths.txt",
        "--device=h200",
        f"--devices={case['devices']}",
        "--stack",
        versions,
    ]


def predicted_batches(case: Case, folder: Path) -> list[list[int]]:
    output = subprocess.check_output([MEMPLAN.with_name("dump_batches"), *arguments_for(case, folder)], text=True)
    entries = [json.loads(line) for line in case["lengths"] if not line.startswith("#")]
    rows = [row if isinstance(row, dict) else {"tokens": row} for row in entries]
    batches = []
    for step, rank, *samples in (map(int, line.split()) for line in output.splitlines()):
        sides = [side for side in ("tokens", "chosen", "rejected") if side in rows[0]]
        batches.append([step, rank, *(rows[sample][side] for side in sides for sample in samples)])
    return sorted(batches, key=lambda batch: batch[1])


def check(case: Case, folder: Path, *options: str) -> Any:
    command = [str(MEMPLAN), *arguments_for(case, folder), "--json", *options]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)


def blamed_batches(case: Case, folder: Path) -> list[Any]:
    """On a card that is a little too small for the run: the batch that fails, and the heaviest before it."""
    roomy = check(case, folder)
    outside = roomy["peak"]["device_bytes"] - roomy["peak"]["reserved_bytes"]
    total = outside + 0.15 * roomy["tensors"]["resident_bytes"] + 0.85 * roomy["peak"]["allocated_bytes"]
    found = check(case, folder, f"--device-memory={total / 2**30}")["dataset"]
    return [batch for batch in (found["failing_batch"], found["heaviest_batch"]) if batch]


def run(folder: Path, stack_name: str, record: bool) -> bool:
    cases, passed = [], True
    for job in JOBS:
        place = folder / job["id"]
        case = run_trainer(job | {"stack": stack.named_stacks()[stack_name]}, place)
        is_equal = predicted_batches(case, place) == case["batches"]
        print(
            f"{case['id']}: {len(case['batches'])} batches on {case['devices']} ranks",
            "are equal" if is_equal else "DIFFER",
            flush=True,
        )
        passed &= is_equal
        case["traced"] = []
        for batch in [] if stack_name in OLD_STACKS else blamed_batches(case, place):
            peaks = stack.trace(case | {"tokens": batch["tokens"]}, place)["phase_peak_bytes"]
            peak = max(peaks["forward"], peaks["backward"])
            error = batch["tensor_peak_bytes"] / peak - 1
            print(f"  step {batch['step']}, rank {batch['rank']}, {batch['tokens']} tokens: {error:+.2%}", flush=True)
            passed &= abs(error) <= TOLERANCE
            case["traced"].append({"tokens": batch["tokens"], "peak_bytes": peak})
        cases.append(case)
    if record:
        RECORD.write_text("[\n" + ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases) + "\n]\n")
    return passed
