"""The files that release 0.1 hashed for a folder of labels, so that the runs that it began still resume."""

from pathlib import Path

from deixis.data.images import IMAGE_SUFFIXES
from deixis.data.sources import Labels


def former_files(labels: Labels) -> list[Path]:
    if not (labels.path.is_dir() or labels.path.suffix in (".yaml", ".yml")):
        return labels.files()
    folder = labels.path if labels.path.is_dir() else labels.path.parent
    inside = filter(Path.is_file, [*folder.rglob("[!.]*.*"), *folder.with_name("Annotations").glob("*.xml")])
    return sorted(path for path in inside if path.suffix.lower() not in IMAGE_SUFFIXES or "masks" in path.parts)
