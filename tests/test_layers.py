"""Holds the sources to the layering that docs/architecture.md describes."""

import re

import pytest

from validation.cases import ROOT, read_table

MAY_INCLUDE = {
    "support": {"support"},
    "model_specs": {"support", "model_specs"},
    "trainers": {"support", "model_specs", "trainers"},
    "simulator": {"support", "model_specs", "simulator"},
    "planner": {"support", "model_specs", "simulator", "planner"},
}
CORE = ("model_specs", "simulator", "planner")
STRING = re.compile(r"""'(?:\\.|[^'\\])'|R"\(((?s:.*?))\)"|"((?:\\.|[^"\\\n])*)"|//(.*)""")
TRAINER_NAME = re.compile(
    r"llama.?factory|\btrl\b|swift|axolotl|mcore_adapter|USE_MCA|OPTIM_TORCH|FORCE_TORCHRUN", re.IGNORECASE
)
OUTSIDE_WORLD = re.compile(
    r"std::(async|j?thread|[io]?fstream|cin|cout|cerr|getenv)\b|\b(dlopen|popen|fopen|fmt::print)\("
    r"|(fs|filesystem)::(exists|is_\w+|absolute|current_path|directory_iterator)\b"
)
# These are spelled like a trainer's key, and mean something else where they stand.
HOMONYMS = {
    "model_specs/families/assumed_family.cpp": {"model_type"},  # a key of config.json
    "model_specs/families/assumed_family.hpp": {"model_type"},
    "model_specs/families/baichuan.cpp": {"model_max_length"},
    "model_specs/families/blocks.hpp": {"model"},  # a module
    "model_specs/families/chatglm.cpp": {"quantization_bit", "seq_length"},  # keys of config.json
    "model_specs/families/family.hpp": {"model_type"},
    "model_specs/families/model.hpp": {"attn_implementation"},  # likewise
    "model_specs/families/model_config.cpp": {"attn_implementation", "dtype", "model_type", "torch_dtype"},
    "model_specs/families/model_config.hpp": {"model_type"},
    "model_specs/families/quantization.cpp": {  # in config.json
        *["bits", "fp8", "quant_method", "load_in_4bit", "load_in_8bit"],
        *["bnb_4bit_quant_storage", "bnb_4bit_use_double_quant"],
    },
    "model_specs/families/nemotron_h.cpp": {"chunk_size"},  # likewise
    "model_specs/families/qwen_omni.cpp": {"model"},  # a module
    "model_specs/hardware/device.cpp": {"bf16"},  # a key of a device description
    "model_specs/job/dataset.cpp": {"split"},  # a key of a lengths file
    "model_specs/versions/behaviour.hpp": {"fsdp_config"},  # a field of transformers' TrainingArguments
    "model_specs/versions/behaviour.cpp": {"deepspeed"},  # the library
    "planner/constraints.hpp": {"fsdp", "optimizer", "packing"},  # values of --allow
    "simulator/analysis/known_failures.cpp": {"deepspeed"},
    "simulator/models/module.cpp": {"modules_to_save"},  # PEFT's module
    "simulator/models/module.hpp": {"modules_to_save"},
    "simulator/strategies/lora.cpp": {"lora_dropout"},
    "simulator/strategies/lora_kernels.cpp": {"lora_dropout"},
    "simulator/strategies/tuned_model.cpp": {"modules_to_save"},
    "simulator/strategies/tuning.cpp": {"modules_to_save"},
    "simulator/strategies/zero/sharded_optimizer.cpp": {"optimizer"},  # a tensor's label
    "simulator/tensors/recording.hpp": {"optimizer"},  # a role in the JSON report
}
# This file lists chat templates, some of which are named after a family.
TEMPLATES = "trainers/llamafactory/media.cpp"


def sources(*folders):
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".cpp", ".hpp")]
    assert paths
    return {str(path.relative_to(ROOT)): path.read_text() for path in sorted(paths)}


def strings_and_comments(text):
    found = STRING.findall(re.sub(r"^#include.*", "", text, flags=re.MULTILINE))
    return [raw or plain for raw, plain, _ in found if raw or plain], [comment for *_, comment in found if comment]


def training_keys():
    rows = [row for path in (ROOT / "trainers").glob("*/keys.tsv") for row in read_table(path)]
    return {key for row in rows if row["section"] in ("train", "sft", "dpo") for key in row["keys"].split()}


def keys_in(text, keys):
    """A key that is a plain word, such as `stage`, counts only as a string of its own."""
    strings, comments = strings_and_comments(text)
    comments = [re.sub(r"\S+\.py\b", "", comment) for comment in comments]  # An upstream file's name is no key.
    compounds = {word for prose in strings + comments for word in re.findall(r"\w+_\w+", prose)}
    return keys & (compounds | set(strings))


def family_types():
    text = "".join(sources("model_specs/families").values())
    return set(re.findall(r'\.type = "(\w+)"', text))


def families_in(text, types):
    strings, _ = strings_and_comments(text)
    compares = re.findall(r"family(?:->|\.)type\s*(?:[=!]=|\.)|[=!]=[\w\s.>-]*family(?:->|\.)type", text)
    return [string for string in strings if string.removeprefix("modeling_") in types] + compares


def test_the_searches_find_what_they_look_for():
    assert {"cutoff_len", "per_device_train_batch_size", "stage"} <= training_keys()
    assert {"llama", "qwen3_5", "chatglm"} <= family_types()
    planted = 'fail("lower cutoff_len"); flag("stage");  // as lora_rank does at this stage'
    assert keys_in(planted, training_keys()) == {"cutoff_len", "stage", "lora_rank"}
    for comparison in ('name == "qwen2"', "model.family->type != other", "model.family->type.starts_with(x)"):
        assert families_in(comparison, family_types())


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_a_folder_includes_only_those_below_it(folder):
    for path, text in sources(folder).items():
        assert set(re.findall(r'#include "(\w+)/', text)) <= MAY_INCLUDE[folder], path


def test_only_the_trainers_know_a_trainers_name_or_key():
    keys = training_keys()
    for path, text in sources(*CORE).items():
        # A comment may name the trainer whose source the code mirrors.
        assert not TRAINER_NAME.findall(re.sub("//.*", "", text)), path
    found = {path: keys_in(text, keys) for path, text in sources(*CORE).items()}
    assert {path: names for path, names in found.items() if names} == HOMONYMS
    for path in (ROOT / "model_specs" / "data").glob("*.tsv"):
        assert not TRAINER_NAME.findall(path.read_text()), path


def test_only_the_families_know_a_familys_name():
    types = family_types()
    for path, text in sources(*MAY_INCLUDE, "cli").items():
        assert path.startswith(("model_specs/families/", TEMPLATES)) or not families_in(text, types), path


def test_only_the_host_reaches_files_and_the_network_and_only_run_all_starts_threads():
    for path, text in sources(*MAY_INCLUDE, "cli").items():
        assert path.startswith(("cli/host/", "support/run_all.")) or not OUTSIDE_WORLD.search(text), path


def test_only_the_graphs_include_boost():
    users = [path for path, text in sources(*MAY_INCLUDE, "cli").items() if "#include <boost/" in text]
    assert users
    assert all(re.fullmatch(r"simulator/graph/\w+\.cpp", path) for path in users), users
