"""The manual's commands and examples, as written but on tiny models. `test_readme.py` runs the README's."""

import json
import re
import shlex
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import serving
import typer
import yaml
from eval_files import write_all
from helpers import ROOT, code_blocks, picture, shell

from deixis.data.sources import read_records
from deixis.model import GroundedModel
from deixis.scripts.cli import app
from deixis.train import entry, ranks
from deixis.train.recipe import load_recipe

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PLACEHOLDER = re.compile(r"(?<![\w.=-])[A-Z][A-Z_]*(?![\w=])")
# A public data set, a server that never ends, or a large model. The rest of such a block builds on it.
NEEDS_MORE = re.compile(r"deixis (data download|bench|quickstart)|--recipe (?!tiny|finetune |[A-Z])")
ENDLESS = ("deixis serve", "deixis field view")

model = serving.model


def as_typed(synopsis):
    """Without its comment and its optional parts."""
    line = re.sub(r" \[[^\[\]]*\]", "", synopsis.partition(" #")[0])
    return line.replace("...", "").strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_command_names_options_files_and_recipes_that_exist(page):
    text = page.read_text().replace("\\\n", "")
    for line in re.findall(r"(?:^|[`/ ])deixis ([a-z-][^`\n#&]*)", text, re.M):
        command = typer.main.get_command(app)
        for word in line.split():
            if hasattr(command, "commands") and re.fullmatch(r"[a-z][a-z-]*|BENCHMARK", word):
                assert word == "BENCHMARK" or word in command.commands, line
                command = command.commands["rec" if word == "BENCHMARK" else word]
        known = {name for one in command.params for name in (*one.opts, *one.secondary_opts)}
        if not hasattr(command, "commands"):
            assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", line)) <= {*known, "--help"}, line
    for pattern in re.findall(r"\b(?:model|data|eval|train|scripts|tests)/[\w/*]+\.py\b", text):
        assert any(ROOT.glob(pattern)), pattern
    for name, rest in re.findall(r"--recipe ([a-z][\w-]*)(?![\w./-])([^`\n#]*)", text):
        load_recipe(name, [word for word in as_typed(rest).split() if "=" in word and not PLACEHOLDER.search(word)])
    for code in code_blocks(page, "python"):
        exec("\n".join(re.findall(r"^from deixis\S+ import [\w, ]+", code, re.M)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], anchor


@pytest.fixture
def follow(command, train, tiny, tiny_release, monkeypatch):
    """Runs each command of a page whose placeholders all have a value, and gives how many those were."""
    monkeypatch.setenv("DEIXIS_MODEL", str(tiny_release))
    monkeypatch.setattr(ranks, "process_group", nullcontext)  # `train` has started one
    smaller = {
        "data label": f"--sam {tiny('sam2')} --captioner {tiny('idefics3')} --masks-per-image 1 --min-quality -9",
        "--llm": "--kind llm_chat",
        "field build": "embedder=tiny:bert clicks_per_side=2 min_mask_quality=0",
        "--recipe tiny": "engine.stop_after=1",
        "--recipe finetune": f"--init {tiny_release} ground.samples=16 ground.validations=1 ground.tasks.tile=0",
    }

    def run(line):
        program, *arguments = shlex.split(" ".join([line, *(more for key, more in smaller.items() if key in line)]))
        if program == "deixis":
            result = command(*arguments)
            assert isinstance(result, dict) and not result.get("problems"), (line, result)
        else:
            monkeypatch.setattr(sys, "argv", [*map(str, sorted(ROOT.glob(arguments[0]))), *arguments[1:]])
            entry.main(sys.argv[0])

    def follow(page, **values):
        values, count = {"RELEASE": tiny_release, **values}, 0
        for block in code_blocks(ROOT / "docs" / page, "bash|"):
            for line in map(as_typed, block.splitlines()):
                if NEEDS_MORE.search(line):
                    break
                made = {name: f"made{count}" + ".jsonl" * (name == "FILE") for name in re.findall(r"--out (\S+)", line)}
                runs_here = line.startswith(("deixis ", "deepspeed train/")) and not line.startswith(ENDLESS)
                if runs_here and set(PLACEHOLDER.findall(line)) <= {*values, *made}:
                    values.update(made)
                    run(PLACEHOLDER.sub(lambda found: shlex.quote(str(values[found[0]])), line))
                    count += 1
        return count

    return follow


def test_data(follow, photographs):
    assert follow("data.md", PATH=photographs / "val.json") >= 3
    classes, mixing = code_blocks(ROOT / "docs/data.md", "yaml")
    Path("recipe.yaml").write_text(mixing)
    assert load_recipe("recipe.yaml").data.train[1].weight == 3
    (row,) = map(json.loads, code_blocks(ROOT / "docs/data.md", "json"))
    Path("photos").mkdir()
    picture(300, 200).save(row["image"])
    row["objects"] += [row["objects"][0] | {"name": code} for code in yaml.safe_load(classes)]
    Path("labels.jsonl").write_text(json.dumps(row))
    Path("classes.yaml").write_text(classes)
    (record,) = read_records(Path("labels.jsonl"), None, Path("classes.yaml"))
    assert [one["name"] for one in record["objects"]] == ["dog", "M6 hex bolt", "flat washer"]


def test_making_data(follow, photographs, tiny):
    Path("photos").mkdir()
    picture().save("photos/a.png")
    assert follow("synthesis.md", PATH=photographs / "val.json", FOLDER="photos", HUB_ID_OR_FOLDER=tiny("llama")) >= 3


def test_training(follow, photographs):
    assert follow("training.md", NAME_OR_FILE="tiny", LABELS=photographs / "train.json") >= 4


def test_benchmarks(follow, command, tmp_path):
    data = write_all(tmp_path / "benchmarks")["rec"]
    command("eval", "rec", "--data", data, "--out", "scored")
    assert follow("benchmarks.md", BENCHMARK="rec", PATH=data, FOLDER="scored", FILE="scored/answers.jsonl") >= 6


def test_the_field(follow, tiny_run):
    assert follow("field.md", SCENE=tiny_run / "data/stereo", TEXT="wheel") >= 2


def test_using_a_model(follow, model, monkeypatch, capsys):
    monkeypatch.setattr(GroundedModel, "from_pretrained", lambda *_: model)
    Path("photos").mkdir()
    picture().save("photos/a.png")
    assert follow("usage.md", IMAGE="photos/a.png", QUESTION="What is this?", PHRASE="cup") >= 8
    for code in code_blocks(ROOT / "docs/usage.md", "python"):
        exec(code, {})
    assert "spoon" in capsys.readouterr().out


def test_the_http_api(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    picture().save("photo.jpg")
    with serving.running(model) as host:
        (python,), (curl,) = (code_blocks(ROOT / "docs/web.md", language) for language in ("python", "bash"))
        exec(python.replace("127.0.0.1:8000", host), {})
        assert "'phrase': 'red dog'" in capsys.readouterr().out
        if shutil.which("curl"):
            answer = shell(curl.replace("127.0.0.1:8000", host), cwd=tmp_path).stdout
            assert json.loads(answer)["groundings"][0]["instances"]
