"""As a new user would: in a new virtual environment, outside the checkout."""

import json
import os
import re
import subprocess
import sys
import textwrap
import zipfile

import pytest
import yaml

from tests.jobs import A100, DATA, FULL, LORA
from validation.cases import ROOT


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin" / "pip", "wheel", ROOT, "--wheel-dir", folder)
    run(folder / "bin" / "pip", "install", "--no-index", *folder.glob("*.whl"))
    return folder


def python(installed, folder, source):
    return run(
        installed / "bin" / "python", "-c", "import json, pathlib, memplan\n" + textwrap.dedent(source), cwd=folder
    )


def test_the_command_is_the_program(installed, memplan):
    for arguments in (["check", LORA, *A100], ["--version"], ["plan", "--help"]):
        assert run(installed / "bin" / "memplan", *arguments, cwd=memplan.folder) == memplan.run(*arguments).stdout
    assert subprocess.run([installed / "bin" / "memplan", "check", FULL, *A100], capture_output=True).returncode == 1


def test_the_wheel_brings_its_libraries_and_its_types(installed):
    (module,) = installed.glob("lib/*/site-packages/memplan/_native*.so")
    assert all(str(installed) in line for line in run("ldd", module).splitlines() if re.search("fmt|yaml|curl", line))
    assert "memplan/py.typed" in zipfile.ZipFile(*installed.glob("*.whl")).namelist()


def test_paths_and_dicts_give_the_commands_json(installed, memplan):
    config = yaml.safe_load(FULL.read_text()) | {"run_name": "no: 中文 # 😀"}
    source = f"""
        options = dict(devices=8, host_memory=512, env={{"OPTIM_TORCH": "0"}}, stack={{"torch": "2.6", "peft": "0.15"}})
        print(json.dumps([
            memplan.check(pathlib.Path({str(FULL)!r}), device="h200", overrides={{"cutoff_len": 512}}, **options),
            memplan.plan({config!r}, device="h200", keep=["flash_attn", "cutoff_len"], out="out", **options),
            memplan.compare({config!r}, device=["h200", "l40s"], total_tokens=1e9, price={{"h200": 3.5}}, **options),
        ]))"""
    options = ["--devices=8", "--host-memory=512", "--env=OPTIM_TORCH=0", "--stack=torch=2.6,peft=0.15"]
    options += ["--device", "h200"]
    assert json.loads(python(installed, memplan.folder, source)) == [
        memplan.json("check", FULL, "cutoff_len=512", *options),
        memplan.json("plan", FULL, *options, "--keep", "flash_attn,cutoff_len"),
        memplan.json("compare", FULL, *options, "--device", "l40s", "--total-tokens", "1e9", "--price", "h200=3.5"),
    ]
    assert yaml.safe_load((memplan.folder / "out" / "train.yaml").read_text())["run_name"] == config["run_name"]


def test_explore_and_several_counts_give_the_commands_json(installed, memplan):
    source = f"""print(json.dumps([
        memplan.explore("Qwen3-0.6B", device="l4", overrides={{"cutoff_len": 512}}),
        memplan.compare({str(LORA)!r}, device="h200", devices=[8, 16], network=5, total_tokens=1e9, deadline=9),
    ]))"""
    market = ["--devices=8,16", "--network=5", "--total-tokens=1e9", "--deadline=9"]
    assert json.loads(python(installed, memplan.folder, source)) == [
        memplan.json("explore", "Qwen3-0.6B", "cutoff_len=512", "--device=l4"),
        memplan.json("compare", LORA, "--device=h200", *market),
    ]


def test_scripts_commands_and_trainers_give_the_commands_json(installed, memplan):
    line = "trl sft --model_name_or_path Qwen3-0.6B --max_length 300"
    memplan.write("train.sh", line.replace("300", "$1"))
    source = f"""
        settings = {{"model_name_or_path": "Qwen3-0.6B", "max_length": 300}}
        print(json.dumps([
            memplan.check("train.sh", command=["300"], device="h200"),
            memplan.check(command={line!r}, device="h200"),
            memplan.check(settings | {{"packing": False}}, trainer="trl", device="h200"),
        ]))"""
    expected = memplan.json("check", "--device", "h200", "--", line)
    reports = json.loads(python(installed, memplan.folder, source))
    assert [(report["job"], report["peak"]) for report in reports] == [(expected["job"], expected["peak"])] * 3


def test_the_types_name_the_reports_fields(installed, memplan):
    source = (
        "print(json.dumps([list(getattr(memplan.types, n).__annotations__) for n in ('Report', 'Plan', 'Option')]))"
    )
    (option,) = memplan.json("compare", LORA, *A100, "--devices", 1)["options"]
    assert json.loads(python(installed, memplan.folder, source)) == [
        list(option["plan"]["report"]),
        list(option["plan"]),
        list(option),
    ]


def test_diagnose_takes_a_path_or_a_dict(installed, memplan):
    log, config = DATA / "late-oom.log", DATA / "late-oom.yaml"
    source = f"""
        configs = [None, {str(config)!r}, {yaml.safe_load(config.read_text())!r}]
        print(json.dumps([memplan.diagnose({str(log)!r}, config, devices=3) for config in configs]))"""
    with_job = memplan.json("diagnose", log, "--config", config, "--devices", 3)
    assert json.loads(python(installed, memplan.folder, source)) == [memplan.json("diagnose", log), with_job, with_job]


def test_the_lengths_writer_says_what_it_needs_and_keeps_an_older_file(installed, memplan):
    older = memplan.write("lengths.txt", "5\n")
    command = [installed / "bin" / "python", "-m", "memplan.lengths", LORA, "-o", older]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "which has LLaMA-Factory" in done.stderr, older.read_text()) == (2, True, "5\n")


def test_bad_input_raises_with_the_cause(installed, tmp_path):
    source = """
        try:
            memplan.check({"model_name_or_path": "Qwen3-8B", "fp16": "ture"}, device="h200")
        except memplan.InputError as error:
            print(error)"""
    assert "fp16: ture: the trainer takes this for text; write true or false" in python(installed, tmp_path, source)


def test_the_installed_versions_are_read(installed, memplan, monkeypatch):
    monkeypatch.setenv("PATH", f"{installed}/bin:{os.environ['PATH']}")
    job = ["check", LORA, *A100, "--stack", "installed,peft=0.14"]
    assert "has no transformers" in memplan.error(*job)
    for name in ("transformers-4.51.3", "torch-2.6.0+cu124", "liger_kernel-0.5.8", "peft-0.15.2", "torchvision-0.21"):
        (memplan.folder / "site" / f"{name}.dist-info").mkdir(parents=True)
    monkeypatch.setenv("PYTHONPATH", str(memplan.folder / "site"))
    expected = {"transformers": "4.51.3", "torch": "2.6.0+cu124", "liger-kernel": "0.5.8", "peft": "0.14"}
    assert memplan.json(*job)["stack"].items() >= expected.items()
    assert json.loads(run(installed / "bin" / "memplan", *job, "--json")) == memplan.json(*job)


def test_cmake_installs_the_program_and_a_library(memplan):
    run("cmake", "--install", ROOT / "build", "--prefix", memplan.folder / "prefix")
    run(
        "cmake",
        "-S",
        ROOT / "examples" / "library",
        "-B",
        "user",
        f"-DCMAKE_PREFIX_PATH={memplan.folder}/prefix",
        cwd=memplan.folder,
    )
    run("cmake", "--build", "user", cwd=memplan.folder)
    assert run(memplan.folder / "user" / "fits", LORA) == run(
        memplan.folder / "prefix/bin/memplan", "check", LORA, *A100, "--json"
    )


@pytest.mark.parametrize("name", ["README.md", "README.zh.md"])
def test_the_readmes_commands_run_and_print_what_it_shows(installed, tmp_path, monkeypatch, name):
    monkeypatch.setenv("PATH", f"{installed}/bin:{os.environ['PATH']}")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)
    assert {kind for kind, _ in blocks} == {"sh", "console", "python"}
    for kind, block in blocks:
        if kind == "python":
            run("python", "-c", block, cwd=tmp_path)
        lines = block.replace("\\\n", "").splitlines()
        for command in [line.removeprefix("$ ") for line in lines if re.match(r"(\$ )?memplan ", line)]:
            done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
            assert (done.returncode < 2, done.stderr) == (True, ""), command
            if kind == "console":
                assert done.stdout.startswith("\n".join(lines[1:]))


def test_every_example_is_run_by_the_readme_or_here(memplan):
    assert memplan.json("check", LORA, "--device", ROOT / "examples" / "my-card.yaml")["verdict"] == "fits"
    named = (ROOT / "README.md").read_text() + "".join(path.read_text() for path in (ROOT / "examples").glob("*.yaml"))
    assert {path.name for path in (ROOT / "examples").iterdir() if path.name not in named} <= {
        "my-card.yaml",
        "library",
    }
