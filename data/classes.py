"""The class file: phrases for class codes, and which classes are labelled wherever they appear."""

from pathlib import Path

from pydantic import RootModel

from deixis.data.records import Record, clean
from deixis.model.config import Settings, parse, parse_yaml
from deixis.model.errors import DeixisError
from deixis.model.files import read_text

USUAL_NAMES = ("classes.yaml", "classes.yml", "classes.json")


class _Class(Settings):
    name: str | None = None
    exhaustive: bool = True


class ClassFile:
    def __init__(self, path: Path) -> None:
        content = parse_yaml(read_text(path), path)
        if isinstance(content, list):
            raise DeixisError(f"{path}: a class file maps each code to a phrase; a list has no codes")
        if isinstance(content, dict):
            content = {
                clean(str(code)): {"name": entry} if isinstance(entry, str) else entry
                for code, entry in content.items()
            }
        self._classes = parse(RootModel[dict[str, _Class]], content, path).root

    def __contains__(self, code: str) -> bool:
        return code in self._classes

    def apply(self, record: Record) -> None:
        """Rename in place. A class that the file does not list keeps its name, and is not taken as exhaustive."""
        codes = {one["name"] for one in record["objects"] if one["name"]}
        for one in record["objects"]:
            one["name"] = one["name"] and self._phrase(one["name"])
        doubtful = {
            self._phrase(code) for code in (*codes, *record["absent"], *self._classes) if not self._is_exhaustive(code)
        }
        present = set(map(self._phrase, codes))
        record["partial"] = sorted({*map(self._phrase, record["partial"]), *(doubtful & present)})
        record["absent"] = sorted(set(map(self._phrase, record["absent"])) - doubtful - present)

    def _phrase(self, code: str) -> str:
        return clean((self._classes[code].name if code in self else None) or code)

    def _is_exhaustive(self, code: str) -> bool:
        return code in self and self._classes[code].exhaustive
