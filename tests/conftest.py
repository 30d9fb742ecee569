import json
import os
import subprocess

import pytest

from validation.compare import MEMPLAN


class Program:
    def __init__(self, folder):
        self.folder = folder

    def run(self, *arguments):
        command = [MEMPLAN, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=self.folder, timeout=120)

    def json(self, *arguments):
        run = self.run(arguments[0], "--json", *arguments[1:])
        assert run.returncode in (0, 1), run.stderr
        return json.loads(run.stdout)

    def error(self, *arguments):
        run = self.run(*arguments)
        assert (run.returncode, run.stdout, run.stderr.count("\n")) == (2, "", 1), run.stderr
        return run.stderr

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps(content) if isinstance(content, dict) else content
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "modelscope"))
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_", "USE_")) and name not in ("HF_HUB_OFFLINE", "HF_HOME"):
            monkeypatch.delenv(name)


@pytest.fixture
def memplan(tmp_path):
    return Program(tmp_path)
