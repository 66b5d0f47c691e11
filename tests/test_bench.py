"""That both sides of each benchmark do the same work. Speed itself is for `deixis bench` to judge."""

import json

import pytest
import torch
from helpers import shell

from deixis.model import generation
from deixis.model.nets.sampler import SamplerBlock

TINY = ("--sam", "tiny:sam2", "--second-encoder", "tiny:dino", "--steps", 1, "--tokens", 6, "--regions", 3)


@pytest.mark.parametrize(
    ("name", "backbone"), [("train", "tiny:llava"), ("train", "tiny:qwen3"), ("train-chat", "tiny:idefics3")]
)
def test_both_sides_of_a_training_benchmark_have_the_same_loss(name, backbone):
    result = json.loads(shell(f"deixis bench {name} --backbone {backbone} --images 2 --steps 1 --json").stdout)
    ours, stock = result["deixis"], result["baseline"]
    # The stock softmax also covers the tiny vocabulary's padding rows.
    assert ours["first_loss"] == pytest.approx(stock["first_loss"], rel=1e-2)
    assert result["ratio"] == ours["samples_per_second"] / stock["samples_per_second"]


@pytest.mark.parametrize("backbone", ["tiny:idefics3", "tiny:llava", "tiny:qwen2.5"])
@pytest.mark.parametrize(
    ("name", "unit", "count"), [("decode", "tokens", 6), ("describe", "regions", 3), ("ground", "phrases", 3)]
)
def test_an_inference_benchmark_reports_the_work_that_it_was_given(command, backbone, name, unit, count):
    result = command("bench", name, "--backbone", backbone, *TINY)
    assert result["workload"][unit] == count
    assert result["ratio"] == result["baseline"]["seconds"] / result["deixis"]["seconds"]


def test_a_wrong_decoder_fails_its_benchmark(command, monkeypatch):
    monkeypatch.setattr(generation, "_choose", lambda logits, _: logits.topk(9).indices[:, -1])
    assert "the two sides disagree" in command("bench", "decode", "--backbone", "tiny:llava", *TINY)


def test_a_wrong_sampler_fails_its_benchmark(command, monkeypatch):
    arguments, real = ("bench", "sampler", "--regions", 1, "--steps", 1), SamplerBlock.forward
    assert command(*arguments)["agreement"]["difference"] < 0.01
    monkeypatch.setattr(SamplerBlock, "forward", lambda *inputs: real(*inputs[:-1], torch.zeros_like(inputs[-1])))
    assert "the two sides disagree" in command(*arguments)
