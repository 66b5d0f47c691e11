"""What a model is made of. Stored with every checkpoint."""

from typing import Annotated, Any, Literal, Self, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from deixis.model.errors import DeixisError

Part = Literal["tower", "projector", "llm", "lora", "tokens", "head", "sampler", "prompt_path", "sam_decoder"]
Attention = Literal["auto", "sdpa", "flex", "flash"]
Precision = Literal["auto", "bf16", "fp32"]
Style = Literal["seg", "text"]
# Bounded, so that a damaged configuration cannot ask for all memory.
_Width = Annotated[int, Field(gt=0, le=8192)]
_Depth = Annotated[int, Field(gt=0, le=64)]

SOURCE_FIELDS = ("backbone", "tower", "second_encoder", "text_encoder", "sam")


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class LoraSettings(Settings):
    rank: _Width = 16
    alpha: PositiveFloat = 32


class SamplerSettings(Settings):
    width: _Width = 128
    points: _Width = 512
    centres: tuple[PositiveInt, PositiveInt] = (128, 32)
    neighbours: PositiveInt = 24
    pooling: Literal["mean"] | None = None  # the points' mean alone, without Ferret's blocks

    @model_validator(mode="after")
    def _shrinks(self) -> Self:
        if not self.points >= self.centres[0] >= max(self.centres[1], self.neighbours):
            raise ValueError("needs points >= centres[0] >= centres[1] and neighbours")
        return self


class HeadSettings(Settings):
    width: _Width = 128
    image_blocks: _Depth = 2
    phrase_blocks: _Depth = 3
    threshold: float = Field(default=0.3, ge=0, le=1)
    seg_prompt: bool = False  # give SAM's decoder the <seg> state beside the box


class ModelConfig(Settings):
    """Each source is a hub id, optionally with `@revision`, or a local path."""

    backbone: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    tower: str | None = None  # when set, `backbone` is a plain LLM, and a fresh projector joins the two
    image_side: _Width | None = None  # pixels, for backbones that take any size
    second_encoder: str | None = "facebook/dinov2-small"
    text_encoder: str | None = None  # when set, the head reads a phrase with it, and not with the language model
    sam: str = "facebook/sam2.1-hiera-tiny"
    style: Style = "seg"
    max_tokens: PositiveInt = 2048  # one conversation, with its image
    tiles: bool = False  # whether `ground` tiles large images; training on the `tile` task sets it
    plain_chat: Literal["base"] | None = None  # leave LoRA out of plain chat; training on plain chat unsets it
    regions_as: Literal["token", "coordinates"] | None = None  # what the language model reads of one; unset, both
    sampler: SamplerSettings = SamplerSettings()
    head: HeadSettings = HeadSettings()

    @model_validator(mode="after")
    def _has_one_reader(self) -> Self:
        if self.text_encoder and (self.head.seg_prompt or self.style == "text"):
            raise ValueError("text_encoder goes with neither head.seg_prompt nor style=text")
        return self

    def sources(self) -> dict[str, str]:
        return {name: source for name in SOURCE_FIELDS if (source := getattr(self, name))}


Parsed = TypeVar("Parsed", bound=BaseModel)


def parse(kind: type[Parsed], content: Any, where: object = None) -> Parsed:
    """Validate `content`, naming each wrong key by its dotted path."""
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        faults = []
        for fault in error.errors()[:5]:
            key = ".".join(map(str, fault["loc"]))
            cause = "unknown key" if fault["type"] == "extra_forbidden" else fault["msg"].removeprefix("Value error, ")
            faults.append(f"{key}: {cause}" if key else cause)
        raise DeixisError((f"{where}: " if where else "") + "; ".join(faults)) from None


def parse_yaml(text: str, where: object) -> Any:
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise DeixisError(f"{where}: not valid YAML: {' '.join(str(error).split())}") from None
