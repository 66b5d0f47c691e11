"""The README's commands, as written. Here the quick start has the tiny recipe; the real one is a slow test."""

import json
import sys

import pytest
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
def test_the_real_quick_start_learns_its_photographs(tmp_path):
    result = quickstart(tmp_path)
    assert result["matches"][0]["caption"] == "wheel"
    model, folder = (
        GroundedModel.from_pretrained(tmp_path / result["release"]),
        tmp_path / "out/quickstart/run/data/demo",
    )
    coins, cats = model.ground(folder / "coins.png", ["coin", "cat"])
    assert 22 <= len(coins.instances) <= 26 and not cats.instances
    assert model.describe(folder / "coffee.png", [Region.point(360, 280), Region.box(171, 17, 411, 308)]) == [
        "spoon",
        "cup",
    ]
    assert model.chat(folder / "coffee.png", "Describe the image briefly.", grounded=True).groundings
