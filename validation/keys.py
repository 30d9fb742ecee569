"""Finds the keys of a trainer's newest release that memplan's tables lack."""

from pathlib import Path

from validation import stack
from validation.cases import ROOT, read_table


def known_keys(trainer: str) -> set[str]:
    shared = [row for row in read_table(ROOT / "trainers" / "common" / "keys.tsv") if row["section"] == "train"]
    own = [row for table in (ROOT / "trainers" / trainer).rglob("keys.tsv") for row in read_table(table)]
    return {key for row in shared + own for key in row["keys"].split()}


def run(trainer: str, folder: Path) -> bool:
    case = {"trainer": trainer, "stack": stack.newest_stack(trainer), "train": {}}
    arguments = [folder / "keys.txt", *stack.trainer_options(case)]
    stack.run_module("validation.tracer.keys", arguments, case, folder / "log.txt")
    installed = set((folder / "keys.txt").read_text().split())
    missing = sorted(installed - known_keys(trainer))
    print(f"The tables have {len(installed) - len(missing)} of {len(installed)} keys.", *missing, sep="\n")
    return not missing
