import json
import shutil

import pytest
import torch
from helpers import exact_on_cpu, logged, weights

from deixis.model import DeixisError
from deixis.model.checkpoint import load_network
from deixis.model.config import Part
from deixis.model.network import GroundedNetwork
from deixis.train.recipe import load_recipe
from deixis.train.run_folder import RunFolder

FP32, QUIET = "engine.precision=fp32", "data.max_validation_images=0"


def snapshot(network):
    return {name: one.detach().cpu().clone() for name, one in network.named_parameters()}


@pytest.mark.parametrize(
    "stage, overrides, expected",
    [
        ("align", [], {"projector"}),
        ("ground", [], {"projector", "tokens", "head", "sam_decoder"}),
        ("ground", ["ground.train.sam_decoder=0", "ground.train.tower=1e-3"], {"tower", "projector", "tokens", "head"}),
        ("chat", [], {"projector", "tokens", "head", "lora"}),
        ("chat", ["chat.train.lora=0", "chat.train.llm=1e-3"], {"projector", "tokens", "head", "llm"}),
        ("refer", [], {"sampler", "prompt_path", "lora"}),
    ],
)
def test_exactly_the_intended_parts_change(train, tiny_run, tmp_path, monkeypatch, stage, overrides, expected):
    from deixis.train.trainer import StageTrainer

    real, changed = StageTrainer.train, set()

    def watched(trainer, steps):
        network = trainer.engine.network
        part_of = {one: part for part in Part.__args__ for one in network.parameters_of(part).values()}
        before = snapshot(network)
        taken = real(trainer, steps)
        moved = (one for name, one in network.named_parameters() if not torch.equal(one.cpu(), before[name]))
        changed.update(part_of.get(one, "an encoder") for one in moved)
        return taken

    monkeypatch.setattr(StageTrainer, "train", watched)
    init = RunFolder(tiny_run).latest_model(before=stage)
    run = train(stage, tmp_path, FP32, QUIET, *overrides, init=init)
    assert changed == expected

    # What the stage left frozen reaches its result bit for bit.
    model = RunFolder(run).model(stage)
    network, stored = load_network(model, torch.float32), weights(model)
    trained = {name for part in expected for name in network.parameters_of(part)}
    carried = {name: tensor for name, tensor in (weights(init) if init else {}).items() if name not in trained}
    assert stored.keys() == trained | carried.keys()
    assert all(torch.equal(stored[name], tensor) for name, tensor in carried.items())


def test_the_literal_command_runs_all_stages_with_logs_and_pictures(tiny_run):
    history = json.loads((tiny_run / "stage4_refer/model/training.json").read_text())
    assert [entry["stage"] for entry in history] == ["align", "ground", "chat", "refer"]
    assert (tiny_run / "stage5_field/field/field.json").exists()
    for stage in tiny_run.glob("stage[1-4]*"):
        assert logged(stage, "samples") == [8, 16, 24, 32]
        assert logged(stage, "language_loss", "validation") and any(stage.glob("pictures/*.jpg"))
        assert any(stage.glob("tensorboard/events*"))
    assert min(logged(tiny_run / "stage2_ground", "dice")) > 0


@pytest.mark.parametrize("engine", ["{zero: 1}", "{zero: 2, precision: bf16}", "{zero: 3, precision: bf16}"])
def test_a_resumed_run_ends_with_the_same_weights(train, tmp_path, engine):
    settings = [f"engine={engine}", QUIET, "ground.samples=16", "refer.samples=40"]
    whole = train("ground refer", tmp_path / "whole", *settings)
    for stop in (1, 3):
        train("ground refer", tmp_path / "broken", *settings, f"engine.stop_after={stop}")
    (checkpoint,) = (tmp_path / "broken/stage4_refer").glob("checkpoint-*")
    assert {path.suffix for path in checkpoint.iterdir()} == {".safetensors", ".json"}
    broken = train("ground refer", tmp_path / "broken", *settings)
    torch.testing.assert_close(*(weights(run / "stage4_refer/model") for run in (whole, broken)), **exact_on_cpu)
    assert logged(broken / "stage4_refer", "step") == [1, 2, 3, 4, 5]


@pytest.fixture(scope="module")
def plain_losses(train, tmp_path_factory):
    run = train("chat", tmp_path_factory.mktemp("plain"), FP32, QUIET)
    return logged(run / "stage3_chat") + logged(run / "stage3_chat", "gradient_norm")


@pytest.mark.parametrize(
    "engine",
    [
        "{row_tokens: 1, cache_gb: 0, workers: 1}",
        "{zero: 1, row_tokens: 1, checkpoint_activations: true}",
        "{zero: 2, row_tokens: 1, offload_optimizer: true}",
        "{zero: 3, row_tokens: 1, checkpoint_activations: true}",
        "{zero: 3, row_tokens: 1, offload_optimizer: true, offload_parameters: true}",
        pytest.param("{compile: true, checkpoint_activations: true}", marks=pytest.mark.slow),
    ],
)
def test_engine_settings_do_not_change_what_is_learned(train, tmp_path, plain_losses, engine):
    stage = train("chat", tmp_path, FP32, QUIET, f"engine={engine}") / "stage3_chat"
    assert logged(stage) + logged(stage, "gradient_norm") == pytest.approx(plain_losses, rel=1e-3)


@pytest.mark.parametrize(
    "model",
    ["{backbone: 'tiny:llava', sam: 'tiny:sam', style: text}", "{backbone: 'tiny:llama', tower: 'tiny:siglip'}"],
)
def test_other_backbones_learn(train, tmp_path, model):
    stage = (
        train(
            "chat",
            tmp_path,
            f"model={model}",
            "chat.samples=160",
            "chat.train.lora=1e-2",
            "data.max_validation_images=1",
        )
        / "stage3_chat"
    )
    losses = logged(stage, "language")
    assert sum(losses[-3:]) < 0.85 * sum(losses[:3])


def test_finetune_splits_by_image_keeps_the_best_and_scores_it(train, tiny_release, photographs, tmp_path, monkeypatch):
    from deixis.train.validation import Validation

    merits = iter([1, 3, 2])
    monkeypatch.setattr(Validation, "merit", lambda _: next(merits))
    settings = ["ground.samples=24", "ground.batch=8", "ground.validations=3", "ground.tasks.tile=0"]
    options = {"recipe": "finetune", "init": tiny_release, "data": [photographs / "train.json"]}
    train("ground", tmp_path, *settings, "engine.stop_after=2", **options)
    second_step = weights(tmp_path / "stage2_ground/checkpoint-00000002")
    model = train("ground", tmp_path, *settings, **options) / "stage2_ground/model"
    *earlier, entry = json.loads((model / "training.json").read_text())
    assert (len(earlier), entry["steps"], entry["images"], entry["validation_images"]) == (4, 2, 4, 1)
    assert {"box_iou", "mask_iou", "named"} <= entry["scores"].keys()
    assert all(torch.equal(tensor, weights(model)[name]) for name, tensor in second_step.items())


def test_a_finished_run_is_not_run_again_even_after_a_move(train, tiny_run, tmp_path, monkeypatch):
    moved = shutil.copytree(tiny_run, tmp_path / "moved")
    monkeypatch.setattr(GroundedNetwork, "__init__", lambda *_: pytest.fail("a model was loaded"))
    train("align ground chat refer field", moved)
    assert logged(moved / "stage4_refer", "time") == logged(tiny_run / "stage4_refer", "time")


def test_a_changed_recipe_or_changed_data_is_refused(train, photographs, tmp_path):
    data = shutil.copytree(photographs, tmp_path / "data")
    train("align", tmp_path / "run", "engine.stop_after=1", data=[data])
    with pytest.raises(DeixisError, match=r"align\.batch was 8, and is now 4"):
        train("align", tmp_path / "run", "align.batch=4", data=[data])
    with pytest.raises(DeixisError, match="stage1_align is unfinished"):
        train("ground", tmp_path / "run", data=[data])
    (data / "train.json").write_text((data / "train.json").read_text().replace("tabby", "ginger"))
    with pytest.raises(DeixisError, match=r"data_parts\.train\.train\.json was"):
        train("align", tmp_path / "run", data=[data])


def test_a_folder_is_never_shared(train, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(DeixisError, match="not empty"):
        train("align", tmp_path)
    (other := RunFolder(tmp_path / "run")).claim()
    with pytest.raises(DeixisError, match="another run"):
        train("align", other.path)


def test_mistakes_are_found_before_any_model_loads(train, photographs, tmp_path, monkeypatch):
    monkeypatch.setattr(GroundedNetwork, "__init__", lambda *_: pytest.fail("a model was loaded"))
    with pytest.raises(DeixisError, match="stage4_refer: it needs the tokens"):
        train("align refer", tmp_path)
    with pytest.raises(DeixisError, match="stage1_align: the data has nothing for its tasks"):
        train("align", tmp_path, data=[photographs / "chat.json"])
    with pytest.raises(DeixisError, match="nowhere"):
        train("align field", tmp_path, "field.scene=nowhere")


def test_stage_5_is_skipped_without_a_scene(train, tmp_path, capsys):
    assert load_recipe("finetune").field.scene is None
    train("field", tmp_path, recipe="finetune")
    assert "stage5_field: skipped" in capsys.readouterr().err
