"""Full-size models with random weights, for measuring speed and memory without a download.

Their folders hold no weights: `hub.load_model` draws them, the same each time, on the device that will run them.
"""

from collections.abc import Callable
from typing import Any

import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from deixis.model.hub import RANDOM_WEIGHTS
from deixis.model.template import multimodal_template

# Each is one token, as in real vocabularies, so that generated questions have realistic lengths.
WORDS = "red blue small large old left right front dog cup chair table window tree car man woman near behind with"
_PROMPT_WORDS = "USER ASSISTANT user assistant What is in region Locate Describe the image briefly"
_QWEN_CONTROLS = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
_QWEN_CHAT = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{% for part in message['content'] %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part['type'] == 'image' else part['text'] }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(*controls: str, size: int | None = None) -> Any:
    """With a `size`, it also knows a few words, and is filled up to that many tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if size:
        words = [space + word for word in f"{WORDS} {_PROMPT_WORDS}".split() for space in ("", "Ġ")]
        known = dict.fromkeys([*alphabet, *words])
        fillers = (f"Ġw{index}" for index in range(size - len(known) - len(controls) - 3))
        core.model = models.BPE({token: i for i, token in enumerate([*known, *fillers])}, [], ignore_merges=True)
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>")
    tokenizer.add_tokens(list(controls), special_tokens=True)
    return tokenizer


def llava_parts(vision: Any, text: Any, size: int | None = None) -> tuple[Any, Any]:
    """The configuration and the processor."""
    tokenizer = byte_tokenizer("<image>", size=size)
    processor = hf.LlavaProcessor(
        square_processor(vision.image_size),
        tokenizer,
        patch_size=vision.patch_size,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=multimodal_template(None),
    )
    image = tokenizer.convert_tokens_to_ids("<image>")
    return hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=image), processor


def qwen_parts(family: str, vision: dict[str, Any], text: dict[str, Any], size: int | None = None) -> tuple[Any, Any]:
    """`family` is how its transformers classes begin."""
    tokenizer = byte_tokenizer(*_QWEN_CONTROLS, size=size)
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(list(_QWEN_CONTROLS[2:])), strict=True))
    config = getattr(hf, f"{family}Config")(vision_config=vision, text_config=text, tie_word_embeddings=True, **ids)
    images = hf.Qwen2VLImageProcessor(patch_size=vision["patch_size"])
    videos = hf.Qwen3VLVideoProcessor() if family == "Qwen3VL" else hf.Qwen2VLVideoProcessor()
    return config, getattr(hf, f"{family}Processor")(images, tokenizer, videos, chat_template=_QWEN_CHAT)


def square_processor(side: int) -> Any:
    return hf.CLIPImageProcessor(size={"shortest_edge": side}, crop_size=side)


def _sizes(width: int, inner: int, depth: int, heads: int) -> dict[str, int]:
    return {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth, "num_attention_heads": heads}


def _llava_7b() -> tuple[Any, ...]:
    vision = hf.CLIPVisionConfig(**_sizes(1024, 4096, 24, 16), image_size=336, patch_size=14)
    text = hf.LlamaConfig(**_sizes(4096, 11008, 32, 32), vocab_size=32064, max_position_embeddings=4096)
    return llava_parts(vision, text, size=32002)


def _qwen3_vl_2b() -> tuple[Any, ...]:
    vision: dict[str, Any] = {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_heads": 16,
        "patch_size": 16,
    }
    vision |= {"out_hidden_size": 2048, "deepstack_visual_indexes": [5, 11, 17]}
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    text = _sizes(2048, 6144, 28, 16) | {"num_key_value_heads": 8, "vocab_size": 151936, "rope_parameters": rope}
    return qwen_parts("Qwen3VL", vision, text, size=151669)


def _sam2_large() -> tuple[Any, ...]:
    widths = [144, 288, 576, 1152]
    hiera = {"model_type": "sam2_hiera_det_model", "hidden_size": 144, "embed_dim_per_stage": widths}
    hiera |= {"blocks_per_stage": [2, 6, 36, 4], "num_attention_heads_per_stage": [2, 4, 8, 16]}
    hiera |= {"window_size_per_stage": [8, 4, 16, 8], "global_attention_blocks": [23, 33, 43]}
    return (hf.Sam2Config(vision_config={"backbone_config": hiera, "backbone_channel_list": widths[::-1]}),)


def _dinov2(width: int, depth: int) -> tuple[Any, ...]:
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": width // 64}
    return hf.Dinov2Config(**sizes, image_size=518, patch_size=14), square_processor(224)


def _without_weights(build: Callable[[], tuple[Any, ...]]) -> Callable[[], tuple[Any, ...]]:
    def marked() -> tuple[Any, ...]:
        config, *rest = build()
        setattr(config, RANDOM_WEIGHTS, True)
        return config, *rest

    return marked


SHAPES = {
    "llava-7b": _without_weights(_llava_7b),
    "qwen3-vl-2b": _without_weights(_qwen3_vl_2b),
    "dinov2-small": _without_weights(lambda: _dinov2(384, 12)),
    "dinov2-large": _without_weights(lambda: _dinov2(1024, 24)),
    "sam2-tiny": _without_weights(lambda: (hf.Sam2Config(),)),
    "sam2-large": _without_weights(_sam2_large),
}
