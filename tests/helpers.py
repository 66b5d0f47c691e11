import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from deixis.data.records import new_object, new_record
from deixis.model.attention import plan_attention
from deixis.model.config import HeadSettings, LoraSettings, ModelConfig, SamplerSettings
from deixis.model.encoded_image import EncodedImage
from deixis.model.network import Features, GroundedNetwork
from deixis.model.row import Group, pack
from deixis.model.tensors import TensorReader
from deixis.train.ranks import free_port

ROOT = Path(__file__).parents[1]
LAYERS = ["model", "data", "eval", "train", "scripts"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
exact_on_cpu = {} if torch.cuda.is_available() else {"atol": 0, "rtol": 0}
SAMPLER = SamplerSettings(width=16, points=64, centres=(16, 4), neighbours=4)


def build_network(tiny, backbone="idefics3", tower=None, sam="sam2", **settings):
    torch.manual_seed(0)
    config = ModelConfig(
        backbone=tiny(backbone),
        tower=tower and tiny(tower),
        sam=tiny(sam),
        second_encoder=tiny("dino"),
        sampler=SAMPLER,
        head=HeadSettings(width=16, image_blocks=1, phrase_blocks=1, seg_prompt=True),
        **settings,
    )
    return GroundedNetwork(config)


def as_if_trained(network):
    """Noise in every part that starts at zero, so that none can be left out unnoticed."""
    network.add_lora(LoraSettings(rank=4))
    network.trained = {"lora", "tokens", "head", "sampler", "prompt_path"}
    for part in sorted(network.trained):
        for parameter in network.parameters_of(part).values():
            parameter.data += 0.05 * torch.randn_like(parameter)
    return network


def record_with(*objects, size=(100, 60), **more):
    """Each object is a name and a box."""
    return new_record("test", "photo.png", size) | {"objects": [new_object(one[0], one[1:]) for one in objects]} | more


def mask_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def picture(width=90, height=50, seed=0):
    blobs = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(blobs).resize((width, height))


def read_row(network, items, finished=True, backend="sdpa"):
    """Pack (image, conversations) pairs into one row; give it with its features and last states."""
    codec, groups = network.codec, []
    for image, conversations in items:
        size = image.size if image else None
        groups.append(Group.of(size, [codec.encode(one, size, finished=finished) for one in conversations], codec))
    row = pack(groups, codec, network.config.sampler)
    seen = [EncodedImage(network, image) for image, _ in items if image]
    features = None
    if seen:
        sam = {index: one.sam for index, one in enumerate(seen)}
        features = Features(torch.cat([one.tower for one in seen]), torch.cat([one.dense for one in seen]), sam)
    embeddings = network.embed(row, features, with_regions=bool(row.regions))
    attend = plan_attention(row.layout, backend, network.dtype, network.device)
    return row, features, network.states(embeddings, row.layout, attend)


def environment():
    """With this Python's programs first on the path, and without the variables of this process's own rank."""
    hidden = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    kept = {name: value for name, value in os.environ.items() if name not in hidden}
    return kept | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{kept['PATH']}"}


def shell(command, check=True, timeout=600, cwd=ROOT):
    done = subprocess.run(
        command, shell=True, cwd=cwd, env=environment(), capture_output=True, text=True, timeout=timeout
    )
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done


def start(command, log=None):
    """In the background, as the leader of a process group."""
    command = f"exec env {command}" + (f" > {log} 2>&1" if log else "")
    return subprocess.Popen(command, shell=True, cwd=ROOT, env=environment(), start_new_session=True)


def launcher(ranks):
    """Several ranks are always CPU ranks."""
    return f"{'CUDA_VISIBLE_DEVICES= ' * (ranks > 1)}deepspeed --num_gpus {ranks} --master_port {free_port()}"


def launch(arguments, out, ranks=1, **options):
    return shell(f"{launcher(ranks)} {arguments} --out {shlex.quote(str(out))}", **options)


def code_blocks(page, languages):
    """The contents of a Markdown file's fenced blocks whose language matches that pattern."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.M)
    return [code for language, code in blocks if re.fullmatch(languages, language)]


def weights(folder):
    return dict(TensorReader(folder, "weights"))


def logged(stage_folder, key="loss", kind="train"):
    lines = map(json.loads, (stage_folder / "log.jsonl").read_text().splitlines())
    return [line[key] for line in lines if line["kind"] == kind]
