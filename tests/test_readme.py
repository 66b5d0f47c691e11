"""The README's commands, as written. Here the quick start has the tiny recipe; the real one is a slow test."""

import json
import re
import sys

import pytest
from helpers import ROOT, shell

from deixis.model import GroundedModel, Region

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def quickstart(folder, options=""):
    command = BLOCKS[0][1].strip().rpartition(".venv/bin/")[2]
    result = json.loads(shell(f"{command} {options} --json", cwd=folder, timeout=3000).stdout)
    page = (folder / result["page"]).read_text()
    assert page.count("<img") >= 20 and "Smoke test" in page
    return result


def test_the_readmes_commands_run(tmp_path):
    assert quickstart(tmp_path, "--recipe tiny")["smoke_test"]["named"]["count"] > 0
    (tmp_path / "train").symlink_to(ROOT / "train")
    for language, code in BLOCKS[2:]:
        if language == "python":
            (tmp_path / "example.py").write_text(code)
        shell(f"{sys.executable} example.py" if language == "python" else f"set -e\n{code}", cwd=tmp_path)
    assert (tmp_path / "runs/tiny-release/README.md").exists()


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / (target or page.name)
            assert linked.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)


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
