"""A `segment-anything` .pth file as a transformers model, so that one code path serves both."""

import pickle
import re
from typing import Any

import torch
import transformers

from deixis.model.errors import DeixisError

_RENAMES = {
    r"^image_encoder": "vision_encoder",
    r"\.blocks\.": ".layers.",
    r"patch_embed\.proj": "patch_embed.projection",
    r"\.norm(\d|_final_attn)": r".layer_norm\1",
    r"pe_layer\.positional_encoding_gaussian_matrix": "shared_embedding.positional_embedding",
    r"point_embeddings": "point_embed",
    r"(mlps\.\d|iou_prediction_head)\.layers\.0": r"\1.proj_in",
    r"(mlps\.\d|iou_prediction_head)\.layers\.1": r"\1.layers.0",
    r"(mlps\.\d|iou_prediction_head)\.layers\.2": r"\1.proj_out",
    **{rf"neck\.{i}": f"neck.{name}" for i, name in enumerate(["conv1", "layer_norm1", "conv2", "layer_norm2"])},
    **{
        rf"mask_downscaling\.{i}": f"mask_embed.{name}"
        for i, name in {0: "conv1", 1: "layer_norm1", 3: "conv2", 4: "layer_norm2", 6: "conv3"}.items()
    },
    **{rf"output_upscaling\.{i}": f"upscale_{name}" for i, name in {0: "conv1", 1: "layer_norm", 3: "conv2"}.items()},
}


def load_sam_checkpoint(path: str) -> Any:
    try:
        weights = {_rename(name): tensor for name, tensor in torch.load(path, "cpu", weights_only=True).items()}
        weights["shared_image_embedding.positional_embedding"] = weights[
            "prompt_encoder.shared_embedding.positional_embedding"
        ]
        model = transformers.SamModel(_config_from_shapes(weights))
        model.load_state_dict(weights)
    except (pickle.UnpicklingError, EOFError, AttributeError, KeyError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise DeixisError(f"{path}: not a segment-anything checkpoint of plain tensors ({cause:.120})") from None
    return model


def _rename(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _config_from_shapes(weights: dict[str, torch.Tensor]) -> Any:
    """ViT-B, L or H is told by the tensors, never by the file's name."""
    _, grid, _, width = weights["vision_encoder.pos_embed"].shape
    patch = weights["vision_encoder.patch_embed.projection.weight"].shape[-1]
    depth = sum(name.endswith("attn.rel_pos_h") for name in weights)
    relative = [weights[f"vision_encoder.layers.{layer}.attn.rel_pos_h"].shape for layer in range(depth)]
    reach = [(shape[0] + 1) // 2 for shape in relative]
    vision = {
        "hidden_size": width,
        "mlp_dim": len(weights["vision_encoder.layers.0.mlp.lin1.weight"]),
        "num_hidden_layers": depth,
        "num_attention_heads": width // relative[0][1],
        "image_size": grid * patch,
        "patch_size": patch,
        "window_size": min(reach),
        "global_attn_indexes": [layer for layer in range(depth) if reach[layer] == grid],
    }
    return transformers.SamConfig(
        vision_config=vision,
        prompt_encoder_config={"image_size": grid * patch, "patch_size": patch},
        mask_decoder_config={"layer_norm_eps": 1e-5},
    )
