import os
from pathlib import Path

import pytest
from helpers import build_network, launch
from hypothesis import settings

from deixis.data import demo
from deixis.model.tiny import resolve_source

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

FAMILIES = {
    "idefics3": {"backbone": "idefics3"},
    "llava": {"backbone": "llava", "sam": "sam"},
    "joined": {"backbone": "llama", "tower": "siglip"},
}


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
