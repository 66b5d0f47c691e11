import numpy as np
import pytest
import torch
import transformers
from helpers import build_network, picture, read_row
from PIL import Image, ImageOps

from deixis.model import DeixisError, GroundedModel
from deixis.model.config import ModelConfig
from deixis.model.conversation import Target, Turn, locate_turn
from deixis.model.encoded_image import EncodedImage
from deixis.model.frames import cut_to_image, fit_square
from deixis.model.markup import read_boxes
from deixis.model.nets.families import tower_side
from deixis.model.network import GroundedNetwork

QUESTION = "What is on the table?"


def stock_inputs(processor, image, **options):
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=text, images=[image], return_tensors="pt", **options)


def assert_equals_transformers(network, image, stock_image, **options):
    source = network.config.backbone
    stock = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(source)
    inputs = stock_inputs(processor, stock_image, **options)
    row, _, states = read_row(network, [(image, [[Turn([QUESTION])]])], finished=False)
    assert row.ids.tolist() == inputs["input_ids"][0].tolist()
    base = network.tokens.first
    with torch.no_grad():
        torch.testing.assert_close(
            network.logits(states)[:, :base], stock(**inputs).logits[0, :, :base], atol=2e-3, rtol=1e-4
        )
    return stock, processor, inputs


@pytest.mark.parametrize("size", [(90, 50), (31, 200), (1, 1)])
def test_untrained_idefics3_has_transformers_logits(network, size):
    assert_equals_transformers(network, picture(*size), picture(*size), do_image_splitting=False)


def test_untrained_llava_has_transformers_logits_for_the_padded_image(tiny):
    network, image = build_network(tiny, "llava"), picture(64, 32)
    mean = tuple(round(255 * value) for value in network.backbone.processor.image_processor.image_mean)
    assert_equals_transformers(network, image, ImageOps.pad(image, (64, 64), color=mean))


@pytest.mark.parametrize("family", ["qwen2.5", "qwen3"])
def test_untrained_qwen_has_transformers_logits_and_answer(tiny, family):
    network, image = build_network(tiny, family, image_side=48), picture()
    square = image.resize((48, 48), Image.Resampling.BICUBIC)
    stock, processor, inputs = assert_equals_transformers(network, image, square, do_resize=False)
    banned = [*network.codec.control_ids, *range(network.tokens.first, 272)]
    answer = stock.generate(**inputs, max_new_tokens=12, do_sample=False, suppress_tokens=banned)
    network.freeze()
    reply = GroundedModel(network).chat(image, QUESTION, max_new_tokens=12, min_new_tokens=12)
    assert reply.text == processor.decode(answer[0, -12:]).strip()


@pytest.mark.parametrize("family", ["qwen2.5", "qwen3"])
def test_qwen_gives_text_without_an_image_plain_positions(tiny, family):
    network = build_network(tiny, family, image_side=16)
    stock = transformers.AutoModelForImageTextToText.from_pretrained(tiny(family))
    row, _, states = read_row(network, [(None, [[Turn([QUESTION], ["A cup."])]])])
    base = network.tokens.first
    torch.testing.assert_close(network.logits(states)[:, :base], stock(row.ids[None]).logits[0, :, :base])


@pytest.mark.parametrize(("family", "written"), [("qwen2.5", "[8, 16, 24, 31]"), ("qwen3", "[250, 500, 750, 999]")])
def test_qwen_writes_and_reads_boxes_in_its_own_convention(tiny, family, written):
    codec, box = build_network(tiny, family, image_side=32, style="text").codec, (100, 100, 300, 200)
    assert written in codec.decode(codec.encode([locate_turn("cup", [Target(box)])], (400, 200), finished=True).ids)
    assert read_boxes(written, (400, 200), codec.bins)[0][0] == pytest.approx(box, abs=400 / codec.bins)


@pytest.mark.parametrize(("family", "side", "cause"), [("qwen3", 30, "multiple of 8"), ("llava", 32, "for Qwen-VL")])
def test_an_image_side_that_the_backbone_cannot_take_is_refused(tiny, family, side, cause):
    with pytest.raises(DeixisError, match=cause):
        tower_side(tiny(family), side)


def test_joined_backbone_has_its_language_models_logits(tiny):
    network = build_network(tiny, "llama", "siglip")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama"))
    row, _, states = read_row(network, [(None, [[Turn([QUESTION], ["A cup."])]])])
    base = network.tokens.first
    torch.testing.assert_close(network.logits(states)[:, :base], stock(row.ids[None]).logits[0, :, :base])


def test_real_smolvlm_has_transformers_logits_and_answer(tiny, photographs):
    network = GroundedNetwork(ModelConfig(sam=tiny("sam2"), second_encoder=None))
    image = Image.open(photographs / "coffee.png")
    stock, processor, inputs = assert_equals_transformers(network, image, image, do_image_splitting=False)
    answer = stock.generate(**inputs, max_new_tokens=10, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    expected = processor.decode(answer, skip_special_tokens=True).strip()
    assert GroundedModel(network).chat(image, QUESTION, max_new_tokens=10).text == expected != ""


@pytest.mark.parametrize("fit", ["stretch", "pad-centre", "pad-corner"])
@pytest.mark.parametrize("size", [(400, 100), (90, 300)])
def test_coordinates_survive_resizing_and_padding(fit, size):
    image = Image.new("RGB", size)
    image.paste("white", [round(share * side) for share, side in zip((0.6, 0.1, 0.8, 0.3), size * 2, strict=True)])
    square = fit_square(image, 128, fit, [0, 0, 0], Image.Resampling.BILINEAR)
    maps = torch.tensor(np.array(square)).permute(2, 0, 1)[None].float()
    y, x = ((cut_to_image(maps, [size], 128, fit)[0, 0] > 127).nonzero() + 0.5).mean(0) / 128
    assert (float(x), float(y)) == pytest.approx((0.7, 0.2), abs=0.015)


@pytest.mark.parametrize("size", [(160, 80), (80, 160)])
def test_dense_features_change_where_the_image_does(any_network, size):
    plain, spotted = Image.new("RGB", size, "grey"), Image.new("RGB", size, "grey")
    spotted.paste("red", (size[0] * 6 // 8, size[1] * 2 // 8, size[0] * 7 // 8, size[1] * 3 // 8))
    change = (EncodedImage(any_network, spotted).dense - EncodedImage(any_network, plain).dense)[0]
    for channels in change.split(any_network.tower.width, -1):
        row, column = divmod(int(channels.norm(dim=-1).argmax()), 8)
        assert abs(row - 2) <= 1 and abs(column - 6) <= 1


def test_the_towers_plain_attention_in_bf16_stays_near_fp32(any_network):
    exact = EncodedImage(any_network, picture()).tower
    any_network.place(torch.device("cpu"), torch.float32, torch.bfloat16)
    assert 0 < (EncodedImage(any_network, picture()).tower - exact).norm() < 0.03 * exact.norm()


def test_a_plain_language_model_is_refused_with_the_remedy(tiny):
    with pytest.raises(DeixisError, match=r"also set model\.tower"):
        build_network(tiny, "llama")
