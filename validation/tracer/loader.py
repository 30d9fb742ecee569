"""Trains a tiny model on the CPU with real ranks, and logs the batches that the Trainer hands to each."""

import importlib
import json
import os
import subprocess
import sys
import types
from pathlib import Path
from typing import Any

import transformers

from validation.cases import ROOT
from validation.tracer.training import make_llamafactory_importable

TOKENIZER = "openai-community/gpt2"


def prepare(config: Path, model: Path) -> None:
    """Saves the model, and writes the lengths as `python -m memplan.lengths` does."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(model)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(model)
    make_llamafactory_importable()
    # The package's own module needs the compiled part, which preprocessing does not.
    sys.modules["memplan"] = types.ModuleType("memplan")
    sys.modules["memplan"].__path__ = [str(ROOT / "python" / "memplan")]
    job = types.SimpleNamespace(settings=json.loads(config.read_text()))
    lines = importlib.import_module("memplan._preprocessing.llamafactory").lines(job, str(config.parent))
    config.with_name("lengths.txt").write_text("".join(lines))


def train(config: Path) -> None:
    make_llamafactory_importable()
    from llamafactory.train.tuner import run_exp

    seen = []

    def note_batch(trainer: Any, model: Any, inputs: Any, *args: object, **kwargs: object) -> Any:
        lengths = inputs["attention_mask"].sum(1).tolist()
        seen.append([trainer.state.global_step + 1, trainer.args.process_index, *lengths])
        return inputs["attention_mask"].new_zeros((), dtype=float).float()

    transformers.Trainer.training_step = note_batch
    run_exp(json.loads(config.read_text()))
    config.with_name(f"rank{os.environ['RANK']}.json").write_text(json.dumps(seen))


def main() -> None:
    config, ranks = Path(sys.argv[1]), sys.argv[2]
    if "RANK" in os.environ:
        return train(config)
    if ranks == "lengths":
        return prepare(config, Path(json.loads(config.read_text())["model_name_or_path"]))
    launcher = ["torch.distributed.run", "--nproc_per_node", ranks, "--master_addr=127.0.0.1", "--master_port=29631"]
    subprocess.run([sys.executable, "-m", *launcher, "-m", "validation.tracer.loader", *sys.argv[1:]], check=True)
    return None


main()
