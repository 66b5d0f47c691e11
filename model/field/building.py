"""Building a language field: masks on key views, joined in 3D, captioned by the grounded model, and embedded."""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt

from deixis.model.config import Settings
from deixis.model.errors import DeixisError
from deixis.model.field.automatic_masks import automatic_masks
from deixis.model.field.embedder import TextEmbedder
from deixis.model.field.fusion import fuse_depth
from deixis.model.field.language_field import FieldRegion, LanguageField
from deixis.model.field.lifting import RegionLifter
from deixis.model.field.view import View, spread_views
from deixis.model.grounded import GroundedModel
from deixis.model.nets.sam import to_mask
from deixis.model.progress import progress_bar
from deixis.model.region import Region


class FieldSettings(Settings):
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2"
    key_views: PositiveInt = 6
    clicks_per_side: PositiveInt = 12
    min_mask_quality: float = 0.75
    captions_per_region: PositiveInt = 3


def build_field(
    views: list[View],
    model: GroundedModel,
    embedder: TextEmbedder,
    settings: FieldSettings,
) -> LanguageField:
    model.require("sampler", "caption regions")
    scene = fuse_depth(views)
    keys = spread_views(views, settings.key_views)
    lifter = RegionLifter(scene)
    for view in progress_bar(keys, "field masks", unit="view"):
        image, sam = view.image(), model.network.sam
        masks = automatic_masks(sam, sam.encode(image), image.size, settings.clicks_per_side, settings.min_mask_quality)
        lifter.add_view(view, masks)
    if not lifter.regions:
        raise DeixisError("SAM found nothing that has depth; try a lower min_mask_quality")

    # Each region is captioned where it looks largest, and all regions of a view in one pass.
    best = [sorted(region, key=lambda one: -one.area)[: settings.captions_per_region] for region in lifter.regions]
    captions: list[dict[str, str]] = [{} for _ in best]
    for number, view in enumerate(progress_bar(keys, "field captions", unit="view")):
        here = {index: one for index, region in enumerate(best) for one in region if one.view == number}
        masks_here = [Region.mask(to_mask(one.logits, view.camera.size)) for one in here.values()]
        for index, caption in zip(here, model.describe(view.image(), masks_here), strict=True):
            captions[index][view.name] = caption

    texts = [list(by_view.values()) for by_view in captions]
    vectors = embedder([text for some in texts for text in some]).split([len(some) for some in texts])
    embeddings = F.normalize(torch.stack([some.mean(0) for some in vectors]), dim=1)
    regions = [
        FieldRegion(caption=some[int((own @ mean).argmax())], captions_by_view=by_view)
        for some, own, mean, by_view in zip(texts, vectors, embeddings, captions, strict=True)
    ]
    cameras = {view.name: view.camera for view in views}
    return LanguageField(scene, *lifter.weights(), regions, embeddings, cameras, embedder)
