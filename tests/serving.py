"""The server on a loopback port, around the tiny release."""

import base64
import http.client
import io
import json
import threading
from contextlib import contextmanager

import pytest
import torch
import uvicorn
from test_recognizer import build_recognizer

from deixis.model import GroundedModel, generation, grounded
from deixis.model.nets.head import Proposals
from deixis.model.recognizer import Recognizer
from deixis.scripts.web.app import create_app
from deixis.scripts.web.command import listen

# The cat is two units of a JavaScript string, and four tokens.
SAID = "A \N{CAT} by the<g_s> cup<g_e><seg>, <b>and</b> a<g_s> red dog<g_e><seg>."


@pytest.fixture(scope="module")
def model(tiny_release, tiny):
    """Its grounded answers always say `SAID`. Their masks still follow from the image, question and regions."""
    model = GroundedModel.from_pretrained(tiny_release)
    model.recognizer = Recognizer.beside(model.network, build_recognizer(tiny))
    # Random weights score all places alike and low, so the best two are kept.
    config = model.network.config
    model.network.config = config.model_copy(update={"head": config.head.model_copy(update={"threshold": 0.01})})
    codec, generate, select = model.network.codec, grounded.generate, Proposals.select

    def scripted(*arguments, **options):
        script = iter([*codec.tokenizer(SAID, add_special_tokens=False)["input_ids"], codec.stop])
        with pytest.MonkeyPatch.context() as patch:
            if options["grounded"]:
                patch.setattr(generation, "_choose", lambda *_: torch.tensor([next(script)]))
            else:  # they would ramble on
                options["max_new_tokens"] = min(options["max_new_tokens"], 12)
            return generate(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grounded, "generate", scripted)
        patch.setattr(Proposals, "select", lambda *arguments: [part[:2] for part in select(*arguments)])
        yield model


@contextmanager
def running(model, **options):
    """Gives its host and port."""
    server = uvicorn.Server(uvicorn.Config(create_app(model, **options), log_config=None, ws="none"))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


def send(host, path, body=None, /, **headers):
    """The response, still to be read."""
    connection = http.client.HTTPConnection(host, timeout=120)
    content = body if body is None or isinstance(body, bytes) else json.dumps(body)
    headers = {"content-type": "application/json", "connection": "close"} | {
        name.replace("_", "-"): value for name, value in headers.items()
    }
    connection.request("GET" if body is None else "POST", path, content, headers)
    return connection.getresponse()


def encoded(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return base64.b64encode(file.getvalue()).decode()


def assert_same_groundings(found, expected):
    assert any(one.mask.any() for grounding in expected for one in grounding.instances)
    assert [one.summary() for one in found] == [one.summary() for one in expected]
    for first, second in zip(found, expected, strict=True):
        assert all((a.mask == b.mask).all() for a, b in zip(first.instances, second.instances, strict=True))
