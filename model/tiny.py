"""Tiny base models with random weights. They are saved as ordinary folders, and so take the same path as real ones."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from deixis.model.errors import DeixisError
from deixis.model.files import atomic_folder
from deixis.model.hub import pin, quiet_transformers
from deixis.model.template import multimodal_template

SCHEME = "tiny:"
_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION = {**_LAYERS, "image_size": 64, "patch_size": 8}
_CHAT = (
    "<s>{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def resolve_source(source: str, folder: Path) -> str:
    """Pin `source`. One such as `tiny:llava` is first written into `folder`."""
    if not source.startswith(SCHEME):
        return pin(source)
    name = source.removeprefix(SCHEME)
    if name not in _BUILDERS:
        raise DeixisError(f"{source}: the tiny models are {', '.join(_BUILDERS)}")
    if not (folder / name).exists():
        with atomic_folder(folder / name) as draft, torch.random.fork_rng([]), quiet_transformers():
            torch.default_generator.manual_seed(0)
            for piece in _BUILDERS[name]():
                piece.save_pretrained(draft)
    return pin(str(folder / name))


def _tokenizer(*controls: str) -> Any:
    bytes_only = Tokenizer(
        models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    bytes_only.pre_tokenizer, bytes_only.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=bytes_only, bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )
    tokenizer.add_tokens(list(controls), special_tokens=True)
    return tokenizer


def _text_config() -> Any:
    # More rows than tokens, as in LLaVA. Wide weights keep random answers from being one repeated token.
    sizes = {**_LAYERS, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 272}
    return hf.LlamaConfig(**sizes, initializer_range=0.1, bos_token_id=256, eos_token_id=257, pad_token_id=258)


def _square_processor() -> Any:
    return hf.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=64)


def _idefics3() -> tuple[Any, ...]:
    tokenizer = _tokenizer("<end_of_utterance>", "<fake_token_around_image>", "<global-img>", "<image>")
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    config = hf.Idefics3Config(
        vision_config=_VISION,
        text_config=_text_config(),
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=16, chat_template=multimodal_template(_CHAT))
    return hf.Idefics3ForConditionalGeneration(config), processor


def _llava() -> tuple[Any, ...]:
    tokenizer = _tokenizer("<image>")
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**_VISION),
        text_config=_text_config(),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    processor = hf.LlavaProcessor(
        _square_processor(),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=multimodal_template(None),
    )
    return hf.LlavaForConditionalGeneration(config), processor


def _llama() -> tuple[Any, ...]:
    tokenizer = _tokenizer("<end_of_utterance>")
    tokenizer.chat_template = _CHAT
    return hf.LlamaForCausalLM(_text_config()), tokenizer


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
    "llama": _llama,
    "siglip": lambda: (hf.SiglipVisionModel(hf.SiglipVisionConfig(**_VISION)), _square_processor()),
    "dino": lambda: (hf.Dinov2Model(hf.Dinov2Config(**_VISION)), _square_processor()),
    "sam": lambda: _sam(hf.SamModel, hf.SamConfig, _SAM_VISION),
    "sam2": lambda: _sam(hf.Sam2Model, hf.Sam2Config, _SAM2_VISION),
    "bert": lambda: (hf.BertModel(hf.BertConfig(**_LAYERS, vocab_size=272, initializer_range=0.5)), _tokenizer()),
}
