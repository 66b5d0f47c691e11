"""The README's commands, as written. Here the quick start has the tiny recipe; the real one is a slow test."""

import json
import sys

import pytest
import skimage.data
from helpers import ROOT, code_blocks, shell

from deixis.model import GroundedModel, Region

README = ROOT / "README.md"


def quickstart(folder, options=""):
    assert "deixis quickstart" in code_blocks(README, "bash")[0]
    result = json.loads(shell(f"deixis quickstart {options} --json", cwd=folder, timeout=3000).stdout)
    page = (folder / result["page"]).read_text()
    assert page.count("<img") >= 20 and "Smoke test" in page
    return result


def test_the_readmes_commands_run(tmp_path):
    assert quickstart(tmp_path, "--recipe tiny")["smoke_test"]["named"]["count"] > 0
    (tmp_path / "train").symlink_to(ROOT / "train")
    for code in code_blocks(README, "bash|python"):
        if code in code_blocks(README, "python"):
            (tmp_path / "example.py").write_text(code)
            shell(f"{sys.executable} example.py", cwd=tmp_path)
        elif "pip install" not in code:  # .ci/run and test_install.py run those
            shell(f"set -e\n{code}", cwd=tmp_path)
    assert (tmp_path / "runs/tiny-release/README.md").exists()


@pytest.mark.slow
def test_the_real_quick_start_keeps_what_the_shipped_checkpoint_knows(tmp_path):
    result = quickstart(tmp_path)
    assert "wheel" in result["matches"][0]["caption"] and result["smoke_test"]["mask_iou"]["value"] > 0.5
    model, photo = GroundedModel.from_pretrained(tmp_path / result["release"]), skimage.data.coffee()
    cups, cats = model.ground(photo, ["cup", "cat"])
    assert cups.instances and not cats.instances
    assert "spoon" in model.describe(photo, [Region.point(360, 280)])[0]
    assert model.chat(photo, "Describe the image briefly.", grounded=True).groundings
