"""The module that DeepSpeed wraps: one batch in, summed losses out."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_iou

from deixis.data.feature_cache import EncoderInput, FeatureCache
from deixis.data.loader import Batch
from deixis.model.attention import plan_attention
from deixis.model.config import Attention
from deixis.model.nets.head import Proposals
from deixis.model.network import Features, GroundedNetwork
from deixis.model.row import Row, at_least_one
from deixis.train.losses import Matching, box_losses, mask_losses, match
from deixis.train.plan import StagePlan

# Each loss is divided by one of a step's counts.
COUNTS = ("labels", "objects", "masks", "captions")
DIVISORS = {
    "language": "labels",
    "caption": "captions",
    "focal": "objects",
    "l1": "objects",
    "giou": "objects",
    "bce": "masks",
    "dice": "masks",
}


def count_targets(row: Row) -> list[int]:
    """In the order of `COUNTS`."""
    targets = [target for mention in row.mentions for target in mention.targets or ()]
    return [len(row.labels), len(targets), sum(target.mask is not None for target in targets), len(row.captions)]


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
        embeddings = network.embed(row, features, self.plan.uses_regions)
        attend = plan_attention(row.layout, self.attention, network.dtype, network.device)
        wanted = [at_least_one(row.label_slots), at_least_one(row.seg_slots)]
        states = network.states(embeddings, row.layout, attend, torch.cat(wanted))
        answer_states, states = states.split([len(slots) for slots in wanted])
        logits = network.logits(answer_states)[: len(row.labels)]
        losses = {"language": F.cross_entropy(logits.float(), row.labels.to(network.device), reduction="sum")}
        if "sampler" in self.plan.rates:
            # A region's token is drawn towards its caption's words, which the language model can already read.
            with torch.no_grad():
                words = network.mean_embeddings([*row.captions.values(), [network.codec.stop]])[:-1]
            losses["caption"] = (1 - F.cosine_similarity(embeddings[list(row.captions)].float(), words.float())).sum()
        if self.plan.uses_head:
            losses |= self._grounding_losses(row, features, states)
        return losses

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
        return features

    def _grounding_losses(self, row: Row, features: Features, states: Tensor) -> dict[str, Tensor]:
        network, weights = self.network, self.plan.recipe.loss
        phrases = row.phrases or [[network.codec.stop]]
        proposals = network.propose(features, at_least_one(row.seg_images), states, phrases)
        boxes = [
            (
                torch.tensor([target.box for target in mention.targets or ()]).view(-1, 4)
                / torch.tensor(row.sizes[image] * 2)
            ).to(network.device)
            for mention, image in zip(row.mentions, row.seg_images, strict=True)
        ]
        matching = match(proposals, boxes, weights)
        losses = box_losses(proposals, boxes, matching, weights)
        return losses | self._mask_losses(row, features, proposals, boxes, matching) if self.plan.uses_masks else losses

    def _mask_losses(
        self, row: Row, features: Features, proposals: Proposals, boxes: list[Tensor], matching: Matching
    ) -> dict[str, Tensor]:
        sam, device = self.network.sam, self.network.device
        targets = [target for mention in row.mentions for target in mention.targets or ()]
        wanted = [box for some in boxes for box in some]
        best_cells = {
            one: (phrase, cell) for phrase, cell, one in reversed(torch.stack([*vars(matching).values()], 1).tolist())
        }
        phrases, prompts, masks = [], [], []
        for one, (phrase, cell) in sorted(best_cells.items()):
            if (mask := targets[one].mask) is not None:
                predicted = proposals.boxes[phrase, cell].detach().clamp(0, 1)
                # A box that misses its object would teach the decoder to ignore its prompt.
                prompts.append(predicted if box_iou(predicted[None], wanted[one][None]) >= 0.5 else wanted[one])
                phrases.append(phrase)
                masks.append(torch.from_numpy(mask).to(device))

        images = row.seg_images[phrases].tolist()
        encoded = [features.sam[image] for image in images] or [torch.zeros(sam.encoder.values, device=device)]
        corners = torch.stack(prompts or [torch.zeros(4, device=device)]).view(-1, 2, 2)
        extra = None if proposals.prompts is None else proposals.prompts[phrases or [0]]
        logits, _ = sam.decode(torch.stack(encoded), [row.sizes[image] for image in images] or [(1, 1)], corners, extra)
        logits = logits[: len(masks), 0]
        reduced = [F.adaptive_avg_pool2d(mask[None].float(), logits.shape[-1]) for mask in masks]
        return mask_losses(logits, torch.cat([logits.detach()[:0], *reduced]))
