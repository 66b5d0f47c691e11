"""The recognizer's network: a backbone's first blocks and output layer, with an adapter of its own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis.model.attention import Attend, plan_attention
from deixis.model.branches import Layout
from deixis.model.codec import Codec
from deixis.model.companions import RecognizerConfig, RecognizerShape
from deixis.model.config import Attention
from deixis.model.devices import cast_weights, like_weights
from deixis.model.errors import DeixisError
from deixis.model.label_rows import LabelCodec, LabelRow
from deixis.model.nets.decoder import choose_decoder
from deixis.model.nets.encoder_attention import use_plain_attention
from deixis.model.nets.families import load_backbone
from deixis.model.nets.frozen import FrozenLinear
from deixis.model.nets.qwen import multi_axis_positions

_LENS_START = 0.1


class Adapter(nn.Module):
    """What the recognizer adds around the blocks. Each table has a row for whole images and one for regions, but
    `prior`, whose rows are for a label's first token and its later ones."""

    def __init__(self, tower_width: int, width: int, vocabulary: int) -> None:
        super().__init__()
        self.centre, self.spread = nn.Embedding(2, tower_width), nn.Embedding(2, tower_width)  # spread as a logarithm
        self.query, self.kind = nn.Linear(tower_width, width, bias=False), nn.Embedding(2, width)
        # The output layer was trained to read the last block, so an early one's state must be translated for it.
        self.lens, self.prior = nn.Linear(width, width, bias=False), nn.Embedding(2, vocabulary)
        self.end = nn.Linear(width, 1)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        self.lens.weight.data.fill_diagonal_(_LENS_START)

    def queries(self, pooled: Tensor, is_region: Tensor) -> Tensor:
        standard = (pooled - self.centre(is_region)) / self.spread(is_region).exp()
        return self.query(like_weights(standard, self.query)) + self.kind(is_region)


class RecognizerNetwork(nn.Module):
    PARTS = ("lora", "adapter")

    def __init__(self, config: RecognizerConfig, dtype: torch.dtype = torch.float32) -> None:
        """Base weights are loaded as `dtype`; LoRA and the adapter start untrained, in fp32."""
        from peft import LoraConfig, inject_adapter_in_model

        super().__init__()
        self.config, self.is_frozen = config, False
        backbone = load_backbone(config.backbone, None, dtype, config.image_side)
        self.tower, self.projector, self.language = backbone.tower, backbone.projector, backbone.language
        self.output, self.multi_axis = backbone.model.get_output_embeddings(), backbone.multi_axis
        use_plain_attention(self.tower)
        _truncate(self.language, config)
        self.decoder, text = choose_decoder(self.language), self.language.config
        self.codec, self._levels = Codec(backbone, "seg", text.max_position_embeddings), self.tower.levels
        self.labels = LabelCodec(self.codec, self.tower.grid, self.tower.prepare.side, self.tower.prepare.fit)
        self.vocabulary = min(self.codec.phrase_start, self.output.out_features)
        self.adapter = Adapter(self.tower.width, text.hidden_size, self.vocabulary)
        linear = [name for name, module in self.language.named_modules() if isinstance(module, nn.Linear)]
        lora = LoraConfig(r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules=linear)
        inject_adapter_in_model(lora, self.language)
        for parameter in self.parameters_of("lora").values():
            parameter.data = parameter.data.float()
        self.requires_grad_(False).eval()

    @property
    def device(self) -> torch.device:
        return self.adapter.end.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.adapter.end.weight.dtype

    def parameters_of(self, part: str) -> dict[str, nn.Parameter]:
        return {
            name.replace(".default.", "."): parameter
            for name, parameter in self.named_parameters()
            if (".lora_" in name if part == "lora" else name.startswith("adapter."))
        }

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        cast_weights(self, dtype)
        self.to(device)

    def freeze(self) -> None:
        """Lay the weights out for inference, once LoRA is merged."""
        self.decoder.freeze()
        self.output, self.is_frozen = FrozenLinear([self.output]), True

    def pool(self, row: LabelRow, tower: Tensor) -> Tensor:
        """[queries, the tower's width]: the mean normalised patch under each, from `tower` [images, tokens, width]."""
        patches = tower[:, -(self.labels.grid**2) :].unflatten(2, (self._levels, -1))
        patches = F.layer_norm(patches, patches.shape[-1:]).flatten(2)
        cells = row.query_cells.to(patches).split(row.query_images.bincount().tolist())
        return torch.cat([shares @ one for shares, one in zip(cells, patches, strict=True)])

    def embed_ids(self, ids: Tensor) -> Tensor:
        """Ids past the vocabulary are slots, which `embed` fills."""
        return self.language.get_input_embeddings()(ids.to(self.device).clamp_max(self.vocabulary - 1))

    def embed(self, row: LabelRow, tower: Tensor) -> Tensor:
        """[tokens, the projector's width]."""
        pictures = self.projector(tower.to(self.dtype)).flatten(0, 1)
        queries = self.adapter.queries(self.pool(row, tower), row.query_is_region.to(self.device))
        text = self.embed_ids(row.ids).index_copy(0, row.query_slots.to(self.device), queries)
        widened = F.pad(text, (0, pictures.shape[1] - text.shape[1]))
        return widened.index_copy(0, row.image_slots.to(self.device), pictures)

    def states(self, embeddings: Tensor, layout: Layout, attend: Attend, slots: Tensor | None = None) -> Tensor:
        positions = layout.position[None]
        if self.multi_axis:
            positions = multi_axis_positions(layout, self.codec.image_start, self.codec.image_tokens)
        slots = None if slots is None else slots.to(self.device)
        return self.decoder(embeddings, positions.to(self.device), attend, slots)

    def end_logits(self, states: Tensor) -> Tensor:
        """[states]: for the label to end here. It has no place in the output layer, which most tokens so skip."""
        return self.adapter.end(states)[:, 0].float()

    def token_log_probabilities(self, states: Tensor, is_later: Tensor) -> Tensor:
        """[states, vocabulary], given that the label goes on. `is_later` is 0 at a query, and else 1."""
        logits = self.output(self.adapter.lens(states))[:, : self.vocabulary]
        return (logits.float() + self.adapter.prior(is_later.to(self.device))).log_softmax(-1)

    def loss(self, row: LabelRow, tower: Tensor, attention: Attention = "auto") -> Tensor:
        """Minus the logarithm of each label's probability, summed."""
        # flash-attn's kernel is causal alone.
        backend: Attention = "auto" if attention == "flash" else attention
        attend = plan_attention(self.labels.two_way(row.layout), backend, self.dtype, self.device)
        readers, reader_of_token = row.before_slots.unique(return_inverse=True)
        states = self.states(self.embed(row, tower), row.layout, attend, torch.cat([readers, row.label_slots]))
        is_later = torch.isin(readers, row.label_slots).long()
        tokens = self.token_log_probabilities(states[: len(readers)], is_later)
        ends = self.end_logits(states[len(readers) :])
        ending = F.binary_cross_entropy_with_logits(ends, row.is_last.to(ends), reduction="sum")
        return ending - tokens[reader_of_token, row.ids[row.label_slots]].sum()


def _truncate(language: Any, shape: RecognizerShape) -> None:
    config, depth = language.config, len(language.layers)
    if shape.blocks + shape.last_block > depth:
        raise DeixisError(f"the recognizer asks for {shape.blocks + shape.last_block} blocks; its backbone has {depth}")
    kept = [*range(shape.blocks), *[depth - 1] * shape.last_block]
    language.layers, config.num_hidden_layers = nn.ModuleList(language.layers[index] for index in kept), len(kept)
    if getattr(config, "layer_types", None):
        config.layer_types = [config.layer_types[index] for index in kept]
    for index, layer in enumerate(language.layers):
        layer.self_attn.layer_idx = index
