"""Tiny base models with random weights. They are saved as ordinary folders, and so take the same path as real ones."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from deixis.model.errors import DeixisError
from deixis.model.files import atomic_folder
from deixis.model.hub import pin, quiet_transformers
from deixis.model.shapes import SHAPES, byte_tokenizer, llava_parts, qwen_parts, square_processor
from deixis.model.template import multimodal_template

SCHEMES = ("tiny:", "random:")
_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION = {**_LAYERS, "image_size": 64, "patch_size": 8}
# More rows than tokens, as in LLaVA. Wide weights keep random answers from being one repeated token.
_TEXT: dict[str, Any] = {
    **_LAYERS,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 272,
    "initializer_range": 0.1,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 258,
}
_CHAT = (
    "<s>{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def resolve_source(source: str, folder: Path) -> str:
    """Pin `source`. One such as `tiny:llava` or `random:llava-7b` is first written into `folder`."""
    if not source.startswith(SCHEMES):
        return pin(source)
    scheme, _, name = source.partition(":")
    builders = _BUILDERS if scheme == "tiny" else SHAPES
    if name not in builders:
        raise DeixisError(f"{source}: the {scheme} models are {', '.join(builders)}")
    if not (folder / name).exists():
        with atomic_folder(folder / name) as draft, torch.random.fork_rng([]), quiet_transformers():
            torch.default_generator.manual_seed(0)
            for piece in builders[name]():
                piece.save_pretrained(draft)
    return pin(str(folder / name))


def _idefics3() -> tuple[Any, ...]:
    tokenizer = byte_tokenizer("<end_of_utterance>", "<fake_token_around_image>", "<global-img>", "<image>")
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    config = hf.Idefics3Config(
        vision_config=_VISION,
        text_config=hf.LlamaConfig(**_TEXT),
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=16, chat_template=multimodal_template(_CHAT))
    return hf.Idefics3ForConditionalGeneration(config), processor


def _llava() -> tuple[Any, ...]:
    config, processor = llava_parts(hf.CLIPVisionConfig(**_VISION), hf.LlamaConfig(**_TEXT))
    return hf.LlavaForConditionalGeneration(config), processor


def _qwen(family: str, **vision: Any) -> tuple[Any, ...]:
    vision |= {"depth": 3, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    text = _TEXT | {"num_hidden_layers": 3, "head_dim": 16, "rope_parameters": rope}
    config, processor = qwen_parts(family, vision | {"patch_size": 4, "initializer_range": 0.1}, text)
    return getattr(hf, f"{family}ForConditionalGeneration")(config), processor


def _llama() -> tuple[Any, ...]:
    tokenizer = byte_tokenizer("<end_of_utterance>")
    tokenizer.chat_template = _CHAT
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_TEXT)), tokenizer


def _siglip_text() -> tuple[Any, ...]:
    text = {**_LAYERS, "vocab_size": 272, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 258}
    return hf.SiglipModel(hf.SiglipConfig(text_config=text, vision_config=_VISION)), byte_tokenizer()


def _cnn() -> tuple[Any, ...]:
    statistics = {"mean": [0.5] * 3, "std": [0.5] * 3}
    return (hf.TimmWrapperModel(hf.TimmWrapperConfig(architecture="test_convnext", pretrained_cfg=statistics)),)


def _sam(kind: Any, config: Any, vision: dict[str, Any]) -> tuple[Any, ...]:
    prompts = {"hidden_size": 32, "image_size": 128, "patch_size": 16}
    decoder = {"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 32}
    model = kind(config(vision_config=vision, prompt_encoder_config=prompts, mask_decoder_config=decoder))
    # transformers' initial weights are so small that every mask would be a flat zero.
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d | torch.nn.ConvTranspose2d | torch.nn.Embedding):
            module.reset_parameters()
    return (model,)


_SAM_VISION = {
    **{name: value for name, value in _LAYERS.items() if name != "intermediate_size"},
    "mlp_dim": 64,
    "image_size": 128,
    "output_channels": 32,
    "num_pos_feats": 16,
    "window_size": 4,
    "global_attn_indexes": [1],
}
_SAM2_VISION = {
    "backbone_config": {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": 8,
        "image_size": [128, 128],
        "blocks_per_stage": [1, 1, 2, 1],
        "embed_dim_per_stage": [8, 16, 32, 64],
        "num_attention_heads_per_stage": [1, 1, 1, 1],
        "window_size_per_stage": [8, 4, 4, 2],
        "global_attention_blocks": [3],
    },
    "backbone_channel_list": [64, 32, 16, 8],
    "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]],
    "fpn_hidden_size": 32,
}

_BUILDERS: dict[str, Callable[[], tuple[Any, ...]]] = {
    "idefics3": _idefics3,
    "llava": _llava,
    "qwen2.5": lambda: _qwen("Qwen2_5_VL", window_size=16, fullatt_block_indexes=[1]),
    "qwen3": lambda: _qwen("Qwen3VL", num_position_embeddings=36, deepstack_visual_indexes=[0, 1]),
    "llama": _llama,
    "siglip": lambda: (hf.SiglipVisionModel(hf.SiglipVisionConfig(**_VISION)), square_processor(64)),
    "siglip-text": _siglip_text,
    "dino": lambda: (hf.Dinov2Model(hf.Dinov2Config(**_VISION)), square_processor(64)),
    "sam": lambda: _sam(hf.SamModel, hf.SamConfig, _SAM_VISION),
    "sam2": lambda: _sam(hf.Sam2Model, hf.Sam2Config, _SAM2_VISION),
    "cnn": _cnn,
    "bert": lambda: (hf.BertModel(hf.BertConfig(**_LAYERS, vocab_size=272, initializer_range=0.5)), byte_tokenizer()),
}
