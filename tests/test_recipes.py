from collections import Counter

import pytest
from helpers import ROOT

from deixis.data.corpus import Corpus, DataSettings, prepare_corpus
from deixis.data.readers.native import write_native
from deixis.data.sources import read_records
from deixis.data.synthesis.templated import synthesize
from deixis.model import DeixisError
from deixis.model.checkpoint import Manifest, find_model, read_manifest
from deixis.model.companions import COMPANIONS
from deixis.train.plan import StagePlan
from deixis.train.recipe import STAGES, load_recipe


@pytest.fixture(scope="module")
def corpus(photographs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    records = synthesize(read_records(photographs), ["region_to_text", "text_to_region"], 1, 0, Counter(), None)
    write_native(records, folder / "chats.jsonl")
    return Corpus.open(prepare_corpus(DataSettings(train=[str(folder / "chats.jsonl")]), folder, 512))


@pytest.mark.parametrize(
    "name", sorted({path.stem for path in (ROOT / "train/recipes").glob("*.yaml")} - {*COMPANIONS})
)
def test_each_shipped_stage_needs_only_what_earlier_ones_train(name, corpus):
    recipe = load_recipe(name)
    start = read_manifest(find_model(recipe.init)) if recipe.init else Manifest(model=recipe.model)
    trained = set(start.trained)
    for stage in filter(None, (getattr(recipe, stage) for stage in STAGES[:4])):
        plan = StagePlan.of(stage, corpus, start.model, trained, seed=0)
        assert not plan.idle
        trained |= plan.rates.keys()
    assert {"head", "sampler", "tokens"} <= trained


def test_a_file_extends_a_recipe_and_overrides_come_last(tmp_path):
    (tmp_path / "mine.yaml").write_bytes("extends: tiny\r\n\r\nground: {batch: 3, samples: 9}\r\n".encode("utf-8-sig"))
    recipe = load_recipe(
        str(tmp_path / "mine.yaml"), ["ground.samples=6", "ground.train.head=5e-4", "chat=null"], ["a.json"]
    )
    assert (recipe.ground.batch, recipe.ground.samples, recipe.chat, recipe.data.train[0].path) == (
        3,
        6,
        None,
        "a.json",
    )
    assert recipe.ground.train == load_recipe("tiny").ground.train | {"head": 5e-4}


@pytest.mark.parametrize(
    "override, cause",
    [
        ("ground.batchsize=3", "ground.batchsize: unknown key"),
        ("ground.train.haed=1", "ground.train.haed"),
        ("ground.batch=0", "ground.batch: .*greater than 0"),
        ("engine.offload_parameters=true", "needs zero=3"),
        ("seed=[", "not valid YAML"),
    ],
)
def test_mistakes_name_their_key(override, cause):
    with pytest.raises(DeixisError, match=cause):
        load_recipe("tiny", [override])


def test_the_rate_warms_up_then_decays(corpus):
    recipe = load_recipe("tiny", ["align.samples=80", "align.warmup=0.2", "align.validations=3"])
    plan = StagePlan.of(recipe.align, corpus, recipe.model, set(), seed=0)
    assert [plan.rate_factor(step) for step in (0, 1, 2, 6)] == pytest.approx([0.5, 1, 1, 0.5])
    assert [done for done in range(1, 11) if plan.validates_after(done)] == [4, 7, 10]
