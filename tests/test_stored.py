"""What users stored must open whole, and what they are sent must not run code or reach outside its folder.

`stored/format-1.tar.xz` was written by release 0.1.0, with the outputs that it gave. It must never be made again.
"""

import json
import pickle
import shutil
import tarfile

import numpy as np
import pytest
import torch
from helpers import ROOT, logged, picture

from deixis.model import DeixisError, GroundedModel, LanguageField, Region


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(ROOT / "tests/stored/format-1.tar.xz") as archive:
        archive.extractall(tmp_path / "stored", filter="data")
    return tmp_path / "stored"


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_a_release_of_format_1_gives_what_it_gave(stored, expected):
    model = GroundedModel.from_pretrained(stored / "release", device="cpu", precision="fp32")
    photo = stored / "picture.png"
    assert model.chat(photo, "What?", max_new_tokens=8).text == expected["answer"]
    assert model.describe(photo, [Region.box(5, 5, 40, 30)], 8) == [expected["caption"]]
    (one,) = model.ground(photo, "cup", threshold=0, limit=1)[0].instances
    assert [*one.box, one.score] == pytest.approx([*expected["box"], expected["score"]], rel=1e-3)
    assert one.mask.sum() == pytest.approx(expected["area"], abs=3)


def test_a_run_of_format_1_resumes_as_it_would_have(train, stored, expected):
    stage = train("ground refer", stored / "run", *expected["overrides"]) / "stage4_refer"
    assert logged(stage) == pytest.approx(expected["losses"], rel=2e-3)
    assert json.loads((stage / "model/training.json").read_text())[-1]["steps"] == expected["kept_step"]


def test_a_run_of_format_1_on_a_folder_of_labels_resumes(train, tmp_path):
    for name, text in {"labels/a.txt": "0 0.5 0.5 0.4 0.4", "classes.txt": "dog", "notes.md": "mine"}.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(text)
    (tmp_path / "data/images").mkdir()
    picture().save(tmp_path / "data/images/a.png")
    train("ground", tmp_path / "run", "engine.stop_after=1", data=[tmp_path / "data"])
    # As release 0.1 recorded this folder, with the notes in its hash.
    edit(
        tmp_path / "run/stage2_ground/settings.json",
        lambda it: (it.pop("data_parts"), it.update(data="dce24fc9b1d77ff0")),
    )
    assert (train("ground", tmp_path / "run", data=[tmp_path / "data"]) / "stage2_ground/model").exists()


def test_a_field_of_format_1_gives_what_it_gave(stored, expected):
    field = LanguageField.load(stored / "field")
    np.testing.assert_allclose([match.center for match in field.query(expected["query"])], expected["centres"], 1e-4)
    assert field.render(expected["query"], "left.png").relevancy.mean() == pytest.approx(expected["relevancy"], 1e-3)


@pytest.mark.parametrize("file", ["release/config.json", "field/field.json", "run/run.json"])
def test_a_newer_format_is_refused_by_name(train, stored, file):
    edit(stored / file, lambda content: content.update(format_version=2))
    kind = file.partition("/")[0]
    opens = {"release": GroundedModel.from_pretrained, "field": LanguageField.load}
    with pytest.raises(DeixisError, match=f"{file}: format version 2 is newer"):
        opens.get(kind, lambda run: train("refer", run))(stored / kind)


@pytest.mark.parametrize("source", ["./../run/base/sam2", "{stored}/run/base/sam2", "field/../run/base/sam2", "./link"])
def test_a_release_or_field_cannot_name_a_model_outside_itself(stored, source, monkeypatch):
    monkeypatch.chdir(stored)
    source = source.format(stored=stored)
    edit(stored / "release/config.json", lambda content: content["model"].update(sam=source))
    edit(stored / "field/field.json", lambda content: content.update(embedder=source))
    for name, load in (("release", GroundedModel.from_pretrained), ("field", LanguageField.load)):
        (stored / name / "link").symlink_to(stored / "run/base/sam2")
        with pytest.raises(DeixisError, match=r"outside|neither a hub id"):
            load(stored / name)


def test_a_release_in_the_hubs_cache_may_link_to_its_blobs(stored):
    snapshot = shutil.copytree(stored / "release", stored / "models--a--b/snapshots/123")
    weights = next(snapshot.glob("base/sam/*.safetensors"))
    weights.symlink_to(weights.rename(stored / "models--a--b/blob"))
    assert GroundedModel.from_pretrained(snapshot).can_ground


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("kind", ["pickled weights", "remote code", "chat template", "embedder module"])
def test_loading_runs_no_code(stored, kind):
    trap, backbone = stored / "ran", stored / "release/base/backbone"
    program = f"open({str(trap)!r}, 'w')\nclass Own: pass\n"
    if kind == "pickled weights":
        (backbone / "model.safetensors").unlink()
        torch.save({"weight": Trap(trap)}, backbone / "pytorch_model.bin", pickle_module=pickle)
    elif kind == "remote code":
        (backbone / "own.py").write_text(program)
        edit(backbone / "config.json", lambda it: it.update(model_type="own", auto_map={"AutoConfig": "own.Own"}))
    elif kind == "chat template":
        escape = f"{{{{ lipsum.__globals__['__builtins__']['open']({str(trap)!r}, 'w') }}}}"
        (backbone / "chat_template.jinja").write_text(escape)
    else:
        (stored / "field/embedder/own.py").write_text(program)
        (stored / "field/embedder/modules.json").write_text('[{"idx": 0, "name": "0", "path": "", "type": "own.Own"}]')
    with pytest.raises(DeixisError):
        LanguageField.load(stored / "field") if "embedder" in kind else GroundedModel.from_pretrained(
            stored / "release"
        )
    assert not trap.exists()


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("release/config.json", lambda it: it["model"]["head"].update(width=10**9), "model.head.width"),
        ("release/config.json", lambda it: it["model"]["head"].update(width=32), "has shape"),
        ("field/field.json", lambda it: it["regions"].pop(), "does not fit"),
        ("field/field.json", lambda it: it["cameras"]["left.png"].pop("fx"), "cameras.left.png.fx"),
        ("field/field.json", lambda it: it["cameras"]["left.png"].update(width=10**9), "pixels"),
    ],
)
def test_a_description_that_does_not_fit_its_tensors_is_refused(stored, file, change, cause):
    edit(stored / file, change)
    with pytest.raises(DeixisError, match=cause):
        (LanguageField.load if "field" in file else GroundedModel.from_pretrained)((stored / file).parent)
