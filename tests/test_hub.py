import http.server
import json
import threading
import time

import pytest

from tests.jobs import A100, LORA, QWEN_PARAMETERS, warning_ids
from validation.cases import catalog

QWEN = catalog()["Qwen3-8B"]


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):  # noqa: N802
        token = self.headers.get("Authorization")
        self.server.requests.append((self.path, token))
        name = self.path.split("/")[2]
        if name == "slow":
            time.sleep(2)
        statuses = {"absent": 404, "moved": 307, "gated": 200 if token == "Bearer secret" else 401}
        self.send_response(statuses.get(name, 200))
        self.send_header("Location", self.server.elsewhere)
        self.end_headers()
        self.wfile.write({"huge": " " * 2**21, "portal": "<html>"}.get(name, json.dumps(QWEN)).encode())

    def log_message(self, *arguments):
        pass


def serve():
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.elsewhere = [], ""
    server.handle_error = lambda *arguments: None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return server


@pytest.fixture
def hub(monkeypatch):
    server = serve()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HF_HUB_OFFLINE")
    yield server
    server.shutdown()


def job(name, *more):
    return ["check", LORA, f"model_name_or_path={name}", *more, *A100]


def test_only_the_config_is_downloaded(memplan, hub):
    assert memplan.json(*job("lab/tuned", "model_revision=pr/3"))["parameters"]["total"] == QWEN_PARAMETERS
    assert hub.requests == [("/lab/tuned/resolve/pr%2F3/config.json", None)]


def test_the_catalog_and_offline_mode_ask_no_server(memplan, hub, monkeypatch):
    assert memplan.json(*job("Qwen/Qwen3-8B"))["model"]["source"] == "catalog"
    assert "no config.json there" in memplan.error(*job("../lab/tuned"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE is set" in memplan.error(*job("lab/tuned"))
    assert hub.requests == []


def test_the_token_opens_a_gated_model_and_goes_to_no_other_server(memplan, hub, monkeypatch):
    assert "needs HF_TOKEN" in memplan.error(*job("lab/gated"))
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert memplan.json(*job("lab/gated"))["parameters"]["total"] == QWEN_PARAMETERS
    other = serve()
    hub.elsewhere = f"http://127.0.0.1:{other.server_port}/lab/tuned/config.json"
    assert memplan.json(*job("lab/moved"))["parameters"]["total"] == QWEN_PARAMETERS
    other.shutdown()
    assert other.requests == [("/lab/tuned/config.json", None)]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent", "answers 404"), ("huge", "larger than the limit"), ("portal", "not valid JSON"), ("slow", "Timeout")],
)
def test_a_failed_download_names_its_cause(memplan, hub, monkeypatch, name, cause):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "0.5" if name == "slow" else "10")
    assert cause in memplan.error(*job(f"lab/{name}"))


@pytest.mark.parametrize(
    "folder",
    [
        "hf/hub/models--Qwen--Qwen2.5-7B/snapshots/abc",
        "modelscope/hub/models/Qwen/Qwen2___5-7B",
        "modelscope/hub/Qwen/Qwen2.5-7B",
    ],
)
def test_a_cache_comes_before_the_catalog(memplan, folder):
    memplan.write("hf/hub/models--Qwen--Qwen2.5-7B/refs/main", "abc")
    config = memplan.write(f"{folder}/config.json", QWEN)
    report = memplan.json(*job("Qwen/Qwen2.5-7B"))
    assert (report["model"]["source"], report["parameters"]["total"]) == (str(config), QWEN_PARAMETERS)


def test_an_absent_checkpoint_is_guessed_from_its_path_with_a_warning(memplan):
    report = memplan.json(*job("saves/qwen3-8b/full/checkpoint-500"))
    assert (report["parameters"]["total"], warning_ids(report)) == (QWEN_PARAMETERS, ["model_guessed"])
    packed = memplan.json(*job("/lab/Qwen3-8B-AWQ"))
    assert packed["tensors"]["resident_bytes"] < report["tensors"]["resident_bytes"] / 2
    assert "aqlm weights are not modelled" in memplan.error(*job("/lab/Qwen3-8B-AQLM-2Bit"))


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({"HF_HUB_CACHE": "{}/own"}, "own/models--lab--tuned/snapshots/main"),
        ({"HUGGINGFACE_HUB_CACHE": "{}/own"}, "own/models--lab--tuned/snapshots/main"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": "{}/xdg"}, "xdg/huggingface/hub/models--lab--tuned/snapshots/main"),
        ({"HOME": "{}", "HF_HOME": "~/tilde"}, "tilde/hub/models--lab--tuned/snapshots/main"),
        ({"MODELSCOPE_CACHE": "{}/own"}, "own/models/lab--tuned/snapshots/master"),
    ],
)
def test_a_cache_is_where_its_library_puts_it(memplan, monkeypatch, tmp_path, variables, folder):
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(tmp_path))
    config = memplan.write(f"{folder}/config.json", QWEN)
    assert memplan.json(*job("lab/tuned"))["model"]["source"] == str(config)


def test_the_saved_token_is_sent_unless_that_is_turned_off(memplan, hub, monkeypatch):
    memplan.write("hf/token", "secret\n")
    assert memplan.json(*job("lab/gated"))["parameters"]["total"] == QWEN_PARAMETERS
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    assert "needs HF_TOKEN" in memplan.error(*job("lab/gated"))


def test_modelscope_is_asked_when_the_job_uses_it_and_gets_no_token(memplan, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
    assert memplan.json(*job("lab/tuned"), "--env", "USE_MODELSCOPE_HUB=1")["parameters"]["total"] == QWEN_PARAMETERS
    assert hub.requests == [("/api/v1/models/lab/tuned/repo?Revision=master&FilePath=config.json", None)]


def test_the_catalog_does_not_stand_in_for_another_owners_model(memplan, hub):
    assert memplan.json(*job("lab/Qwen2.5-7B"))["parameters"]["total"] == QWEN_PARAMETERS
    assert len(hub.requests) == 1
