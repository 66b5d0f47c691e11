import json
import shutil
import sys

import numpy as np
import pytest
import torch
from helpers import picture, shell, weights
from safetensors.torch import save_file

from deixis.model import DeixisError, GroundedModel, Region, tensors
from deixis.model.checkpoint import load_network
from deixis.train.release import release


def outputs(model):
    (found,) = model.ground(picture(), ["cup"], threshold=0)
    captions = model.describe(picture(), [Region.point(20, 20, snap=True), Region.box(5, 5, 80, 40)], 8)
    return captions, [[*one.box, one.score, int(one.mask.sum())] for one in found.instances[:5]]


def assert_same(first, second):
    assert first[0] == second[0] and first[1]
    np.testing.assert_allclose(first[1], second[1], rtol=5e-3, atol=1e-3)


def load(folder):
    return GroundedModel.from_pretrained(folder, device="cpu", precision="fp32")


def test_a_moved_release_gives_the_same_outputs_in_a_new_process_without_deepspeed(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    expected = outputs(GroundedModel(load_network(run / "stage4_refer/model", torch.float32)))
    assert json.loads(shell(f"deixis release {run} --out {tmp_path}/release --json").stdout)["bytes"] > 0
    shutil.rmtree(run)
    moved = (tmp_path / "release").rename(tmp_path / "elsewhere")
    assert not any(str(tmp_path) in path.read_text() for path in moved.rglob("*") if path.suffix in (".json", ".md"))
    assert (moved / "tokenizer/tokenizer.json").exists() and "| refer |" in (moved / "README.md").read_text()
    program = (
        "import json, sys; sys.path.append('tests'); from test_release import load, outputs;"
        f"print(json.dumps([outputs(load('{moved}')), 'deepspeed' in sys.modules]))"
    )
    loaded, imported = json.loads(shell(f'{sys.executable} -c "{program}"').stdout)
    assert_same(loaded, expected)
    assert not imported


def test_a_half_size_release_has_its_notes_and_trains_on(command, train, tiny_run, tmp_path):
    (tmp_path / "notes.md").write_text("## Limits\r\n\r\nIt knows one cup.\r\n", encoding="utf-8-sig")
    command("release", tiny_run, "--out", tmp_path / "half", "--half", "--notes", tmp_path / "notes.md")
    whole, half = weights(tiny_run / "stage4_refer/model"), weights(tmp_path / "half")
    torch.testing.assert_close(half, {name: tensor.half() for name, tensor in whole.items()})
    card = (tmp_path / "half/README.md").read_text()
    assert "\n## Limits\n\nIt knows one cup." in card and card.count("## Limits") == 1
    run = train("ground", tmp_path / "run", "data.max_validation_images=0", "ground.samples=8", init=tmp_path / "half")
    assert weights(run / "stage2_ground/model").keys() == whole.keys()


@pytest.mark.parametrize(
    "model",
    [
        "{}",
        "{backbone: 'tiny:llava'}",
        "{backbone: 'tiny:qwen3', image_side: 32}",
        "{backbone: 'tiny:llama', tower: 'tiny:siglip'}",
    ],
)
def test_a_merged_release_equals_its_adapters_and_trains_on(train, tmp_path, model):
    settings = [f"model={model}", "data.max_validation_images=0", "chat.samples=16", "refer.samples=16"]
    run = train("chat refer", tmp_path / "run", *settings)
    release(run, tmp_path / "adapters")
    release(run, tmp_path / "merged", merge=True)
    shutil.rmtree(run)
    assert not any(name.startswith(("language.", "projector.")) for name in weights(tmp_path / "merged"))
    assert_same(outputs(load(tmp_path / "merged")), outputs(load(tmp_path / "adapters")))

    # At a rate too small to matter, a further stage must reproduce what it starts from.
    still = "refer.train={sampler: 1e-12, prompt_path: 0, lora: 1e-12}"
    for name in ("merged", "adapters"):
        further = train("refer", tmp_path / f"from-{name}", *settings, still, init=tmp_path / name)
        assert_same(outputs(load(further / "stage4_refer/model")), outputs(load(tmp_path / name)))


@pytest.fixture
def copy(tiny_release, tmp_path):
    return shutil.copytree(tiny_release, tmp_path / "copy")


def test_a_missing_tensor_is_an_error(copy):
    stored = {name: tensor.clone() for name, tensor in weights(copy).items() if name != "tokens.input.weight"}
    save_file(stored, copy / "weights-00000.safetensors")
    with pytest.raises(DeixisError, match=r"1 missing tensors, the first being tokens\.input\.weight"):
        load(copy)


def test_a_damaged_or_newer_release_is_refused_by_name(copy):
    (copy / "weights-00000.safetensors").write_bytes(b"cut short")
    with pytest.raises(DeixisError, match=r"weights-00000\.safetensors: the file is damaged"):
        load(copy)
    (copy / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(DeixisError, match="format version 99 is newer"):
        load(copy)


def test_a_release_overwrites_nothing(tiny_run, copy):
    with pytest.raises(DeixisError, match="not empty"):
        release(tiny_run, copy)


def test_hub_models_are_pinned_to_a_commit():
    from deixis.model.hub import pin

    name, commit = pin("facebook/sam2.1-hiera-tiny").split("@")
    assert name == "facebook/sam2.1-hiera-tiny" and len(commit) == 40 and pin(f"{name}@{commit}") == f"{name}@{commit}"


def test_tensors_are_sharded(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "SHARD_BYTES", 80)
    written = {str(index): torch.randn(10) for index in range(5)}
    tensors.write_tensors(tmp_path, "weights", written.items())
    assert len(list(tmp_path.iterdir())) == 3
    torch.testing.assert_close(weights(tmp_path), written)
