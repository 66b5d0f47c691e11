"""Typed recipes: a YAML file, then `key=value` overrides. An unknown key is an error."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from deixis.data.corpus import DataSettings
from deixis.data.tasks import Task
from deixis.model.companions import Companion
from deixis.model.config import Attention, LoraSettings, ModelConfig, Part, Precision, Settings, parse, parse_yaml
from deixis.model.errors import DeixisError
from deixis.model.field.settings import FieldSettings
from deixis.model.files import read_text
from deixis.train.companion_recipes import CaptionerRecipe, RecognizerRecipe
from deixis.train.pacing import LoopRecipe

Stage = Literal["align", "ground", "chat", "refer", "field"]
STAGES: tuple[Stage, ...] = get_args(Stage)
_SHIPPED = Path(__file__).with_name("recipes")


def folder_name(stage: Stage) -> str:
    """The name of a stage's entry file, and of its folder in a run."""
    return f"stage{STAGES.index(stage) + 1}_{stage}"


class LossWeights(Settings):
    language: NonNegativeFloat = 1
    caption: NonNegativeFloat = 4
    focal: NonNegativeFloat = 4
    l1: NonNegativeFloat = 5
    giou: NonNegativeFloat = 2
    bce: NonNegativeFloat = 5
    dice: NonNegativeFloat = 5
    grounding: NonNegativeFloat = 1  # scales the five above, after matching
    cells_per_object: PositiveInt = 4


class StageRecipe(LoopRecipe):
    train: dict[Part, NonNegativeFloat]  # each part's peak learning rate; the others, and those at 0, are frozen
    tasks: dict[Task, NonNegativeInt]  # at most this many samples of each task in one visit to an image
    loss: LossWeights = LossWeights()
    flip: bool = True  # mirror half the visits to images whose texts allow it
    masks_per_image: NonNegativeInt = 4

    @model_validator(mode="after")
    def _is_trainable(self) -> Self:
        # Snapping calls the decoder a different number of times on each rank, which ZeRO-3 cannot follow.
        if self.train.get("prompt_path") and self.train.get("sam_decoder"):
            raise ValueError("prompt_path and sam_decoder cannot train in the same stage")
        return self


class FieldRecipe(FieldSettings):
    scene: str | None = None


class EngineSettings(Settings):
    """How the work is done. A run may resume with others: but for `skip_steps`, they change only the rounding."""

    zero: Literal[1, 2, 3] = 2
    precision: Precision = "auto"
    attention: Attention = "auto"
    row_tokens: PositiveInt | None = None  # one forward pass; if unset, 4096, or on a GPU as many as fit
    checkpoint_activations: bool | Literal["auto"] = "auto"  # on a GPU, as many blocks as its memory asks for
    compile: bool | Literal["auto"] = "auto"  # on a GPU, unless zero is 3
    offload_optimizer: bool = False
    offload_parameters: bool = False
    workers: NonNegativeInt | None = None  # data loader processes; 4 with a GPU and none without
    cache_gb: NonNegativeFloat = 8  # disk for frozen encoders' features
    save_minutes: NonNegativeFloat = 10
    max_skipped: float = Field(default=0.05, ge=0, le=1)  # the share of unusable samples that stops the run
    skip_steps: dict[Stage | Companion, list[PositiveInt]] = {}  # noqa: RUF012  # their samples are left out
    stop_after: PositiveInt | None = None  # save and exit after this many steps of this command

    @model_validator(mode="after")
    def _can_offload(self) -> Self:
        if self.offload_parameters and self.zero != 3:
            raise ValueError("offload_parameters needs zero=3")
        if self.compile is True and self.zero == 3:
            raise ValueError("compile needs zero=1 or 2")
        return self


class Recipe(Settings):
    seed: NonNegativeInt = 0
    init: str | None = None  # what the first stage starts from, without --init or an earlier stage in the run
    model: ModelConfig = ModelConfig()  # with --init, the checkpoint's own is used
    lora: LoraSettings = LoraSettings()  # for new adapters; a checkpoint's own keep their size
    data: DataSettings = DataSettings()
    engine: EngineSettings = EngineSettings()
    align: StageRecipe | None = None
    ground: StageRecipe | None = None
    chat: StageRecipe | None = None
    refer: StageRecipe | None = None
    field: FieldRecipe = FieldRecipe()
    recognizer: RecognizerRecipe | None = None
    captioner: CaptionerRecipe | None = None


def load_recipe(name: str, overrides: Sequence[str] = (), data: Sequence[str] = ()) -> Recipe:
    """`name` is a shipped recipe or a YAML file. `data` replaces its training files."""
    content = _read(name, Path(), ())
    if data:
        content = _merged(content, {"data": {"train": list(data)}})
    for override in overrides:
        key, _, text = override.partition("=")
        value = parse_yaml(text, override)
        for part in reversed(key.split(".")):
            value = {part: value}
        content = _merged(content, value)
    recipe = parse(Recipe, content, f"recipe {name}")
    if recipe.init and (ignored := [one for one in overrides if one.startswith(("model.", "model="))]):
        raise DeixisError(f"{ignored[0]}: the recipe starts from {recipe.init}, whose settings hold; add init=null")
    return recipe


def _read(name: str, beside: Path, chain: tuple[Path, ...]) -> dict[str, Any]:
    shipped = {path.stem: path for path in sorted(_SHIPPED.glob("*.yaml"))}
    path = shipped.get(name, beside / Path(name).expanduser()).resolve()
    if not path.is_file():
        raise DeixisError(f"no recipe {name!r}: give a YAML file or one of {', '.join(shipped)}")
    if path in chain:
        raise DeixisError(f"{path}: the recipe extends itself")
    content = parse_yaml(read_text(path), path)
    if not isinstance(content, dict):
        raise DeixisError(f"{path}: a recipe is a mapping of keys to values")
    parent = content.pop("extends", None)
    return _merged(_read(str(parent), path.parent, (*chain, path)), content) if parent else content


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}
