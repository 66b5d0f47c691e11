import re
import sys
from importlib.metadata import packages_distributions

from helpers import LAYERS, ROOT


def test_each_folder_imports_only_those_above_it():
    for index, layer in enumerate(LAYERS):
        for path in (ROOT / layer).rglob("*.py"):
            assert set(re.findall(r"^\s*(?:from|import) deixis\.(\w+)", path.read_text(), re.M)) <= set(
                LAYERS[: index + 1]
            ), path


def test_no_file_in_train_shadows_a_module():
    assert not {path.stem for path in (ROOT / "train").iterdir()} - {"__init__", "__pycache__"} & {
        *sys.stdlib_module_names,
        *packages_distributions(),
    }


def test_only_entry_files_match_the_stage_pattern():
    assert [path.name[5] for path in sorted(ROOT.glob("train/stage*.py"))] == list("12345")
