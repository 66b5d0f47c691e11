"""Loading each family of transformers models as a `Backbone`."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from deixis.model import hub
from deixis.model.attention import IMPLEMENTATION
from deixis.model.errors import DeixisError
from deixis.model.frames import Fit, fit_square
from deixis.model.nets.backbone import Backbone, Tower
from deixis.model.nets.qwen import QWEN_FAMILIES, qwen_backbone, qwen_side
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


def load_backbone(source: str, tower_source: str | None, dtype: torch.dtype, side: int | None = None) -> Backbone:
    if tower_source:
        backbone = _llava(*_join(source, tower_source, dtype))
    else:
        family = hub.load(transformers.AutoConfig, source).model_type
        if family not in (known := (*_FAMILIES, *QWEN_FAMILIES)):
            raise DeixisError(
                f"{source}: a backbone is one of {', '.join(known)}, not {family}; "
                "for a plain language model, also set model.tower"
            )
        model = hub.load_model(transformers.AutoModelForImageTextToText, source, dtype)
        processor = hub.load(transformers.AutoProcessor, source)
        is_qwen = family in QWEN_FAMILIES
        backbone = qwen_backbone(model, processor, side) if is_qwen else _FAMILIES[family](model, processor)
    backbone.language.set_attn_implementation(IMPLEMENTATION)
    return backbone


def tower_side(source: str, wanted: int | None = None) -> int:
    """The pixels on a side of a backbone's or a tower's input, without loading its weights."""
    config = hub.load(transformers.AutoConfig, source)
    if config.model_type in QWEN_FAMILIES:
        return qwen_side(config.vision_config, wanted)
    side = getattr(getattr(config, "vision_config", config), "image_size", None)
    if not isinstance(side, int):
        raise DeixisError(f"{source}: it has no vision tower; for a plain language model, also set model.tower")
    if wanted not in (None, side):
        raise DeixisError(f"model.image_side is for Qwen-VL; {source} takes {side} pixels alone")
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
