"""Draws configs and commands as people write them, slips included."""

import json
import random
import shlex
from typing import Any

from validation.cases import DEEPSPEED_DEFAULTS, Case

MODEL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 32000,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "max_position_embeddings": 4096,
}
TRUE = ["true", "True", "TRUE", "yes", "on", "1", "y", "t", "tRue", '"true"', "'True'", "ture"]
FALSE = ["false", "False", "no", "off", "0", "n", '"false"', "'False'", "None", "null", "~", ""]


def settings_of(rng: random.Random, trainer: str) -> dict[str, Any]:
    shared = {
        "per_device_train_batch_size": rng.choice([1, 2, 10]),
        "gradient_accumulation_steps": rng.choice([1, 2]),
        "bf16": rng.random() < 0.8,
        "optim": rng.choice(["adamw_torch", "adafactor", "sgd"]),
        "save_strategy": rng.choice(["steps", "epoch", "no"]),
    }
    if trainer == "trl":
        needed: dict[str, Any] = {"dataset_name": "data", "dataset_text_field": "text"}
        own = {
            "use_peft": rng.random() < 0.5,
            "lora_r": rng.choice([8, 64]),
            "lora_target_modules": ["q_proj", "up_proj"],
            "max_length": rng.choice([512, 1000, 2048]),
            "dtype": rng.choice(["bfloat16", "float32"]),
            "gradient_checkpointing": rng.random() < 0.5,
            "attn_implementation": rng.choice(["sdpa", "eager"]),
        }
    else:
        needed = {"do_train": True, "dataset": "data", "template": "default"}
        own = {
            "stage": rng.choice(["sft", "pt", "dpo"]),
            "finetuning_type": rng.choice(["lora", "full", "freeze"]),
            "lora_rank": rng.choice([8, 64]),
            "lora_target": rng.choice(["all", "q_proj,v_proj"]),
            "cutoff_len": rng.choice([512, 1000, 2048]),
            "disable_gradient_checkpointing": rng.random() < 0.5,
            "use_reentrant_gc": rng.random() < 0.5,
            "upcast_lmhead_output": rng.random() < 0.5,
            "flash_attn": rng.choice(["sdpa", "disabled", "auto"]),
            "gradient_checkpointing_kwargs": {"use_reentrant": rng.random() < 0.5},
        }
    chosen = {key: value for key, value in (shared | own).items() if rng.random() < 0.7}
    return {"model_name_or_path": "model", "output_dir": "saves"} | needed | chosen


def spelling(rng: random.Random, value: Any, slip: float) -> str:
    """As YAML or a flag may have it. With the chance `slip`, it is one of the rarer forms."""
    is_rare = rng.random() < slip
    if isinstance(value, bool):
        return rng.choice((TRUE if value else FALSE)[: None if is_rare else 2])
    if isinstance(value, int) and is_rare:
        forms = [f"{value:_}", f"0{value}", hex(value), f"+{value}", f"{value}.0", f"{value:.0e}", f'"{value}"']
        return rng.choice([*forms, f"{value:,}", f"!!int {value}", f"!!str {value}", "", f"{value}k", f"0o{value:o}"])
    if isinstance(value, str) and is_rare:
        return rng.choice([f'"{value}"', f"'{value}'", value.upper(), f"{value} ", f'"{value}', f">-\n  {value}", "no"])
    return json.dumps(value, separators=(",", ":")) if isinstance(value, (list, dict)) or value == "no" else str(value)


def key_spelling(rng: random.Random, key: str, slip: float) -> str:
    if rng.random() >= slip:
        return key
    at = rng.randrange(len(key))
    forms = [key[:at] + key[at + 1 :], key.capitalize(), key.replace("_", "-"), key.replace("_", " "), key[:-2]]
    return rng.choice([*forms, key + "s", "my_" + key])


def as_yaml(rng: random.Random, settings: dict[str, Any]) -> str:
    slip = rng.choice([0, 0.04, 0.1])
    lines = []
    for key, value in settings.items():
        colon = rng.choice([":", "： ", ":\t", " : ", "=", ":   "]) if rng.random() < slip / 3 else ": "
        comment = rng.choice(["  # a: 'b", "#note", " #"]) if rng.random() < slip else ""
        lines.append(key_spelling(rng, key, slip / 3) + colon + spelling(rng, value, slip) + comment)
    rng.shuffle(lines)
    if rng.random() < 0.35:
        extras = ["---", "...", "# 注释", "", rng.choice(lines), "\t", "run_name: 'x", "seed: &a 7\ndata_seed: *a"]
        extras += ["<<: {per_device_train_batch_size: 3}", "group_by_length: true", "evaluation_strategy: 'no'"]
        lines.insert(rng.choice([0, len(lines), rng.randrange(len(lines))]), rng.choice(extras))
    return rng.choice(["", "", "", "\ufeff"]) + rng.choice(["\n", "\n", "\r\n"]).join([*lines, ""])


def quoted(rng: random.Random, text: str) -> str:
    if any(letter in text for letter in " \"'{\n~") or not text:
        return shlex.quote(text)
    return rng.choice([text, text, text, f'"{text}"', f"'{text}'", f"{text[0]}'{text[1:]}'"])


def as_flags(rng: random.Random, settings: dict[str, Any]) -> list[str]:
    slip = rng.choice([0, 0.03, 0.06])
    flags = []
    for key, value in settings.items():
        name = "--" + key_spelling(rng, key, slip)
        if isinstance(value, list):
            flags.append(" ".join([name, *value]))
        elif isinstance(value, bool) and rng.random() < 0.4:
            flags += [name] if value else [f"--no_{key}"] * (rng.random() < 0.3)
        else:
            text = value if value == "no" else spelling(rng, value, slip)
            flags.append(name + rng.choice([" ", " ", "="]) + quoted(rng, text))
    if rng.random() < 0.25:
        extras = ["$EXTRA", "stray", "#--per_device_train_batch_size 5", "--per_device_train_batch_size 3", "-v"]
        flags.insert(rng.randrange(len(flags) + 1), rng.choice([*extras, "--report_to none", "--run_name 'a #b'"]))
    return flags


def launcher_of(rng: random.Random, trainer: str, ranks: int) -> str:
    script = "-m trl.scripts.sft" if trainer == "trl" else rng.choice(["src/train.py", "-m llamafactory.launcher"])
    own = "trl sft" if trainer == "trl" else "llamafactory-cli train"
    listed = ",".join(map(str, range(ranks)))
    per_node = rng.choice(["--nproc_per_node "] * 5 + ["--nproc-per-node=", "--nproc_per ", "--nproc "])
    return rng.choice(
        [
            *[own] * 5,
            f"python {script}",
            f"torchrun {script}",
            f"torchrun {per_node}{ranks} {script}",
            f"torchrun --nproc_per_node gpu --master_port 29501 {script}",
            f"python -u -m torch.distributed.run --nnodes 2 {per_node}{ranks} --node_rank 0 {script}",
            f"deepspeed --num_gpus {ranks} {script.replace('-m', '--module')}",
            f"deepspeed --include localhost:{listed} --no_local_rank {script.replace('-m', '--module')}",
            f"deepspeed {script.replace('-m', '--module')}",
            f"accelerate launch {script}",
            f"accelerate launch --num_processes {ranks} {script}",
            f"accelerate launch --config_file accelerate.yaml {script}",
            f"accelerate launch --config_file accelerate.yaml --num_processes={ranks} {script}",
        ]
    )


def variables_of(rng: random.Random) -> dict[str, str]:
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(rng.choice([1, 2, 4, 4, 8]))))}
    allocator = rng.choice(["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
    others = {"FORCE_TORCHRUN": rng.choice(["1", "true", "yes", "0"]), "NPROC_PER_NODE": "2", "NNODES": "2"}
    others |= {"OPTIM_TORCH": "0", "WANDB_DISABLED": "true", "http_proxy": ""}
    others[allocator] = rng.choice(["expandable_segments:True", "max_split_size_mb:32"])
    return variables | {name: value for name, value in others.items() if rng.random() < 0.25}


def as_line(rng: random.Random, variables: dict[str, str], command: str) -> str:
    before, prefix = "", ""
    for name, value in variables.items():
        word = f"{name}={quoted(rng, value)}"
        form = rng.choice(["prefix", "prefix", "export", "export", "both", "copied", "unexported", "unset"])
        if form == "prefix" or (name == "CUDA_VISIBLE_DEVICES" and form in ("unexported", "unset")):
            prefix += word + " "
            continue
        statement = {
            "export": f"export {word}",
            "both": f"{word}; export {name}",
            "copied": f"V={quoted(rng, value)}; export {name}=${{V}}",
            "unexported": word,
            "unset": f"export {word}; unset {name}",
        }[form]
        before += statement + rng.choice(["; ", " && ", "\n", "  # a note\n"])
    wrapped = rng.choice([prefix, prefix, prefix + "nohup ", "env " + prefix, "nohup env " + prefix, prefix + "exec "])
    after = rng.choice(["", "", " > log 2>&1 &", " 2>&1 | tee log", " &>log", " >>log </dev/null", " # --bf16 false"])
    return before + wrapped + command + after


def draw_input(seed: int, number: int) -> Case:
    """A shell line, and the files that it names."""
    rng = random.Random(f"{seed}-{number}")
    trainer = "trl" if rng.random() < 0.25 else "llamafactory"
    settings = settings_of(rng, trainer)
    distributed = rng.choice(["MULTI_GPU", "MULTI_GPU", "'NO'"])
    launch = f"compute_environment: LOCAL_MACHINE\ndistributed_type: {distributed}\nnum_machines: 1\n"
    files = {"accelerate.yaml": launch + f"num_processes: {rng.choice([2, 4])}\n"}
    takes_config = rng.random() < 0.55
    zero = DEEPSPEED_DEFAULTS | {"zero_optimization": {"stage": rng.choice([2, 3])}}
    if rng.random() < 0.3:
        files["ds.json"] = json.dumps(zero)
        settings["deepspeed"] = zero if takes_config and rng.random() < 0.5 else "ds.json"
    if not takes_config:
        arguments = as_flags(rng, settings)
    else:
        files["train.yaml"] = as_yaml(rng, settings)
        later = dict(rng.sample(sorted(settings_of(rng, trainer).items()), rng.choice([0, 0, 1, 3])))
        if trainer == "trl":
            arguments = ["--config train.yaml", *as_flags(rng, later)]
        elif rng.random() < 0.1:
            arguments = ["train.yaml", *as_flags(rng, later)]
        else:
            if isinstance(settings.get("deepspeed"), dict) and rng.random() < 0.7:
                later["deepspeed.zero_optimization.stage"] = rng.choice([0, 1, 2])
            arguments = ["train.yaml", *(quoted(rng, f"{key}={spelling(rng, later[key], 0.2)}") for key in later)]
    space = rng.choice([" ", " ", " ", " \\\n  ", " \\\n  ", " \\ \n  " if rng.random() < 0.2 else "  "])
    command = space.join([launcher_of(rng, trainer, rng.choice([1, 2, 4])), *arguments])
    line = as_line(rng, variables_of(rng), command)
    return {"id": f"input-{seed}-{number}", "trainer": trainer, "line": line, "files": files}
