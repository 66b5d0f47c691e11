"""Deixis as a user installs it: in a new environment, away from the checkout, beside files that could shadow it.

Dependencies are not downloaded again. Those that Deixis declares, and no others, are linked in from this environment.
"""

import ast
import json
import re
import shutil
import sys
import sysconfig
import tomllib
import venv
import zipfile
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import pytest
from helpers import LAYERS, ROOT, code_blocks, launcher, picture, shell
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from deixis.data.export import to_supervision
from deixis.model.errors import _EXTRA_OF_MODULE

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NOT_OURS = ["runs/notes/private.py", "data/coco/labels.json"]


def required(*extras):
    """The names of all distributions that installing these extras brings."""
    seen, waiting = set(), [("deixis", extra) for extra in ("", *extras)]
    while waiting:
        if (entry := waiting.pop()) not in seen:
            seen.add(entry)
            name, extra = entry
            own = PROJECT["optional-dependencies"].get(extra, PROJECT["dependencies"])
            for one in map(Requirement, own if name == "deixis" else distribution(name).requires or []):
                if not one.marker or one.marker.evaluate({"extra": extra}):
                    waiting += [(canonicalize_name(one.name), extra) for extra in ("", *one.extras)]
    return {name for name, _ in seen} - {"deixis"}


@cache
def top_level(name):
    """The files and folders that a distribution has in site-packages."""
    record = distribution(name).read_text("RECORD").splitlines()
    return {re.split("[/,]", line)[0] for line in record} - {"..", "__pycache__"}


def link(names, environment):
    folder = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    for name in names:
        for top in top_level(name):
            if not (folder / top).exists():
                (folder / top).symlink_to(distribution(name).locate_file(top))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, with a new subpackage, a new shipped file, and files that are not Deixis's."""
    copy = tmp_path_factory.mktemp("source")
    for layer in LAYERS:
        shutil.copytree(ROOT / layer, copy / layer, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    for name in ("data/new/inner/module.py", "model/shipped/new-1.0/inner/weights.bin", *NOT_OURS):
        (copy / name).parent.mkdir(parents=True)
        (copy / name).touch()
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    copy = shutil.copytree(source, tmp_path_factory.mktemp("wheel") / "source")
    shell(f"{sys.executable} -c \"from setuptools.build_meta import build_wheel; build_wheel('..')\"", cwd=copy)
    return next(copy.parent.glob("*.whl"))


@pytest.fixture
def user(tmp_path, monkeypatch):
    """Runs commands with a new environment first on the path, in a folder of the user's own modules."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "env", symlinks=True)
    link(["pip", *required()], tmp_path / "env")
    (home := tmp_path / "home").mkdir()
    for name in ("model.py", "train.py", "eval.py", "data/__init__.py", "scripts/__init__.py"):
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text(f"raise SystemExit('the user has their own {name}')")
    picture().save(home / "data/photo.png")
    return lambda command, **options: shell(f". ../env/bin/activate && {command}", cwd=home, **options)


def test_the_wheel_holds_every_file_of_ours_and_no_other(source, wheel):
    names = zipfile.ZipFile(wheel).namelist()
    files = (path for layer in LAYERS for path in (source / layer).rglob("*") if path.is_file())
    ours = {str(path.relative_to(source)) for path in files} - set(NOT_OURS)
    assert {name for name in names if "dist-info" not in name} == {f"deixis/{name}" for name in ours}
    assert any(name.endswith("licenses/LICENSE") for name in names)


def test_a_missing_extra_is_named_with_its_command(command, monkeypatch):
    assert set(_EXTRA_OF_MODULE.values()) <= set(PROJECT["optional-dependencies"])
    for module in ("uvicorn", "sentence_transformers", "supervision"):
        monkeypatch.setitem(sys.modules, module, None)
    assert command("serve").endswith('-m pip install "deixis[web]"')
    assert command("quickstart").endswith('-m pip install "deixis[train,field]"')
    with pytest.raises(ImportError, match=r'pip install "deixis\[supervision\]"'):
        to_supervision([])


@pytest.mark.parametrize(
    ("modules", "extras"), [(["scripts.cli", "scripts.batch", "scripts.jobs"], []), (["scripts.web.app"], ["web"])]
)
def test_inference_imports_only_what_it_declares(modules, extras):
    """The slow test below shows the same by running it."""
    seen, waiting = set(), [f"deixis.{name}" for name in modules]
    while waiting:
        name = waiting.pop()
        path = ROOT.joinpath(*name.split(".")[1:]).with_suffix(".py")
        if name not in seen and name.startswith("deixis.") and path.exists():
            for line in ast.parse(path.read_text()).body:
                if isinstance(line, ast.Import):
                    waiting += [one.name for one in line.names]
                elif isinstance(line, ast.ImportFrom):
                    waiting += [line.module, *(f"{line.module}.{one.name}" for one in line.names)]
        seen.add(name)
    declared = {top.removesuffix(".py") for name in required(*extras) for top in top_level(name)}
    assert "torch" in seen and {name.split(".")[0] for name in seen} <= {"deixis", *declared, *sys.stdlib_module_names}


@pytest.mark.slow
def test_inference_runs_with_no_extra(user, wheel, tiny_release, tmp_path):
    assert not {"deepspeed", "datasets", "ninja", "fastapi"} & required()
    user(f"python -m pip install --no-index --no-compile {wheel}")
    # A script puts its own folder first on the path, which the `deixis` program does not.
    (tmp_path / "home/run.py").write_text("from deixis.scripts.cli import main\nmain()")
    result = json.loads(user(f"python run.py ground data cup --model {tiny_release} --json").stdout)
    assert result["images"] == 1

    message = user("deixis serve", check=False).stderr
    assert (
        message
        == f'error: uvicorn is missing; install it with: {tmp_path}/env/bin/python -m pip install "deixis[web]"\n'
    )
    advice = message.partition("with: ")[2].strip() + " --no-index"
    assert "No matching distribution found for fastapi" in user(advice, check=False).stderr


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_quick_start_runs_and_the_shipped_checkpoint_loads(user, source, wheel, tmp_path, origin):
    address = wheel.as_uri()
    if origin == "git":
        copy = shutil.copytree(source, tmp_path / "repository")
        shell("git init -q && git add . && git -c user.name=a -c user.email=a@localhost commit -qm Copy", cwd=copy)
        address = f"git+file://localhost{copy}"  # older versions of pip want a host
    link(["setuptools", *required("train", "field")], tmp_path / "env")
    user(f"python -m pip install --no-index --no-build-isolation 'deixis[train,field] @ {address}'")
    assert json.loads(user("deixis quickstart --recipe tiny --json", timeout=3000).stdout)["smoke_test"]
    (manual,) = (one for one in code_blocks(ROOT / "docs/install.md", "") if one.startswith("deepspeed"))
    user(manual.replace("deepspeed", launcher(1), 1))
    assert (tmp_path / "home/runs/tiny/stage2_ground/model").exists()
    assert json.loads(user("deixis describe data/photo.png --json", timeout=3000).stdout)["captions"]
