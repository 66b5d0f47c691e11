"""What a build can be told."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from deixis.model.config import Settings

ChannelName = Literal["captions", "image", "fused"]
DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class FieldSettings(Settings):
    images: str | None = None  # the folder of photographs, if it is not in the scene
    splat: str | None = None  # trained Gaussians
    hold_out: tuple[str, ...] = ()  # names or patterns of views that the build may not look at

    geometry: Literal["auto", "depth", "stereo", "gsplat"] = "auto"
    stereo_views: PositiveInt = 32
    gsplat_steps: PositiveInt = 7000

    sam: str | None = None  # if unset, the checkpoint's own, or without a checkpoint the usual one
    key_views: PositiveInt = 12
    clicks_per_side: PositiveInt = 12
    min_mask_quality: float = 0.6
    refine_steps: NonNegativeInt = 0

    captions_per_region: PositiveInt = 3
    zoom: bool = False  # the checkpoint sees each small region in a crop of its own
    recognize: bool = False  # the recognizer's name for a region is one more caption of it
    captioner: str | None = None  # a VLM for the crop method, in place of the checkpoint's region token
    endpoint: str | None = None  # an OpenAI-compatible address, at which `captioner` is a model's name
    answers: str | None = None  # a VQA jsonl, in place of a captioner
    prompts: str | None = None  # a VQA jsonl of the questions about each crop

    embedder: str = DEFAULT_EMBEDDER
    calibrate: bool = True  # or else LERF's constants
    channel: ChannelName | None = None  # see `built_channel`
    caption_share: float = Field(default=0.2, ge=0, le=1)  # of a fused logit
    image_embedder: str = "google/siglip-base-patch16-224"

    @field_validator("hold_out", mode="before")
    @classmethod
    def _listed(cls, names: Any) -> Any:
        return [name.strip() for name in names.split(",")] if isinstance(names, str) else names

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.endpoint and not self.captioner:
            raise ValueError("an endpoint needs its model's name as the captioner")
        if self.answers and self.captioner:
            raise ValueError("give a captioner or answers, not both")
        if self.channel == "image" and (self.answers or self.captioner):
            raise ValueError("channel=image makes no captions; use channel=fused to have both")
        if self.recognize and not self.needs_checkpoint:
            raise ValueError("recognize adds to the checkpoint's captions, and these settings make none")
        if self.splat and self.geometry != "auto":
            raise ValueError(f"a splat is the geometry already, so it cannot go with geometry={self.geometry}")
        return self

    @property
    def built_channel(self) -> ChannelName:
        """Whoever chooses how captions are made or embedded gets those alone, unless they ask for more."""
        is_chosen = self.captioner or self.answers or self.embedder != DEFAULT_EMBEDDER
        return self.channel or ("captions" if is_chosen else "fused")

    @property
    def needs_checkpoint(self) -> bool:
        return not (self.captioner or self.answers or self.channel == "image")
