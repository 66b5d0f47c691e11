"""A transformers vision-language model behind one interface: tower, projector, language model, output layer."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from deixis.model import hub
from deixis.model.attention import IMPLEMENTATION
from deixis.model.devices import like_weights
from deixis.model.errors import DeixisError
from deixis.model.frames import Fit, fit_square
from deixis.model.template import multimodal_template


@dataclass(frozen=True)
class TowerInput:
    """The backbone's own preprocessing, held to one tile that shows the whole image."""

    image_processor: Any
    side: int
    fit: Fit

    def __call__(self, image: Image.Image) -> Tensor:
        """[3, side, side]."""
        processor = self.image_processor
        if self.fit == "stretch":
            return processor([image], do_image_splitting=False, return_tensors="pt")["pixel_values"][0, 0]
        square = fit_square(image, self.side, self.fit, processor.image_mean, Image.Resampling.BICUBIC)
        return processor(square, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"][0]


class Tower(nn.Module):
    """Pixels [images, 3, side, side] to the features that the projector reads, [images, tokens, width].

    The last `grid * grid` tokens are the patches, row by row.
    """

    def __init__(self, model: Any, prepare: TowerInput, layers: list[int] | None = None, skip: int = 0) -> None:
        super().__init__()
        self.model, self.prepare, self.layers, self.skip = model, prepare, layers, skip
        self.grid: int = prepare.side // model.config.patch_size
        self.width: int = model.config.hidden_size * len(layers or [-1])

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.model(like_weights(pixels, self), output_hidden_states=bool(self.layers))
        if not self.layers:
            return output.last_hidden_state
        return torch.cat([output.hidden_states[layer][:, self.skip :] for layer in self.layers], -1)


@dataclass(frozen=True)
class Backbone:
    model: Any  # the whole transformers model, which shares the parts below
    processor: Any
    tower: Tower
    projector: nn.Module  # tower features to [images, image_tokens, language width]
    language: Any  # the decoder, without its output layer
    image_text: str
    image_tokens: int


def load_backbone(source: str, tower_source: str | None, dtype: torch.dtype) -> Backbone:
    if tower_source:
        backbone = _llava(*_join(source, tower_source, dtype))
    else:
        family = hub.load(transformers.AutoConfig, source).model_type
        if family not in _FAMILIES:
            raise DeixisError(
                f"{source}: a backbone is one of {', '.join(_FAMILIES)}, not {family}; "
                "for a plain language model, also set model.tower"
            )
        model = hub.load_model(transformers.AutoModelForImageTextToText, source, dtype)
        backbone = _FAMILIES[family](model, hub.load(transformers.AutoProcessor, source))
    backbone.language.set_attn_implementation(IMPLEMENTATION)
    return backbone


def tower_side(source: str) -> int:
    """The pixels on a side of a backbone's or a tower's input, without loading its weights."""
    config = hub.load(transformers.AutoConfig, source)
    side = getattr(getattr(config, "vision_config", config), "image_size", None)
    if not isinstance(side, int):
        raise DeixisError(f"{source}: it has no vision tower; for a plain language model, also set model.tower")
    return side


def _idefics3(model: Any, processor: Any) -> Backbone:
    inner = model.model
    prepare = TowerInput(processor.image_processor, processor.image_processor.max_image_size["longest_edge"], "stretch")
    tower = Tower(inner.vision_model, prepare)
    edge = processor.fake_image_token
    whole = getattr(processor, "global_image_tag", None) or processor.global_image_token
    text = f"{edge}{whole}{processor.image_token}{edge}"
    tokens = (tower.grid // model.config.scale_factor) ** 2
    return Backbone(model, processor, tower, inner.connector, inner.text_model, text, tokens)


def _llava(model: Any, processor: Any) -> Backbone:
    inner, config = model.model, model.config
    # Padded as LLaVA-1.5 was trained: the processor's centre crop would hide the image's edges.
    prepare = TowerInput(processor.image_processor, config.vision_config.image_size, "pad-centre")
    layer = config.vision_feature_layer
    skip = int(config.vision_feature_select_strategy == "default")
    tower = Tower(inner.vision_tower, prepare, [layer] if isinstance(layer, int) else list(layer), skip)
    tokens = tower.grid**2 + _class_tokens(config.vision_config) - skip
    projector, language = inner.multi_modal_projector, inner.language_model
    return Backbone(model, processor, tower, projector, language, processor.image_token, tokens)


def _class_tokens(vision_config: Any) -> int:
    return int(not vision_config.model_type.startswith("siglip"))


def _join(language_source: str, tower_source: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """A LLaVA model and processor made of a vision tower, a language model and a new projector."""
    vision_config = hub.load(transformers.AutoConfig, tower_source)
    vision_config = getattr(vision_config, "vision_config", vision_config)
    tower = hub.load_model(transformers.AutoModel, tower_source, dtype, config=vision_config)
    language = hub.load_model(transformers.AutoModelForCausalLM, language_source, dtype)
    class_tokens = _class_tokens(vision_config)
    strategy = "default" if class_tokens else "full"
    config = transformers.LlavaConfig(
        vision_config=tower.config,
        text_config=language.config,
        vision_feature_select_strategy=strategy,
        tie_word_embeddings=language.config.tie_word_embeddings,
    )
    with torch.device("meta"):
        model = transformers.LlavaForConditionalGeneration(config)
    model.model.vision_tower, model.model.language_model = tower, language.base_model
    model.lm_head = language.get_output_embeddings()
    model.model.multi_modal_projector = type(model.model.multi_modal_projector)(config).to(dtype)
    tokenizer = hub.load(transformers.AutoTokenizer, language_source)
    processor = transformers.LlavaProcessor(
        hub.load(transformers.AutoImageProcessor, tower_source),
        tokenizer,
        patch_size=vision_config.patch_size,
        vision_feature_select_strategy=strategy,
        num_additional_image_tokens=class_tokens,
        chat_template=multimodal_template(tokenizer.chat_template),
    )
    return model, processor


_FAMILIES = {"idefics3": _idefics3, "smolvlm": _idefics3, "llava": _llava}
