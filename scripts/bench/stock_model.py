"""A backbone as transformers runs it, with its inputs preprocessed as Deixis's are."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from deixis.model.config import ModelConfig
from deixis.model.devices import cast_weights
from deixis.model.nets.families import load_backbone
from deixis.model.nets.qwen import QwenTower
from deixis.model.template import ChatTemplate


class StockModel:
    def __init__(self, config: ModelConfig, dtype: torch.dtype, tower_dtype: torch.dtype) -> None:
        self.backbone = backbone = load_backbone(config.backbone, None, dtype, config.image_side)
        self.model, processor = backbone.model, backbone.processor
        backbone.language.set_attn_implementation("sdpa")
        if tower_dtype != dtype:
            cast_weights(backbone.tower, tower_dtype)
            for entry in getattr(backbone.projector, "mergers", [backbone.projector]):
                entry.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
            self.model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.to(dtype))
        self._tower_dtype = tower_dtype
        self.tokenizer, self.template = processor.tokenizer, ChatTemplate.of(processor)
        self._image_id = self.tokenizer.convert_tokens_to_ids(processor.image_token)
        image = backbone.image_text.replace(processor.image_token, processor.image_token * backbone.image_tokens)
        self._opening = self.template.image_opening.replace(processor.image_token, image)

    def prompt(self, question: str) -> str:
        return self._opening + question + self.template.before_answer

    def inputs(self, texts: Sequence[str], images: Sequence[Image.Image], **options: Any) -> dict[str, Tensor]:
        """A padded batch in which each text has its own copy of its image."""
        has_bos = self._opening.startswith(self.tokenizer.bos_token or "\0")
        batch = self.tokenizer(texts, add_special_tokens=not has_bos, padding=True, return_tensors="pt", **options)
        tower = self.backbone.tower
        pixels = torch.stack([tower.prepare(image) for image in images]).to(self._tower_dtype)
        if isinstance(tower, QwenTower):
            pixels, grids = tower.stock_inputs(pixels)
            batch.update(image_grid_thw=grids, mm_token_type_ids=(batch["input_ids"] == self._image_id).long())
        elif tower.prepare.fit == "stretch":  # Idefics3 has an axis for a sample's tiles
            pixels = pixels[:, None]
        return {**batch, "pixel_values": pixels}

    @torch.no_grad()
    def generate(self, images: Sequence[Image.Image], question: str, tokens: int) -> list[str]:
        """Greedy answers of exactly `tokens`."""
        inputs = self._on_device(self.inputs([self.prompt(question).rstrip(" ")] * len(images), images))
        lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        output = self.model.generate(**inputs, **lengths, do_sample=False, pad_token_id=self.tokenizer.pad_token_id)
        return self.tokenizer.batch_decode(output[:, -tokens:])

    @torch.no_grad()
    def logits_along(self, image: Image.Image, question: str, answer: list[int]) -> Tensor:
        """[answer, vocabulary]: the logits from which each token of `answer` would be chosen."""
        inputs = self.inputs([self.prompt(question).rstrip(" ")], [image])
        said = torch.tensor([answer[:-1]], dtype=torch.long)
        more = {"input_ids": said, "attention_mask": torch.ones_like(said), "mm_token_type_ids": 0 * said}
        inputs |= {name: torch.cat([inputs[name], more[name]], 1) for name in more.keys() & inputs.keys()}
        return self.model(**self._on_device(inputs)).logits[0, -len(answer) :].float().cpu()

    def _on_device(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.to(self.model.device) for name, tensor in inputs.items()}
