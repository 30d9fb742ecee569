"""Traces a cut-down copy of any model, finds the known family that is nearest to it, and shows where they part."""

import json
from pathlib import Path

from validation import compare, diff, stack
from validation.cases import Case, catalog
from validation.cut_down import cut_down
from validation.events import read_events

NEWEST_STACK = "transformers-5.27"
LAYERS, EXPERTS, TOWER_BLOCKS, TOKENS = 6, 16, 2, 1024
SHOWN = 3


def case_of(model: Path) -> Case:
    """All weights train and nothing is checkpointed, so every tensor that a layer saves is there at the peak."""
    config = json.loads((model / "config.json").read_text())
    train = {"max_length": TOKENS, "dtype": "bfloat16", "bf16": True, "optim": "sgd", "per_device_train_batch_size": 2}
    case: Case = {"id": model.resolve().name, "trainer": "transformers", "config": config, "train": train}
    case |= {"dimensions": cut_down(config, LAYERS, EXPERTS, TOWER_BLOCKS), "tokens": TOKENS, "devices": 1}
    return case | {"stack": stack.named_stacks("transformers")[NEWEST_STACK]}


def distance(case: Case) -> tuple[int, float]:
    """First in parameters, and then in the worst phase's peak."""
    report = compare.check(case)
    errors = compare.errors(report, case["traced"])
    del errors["trainable"]
    missing = abs(report["parameters"]["trainable"] - case["traced"]["trainable_parameters"])
    return missing, max(map(abs, errors.values()))


def ranked_families(case: Case) -> list[tuple[int, float, str]]:
    """A family that memplan knows stands alone. Others that would leave out a whole block are passed over."""
    known = sorted({config["model_type"] for config in catalog().values()})
    own = case["config"]["model_type"]
    found, refusal = [], ""
    for family in [own] if own in known else known:
        try:
            found.append((*distance(case | {"family": family}), family))
        except RuntimeError as error:
            refusal = refusal if family != "llama" and refusal else str(error)
    if not found:
        raise stack.StackError(f"no known family can stand in for it, so it needs a new block ({refusal})")
    return sorted(found)


def run(model: Path, folder: Path) -> bool:
    """Returns whether the nearest family has the model's parameters, and its peaks to within the tolerance."""
    case = case_of(model)
    case["traced"] = stack.trace(case, folder)
    ranked = ranked_families(case)
    print(f"Cut down to {LAYERS} layers, it has {case['traced']['trainable_parameters']:,} parameters.")
    for missing, error, family in ranked[:SHOWN]:
        print(f"  as {family}: off by {missing:,} parameters, and by {error:.2%} in the worst phase")
    missing, error, family = ranked[0]
    simulated = diff.simulate(folder / "train.yaml", case | {"family": family})
    print(diff.describe(read_events((folder / "trace.tsv").read_text()), simulated, 4 * diff.MIB))
    return missing == 0 and error <= compare.TOLERANCE
