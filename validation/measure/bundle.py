"""Builds the bundle: the jobs, the code that runs them, and the packages that PyTorch and transformers do not bring."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from validation.cases import ROOT, read_table
from validation.stack import INSTALLED_STACK, StackError

NAME = "memplan-measure"
LARGEST_BYTES = 60_000_000
PROCESSORS = ("x86_64", "aarch64")
PYTHONS = ("3.11", "3.12", "3.13")  # LLaMA-Factory needs 3.11.
SOURCES = ["validation/*.py", "validation/trainers/*.py", "validation/measure/*.py"]
SOURCES += ["validation/tracer/*.py", "validation/tracer/*.cpp", "model_specs/data/models.tsv", "LICENSE"]

# The bundle has its own transformers, because LLaMA-Factory works with few versions and memplan is traced on those.
# A machine with transformers 4 lacks the Hub's client that version 5 needs, and all that the client imports.
PURE_PACKAGES = """trl==0.24.0 omegaconf==2.3.1 antlr4-python3-runtime==4.9.3 hjson==3.1.0 einops==0.8.2
    pydantic==2.14.1 annotated-types==0.8.0 typing-inspection==0.4.4 typing-extensions==4.16.0 setuptools==81.0.0
    huggingface-hub==1.32.0 httpx==0.28.1 httpcore==1.0.9 h11==0.16.0 anyio==4.15.1 idna==3.20 py-cpuinfo==9.0.0"""
PACKAGES_FOR_A_PROCESSOR = "tokenizers==0.22.2 psutil==7.2.2"
PACKAGES_FOR_A_PYTHON = "pydantic-core==2.50.1 msgpack==1.2.3"


def install(packages: str, folder: Path, *options: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", str(folder)]
    command += ["--root-user-action=ignore", *options, *packages.split()]
    subprocess.run(command, check=True, env=os.environ | {"DS_ACCELERATOR": "cpu", "DS_BUILD_OPS": "0"})
    shutil.rmtree(folder / "bin", ignore_errors=True)  # Its scripts name this machine's Python.


def wheels_for(processor: str, python: str) -> list[str]:
    platforms = [f"--platform={tag}_{processor}" for tag in ("manylinux2014", "manylinux_2_28")]
    return [*platforms, f"--python-version={python}", "--only-binary=:all:"]


def add_packages(folder: Path) -> None:
    stacks = {row["name"]: row["packages"] for row in read_table(ROOT / "validation" / "stacks" / "llamafactory.tsv")}
    install(f"{stacks[INSTALLED_STACK]} {PURE_PACKAGES}", folder / "any")
    for processor in PROCESSORS:
        install(PACKAGES_FOR_A_PROCESSOR, folder / processor, *wheels_for(processor, PYTHONS[0]))
        for python in PYTHONS:
            install(PACKAGES_FOR_A_PYTHON, folder / f"{processor}-{python}", *wheels_for(processor, python))


def add_sources(folder: Path) -> None:
    copies = {path: path.relative_to(ROOT) for pattern in SOURCES for path in ROOT.glob(pattern)}
    copies |= {ROOT / "validation/measure/start.py": Path("__main__.py"), ROOT / "docs/measuring.md": Path("README.md")}
    for source, place in copies.items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / place)


def without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


def build(out: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        add_sources(Path(scratch, NAME))
        add_packages(Path(scratch, NAME, "packages"))
        with tarfile.open(out, "w:gz", compresslevel=6) as archive:
            archive.add(Path(scratch, NAME), NAME, filter=without_owner)
    size = out.stat().st_size
    if size >= LARGEST_BYTES:
        raise StackError(f"{out} has {size / 1e6:.1f} MB, and the limit is {LARGEST_BYTES / 1e6:.0f}")
    print(f"{out}: {size / 1e6:.1f} MB")
