"""The open-vocabulary head: each cell proposes one box whatever the phrase, and a phrase only scores them.

A phrase so costs a few small products and no pass through the language model, which lets every image be asked for
dozens of names in training.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_area, box_iou, nms

from deixis.model.config import HeadSettings
from deixis.model.frames import cell_centres
from deixis.model.nets.head import PRIOR_LOGIT, MixingBlock, Proposals

_SIMILARITY_SCALE = 30  # brings SigLIP's cosines to about unit spread
_SURROUNDINGS = 1.6  # times a box's sides
_PLACE_CUES = 12
_PACE = 3  # the few weights on cues have far to go, at the rate that suits the many others
_SAME_IOU, _VOTING_IOU = 0.5, 0.35
_NESTED_SHARE = 0.7  # of the smaller box
# A phrase's similarity says little alone, and much beside that of these. They are only where training starts.
RIVALS = """person face hair hand shirt jacket trousers dress hat helmet glasses shoe bag glove bird cat cow sheep bear
elephant fish car truck train boat airplane bicycle motorcycle wheel sign pole flag fence gate building house roof tower
bridge window door wall floor ceiling stairs road pavement sky cloud grass tree bush flower plant rock mountain sand
snow water field table desk bed shelf cabinet counter curtain rug pillow blanket towel lamp mirror picture poster clock
screen keyboard phone camera cable book paper box basket bucket bin toy ball racket bat board kite net rope sink toilet
oven fridge pot pan plate bowl cup glass jar can tray fork knife spoon napkin vase candle bread cake meat fruit
vegetable salad""".split()  # noqa: SIM905


class SharedProposals(Proposals):
    """Every cell on an object proposes its box, and scores how well that box fits."""

    def select(self, phrase: int, threshold: float) -> tuple[Tensor, Tensor]:
        scores, boxes = self.logits[phrase].sigmoid(), self.boxes[phrase].clamp(0, 1)
        # Beside a clear find, a faint one is mostly a part of it or a rival. The best keeps its score.
        scores = scores * (scores / scores.max().clamp_min(1e-30))
        whole = (boxes[:, 2:] > boxes[:, :2]).all(1)
        scores, boxes = scores[whole], boxes[whole]
        likely = (scores >= threshold).nonzero()[:, 0]
        kept = likely[nms(boxes[likely], scores[likely], _SAME_IOU)]
        overlaps = box_iou(boxes[kept], boxes)
        # Cells err towards the part that they lie on, so larger boxes get more say.
        votes = (overlaps > _VOTING_IOU) * overlaps * scores.clamp_min(1e-12) * box_area(boxes)
        voted = (F.normalize(votes, p=1, eps=1e-30) @ boxes).clamp(0, 1)
        apart = _not_nested(voted)
        return voted[apart], scores[kept[apart]]


def _not_nested(boxes: Tensor) -> list[int]:
    """Of `boxes`, best first, those that neither hold a better one nor lie in it."""
    areas = box_area(boxes)
    shared = (boxes[:, None, 2:].minimum(boxes[:, 2:]) - boxes[:, None, :2].maximum(boxes[:, :2])).clamp_min(0).prod(-1)
    nested = (shared > _NESTED_SHARE * areas[:, None].minimum(areas)).cpu().numpy()
    kept: list[int] = []
    for index, others in enumerate(nested):
        if not others[kept].any():
            kept.append(index)
    return kept


class MatchingHead(nn.Module):
    def __init__(self, dense_width: int, grid: int, language_width: int, text_width: int, settings: HeadSettings):
        super().__init__()
        width = self.width = settings.width
        self.narrow, self.place = nn.Linear(dense_width, 3 * width), nn.Linear(2, width)
        self.image_blocks = nn.Sequential(*(MixingBlock(width, grid) for _ in range(settings.image_blocks)))
        self.image_norm = nn.LayerNorm(width)
        self.predict = nn.Linear(width, 5)
        self.query = nn.Linear(text_width, 5 * width + 1)
        self.weigh_aligned = nn.Linear(7, 1, bias=False)
        self.rivals = nn.Parameter(torch.zeros(len(RIVALS), text_width))
        self.weigh_places = nn.Sequential(nn.Linear(language_width, width), nn.GELU(), nn.Linear(width, _PLACE_CUES))
        for layer in (self.predict, self.query, self.weigh_places[2]):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)
        self.weigh_aligned.weight.data = torch.tensor([[0.03, 0.15, -0.06, 0.0, 0.0, 0.2, 0.03]])

    def begin(self, embed: Callable[[list[str]], Tensor]) -> None:
        """Before its first training. `embed` gives texts' unit vectors."""
        self.rivals.data.copy_(embed(RIVALS) * _SIMILARITY_SCALE)

    def forward(self, dense: Tensor, patches: Tensor, images: Tensor, texts: Tensor, words: Tensor) -> Proposals:
        """`dense` is [images, grid, grid, channels], and `patches` the same cells in the space of `texts`. For each
        phrase, `images` is the index of its image, in rising order, and `words` the mean embedding of its tokens."""
        cells, grid = cell_centres(dense[..., 0]), dense.shape[1]
        shapes, looks = self.narrow(dense).split([self.width, 2 * self.width], -1)
        shapes = self.image_norm(self.image_blocks(shapes + self.place((2 * cells - 1).to(dense.dtype)))).flatten(1, 2)
        raw, cells = self.predict(shapes).float(), cells.flatten(0, 1)
        reach = (raw[..., 1:] - 2.5).clamp_max(0.5).exp()
        boxes = torch.cat([cells - reach[..., :2], cells + reach[..., 2:]], -1)

        texts = texts.to(dense.dtype)
        queries, scale = self.query(texts * 8), self.width**-0.5
        learned, aligned, counts = [], [], images.bincount(minlength=len(dense)).tolist()
        for image, (query, text) in enumerate(zip(queries.split(counts), texts.split(counts), strict=True)):
            inside, around = (_box_weights(boxes[image], grid, zoom).to(dense.dtype) for zoom in (1, _SURROUNDINGS))
            of_shape, of_look, of_scene, bias = query.split([self.width, 2 * self.width, 2 * self.width, 1], 1)
            look = looks[image].flatten(0, 1)
            seen = of_look @ look.T
            parts = of_shape @ shapes[image].T + 0.5 * seen + seen @ inside + of_scene @ look.mean(0)[:, None]
            learned.append(parts * scale + bias)
            patch = patches[image].flatten(0, 1).T
            aligned.append(_aligned_cues(text @ patch * _SIMILARITY_SCALE, self.rivals @ patch, inside, around))

        images = images.to(dense.device, non_blocking=True)
        logits = torch.cat(learned).float() + _PACE * self.weigh_aligned(torch.cat(aligned))[..., 0].float()
        logits = logits + raw[images, :, 0] + PRIOR_LOGIT
        gains = _PACE * self.weigh_places(F.layer_norm(words, words.shape[-1:])).float()
        logits = logits + (gains[:, None] @ _place_cues(logits, boxes, images))[:, 0]
        return SharedProposals(logits, boxes[images], None)


@torch.no_grad()
def _box_weights(boxes: Tensor, grid: int, zoom: float) -> Tensor:
    """[cells, boxes]: a mean over each of `boxes` [boxes, 4], enlarged by `zoom`, that favours its middle."""
    centres, sides = (boxes[:, 2:] + boxes[:, :2]) / 2, (boxes[:, 2:] - boxes[:, :2]).clamp_min(2 / grid) * zoom
    places = (torch.arange(grid, device=boxes.device) + 0.5) / grid
    weights = (1 - (2 * (places[:, None, None] - centres) / sides).square()).clamp_min(0) + 1e-6
    across, down = (weights / weights.sum(0)).unbind(-1)
    return (down[:, None] * across).flatten(0, 1)


def _aligned_cues(similarity: Tensor, rivals: Tensor, inside: Tensor, around: Tensor) -> Tensor:
    """[phrases, cells, cues] from the phrases' and the rivals' similarity to each cell. No phrase needs training."""
    mean = similarity.mean(1, keepdim=True)
    centred, rivals = similarity - mean, (rivals @ inside).float()
    within = centred @ inside
    own = within.float() + mean
    lead = F.logsigmoid(3 * own - (3 * rivals).logsumexp(0)) / 3
    of_image = (one.amax(1, keepdim=True).expand_as(within) for one in (within, lead))
    cues = centred, within, centred @ around, *of_image, lead, own - rivals.mean(0)
    return torch.stack([cue.to(within.dtype) for cue in cues], -1)


@torch.no_grad()
def _place_cues(logits: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
    """[phrases, cues, cells]: where each box is and how large, and what share of its rivals lie to each side of it.

    "The left one" is then the one with no rival to its left, wherever in the image the group stands.
    """
    sizes = (boxes[..., 2:] - boxes[..., :2]).prod(-1).sqrt()
    measures = torch.stack([boxes[..., 0::2].mean(-1), boxes[..., 1::2].mean(-1), sizes], 1)  # [images, 3, cells]
    ranked, order = measures.sort(-1)
    margins = 0.2 * sizes[:, None]
    below, above = (torch.searchsorted(ranked, measures + sign * margins)[images] for sign in (-1, 1))
    rivals = (2 * F.logsigmoid(logits)).softmax(-1)[:, None].expand(-1, 3, -1)
    shares = F.pad(rivals.gather(2, order[images]).cumsum(-1), (1, 0))
    less, more, own = shares.gather(2, below), 1 - shares.gather(2, above), 2 * measures[images] - 1
    off_centre = own[:, :1].abs(), (less[:, :1] - more[:, :1]).abs(), torch.ones_like(own[:, :1])
    return torch.cat([2 * less, 2 * more, own, *off_centre], 1)
