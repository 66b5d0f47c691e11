"""The module that DeepSpeed wraps: one batch in, summed losses out."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_iou

from deixis.data.feature_cache import EncoderInput, FeatureCache
from deixis.data.loader import Batch
from deixis.model.attention import plan_attention
from deixis.model.config import Attention
from deixis.model.devices import compiled
from deixis.model.nets.head import Proposals
from deixis.model.network import Features, GroundedNetwork
from deixis.model.row import Row, at_least_one
from deixis.train.losses import Matching, box_losses, mask_losses, match
from deixis.train.matching_losses import shared_box_losses
from deixis.train.plan import StagePlan

# Each loss is divided by one of a step's counts.
COUNTS = ("labels", "objects", "masks", "captions", "tokens", "encoded_images")
DIVISORS = {
    "language": "labels",
    "caption": "captions",
    "focal": "objects",
    "l1": "objects",
    "giou": "objects",
    "bce": "masks",
    "dice": "masks",
}
_NO_LABEL = -1


def count_work(batch: Batch) -> list[int]:
    """In the order of `COUNTS`."""
    row, targets = batch.row, batch.row.targets
    masks = sum(target.mask is not None for target in targets)
    encoded = sum(one.pixels is not None for one in batch.inputs["tower"].values())
    return [len(row.labels), len(targets), masks, len(row.captions), len(row.ids), encoded]


def _language_loss(network: GroundedNetwork, states: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(network.logits(states).float(), labels, reduction="sum", ignore_index=_NO_LABEL)


class Objective(nn.Module):
    """Runs every trained module exactly once a batch, whatever the batch holds, as ZeRO requires."""

    def __init__(self, network: GroundedNetwork, plan: StagePlan, cache: FeatureCache, attention: Attention) -> None:
        super().__init__()
        self.plan, self.cache, self.attention = plan, cache, attention
        # Only these are DeepSpeed's. Frozen encoders stay whole on each rank, free to run or to be skipped.
        owned = [network.language, network.output, *(network.module_of(part) for part in plan.rates)]
        self.owned = nn.ModuleList(dict.fromkeys(owned))
        self.network: GroundedNetwork
        object.__setattr__(self, "network", network)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        network, row = self.network, batch.row
        features = self._features(batch)
        losses, states, regions = {}, None, None
        if self.plan.uses_language:
            embeddings = network.embed(row, features, self.plan.uses_regions)
            losses["language"], states = self._read(row, embeddings)
            regions = embeddings[row.region_slots]
        elif self.plan.uses_regions:
            regions = network.region_tokens(row, features)
        if "sampler" in self.plan.rates and regions is not None and network.config.regions_as != "coordinates":
            losses["caption"] = self._caption_loss(row, regions)
        if self.plan.uses_head:
            losses |= self._grounding_losses(row, features, states)
        return losses

    def _read(self, row: Row, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """The language loss, and the states at each <seg>."""
        network = self.network
        attend = plan_attention(row.layout, self.attention, network.dtype, network.device)
        wanted = [at_least_one(row.label_slots), at_least_one(row.seg_slots)]
        states = network.states(embeddings, row.layout, attend, torch.cat(wanted))
        answer_states, states = states.split([len(slots) for slots in wanted])
        labels = (row.labels if len(row.labels) else torch.tensor([_NO_LABEL])).to(network.device, non_blocking=True)
        # Compiled, it never holds the logits in fp32.
        loss = compiled(_language_loss) if network.decoder.compiles and torch.is_grad_enabled() else _language_loss
        return loss(network, answer_states, labels), states

    def _caption_loss(self, row: Row, regions: Tensor) -> Tensor:
        """A region's token is drawn towards its caption's words, which the language model can already read."""
        with torch.no_grad():
            words = self.network.mean_embeddings([*row.captions.values(), [self.network.codec.stop]])[:-1]
        captioned = torch.searchsorted(row.region_slots, torch.tensor(list(row.captions), dtype=torch.long))
        return (1 - F.cosine_similarity(regions[captioned, : words.shape[1]].float(), words.float())).sum()

    def _features(self, batch: Batch) -> Features:
        network, device = self.network, self.network.device
        grid, side = network.tower.grid, network.tower.prepare.side
        sizes = batch.row.sizes or [(1, 1)]
        inputs = batch.inputs if batch.row.sizes else {"tower": {0: EncoderInput(torch.zeros(3, side, side))}}
        if not batch.row.sizes and "tower" not in self.plan.rates:
            inputs = {"tower": {0: EncoderInput(features=torch.zeros(grid * grid, network.tower.width))}}
        outputs = {
            name: self.cache.encode(network.encoders[name], list(some.values()), device)
            for name, some in inputs.items()
            if some
        }
        features = Features(outputs["tower"], sam=dict(zip(inputs.get("sam", ()), outputs.get("sam", ()), strict=True)))
        if self.plan.uses_head or self.plan.uses_regions:
            second = None
            if network.second:
                second = torch.zeros(len(sizes), grid * grid, network.second.width, device=device, dtype=network.dtype)
                if "second" in outputs:
                    second[list(inputs["second"])] = outputs["second"]
            features.dense = network.dense_features(features.tower, second, sizes)
        if self.plan.uses_head:
            features.aligned = network.aligned_features(features.tower, sizes)
        return features

    def _grounding_losses(self, row: Row, features: Features, states: Tensor | None) -> dict[str, Tensor]:
        network, weights = self.network, self.plan.recipe.loss
        phrases = row.phrases or [[network.codec.stop]]
        proposals = network.propose(features, at_least_one(row.seg_images), states, phrases)
        targets = [
            np.divide(target.box, row.sizes[image] * 2)
            for mention, image in zip(row.mentions, row.seg_images.tolist(), strict=True)
            for target in mention.targets or ()
        ]
        joined = torch.from_numpy(np.reshape(targets, (-1, 4))).float().to(network.device, non_blocking=True)
        boxes = list(joined.split([len(mention.targets or ()) for mention in row.mentions]))
        if network.aligner:
            losses, matching = shared_box_losses(proposals, boxes)
        else:
            matching = match(proposals, boxes, weights)
            losses = box_losses(proposals, boxes, matching, weights)
        return losses | self._mask_losses(row, features, proposals, boxes, matching) if self.plan.uses_masks else losses

    def _mask_losses(
        self, row: Row, features: Features, proposals: Proposals, boxes: list[Tensor], matching: Matching
    ) -> dict[str, Tensor]:
        sam, device, targets = self.network.sam, self.network.device, row.targets
        matched = set(matching.objects.tolist())  # all, unless a phrase has more objects than there are cells
        outlined = [index for index, target in enumerate(targets) if target.mask is not None and index in matched]
        best = torch.searchsorted(matching.objects, torch.tensor(outlined, dtype=torch.long))
        phrases = matching.phrases[best]
        predicted = proposals.boxes[phrases, matching.cells[best]].detach().clamp(0, 1)
        wanted = torch.cat([predicted[:0], *boxes])[outlined]
        # A box that misses its object would teach the decoder to ignore its prompt.
        prompts = torch.where(box_iou(predicted, wanted).diagonal()[:, None] >= 0.5, predicted, wanted)

        images = row.seg_images[phrases].tolist()
        encoded = [features.sam[image] for image in images] or [torch.zeros(sam.encoder.values, device=device)]
        extra = None if proposals.prompts is None else proposals.prompts[at_least_one(phrases)]
        sizes = [row.sizes[image] for image in images] or [(1, 1)]
        logits, _ = sam.decode(torch.stack(encoded), sizes, at_least_one(prompts).view(-1, 2, 2), extra)
        logits = logits[: len(outlined), 0]
        masks = (torch.from_numpy(targets[index].mask).to(device, non_blocking=True) for index in outlined)
        reduced = [F.adaptive_avg_pool2d(mask[None].float(), logits.shape[-1]) for mask in masks]
        return mask_losses(logits, torch.cat([logits.detach()[:0], *reduced]))
