"""The whole grounded network. Training and inference both go through these methods."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis.model.attention import Attend
from deixis.model.branches import Layout
from deixis.model.codec import Codec
from deixis.model.config import LoraSettings, ModelConfig, Part
from deixis.model.devices import cast_weights, like_weights
from deixis.model.frames import cut_to_image
from deixis.model.image import Size
from deixis.model.nets.aligner import Aligner
from deixis.model.nets.decoder import choose_decoder
from deixis.model.nets.encoder_attention import use_plain_attention
from deixis.model.nets.families import load_backbone
from deixis.model.nets.frozen import FrozenLinear, freeze_linears
from deixis.model.nets.head import GroundingHead, Proposals
from deixis.model.nets.matching_head import MatchingHead
from deixis.model.nets.new_tokens import NewTokens
from deixis.model.nets.qwen import multi_axis_positions
from deixis.model.nets.sam import Sam, to_mask
from deixis.model.nets.sampler import RegionSampler
from deixis.model.nets.second_encoder import SecondEncoder
from deixis.model.region import Region
from deixis.model.row import Row, at_least_one, region_geometry


@dataclass
class Features:
    """The encoders' outputs for the images of a row."""

    tower: Tensor  # [images, tokens, width]
    dense: Tensor | None = None  # [images, grid, grid, channels] over the unit frame; for regions and phrases
    sam: dict[int, Tensor] = field(default_factory=dict)  # by image; for masks and snapped regions
    aligned: Tensor | None = None  # like `dense`, for a head that has a text encoder


class GroundedNetwork(nn.Module):
    def __init__(self, config: ModelConfig, dtype: torch.dtype = torch.float32) -> None:
        """Base weights are loaded as `dtype`; the parts that Deixis adds start untrained, in fp32."""
        super().__init__()
        self.config = config
        self.trained: set[Part] = set()
        self.lora: LoraSettings | None = None
        self.is_frozen = False

        self.backbone = backbone = load_backbone(config.backbone, config.tower, dtype, config.image_side)
        self.tower, self.projector, self.language = backbone.tower, backbone.projector, backbone.language
        self.output = backbone.model.get_output_embeddings()
        use_plain_attention(self.tower)  # not for DINOv2, whose large logits it would round too much
        self.decoder = choose_decoder(self.language)
        grid, text = self.tower.grid, self.language.config
        self.second = SecondEncoder(config.second_encoder, grid, dtype) if config.second_encoder else None
        self.aligner = Aligner(config.text_encoder, self.tower.width, dtype) if config.text_encoder else None
        self.sam = Sam(config.sam, dtype)

        # Within a sliding window, full attention is the same function.
        limits = config.max_tokens, text.max_position_embeddings, getattr(text, "sliding_window", None)
        self.codec = Codec(backbone, config.style, min(filter(None, limits)), config.regions_as != "token")
        dense_width = self.tower.width + (self.second.width if self.second else 0)
        self.tokens = NewTokens(
            self.codec.phrase_start, self.language.get_input_embeddings().weight, self.output.weight
        )
        self.sampler = RegionSampler(dense_width, text.hidden_size, config.sampler)
        self.prompt_path = nn.Linear(self.sam.width, text.hidden_size, bias=False)
        nn.init.zeros_(self.prompt_path.weight)
        self.head = (
            MatchingHead(dense_width, grid, text.hidden_size, self.aligner.width, config.head)
            if self.aligner
            else GroundingHead(dense_width, grid, text.hidden_size, self.sam.width, config.head)
        )
        self.requires_grad_(False).eval()

    @property
    def device(self) -> torch.device:
        return self.sam.places.device

    @property
    def dtype(self) -> torch.dtype:
        return self.output.weight.dtype

    @property
    def encoders(self) -> dict[str, Any]:
        """Each has `prepare`, from an image to its pixels, and maps a batch of those to `values` each."""
        return {"tower": self.tower, "sam": self.sam.encoder} | ({"second": self.second} if self.second else {})

    def module_of(self, part: Part) -> nn.Module:
        if part in ("llm", "lora"):
            return self.language
        return self.sam.decoder if part == "sam_decoder" else self.get_submodule(part)

    def parameters_of(self, part: Part) -> dict[str, nn.Parameter]:
        """By the names that checkpoints use, which are the same with and without LoRA."""
        prefixes = {"llm": ("language.", "output."), "lora": ("language.",), "sam_decoder": ("sam.decoder.",)}
        return {
            name.replace(".base_layer.", ".").replace(".default.", "."): parameter
            for name, parameter in self.named_parameters()
            if name.startswith(prefixes.get(part, (f"{part}.",))) and (".lora_" in name) == (part == "lora")
        }

    def add_lora(self, settings: LoraSettings) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        linear = [name for name, module in self.language.named_modules() if isinstance(module, nn.Linear)]
        inject_adapter_in_model(
            LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=linear), self.language
        )
        for parameter in self.parameters_of("lora").values():
            parameter.data = parameter.data.float()
        self.lora = settings
        self.requires_grad_(False).eval()

    def place(self, device: torch.device, dtype: torch.dtype, encoder_dtype: torch.dtype) -> None:
        for module in (
            self.projector,
            self.language,
            self.output,
            self.tokens,
            self.sampler,
            self.prompt_path,
            self.head,
        ):
            cast_weights(module, dtype)
        for module in (*self.encoders.values(), self.sam.decoder, *filter(None, [self.aligner])):
            cast_weights(module, encoder_dtype)
        self.to(device)

    def freeze(self) -> None:
        """Lay the weights out for inference where they are. They cannot be trained, saved or moved after this."""
        self.decoder.freeze()
        self.output = FrozenLinear([self.output])
        self.backbone.model.set_output_embeddings(self.output)
        for encoder in (*self.encoders.values(), *filter(None, [self.aligner])):
            freeze_linears(encoder)
        self.is_frozen = True

    def without_adapters(self) -> "GroundedNetwork":
        """For inference: the same parts around the base's own language model, which is loaded anew."""
        config, plain = self.config, copy.copy(self)
        language = load_backbone(config.backbone, config.tower, self.dtype, config.image_side).language
        plain._modules = {**self._modules, "language": language.requires_grad_(False).eval().to(self.device)}
        plain.decoder = choose_decoder(language)
        plain.decoder.freeze()
        return plain

    def dense_features(self, tower: Tensor, second: Tensor | None, sizes: list[Size]) -> Tensor:
        """[images, grid, grid, channels]: both encoders' patches, normalised, over the image without its padding."""
        maps = [*self._over_image(tower, sizes).chunk(self.tower.levels, -1)]
        maps += [] if second is None else [second.unflatten(1, (self.tower.grid, -1))]
        return torch.cat([F.layer_norm(one.to(self.dtype), one.shape[-1:]) for one in maps], -1)

    def aligned_features(self, tower: Tensor, sizes: list[Size]) -> Tensor | None:
        """[images, grid, grid, width]: the same cells in the text encoder's space, if there is one."""
        return self.aligner.patches(self._over_image(tower, sizes)).to(self.dtype) if self.aligner else None

    def _over_image(self, tower: Tensor, sizes: list[Size]) -> Tensor:
        grid, prepare = self.tower.grid, self.tower.prepare
        patches = tower[:, -grid * grid :].unflatten(1, (grid, grid)).permute(0, 3, 1, 2)
        return cut_to_image(patches, sizes, prepare.side, prepare.fit).permute(0, 2, 3, 1)

    def embed_ids(self, ids: Tensor) -> Tensor:
        return self.tokens.embed(ids.to(self.device, non_blocking=True), self.language.get_input_embeddings())

    def embed(self, row: Row, features: Features | None, with_regions: bool) -> Tensor:
        """[tokens, the projector's width], with the image and region slots filled."""
        embeddings = self.embed_ids(row.ids)
        if features is None:
            return embeddings
        fills = [(row.image_slots, self.projector(like_weights(features.tower, self.projector)).flatten(0, 1))]
        if with_regions:
            fills.append((row.region_slots, self.region_tokens(row, features)))
        embeddings = _widened(embeddings, width := fills[0][1].shape[1])
        for slots, values in fills:
            embeddings = embeddings.index_copy(
                0, slots.to(self.device, non_blocking=True), _widened(values[: len(slots)], width)
            )
        return embeddings

    def states(self, embeddings: Tensor, layout: Layout, attend: Attend, slots: Tensor | None = None) -> Tensor:
        """The language model's last hidden states at `slots`, or of all tokens: [slots, width]."""
        positions = layout.position[None]
        if self.backbone.multi_axis:
            positions = multi_axis_positions(layout, self.codec.image_start, self.codec.image_tokens)
        slots = None if slots is None else slots.to(self.device, non_blocking=True)
        return self.decoder(embeddings, positions.to(self.device, non_blocking=True), attend, slots)

    def logits(self, states: Tensor) -> Tensor:
        return self.tokens.logits(states, self.output)

    def propose(self, features: Features, images: Tensor, states: Tensor | None, phrases: list[list[int]]) -> Proposals:
        """For each phrase: the index of its image, the state at its <seg> unless there is an aligner, its tokens."""
        if self.aligner is None:
            images = images.to(self.device, non_blocking=True)
            return self.head(features.dense, images, states, self.mean_embeddings(phrases))
        # In one spelling, so that a phrase means the same at the start of a sentence and within it.
        texts = [" ".join(self.codec.decode(phrase).lower().split()) for phrase in phrases]
        words = self.mean_embeddings([self.codec.encode_text(f" {text}") for text in texts])
        return self.head(features.dense, features.aligned, images, self.aligner.phrases(texts), words)

    def mean_embeddings(self, texts: list[list[int]]) -> Tensor:
        """[texts, width], from each one's tokens."""
        tokens = self.embed_ids(torch.tensor([token for text in texts for token in text]))
        return torch.stack([text.mean(0) for text in tokens.split([len(text) for text in texts])])

    def region_tokens(self, row: Row, features: Features) -> Tensor:
        images = row.region_images.tolist()
        regions, sizes, geometry = list(row.regions), [row.sizes[image] for image in images], row.geometry
        pooled = at_least_one(torch.zeros(len(regions), self.sam.width, device=self.device))
        for index, (region, image, size) in enumerate(zip(row.regions, images, sizes, strict=True)):
            if region.snap:
                logits = self.sam.outline(features.sam[image], size, region)
                pooled[index] = F.layer_norm(self.sam.pool(features.sam[image], size, logits), pooled.shape[1:])
                mask = to_mask(logits, size)
                regions[index] = Region.mask(mask) if mask.any() else region
        if any(region.snap for region in row.regions):
            geometry = region_geometry(regions, sizes, self.config.sampler)
        sampled = self.sampler(features.dense, at_least_one(row.region_images), geometry)
        tokens = sampled + self.prompt_path(pooled.to(self.dtype))
        return tokens * 0 if self.config.regions_as == "coordinates" else tokens


def _widened(vectors: Tensor, width: int) -> Tensor:
    return vectors if vectors.shape[1] == width else F.pad(vectors, (0, width - vectors.shape[1]))
