from functools import partial

import numpy as np
import pytest
import torch
import transformers
from helpers import mask_iou, picture
from PIL import Image, ImageDraw
from segment_anything import modeling as original

from deixis.model import DeixisError, Region
from deixis.model.nets.sam import Sam, to_mask

BOX = [20.0, 30, 90, 100]


def test_a_segment_anything_checkpoint_gives_that_packages_masks(tmp_path):
    torch.manual_seed(0)
    encoder = original.ImageEncoderViT(
        128, 16, embed_dim=32, depth=3, num_heads=2, norm_layer=partial(torch.nn.LayerNorm, eps=1e-6),
        use_rel_pos=True, window_size=3, global_attn_indexes=[1],
    )  # fmt: skip
    decoder = original.MaskDecoder(transformer_dim=256, transformer=original.TwoWayTransformer(2, 256, 8, 2048))
    model = original.Sam(encoder, original.PromptEncoder(256, (8, 8), (128, 128), 16), decoder).requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    torch.save(model.state_dict(), tmp_path / "anything.pth")

    sam, image = Sam(str(tmp_path / "anything.pth"), torch.float32), picture(128, 128)
    pixels = {"image": torch.tensor(np.array(image)).permute(2, 0, 1).float(), "original_size": (128, 128)}
    click = {"point_coords": torch.tensor([[BOX[:2]]]), "point_labels": torch.ones(1, 1)}
    for prompt, corners in [({"boxes": torch.tensor([BOX])}, BOX), (click, BOX[:2])]:
        (expected,) = model([pixels | prompt], multimask_output=True)
        logits, quality = sam.segment(
            sam.encode(image), image.size, torch.tensor(corners).view(1, -1, 2) / 128, several=True
        )
        torch.testing.assert_close(logits, expected["low_res_logits"], atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(quality, expected["iou_predictions"], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name, kind", [("sam", transformers.SamModel), ("sam2", transformers.Sam2Model)])
def test_masks_equal_transformers_own(tiny, name, kind):
    sam, image = Sam(tiny(name), torch.float32), picture(128, 128)
    stock = kind.from_pretrained(tiny(name))
    expected = stock(sam.encoder.prepare(image)[None], input_boxes=torch.tensor([[BOX]]), multimask_output=False)
    prompt = sam.encode(image), image.size, torch.tensor(BOX).view(1, 2, 2) / 128
    torch.testing.assert_close(sam.segment(*prompt)[0], expected.pred_masks[0], atol=1e-5, rtol=1e-4)
    assert not torch.allclose(
        sam.segment(*prompt, extra=torch.ones(32))[0], sam.segment(*prompt, extra=torch.zeros(32))[0]
    )


@pytest.mark.parametrize(
    "source", ["facebook/sam2.1-hiera-tiny", pytest.param("facebook/sam-vit-base", marks=pytest.mark.slow)]
)
def test_real_sam_outlines_a_disc_in_a_wide_image(source):
    image = Image.new("RGB", (600, 200), "white")
    ImageDraw.Draw(image).ellipse((430, 20, 530, 120), "red")
    sam = Sam(source, torch.float32)
    features = sam.encode(image)
    for region in (Region.point(480, 70), Region.box(428, 18, 532, 122)):
        assert (
            mask_iou(to_mask(sam.outline(features, image.size, region), image.size), np.array(image)[..., 1] == 0) > 0.9
        )


def test_a_checkpoint_that_holds_code_is_refused_unrun(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weight": Payload()}, tmp_path / "bad.pth")
    with pytest.raises(DeixisError, match=r"bad\.pth: not a segment-anything checkpoint"):
        Sam(str(tmp_path / "bad.pth"), torch.float32)
    assert not (tmp_path / "ran").exists()
