"""TRL's trainers tokenize as they are built, so its script runs until then."""

from __future__ import annotations

import importlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memplan._preprocessing import Job, Row, datasets_given_to_trainer, dropped_above, lines_of_splits, with_cut

FOR_DATA = (
    "model_name_or_path|model_revision|trust_remote_code|env|dataset.*|streaming|test_split_size|(eos|pad)_token|"
    "chat_template_path|max_.*length|truncation_mode|.*packing.*|shuffle_dataset|seed|.*_only_loss|eval_strategy|"
    "loss_type|per_device_.*"
)


def lengths_of(row: Row) -> dict[str, int]:
    """The columns are `…_ids` in TRL 1, and `…_input_ids` in 0.26."""
    ids = {key.replace("_input_ids", "_ids"): len(value) for key, value in row.items() if key.endswith("_ids")}
    prompt = ids.get("prompt_ids", 0)
    if "chosen_ids" in ids:
        return {"chosen": prompt + ids["chosen_ids"], "rejected": prompt + ids["rejected_ids"]}
    if "completion_ids" in ids:
        prompt = 0 if "completion_input_ids" in row else prompt  # That older column starts with the prompt.
        mismatched = {"kl": prompt + ids["KL_completion_ids"]} if "KL_completion_ids" in ids else {}
        return {"tokens": prompt + ids["completion_ids"], **mismatched}
    if "input_ids" not in ids:
        raise ValueError("this dataset is tokenized only as it is batched, as one with pictures is; use --tokens")
    return {"tokens": ids["input_ids"]}


def lines(job: Job, scratch: str) -> Iterator[str]:
    command = job.command.removesuffix(".py") or "sft"
    script = importlib.import_module(f"trl.scripts.{command}")
    settings = job.only(FOR_DATA) | {"output_dir": scratch, "use_cpu": True, "bf16": False, "report_to": "none"}
    settings["eval_strategy"] = settings.get("eval_strategy") or "no"  # YAML reads `no` as false.
    config = Path(scratch, "train.yaml")
    config.write_text(json.dumps(settings))
    parsed = script.make_parser().parse_args_and_config(["--config", str(config)])
    training = parsed[1]
    packs = getattr(training, "packing", False)

    def entry_of(row: Row) -> dict[str, Any]:
        is_packed = "seq_lengths" in row or (packs and training.eval_packing is not False)
        return {"tokens": training.max_length} if is_packed else with_cut(lengths_of(row), training.max_length)

    train, evaluated = datasets_given_to_trainer(lambda: script.main(*parsed))
    yield from lines_of_splits(train, evaluated, entry_of)
    # The older KTO trainer cuts a long row to less than the cutoff, so that the file cannot show which it has cut.
    if training.max_length and (command == "reward" or "completion_input_ids" in (train.column_names or ())):
        yield dropped_above(training.max_length)
