"""Gives the same configs and commands to memplan and to the real launchers and parsers, and compares their readings."""

import collections
import json
import subprocess
from pathlib import Path
from typing import Any

from validation import stack
from validation.cases import Case, write_cases
from validation.compare import MEMPLAN
from validation.mutations import MODEL, draw_input

CARDS = 8
STACK = "llamafactory=0.9.5,trl=0.24,transformers=5.6.0,accelerate=1.11.0,deepspeed=0.20.4,peft=0.18.1,torch=2.13"
SHARED_KEYS = "per_device_train_batch_size gradient_accumulation_steps bf16 optim save_strategy deepspeed"
KEYS = {
    "llamafactory": SHARED_KEYS + " stage finetuning_type lora_rank lora_target cutoff_len flash_attn use_reentrant_gc"
    " disable_gradient_checkpointing upcast_lmhead_output gradient_checkpointing_kwargs do_train",
    "trl": SHARED_KEYS + " use_peft lora_r lora_target_modules max_length dtype gradient_checkpointing"
    " attn_implementation",
}
SWITCHES = {"bf16", "do_train", "use_reentrant_gc", "disable_gradient_checkpointing", "upcast_lmhead_output"}
SWITCHES |= {"use_peft", "gradient_checkpointing"}
COMPARED = ("verdict", "devices", "parameters", "tensors", "peak", "host")
GOOD = ("alike", "refused by both", "refused by memplan")


def write_files(case: Case, folder: Path) -> None:
    for name, text in (case["files"] | {"model/config.json": json.dumps(MODEL)}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def as_used(case: Case, reading: dict[str, Any]) -> dict[str, Any]:
    """Keeps what memory depends on. The trainers test a switch for truth, whatever its type."""
    if "error" in reading:
        return reading
    given = reading["settings"]
    settings = {key: bool(given[key]) if key in SWITCHES else given[key] for key in KEYS[case["trainer"]].split()}
    return {name: reading[name] for name in ("ranks", "nodes", "allocator")} | {"settings": settings}


def check(folder: Path, *arguments: str) -> dict[str, Any] | None:
    """None if memplan refuses the input."""
    command = [str(MEMPLAN), "check", "--json", "--device", "a100-80gb", "--stack", STACK, *arguments]
    run = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=folder)
    if run.returncode not in (0, 1, 2):
        raise RuntimeError(f"memplan ended with status {run.returncode} in {folder}")
    return dict(json.loads(run.stdout)) if run.returncode < 2 else None


def runs(report: dict[str, Any] | None) -> bool:
    return report is not None and report["verdict"] != "crash"


def check_plainly(case: Case, folder: Path) -> dict[str, Any] | None:
    """The job as the real stack read it, in JSON and with every choice spelled out."""
    real = case["real"]
    settings = {key: value for key, value in real["settings"].items() if value is not None}
    (folder / "plain.json").write_text(json.dumps(settings | {"model_name_or_path": "model"}))
    arguments = ["plain.json", "--devices", str(real["ranks"]), "--nodes", str(real["nodes"]), "--env", "OPTIM_TORCH=0"]
    arguments += ["--env", "PYTORCH_CUDA_ALLOC_CONF=" + real["allocator"]]
    return check(folder, *arguments, *(["--", "trl", "sft"] if case["trainer"] == "trl" else []))


def judge(case: Case, folder: Path) -> str:
    """One of GOOD, or else how the readings differ."""
    write_files(case, folder)
    own = check(folder, "--", case["line"] + " ")
    if "error" in case["real"]:
        return f"accepted, where the real stack says {case['real']['error']}" if runs(own) else "refused by both"
    if not own:
        return "refused by memplan"
    if any(warning["id"] == "training_assumed" for warning in own["warnings"]):
        case = case | {"real": case["real"] | {"settings": case["real"]["settings"] | {"do_train": True}}}
    plain = check_plainly(case, folder)
    if not runs(own) and (not plain or runs(plain)):
        return "refused by memplan"  # it is the input that memplan says would crash, and not the job
    if not plain:
        return f"accepted, where the real stack reads {case['real']}, which does not run"
    if own["devices"] != case["real"]["ranks"]:
        return f"{own['devices']} ranks, where {case['real']['ranks']} start"
    differing = [field for field in COMPARED if own[field] != plain[field]]
    return f"{', '.join(differing)} differ from those of {case['real']}" if differing else "alike"


def run(seed: int, count: int, folder: Path, record: Path | None) -> bool:
    cases = [draw_input(seed, number) for number in range(count)]
    folders = [folder / case["id"] for case in cases]
    for case, place in zip(cases, folders, strict=True):
        write_files(case, place)
        (place / "asked.json").write_text(json.dumps({"line": case["line"], "cards": CARDS}))
    readings = stack.read_lines(folders, {"stack": stack.named_stacks()[stack.DEFAULT_STACK]}, folder / "log.txt")
    outcomes: collections.Counter[str] = collections.Counter()
    for case, place, reading in zip(cases, folders, readings, strict=True):
        case["real"] = as_used(case, reading)
        outcome = judge(case, place)
        if outcome not in GOOD:
            print(f"MISS {case['id']}: {outcome}", flush=True)
        outcomes[outcome if outcome in GOOD else "read otherwise"] += 1
    if record:
        write_cases(record, cases)
    print(f"{count} inputs: " + ", ".join(f"{outcomes[name]} {name}" for name in (*GOOD, "read otherwise")))
    return outcomes["read otherwise"] == 0
