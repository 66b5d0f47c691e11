"""Two CPU ranks through the real launcher."""

import json

import pytest
import torch
from helpers import launch, logged, picture, weights

STAGES = "train/stage2_ground.py train/stage3_chat.py train/stage4_refer.py --recipe tiny engine.precision=fp32"
# Three samples a step leave a rank with no image, region, phrase, mask or sample at all in many steps.
UNEVEN = (
    "ground.batch=3 chat.batch=3 refer.batch=3 ground.samples=15 chat.samples=27 refer.samples=15 engine.row_tokens=1"
)
# The sampler is wide enough for ZeRO-3 to shard it.
FULL = "chat.train.llm=1e-4 chat.train.tower=1e-4 model.head.threshold=0.02 model.sampler.width=320"
COMMAND = f"{STAGES} {UNEVEN} {FULL}"


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    run = tmp_path_factory.mktemp("one") / "run"
    launch(COMMAND, run)
    return run


def assert_same_training(run, reference):
    for stage in ("stage2_ground", "stage3_chat", "stage4_refer"):
        for key, kind in [("loss", "train"), ("gradient_norm", "train"), ("language_loss", "validation")]:
            assert logged(run / stage, key, kind) == pytest.approx(logged(reference / stage, key, kind), rel=2e-3)
    ours, theirs = (weights(one / "stage4_refer/model") for one in (run, reference))
    assert ours.keys() == theirs.keys()
    assert torch.cat([(ours[name] - theirs[name]).flatten() for name in ours]).abs().mean() < 1e-5


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_two_ranks_match_one(one_rank, tmp_path, zero):
    launch(f"{COMMAND} engine.zero={zero}", tmp_path, ranks=2, timeout=400)
    assert_same_training(tmp_path, one_rank)


def test_a_run_resumes_on_other_ranks_and_sharding(one_rank, tmp_path):
    launch(f"{COMMAND} engine.zero=2 engine.stop_after=2", tmp_path, ranks=2)
    launch(f"{COMMAND} engine.zero=3 engine.stop_after=6", tmp_path, ranks=2)
    launch(COMMAND, tmp_path)
    assert_same_training(tmp_path, one_rank)


def test_a_bad_record_on_one_rank_ends_all_with_its_name(tmp_path):
    picture().save(tmp_path / "good.png")
    (tmp_path / "bad.png").write_bytes((tmp_path / "good.png").read_bytes()[:200])
    talk = [{"from": "human", "value": "?"}, {"from": "gpt", "value": "!"}]
    (tmp_path / "chat.json").write_text(
        json.dumps([{"image": f"{name}.png", "conversations": talk} for name in ("good", "bad")])
    )
    settings = f"--data {tmp_path}/chat.json data.validation_share=0 chat.batch=2"
    done = launch(f"train/stage3_chat.py --recipe tiny {settings}", tmp_path / "run", ranks=2, check=False, timeout=200)
    assert done.returncode and "chat.json: record 2" in done.stderr and "bad.png: cannot read" in done.stderr
