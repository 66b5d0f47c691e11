"""`deixis release --push`, against a stand-in for the hub."""

import base64
import hashlib
import json
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants
from test_release import assert_same, load, outputs

COMMIT = "c0" * 20


class Hub(BaseHTTPRequestHandler):
    """One repository, me/cups, which takes every file inline."""

    files: dict[str, bytes]
    created: list[dict]

    def answer(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def do_POST(self):
        path, address = urlsplit(self.path).path, f"http://{self.headers['Host']}/me/cups"
        sent = list(map(json.loads, self.rfile.read(int(self.headers["Content-Length"])).splitlines()))
        if self.headers["Authorization"] != "Bearer right":
            self.answer({"error": "Invalid token"}, 401)
        elif path == "/api/repos/create":
            self.created.append(sent[0])
            self.answer({"url": address}, 200 if len(self.created) == 1 else 409)
        elif path == "/api/models/me/cups/preupload/main":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [{"path": one["path"], **mode} for one in sent[0]["files"]]})
        elif path == "/api/models/me/cups/commit/main":
            for line in sent:
                if line["key"] == "file":
                    self.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del self.files[line["value"]["path"]]
            self.answer({"commitUrl": f"{address}/commit/{COMMIT}", "commitOid": COMMIT})
        else:
            self.answer({}, 200 if path == "/api/validate-yaml" else 404)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in self.files.items()}
        if not self.created:
            self.answer({}, 404)
        elif path.startswith("/api/models/me/cups/tree/"):
            self.answer(
                [
                    {"type": "file", "path": name, "size": len(self.files[name]), "oid": oid}
                    for name, oid in hashes.items()
                ]
            )
        elif path.startswith("/api/models/me/cups"):
            self.answer({"id": "me/cups", "sha": COMMIT})
        elif (name := path.removeprefix(f"/me/cups/resolve/{COMMIT}/")) in self.files:
            self.answer(self.files[name], ETag=hashes[name])
        else:
            self.answer({}, 404)

    do_HEAD = do_GET


@pytest.fixture
def hub(serve, monkeypatch, tmp_path):
    handler = type("Handler", (Hub,), {"files": {".gitattributes": b"*.bin"}, "created": []})
    address = serve(handler)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "right")
    return handler


def test_a_pushed_release_is_private_and_loads_by_its_name(command, hub, tiny_run):
    result = command("release", tiny_run, "--out", "cups", "--push", "me/cups")
    assert result["source"] == f"me/cups@{COMMIT}" and hub.created[0]["visibility"] == "private"
    written = {
        path.relative_to("cups").as_posix(): path.read_bytes() for path in Path("cups").rglob("*") if path.is_file()
    }
    assert hub.files == written | {".gitattributes": b"*.bin"}
    assert_same(outputs(load("me/cups")), outputs(load("cups")))


def test_files_on_the_hub_are_replaced_only_when_asked(command, hub, tiny_release):
    hub.files["notes.txt"] = b"mine"
    assert "add --replace" in command("release", tiny_release, "--push", "me/cups") and len(hub.files) == 2
    command("release", tiny_release, "--push", "me/cups", "--replace", "--public")
    assert "notes.txt" not in hub.files and "config.json" in hub.files and hub.created[-1]["visibility"] == "public"


def test_a_failed_push_gives_one_message(command, hub, tiny_run, tiny_release, monkeypatch):
    assert (
        "write OWNER/NAME" in command("release", tiny_run, "--out", "cups", "--push", "a/b/c")
        and not Path("cups").exists()
    )
    assert "not a release" in command("release", tiny_run / "stage4_refer/model", "--push", "me/cups")
    assert "give --out" in command("release", tiny_run) and not hub.created
    monkeypatch.setenv("HF_TOKEN", "wrong")
    message = command("release", tiny_release, "--push", "me/cups")
    assert "hf auth login" in message and message.endswith(f"deixis release {tiny_release} --push me/cups")
    monkeypatch.setattr(hub, "do_POST", lambda _: None)  # it hangs up
    assert command("release", tiny_release, "--push", "me/cups").startswith("error: cannot push to me/cups: ")
