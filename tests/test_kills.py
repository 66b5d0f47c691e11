"""Real signals, launchers and nodes. Most are slow: `pytest -m slow tests/test_kills.py`."""

import json
import os
import random
import signal
import time
from contextlib import suppress

import psutil
import pytest
import torch
from helpers import launch, launcher, logged, picture, start, weights
from test_ranks import assert_same_training
from test_release import assert_same, load, outputs

from deixis.model import GroundedModel
from deixis.model.checkpoint import load_network
from deixis.train.ranks import free_port
from deixis.train.release import release

STAGES = "train/stage2_ground.py train/stage3_chat.py train/stage4_refer.py --recipe tiny"
LONG = "train/stage1_align.py --recipe tiny align.samples=800 align.validations=0 engine.workers=1"
SHORT = f"{STAGES} engine.precision=fp32 ground.samples=16 chat.samples=16 refer.samples=16"
slow = pytest.mark.slow


def wait_until(condition, process, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition() and process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def steps_logged(run):
    return sum(path.read_text().count('"train"') for path in run.glob("stage*/log.jsonl"))


def everyone(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def assert_all_end(processes):
    deadline = time.monotonic() + 25  # the launcher would kill a rank at 30 s
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, process.cmdline()
                time.sleep(0.1)


@slow
def test_twenty_kills_leave_the_weights_of_an_unbroken_run(tmp_path):
    lengths = "ground.samples=240 chat.samples=240 refer.samples=240 chat.validations=3 chat.keep=best"
    command, run = f"CUDA_VISIBLE_DEVICES= python {STAGES} {lengths} engine.save_minutes=0", tmp_path / "killed"
    assert start(f"{command} --out {tmp_path}/whole").wait() == 0
    rng, mid_save = random.Random(0), 0
    for kill in range(20):
        process, target = start(f"{command} --out {run}"), 4 * kill + rng.randint(1, 8)
        if kill == 0:  # while the data is being prepared
            wait_until(lambda: any(run.glob("data/.draft*")), process)
        else:
            old = set(run.glob("stage*/.draft*"))
            wait_until(lambda: steps_logged(run) >= target, process)  # noqa: B023
            if kill % 2:
                wait_until(lambda: set(run.glob("stage*/.draft*/*")) - old, process)  # noqa: B023
            else:
                time.sleep(rng.uniform(0, 0.5))
        os.killpg(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
        mid_save += any(run.glob("stage*/.draft*/"))
    print(f"{mid_save} of 20 kills were in the middle of a save")
    assert mid_save >= 5 and start(f"{command} --out {run}").wait() == 0
    for stage in ("stage2_ground", "stage3_chat", "stage4_refer"):
        folders = run / stage, tmp_path / "whole" / stage
        torch.testing.assert_close(*(weights(folder / "model") for folder in folders), atol=0, rtol=0)
        for key, kind in (("loss", "train"), ("rate_factor", "train"), ("language_loss", "validation")):
            assert logged(folders[0], key, kind) == logged(folders[1], key, kind)


@pytest.mark.parametrize("whom", ["launcher", *(pytest.param(one, marks=slow) for one in ("command", "all"))])
def test_sigterm_through_the_launcher_makes_both_ranks_save(tmp_path, whom):
    process = start(f"{launcher(2)} {LONG} --out {tmp_path}")
    wait_until(lambda: steps_logged(tmp_path) >= 3, process)
    processes = everyone(process)
    launching = [one for one in processes if "deepspeed.launcher.launch" in one.cmdline()]
    for one in {"launcher": launching, "command": processes[:1], "all": processes}[whom]:
        one.terminate()
    assert_all_end(processes)
    assert process.wait() != 0
    (checkpoint,) = tmp_path.glob("stage1_align/checkpoint-*")
    assert checkpoint.name == f"checkpoint-{steps_logged(tmp_path):08d}"


@slow
def test_when_one_rank_dies_all_end_with_an_error(tmp_path):
    process = start(f"{launcher(2)} {LONG} --out {tmp_path}")
    wait_until(lambda: steps_logged(tmp_path) >= 3, process)
    processes = everyone(process)
    next(one for one in processes if "--local_rank=1" in one.cmdline()).kill()
    assert_all_end(processes)
    assert process.wait() != 0


@slow
@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize("tuning", ["chat.train.llm=0", "chat.train.llm=1e-3 chat.train.lora=0 refer.train.lora=0"])
def test_uneven_ranks_finish_and_their_release_reloads(tmp_path, zero, tuning):
    uneven = "ground.batch=2 chat.batch=2 refer.batch=2 ground.samples=7 chat.samples=25 refer.samples=7"
    launch(f"{STAGES} {uneven} {tuning} engine.zero={zero}", tmp_path / "run", ranks=2, timeout=300)
    trained = GroundedModel(load_network(tmp_path / "run/stage4_refer/model", torch.float32))
    assert ("llm" in trained.network.trained) != ("lora" in trained.network.trained)
    release(tmp_path / "run", tmp_path / "release")
    assert_same(outputs(load(tmp_path / "release")), outputs(trained))
    assert all(tensor.numel() for tensor in weights(tmp_path / "release").values())


@slow
def test_a_rank_with_only_text_or_an_over_long_sample_keeps_step_with_the_other(tmp_path):
    picture().save(tmp_path / "photo.png")
    # The second question fits only until its image is expanded.
    talks = [[{"from": "human", "value": text}, {"from": "gpt", "value": "!"}] for text in ("?", "x" * 60, "Hello")]
    records = [{"image": "photo.png", "conversations": talk} for talk in talks[:2]] + [{"conversations": talks[2]}]
    (tmp_path / "chat.json").write_text(json.dumps(records))
    command = f"train/stage3_chat.py --recipe tiny --data {tmp_path}/chat.json data.validation_share=0 chat.batch=2"
    command += " chat.samples=20 model.max_tokens=100 engine.max_skipped=0.5 engine.precision=fp32"
    for ranks in (1, 2):
        assert "the limit is 100" in launch(command, tmp_path / str(ranks), ranks, timeout=200).stderr
    one, two = (tmp_path / name / "stage3_chat" for name in "12")
    assert logged(two, "skipped_samples")[-1] == 5 and logged(two) == pytest.approx(logged(one), rel=2e-3)


@pytest.fixture(scope="module")
def one_node(tmp_path_factory):
    launch(SHORT, run := tmp_path_factory.mktemp("one") / "run")
    return run


MEETING = "--node_rank {node} --master_addr 127.0.0.1 --master_port {port}"
NODES = {
    "hostfile": "deepspeed --hostfile {hosts} --no_ssh " + MEETING,
    "torchrun": "torchrun --nnodes 2 --nproc_per_node 1 " + MEETING,
    "srun": "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={node} SLURM_LOCALID=0 "
    "MASTER_ADDR=127.0.0.1 MASTER_PORT={port} python",
}


def start_nodes(kind, tmp_path, arguments):
    (hosts := tmp_path / "hosts").write_text("first slots=1\nsecond slots=1\n")
    command, port = f"CUDA_VISIBLE_DEVICES= {NODES[kind]} {arguments}", free_port()
    return [start(command.format(hosts=hosts, node=node, port=port), tmp_path / f"{node}.log") for node in (0, 1)]


@slow
@pytest.mark.parametrize("kind", NODES)
def test_two_nodes_match_one_and_prepare_data_once(one_node, tmp_path, kind):
    nodes = start_nodes(kind, tmp_path, f"{SHORT} --out {tmp_path}/run")
    assert [node.wait(300) for node in nodes] == [0, 0], (tmp_path / "0.log").read_text()[-3000:]
    assert_same_training(tmp_path / "run", one_node)
    assert len(list(tmp_path.glob("run/data/table-*"))) == 1 and "data:" not in (tmp_path / "1.log").read_text()


@slow
def test_nodes_that_do_not_share_the_folder_are_refused(tmp_path):
    nodes = start_nodes("torchrun", tmp_path, f"{SHORT} --out {tmp_path}/run{{node}}")
    assert all(node.wait(200) for node in nodes)
    assert "shared file system" in (tmp_path / "0.log").read_text()
