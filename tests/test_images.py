import numpy as np
import pytest
from helpers import picture
from PIL import Image

from deixis.model import DeixisError
from deixis.model.image import load_image, load_mask


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture().transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    for source in (tmp_path / "a.png", Image.open(tmp_path / "a.png")):
        assert np.array_equal(load_image(source), picture())


def test_every_form_of_one_grey_image_is_the_same(tmp_path):
    grey = np.array(picture().convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for form in (tmp_path / "deep.png", grey / 255, grey[..., None], Image.fromarray(grey).convert("LA")):
        assert np.array_equal(load_image(form), np.dstack([grey] * 3))


def test_transparency_is_white():
    assert load_image(np.zeros((1, 1, 4), np.uint8)).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA"])
def test_mask_files(tmp_path, mode):
    mask = np.tri(20, 30, dtype=bool)
    Image.fromarray(mask).convert(mode).save(tmp_path / "mask.png")
    assert np.array_equal(load_mask(tmp_path / "mask.png"), mask)


def test_bad_images_are_named(tmp_path):
    (tmp_path / "text.jpg").write_text("no picture")
    for source, cause in [
        (tmp_path / "text.jpg", "text.jpg: cannot read"),
        (np.zeros((3, 9, 9), np.uint8), "shape"),
        (7, "not int"),
    ]:
        with pytest.raises(DeixisError, match=cause):
            load_image(source)
