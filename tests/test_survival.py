"""Runs that are stopped, damaged or fed bad samples, in this process. `test_kills.py` has the real kills."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import exact_on_cpu, logged, picture, weights

from deixis.data.schedule import Schedule
from deixis.model import DeixisError, tensors
from deixis.model.network import GroundedNetwork
from deixis.train import validation

SETTINGS = ("align.samples=40", "align.validations=2", "align.keep=best", "engine.save_minutes=0")
MODEL = "stage1_align/model"


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    return train("align", tmp_path_factory.mktemp("unbroken"), *SETTINGS)


def assert_resumes(train, run, unbroken):
    train("align", run, *SETTINGS)
    torch.testing.assert_close(weights(run / MODEL), weights(unbroken / MODEL), **exact_on_cpu)
    for kind in ("train", "validation"):
        assert logged(run / "stage1_align", "step", kind) == logged(unbroken / "stage1_align", "step", kind)
    assert not [*run.rglob(".draft*"), *run.glob("*/checkpoint-*"), *run.glob("*/best-*")]


def on_call(monkeypatch, owner, name, number, action):
    """Do `action` just before that call of `owner.name`."""
    real, calls = getattr(owner, name), []

    def counted(*arguments, **options):
        calls.append(1)
        if len(calls) == number:
            action()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("weights-00000.safetensors", flip_a_bit),
        ("exp_avg-00000.safetensors", lambda path: os.truncate(path, 100)),
        ("exp_avg_sq-00000.safetensors", Path.unlink),
        ("progress.json", lambda path: path.write_text("")),
    ],
)
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(train, unbroken, tmp_path, capsys, file, damage):
    train("align", tmp_path, *SETTINGS, "engine.stop_after=4")
    older, newest = sorted(tmp_path.glob("stage1_align/checkpoint-*"))
    damage(newest / file)
    assert_resumes(train, tmp_path, unbroken)
    assert f"going back to {older.name}" in capsys.readouterr().err


def test_with_no_whole_checkpoint_the_user_decides(train, tmp_path):
    train("align", tmp_path, *SETTINGS, "engine.stop_after=1")
    flip_a_bit(damaged := tmp_path / "stage1_align/checkpoint-00000001/weights-00000.safetensors")
    with pytest.raises(DeixisError, match="not as it was written, and no older checkpoint is whole"):
        train("align", tmp_path, *SETTINGS)
    assert damaged.exists()


def test_a_disk_that_fills_during_a_save_leaves_the_last_checkpoint(train, unbroken, tmp_path, monkeypatch):
    def fill():
        raise OSError(errno.ENOSPC, "No space left on device")

    on_call(monkeypatch, tensors, "save_file", 5, fill)
    with pytest.raises(DeixisError, match="checkpoint-00000002: cannot write it: No space left"):
        train("align", tmp_path, *SETTINGS)
    assert [path.name for path in tmp_path.glob("stage1_align/checkpoint-*")] == ["checkpoint-00000001"]
    assert_resumes(train, tmp_path, unbroken)


@pytest.mark.parametrize(
    ("owner", "name", "call", "step"), [(GroundedNetwork, "embed", 2, 2), (validation, "score_record", 1, 4)]
)
def test_sigterm_saves_and_exits(train, unbroken, tmp_path, monkeypatch, owner, name, call, step):
    on_call(monkeypatch, owner, name, call, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        train("align", tmp_path, *SETTINGS, "engine.save_minutes=99", "engine.workers=1")
    assert max(tmp_path.glob("stage1_align/checkpoint-*")).name == f"checkpoint-{step:08d}"
    assert_resumes(train, tmp_path, unbroken)


def test_a_kill_before_the_folder_is_marked_does_not_block_it(train, tmp_path):
    (tmp_path / ".draft-12345678-run.json").touch()
    assert (train("align", tmp_path, "align.samples=8") / MODEL).exists()


@pytest.mark.parametrize("what", ["loss", "gradient"])
@pytest.mark.parametrize(
    "engine",
    [
        "{zero: 1, precision: fp32}",
        "{zero: 2, precision: bf16}",
        "{zero: 3, precision: fp32}",
        "{zero: 3, precision: bf16}",
    ],
)
def test_what_is_not_finite_is_never_saved_and_can_be_left_out(train, tmp_path, monkeypatch, what, engine):
    real, calls = GroundedNetwork.states, []

    def poisoned(*arguments):
        calls.append(states := real(*arguments))
        if len(calls) == 2 and what == "gradient":
            states.register_hook(lambda gradient: gradient * torch.inf)
        return states * (torch.nan if len(calls) == 2 and what == "loss" else 1)

    monkeypatch.setattr(GroundedNetwork, "states", poisoned)
    settings = f"engine={engine}", "engine.save_minutes=0", "align.validations=0"
    with pytest.raises(DeixisError, match=rf"step 2: the {what} is not finite.*\.json: .*skip_steps\.align=\[2\]"):
        train("align", tmp_path, *settings)
    train("align", tmp_path, *settings, "engine.skip_steps.align=[2]")
    assert [count > 0 for count in logged(tmp_path / "stage1_align", "labels")] == [True, False, True, True]
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / MODEL).values())


@pytest.fixture
def chats(tmp_path):
    """Forty images with a conversation each."""
    folder = tmp_path / "data"
    folder.mkdir()
    for index in range(40):
        picture(seed=index).save(folder / f"{index}.png")

    def write(**changed):
        texts = [changed.get(f"record{index}", ["?", "!"]) for index in range(40)]
        turns = [[{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(some)] for some in texts]
        records = [{"image": f"{index}.png", "conversations": some} for index, some in enumerate(turns)]
        (folder / "chat.json").write_text(json.dumps(records))
        return {"data": [folder / "chat.json"]}

    return folder, write


ONE_EPOCH = ("align.samples=null", "align.tasks.chat=1", "data.validation_share=0")


def test_a_few_bad_samples_are_named_counted_and_passed_over(train, chats, tmp_path, capsys):
    folder, write = chats
    (folder / "1.png").write_text("not a picture")
    os.truncate(folder / "2.png", 300)
    data = write(record3=["?", "long " * 900], record4=["?", "!", "More?", "long " * 900])
    train("align", tmp_path / "run", *ONE_EPOCH, "engine.max_skipped=0.06", "engine.stop_after=3", **data)
    stage = train("align", tmp_path / "run", *ONE_EPOCH, "engine.max_skipped=0.06", **data) / "stage1_align"
    said = capsys.readouterr().err
    assert "1 records skipped for an unreadable image" in said and "1.png: cannot read" in said
    assert "2 samples skipped" in said and logged(stage, "skipped_samples")[-1] == 2
    truncated, long, shortened = sorted(logged(stage, "cause", "fault"))
    assert "2.png: cannot read" in truncated and "record 4: the conversation needs" in long
    assert "record 5: a conversation lost its last 1 turns" in shortened
    assert all(cause in said for cause in (truncated, long, shortened))


def test_a_conversation_with_no_answer_to_learn_is_refused(train, chats, tmp_path):
    with pytest.raises(DeixisError, match=r"record 3: conversations: .* at least 2"):
        train("align", tmp_path / "run", *ONE_EPOCH, **chats[1](record2=["?"]))


@pytest.mark.parametrize(("length", "cause"), [(300, "samples were unusable"), (3, "records have an unreadable")])
def test_many_bad_images_stop_the_run(train, chats, tmp_path, length, cause):
    folder, write = chats
    for index in range(3):
        os.truncate(folder / f"{index}.png", length)
    with pytest.raises(DeixisError, match=rf"3 .*{cause}.*more than 5\.0%.*\d\.png"):
        train("align", tmp_path / "run", *ONE_EPOCH, **write())


def test_a_changed_photograph_is_refused_but_a_mended_or_copied_one_is_not(train, chats, tmp_path):
    (folder, write), whole = chats, (chats[0] / "2.png").read_bytes()
    os.truncate(folder / "2.png", 300)
    data, settings = write(), (*ONE_EPOCH, "align.epochs=2")
    train("align", tmp_path / "run", *settings, "engine.stop_after=5", **data)
    shutil.copyfile(folder / "7.png", tmp_path / "7.png")
    picture(seed=99).save(folder / "7.png")
    with pytest.raises(DeixisError, match=r"7\.png has changed"):
        train("align", tmp_path / "run", *settings, **data)
    shutil.copyfile(tmp_path / "7.png", folder / "7.png")
    (folder / "2.png").write_bytes(whole)
    assert logged(train("align", tmp_path / "run", *settings, **data) / "stage1_align", "skipped_samples")[-1] == 1


def test_64_ranks_share_a_million_samples_evenly_and_each_once():
    counts = np.random.default_rng(0).integers(1, 14, 143_000)
    schedule, seen, loads = Schedule(counts, 8192, int(counts.sum()), seed=0), np.zeros((len(counts), 13), int), []
    for step in range(schedule.steps):
        shares = schedule.shares(step, 64, image_cost=19)
        for visit in (visit for share in shares for visit in share):
            seen[visit.record, visit.start : visit.stop] += 1
        loads.append([sum(19 + visit.stop - visit.start for visit in share) for share in shares])
    assert counts.sum() > 10**6 and np.array_equal(seen, np.arange(13) < counts[:, None])
    assert (np.max(loads, 1) / np.mean(loads, 1))[:-1].max() < 1.05
