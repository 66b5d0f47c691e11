import gc
import json
import os
import sys
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import build_network, launch
from hypothesis import settings

from deixis.data import demo
from deixis.model.tiny import resolve_source
from deixis.scripts.cli import main

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

FAMILIES = {
    "idefics3": {"backbone": "idefics3"},
    "llava": {"backbone": "llava", "sam": "sam"},
    "qwen2.5": {"backbone": "qwen2.5", "image_side": 32},
    "qwen3": {"backbone": "qwen3", "image_side": 32},
    "joined": {"backbone": "llama", "tower": "siglip"},
}


@pytest.fixture(scope="module", autouse=True)
def _quick_garbage_collection():
    """Each stage ends with full collections, which would walk all the libraries that are loaded by then."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny base model, by name."""
    folder = tmp_path_factory.mktemp("base")
    return lambda name: resolve_source(f"tiny:{name}", folder)


@pytest.fixture
def network(tiny):
    return build_network(tiny)


@pytest.fixture(params=FAMILIES)
def any_network(request, tiny):
    return build_network(tiny, **FAMILIES[request.param])


@pytest.fixture(scope="session")
def photographs(tmp_path_factory):
    return demo.write_photographs(tmp_path_factory.mktemp("demo") / "photographs")


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """The run that the README's command makes, typed literally into a shell."""
    run = tmp_path_factory.mktemp("tiny") / "run"
    launch("train/stage*.py --recipe tiny", run)
    return run


@pytest.fixture(scope="session")
def tiny_release(tiny_run):
    from deixis.train.release import release

    release(tiny_run, tiny_run.parent / "release")
    return tiny_run.parent / "release"


@pytest.fixture(scope="session")
def train():
    """Run stages in this process, as its only rank."""
    from deixis.train import ranks
    from deixis.train.recipe import load_recipe

    environment = dict(os.environ)
    with ranks.process_group():
        from deixis.train.pipeline import run_stages

        def run(stages, out, *overrides, recipe="tiny", init=None, data=()):
            chosen = load_recipe(recipe, overrides, [str(path) for path in data])
            run_stages(stages.split(), chosen, out, init and str(init))
            return out

        yield run
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(scope="session")
def real_data():
    if "DEIXIS_TEST_DATA" not in os.environ:
        pytest.skip("DEIXIS_TEST_DATA is not set")
    return Path(os.environ["DEIXIS_TEST_DATA"]).resolve()


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run `deixis ... --json` in the test's folder. Gives what it printed, or its error message."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["deixis", *map(str, arguments), "--json"])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        if isinstance(stopped.value.code, str):
            return stopped.value.code
        result = json.loads(capsys.readouterr().out)
        assert bool(stopped.value.code) == bool(result.get("problems"))
        return result

    return run


@pytest.fixture
def serve():
    """Start a handler class on a loopback port, and give its address."""
    servers = []

    def start(handler):
        handler.log_message = lambda *_: None
        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=servers[-1].serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
