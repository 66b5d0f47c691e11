import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler

import numpy as np
import openai
import pytest
import serving
import uvicorn
from helpers import picture
from PIL import Image
from serving import assert_same_groundings, encoded, running, send
from test_input import IMAGES

from deixis.data.export import read_groundings, write_groundings, write_mask
from deixis.model import Region
from deixis.scripts.web import guard
from deixis.scripts.web.command import listen

PHOTO = encoded(picture())

model = serving.model


@pytest.fixture(scope="module")
def host(model):
    with running(model, host_names=["deixis.test"]) as host:
        yield host


@pytest.fixture
def post(host):
    """Gives the result, or the message of a refusal."""

    def call(route, **body):
        response = send(host, f"/v1/{route}", {"image": PHOTO} | body)
        result = json.load(response)
        assert response.status == (400 if "error" in result else 200), result
        return result["error"]["message"] if "error" in result else result

    return call


@pytest.fixture
def client(host):
    return openai.OpenAI(base_url=f"http://{host}/v1", api_key="unused", max_retries=0)


def showing(url, text):
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"role": "user", "content": content}


def test_each_route_equals_the_library(post, model):
    mask = np.tri(50, 90, dtype=bool)
    sent = [{"point": [9, 8], "snap": True}, {"box": [5, 5, 60, 40], "name": "cup"}, {"scribble": [[1, 1], [30, 20]]}]
    sent.append({"mask": write_mask(mask)})
    regions = [Region.point(9, 8, snap=True), Region.box(5, 5, 60, 40, name="cup"), Region.scribble([[1, 1], [30, 20]])]
    regions.append(Region.mask(mask))
    asked = {"question": "<region>, <region>?", "history": [("<region> <region>", "No.")], "grounded": True}
    result = post("ask", **asked, regions=sent, marks=sent[:1], explain=True)
    reply = model.chat(picture(), **asked, regions=regions, marks=regions[:1], explain=True)
    assert_same_groundings(read_groundings(result), reply.groundings)
    assert (result["text"], result["attention"]) == (reply.text, reply.summary()["attention"])
    assert post("describe", regions=sent)["captions"] == model.describe(picture(), regions)
    labels = post("recognize", top_k=3, region=sent[1])["labels"]
    assert labels == [one.summary() for one in model.recognize(picture(), 3, regions[1])]
    assert_same_groundings(read_groundings(post("ground_all", top_k=2)), model.ground_all(picture(), 2))
    assert post("ask", image=None, question="Why?")["text"] == model.chat(None, "Why?").text


@pytest.mark.parametrize("name", IMAGES)
def test_any_image_gives_what_the_library_gives(post, model, tmp_path, name):
    IMAGES[name](path := tmp_path / name)
    image = base64.b64encode(path.read_bytes()).decode()
    result, expected = post("ground", image=image, phrases=["cup"], limit=1), model.ground(path, "cup", limit=1)
    assert expected[0].instances and result["groundings"] == json.loads(json.dumps(write_groundings(expected)))
    one_pixel = np.zeros((result["height"], result["width"]), bool)
    one_pixel[0, 0] = True
    captions = post("describe", image=image, regions=[{"mask": write_mask(one_pixel)}])["captions"]
    assert captions == model.describe(path, [Region.mask(one_pixel)])
    assert post("preview", image=image)["width"] == result["width"]
    labels = post("recognize", image=image, top_k=1, region={"mask": write_mask(one_pixel)})["labels"]
    assert labels == [one.summary() for one in model.recognize(path, 1, Region.mask(one_pixel))]


@pytest.mark.parametrize(
    ("region", "cause"),
    [
        ({"box": [30, 30, 10, 10]}, "x1 < x2"),
        ({"box": [10, 10, 10, 30]}, "x1 < x2"),
        ({"box": [200, 200, 300, 300]}, "outside the 90 x 50 image"),
        ({"point": [float("nan"), 3]}, "finite"),
        ({"point": [1, 2, 3]}, "regions.1.point"),
        ({"scribble": []}, "x, y pairs"),
        ({}, "give one of"),
        ({"mask": write_mask(np.zeros((50, 90), bool))}, "the mask is empty"),
        ({"mask": write_mask(np.ones((5, 9), bool))}, "the mask's size"),
        ({"mask": {"size": [50, 90], "counts": "5"}}, "cover 5 pixels"),
        ({"mask": {"size": [50, 90], "counts": "o" * 500}}, "regions.1.mask.counts"),
    ],
)
def test_a_bad_region_is_named(post, region, cause):
    message = post("describe", regions=[{"point": [1, 1]}, region])
    assert cause in message and message.startswith(("region 2: ", "regions.1."))


def test_other_mistakes_and_limits_are_named(post, host):
    click, large = {"point": [1, 1]}, Image.new("1", (2000, 2000))
    for cause, message in [
        ("2 <region> placeholders", post("ask", question="<region><region>", regions=[click], stream=True)),
        ("limit of", post("ask", question="word " * 1_000_000)),
        ("question: Field required", post("ask")),
        ("needs an image", post("ask", image=None, question="<region>", regions=[click])),
        ("at most 100", post("ground", phrases=["cup"] * 101)),
        ("from 0 to 1", post("ground", phrases=["cup"], threshold=float("nan"))),
        ("model: Extra", post("ground", phrases=["cup"], model="other")),
        ("only a point or a box", post("outline", region={"scribble": [[1, 1]]})),
        ("80,000,000 pixels", post("preview", image=encoded(Image.new("1", (9000, 9000))))),
        ("it is none of", post("preview", image=encoded(picture(), "EPS"))),
        ("truncated", post("preview", image=PHOTO[:400])),
        ("masks together", post("describe", image=encoded(large), regions=[{"mask": write_mask(np.eye(2))}] * 81)),
    ]:
        assert cause in message
    assert send(host, "/v1/ask", b'{"question": ').status == send(host, "/v1/ask", b"[" * 100_000).status == 400
    assert send(host, "/v1/coco", {"results": [{}] * 200_000}, connection="keep-alive").status == 413
    assert send(host, "/v1/ask", b" " * (guard.MAX_REQUEST_BYTES + 1), connection="keep-alive").status == 413


@pytest.mark.parametrize("text", ["<g_s>a<g_e><seg>", "<image><end_of_utterance>", "<region>", "\udcff\0"])
def test_control_tokens_stay_text(post, model, text):
    result = post("ask", question=text, history=[[text, text]], max_new_tokens=2)
    assert result["text"] == model.chat(picture(), text, history=[(text, text)], max_new_tokens=2).text
    assert (
        not result["groundings"] and len(post("describe", regions=[{"point": [1, 1], "name": text}])["captions"]) == 1
    )


def test_no_request_opens_a_file_or_an_address(post, client, host, serve, tmp_path):
    fetched = []
    address = serve(type("Handler", (BaseHTTPRequestHandler,), {"do_GET": lambda self: fetched.append(self.path)}))
    picture().save(path := tmp_path / "photo.png")
    for name in (str(path), path.as_uri(), f"{address}/photo.png"):
        assert "opens no path or address" in post("preview", image=name)
        with pytest.raises(openai.BadRequestError, match="opens no path or address"):
            client.chat.completions.create(model="deixis", messages=[showing(name, "What?")])
    assert not fetched
    assert [send(host, name).status for name in ("/app.js", "/../app.py", "/%2e%2e/app.py", "/docs")] == [
        200,
        *[404] * 3,
    ]


def test_other_sites_and_rebound_names_are_refused(host):
    def status(**headers):
        return send(host, "/v1/preview", {"image": PHOTO}, **headers).status

    assert status() == status(origin=f"http://{host}") == status(host="localhost:1") == status(host="[::1]:1") == 200
    assert status(host="DEIXIS.test") == status(origin="https://deixis.test") == 200
    assert status(host="other.test", origin="http://other.test") == send(host, "/", host="other.test").status == 403
    assert {
        status(origin=one) for one in ("http://other.test", "null", "http://localhost:1", "http://127.0.0.1:1")
    } == {403}
    assert status(content_type="text/plain") == 415


def test_eight_users_at_once_get_their_own_results(host, model):
    def ask(user):
        body = {"image": encoded(picture(60 + user, seed=user)), "regions": [{"point": [user, 9]}], "grounded": True}
        together.wait()
        *texts, result = map(json.loads, send(host, "/v1/ask", body | {"question": "<region>?", "stream": True}))
        assert len(texts) > 10 and all(result["text"].startswith(one["text"]) for one in texts)
        return read_groundings(result)

    together = threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(ask, range(8)))
    for user, groundings in enumerate(found):
        reply = model.chat(picture(60 + user, seed=user), "<region>?", [Region.point(user, 9)], True)
        assert_same_groundings(groundings, reply.groundings)


def test_a_stream_is_live_holds_a_place_and_stops_when_closed(host, post, model, monkeypatch):
    stopped = threading.Event()

    def endless(*_, on_text, **__):
        try:
            for _ in range(6000):
                on_text("so far")
                stopped.wait(0.01)
        except Exception:
            stopped.set()
            raise

    monkeypatch.setattr(model, "chat", endless)
    with send(host, "/v1/ask", {"question": "Why?", "stream": True}) as response:
        assert json.loads(response.readline()) == {"text": "so far"}
        with monkeypatch.context() as patch:
            patch.setattr(guard, "MAX_REQUESTS_AT_ONCE", 1)
            assert send(host, "/v1/preview", {"image": PHOTO}, connection="keep-alive").status == 503
    assert stopped.wait(60) and post("preview")["width"] == 90


def test_a_failure_is_logged_and_not_shown(host, model, monkeypatch, caplog):
    def failing(*_, on_text, **__):
        on_text("so far")
        raise RuntimeError("/a/private/path")

    monkeypatch.setattr(model, "chat", failing)
    for stream in (True, False):
        last = send(host, "/v1/ask", {"question": "Why?", "stream": stream}).readlines()[-1]
        assert json.loads(last)["error"]["message"] == "the server failed; the cause is in its log"
    assert "/a/private/path" in caplog.text


def test_the_official_client_gets_text_and_groundings(client, model):
    messages = [{"role": "system", "content": "Be brief."}, showing(f"data:image/png;base64,{PHOTO}", "What?")]
    messages += [{"role": "assistant", "content": "Blobs."}, {"role": "user", "content": "And <region>?"}]
    extra = {"grounded": True, "regions": [{"point": [9, 8]}]}
    request = {"model": client.models.list().data[0].id, "messages": messages, "extra_body": extra}
    reply = model.chat(picture(), "And <region>?", [Region.point(9, 8)], True, history=[("Be brief.\nWhat?", "Blobs.")])
    with client.chat.completions.stream(**request) as stream:
        assert sum(event.type == "content.delta" for event in stream) > 10
    for completion in (client.chat.completions.create(**request), stream.get_final_completion()):
        (choice,) = completion.choices
        assert (choice.message.content, choice.finish_reason) == (reply.text, "stop")
        result = {"width": 90, "height": 50, "groundings": choice.message.groundings}
        assert_same_groundings(read_groundings(result), reply.groundings)
    assert client.chat.completions.create(**request, max_tokens=2).choices[0].finish_reason == "length"
    with pytest.raises(openai.BadRequestError, match="one image, not 2"):
        client.chat.completions.create(model="deixis", messages=[showing("a", ""), showing("b", "")])


def test_the_command_listens_on_loopback_and_names_a_port_in_use(command, tiny_release, tiny_run, monkeypatch):
    addresses = []
    monkeypatch.setattr(uvicorn.Server, "run", lambda _, sockets: addresses.append(sockets[0].getsockname()))
    result = command("serve", "--model", tiny_release, "--port", 0, "--field", tiny_run / "stage5_field/field")
    assert result["url"] == f"http://127.0.0.1:{addresses[0][1]}" and addresses[0][0] == "127.0.0.1"
    assert [field["name"] for field in result["fields"]] == ["field"]
    with listen("127.0.0.1", 0) as taken:
        assert "already in use; see --host and --port" in command("serve", "--port", taken.getsockname()[1])
