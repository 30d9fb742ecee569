import pytest
import yaml

from tests.jobs import GIB, QWEN_PARAMETERS

CARD = ["--device", "rtx-4090", "--host-memory", 64]


def methods_of(memplan, *arguments):
    return {method["tuning"]: method for method in memplan.json("explore", *arguments)["methods"]}


def starter(memplan, *arguments):
    run = memplan.run("explore", *arguments, "--out", "starter")
    assert run.returncode == 0, run.stderr
    return yaml.safe_load((memplan.folder / "starter" / "train.yaml").read_text())


def test_each_method_has_its_longest_sample_or_the_devices_that_it_takes(memplan):
    methods = methods_of(memplan, "Qwen/Qwen3-8B", *CARD)
    assert list(methods) == ["full", "lora", "qlora"]
    assert 12 * QWEN_PARAMETERS > (64 + 24) * GIB  # AdamW's state and the master weights
    assert (methods["full"]["max_tokens"], methods["full"]["plan"]) == (0, None)
    assert methods["full"]["fewest_devices"] > 1
    for method in (methods["lora"], methods["qlora"]):
        report = method["plan"]["report"]
        assert (report["verdict"], report["job"]["tuning"]) == ("fits", method["tuning"])
        assert 2048 < method["max_tokens"] == report["job"]["max_length"] <= 40960
        assert max(report["host"]["peak_bytes"], method["starter"]["host_bytes"]) <= 64 * GIB


@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
def test_the_starter_config_fits_as_written(memplan, method):
    cards = ["--device", "a100-80gb", "--devices", 2]
    config = starter(memplan, "Qwen/Qwen3-8B", *cards, "--method", method)
    assert (config["template"], config["dataset"], config["bf16"]) == ("qwen3", "alpaca_en_demo", True)
    report = memplan.json("check", "starter/train.yaml", *cards)
    assert (report["verdict"], report["job"]["tuning"]) == ("fits", method)


def test_the_longest_sample_is_as_long_as_a_plan_finds(memplan):
    """Gemma 3 mixes two kinds of attention, and the mask of the rarer one must not count for every layer."""
    cards = ["--device", "h100-sxm", "--devices", 8]
    longest = methods_of(memplan, "gemma-3-27b", *cards)["full"]
    assert longest["max_tokens"] >= 0.95 * longest["plan"]["report"]["max_tokens"]


def test_the_starter_suits_the_card_the_model_and_the_folder(memplan):
    config = starter(memplan, "Llama-3.2-1B-Instruct", "--device", "v100-32gb", "cutoff_len=512")
    assert (config["fp16"], "bf16" in config, config["cutoff_len"]) == (True, False, 512)
    assert (config["model_name_or_path"].split("/")[0], config["template"]) == ("meta-llama", "llama3")
    assert config["dataset_dir"].startswith("REMOTE:")
    memplan.write("data/dataset_info.json", {"alpaca_en_demo": {"file_name": "alpaca_en_demo.json"}})
    assert starter(memplan, "Llama-3.2-1B", *CARD).get("dataset_dir", "data") == "data"


def test_qlora_of_experts_takes_a_release_that_quantizes_them(memplan):
    report = methods_of(memplan, "Qwen3-30B-A3B", "--device", "a100-40gb")["qlora"]["plan"]["report"]
    assert report["stack"]["transformers"].startswith("4.57")


def test_it_exits_1_and_writes_nothing_where_nothing_fits(memplan):
    run = memplan.run("explore", "Llama-3.1-405B", *CARD, "--out", "starter")
    assert (run.returncode, (memplan.folder / "starter").exists()) == (1, False)


@pytest.mark.parametrize("command", ["check", "plan"])
def test_a_model_in_place_of_a_config_points_to_explore(memplan, command):
    assert "memplan explore 'Qwen/Qwen3-8B'" in memplan.error(command, "Qwen/Qwen3-8B", *CARD)


@pytest.mark.parametrize("command", ["explore", "check", "plan", "compare", "diagnose"])
def test_each_commands_help_has_examples_of_its_own(memplan, command):
    examples = memplan.run(command, "--help").stdout.partition("Examples:\n")[2].partition("\n\n")[0].splitlines()
    assert len(examples) >= 2
    assert all(line.startswith(f"  memplan {command} ") for line in examples)
