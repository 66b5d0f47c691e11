"""The model as users call it."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from deixis.model.attention import check_backend, plan_attention
from deixis.model.checkpoint import find_model, load_network, merge_lora
from deixis.model.compact_mask import CompactMask
from deixis.model.config import Attention, ModelConfig, Part, Precision
from deixis.model.conversation import (
    GROUNDING_REQUEST,
    Conversation,
    Turn,
    describe_turn,
    fill_placeholders,
    is_plain,
    locate_turn,
)
from deixis.model.devices import choose_device, choose_dtype
from deixis.model.drawing import draw_marks
from deixis.model.encoded_image import EncodedImage
from deixis.model.errors import DeixisError
from deixis.model.explaining import explain_answer
from deixis.model.generation import Answer, generate
from deixis.model.image import ImageLike, load_image
from deixis.model.limits import require_few
from deixis.model.markup import read_boxes, read_marks
from deixis.model.nets.sam import to_mask
from deixis.model.network import GroundedNetwork
from deixis.model.recognizer import Recognizer, Search, find_recognizer, load_recognizer
from deixis.model.region import Region
from deixis.model.results import Detection, Grounding, Instance, Label, Reply
from deixis.model.row import Group, Row, pack
from deixis.model.stepper import Stepper
from deixis.model.tiling import Window, search_tiles, tile_sides, window_around

_BRANCHES_PER_PASS = 64  # bounds memory, whatever the number of phrases or regions
_BOX_LIST_TOKENS = 512


class GroundedModel:
    """An image is a path, a PIL image or an array. Coordinates are pixels of the image as displayed."""

    def __init__(self, network: GroundedNetwork, attention: Attention = "auto") -> None:
        self.network, self.attention = network, attention
        self.folder: Path | None = None  # that it was loaded from
        self._latest: EncodedImage | None = None
        self._stepper = Stepper(network, attention)

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str] | None = None,
        *,
        device: str | None = None,
        precision: Precision = "auto",
        attention: Attention = "auto",
    ) -> "GroundedModel":
        """Load a release from a folder or a hub id, or else the checkpoint that comes with Deixis."""
        folder = find_model(source)
        model = cls._placed(lambda dtype: load_network(folder, dtype), device, precision, attention)
        model.folder = folder
        return model

    @classmethod
    def from_base(cls, config: ModelConfig, precision: Precision = "auto") -> "GroundedModel":
        """Base models with nothing trained. They can only chat."""
        return cls._placed(lambda dtype: GroundedNetwork(config, dtype), None, precision, "auto")

    @classmethod
    def _placed(
        cls,
        load: Callable[[torch.dtype], GroundedNetwork],
        device: str | None,
        precision: Precision,
        attention: Attention,
    ) -> "GroundedModel":
        place = choose_device(device)
        encoder_dtype = choose_dtype(precision, place)
        # On a CPU the encoders are the cost; fp32 for the rest keeps an answer independent of its batch.
        dtype = torch.float32 if precision == "auto" and place.type == "cpu" else encoder_dtype
        check_backend(attention, place, dtype)
        network = load(dtype)
        merge_lora(network)
        network.place(place, dtype, encoder_dtype)
        network.freeze()
        return cls(network, attention)

    @torch.no_grad()
    def chat(
        self,
        image: ImageLike | None,
        question: str,
        regions: Sequence[Region] = (),
        grounded: bool = False,
        *,
        marks: Sequence[Region] = (),
        history: Sequence[tuple[str, str]] = (),
        answer_start: str = "",
        max_new_tokens: int = 128,
        min_new_tokens: int = 0,
        temperature: float = 0.0,
        explain: bool = False,
        on_text: Callable[[str], None] | None = None,
    ) -> Reply:
        """Answer a question.

        `regions` fill the `<region>` placeholders of `history`'s questions and then of `question`, in order. With
        `grounded`, the answer outlines what it names. `marks` are numbered on the image from 1: the question may
        cite "mark 2", and each mark that the answer cites becomes a grounding. The answer goes on from
        `answer_start`, which is part of its text. With `explain`, the reply's `attention` says where each word
        looked. `on_text` is called with the answer's text so far after each token; it must not call this model.
        """
        if explain and image is None:
            raise DeixisError("explain needs an image")
        seen = shown = self._look(image, grounded, bool(regions or marks))
        if seen and marks:
            shown = EncodedImage(self.network, draw_marks(seen.image, _regions(marks)))
        asked = [*(earlier for earlier, _ in history), question + GROUNDING_REQUEST * grounded]
        answers = [*([earlier] for _, earlier in history), [answer_start]]
        turns = [Turn(*pair) for pair in zip(fill_placeholders(asked, _regions(regions)), answers, strict=True)]
        codec = self.network.codec
        given = codec.encode_text(answer_start.rstrip(" "))

        def tell(so_far: Answer) -> None:
            if on_text:  # a character of several tokens waits for its last
                on_text(codec.decode(given + so_far.ids).rstrip("\ufffd").strip())

        (answer,) = self.continue_turns(shown, [turns], max_new_tokens, grounded, temperature, min_new_tokens, tell)
        reply = self._read_reply(shown, replace(answer, ids=given + answer.ids))
        if seen is None:
            return reply
        for index, (start, end) in read_marks(reply.text, len(marks)):
            instance = self._marked_instance(seen, marks[index], answer.confidence)
            reply.groundings.append(Grounding(reply.text[start:end], (start, end), [instance]))
        speaker = self._stepper_for([turns], grounded).network
        looks = explain_answer(speaker, *next(self._rows(shown, [turns])), answer.ids, reply.text) if explain else []
        return Reply(reply.text, sorted(reply.groundings, key=lambda grounding: grounding.span), looks)

    @torch.no_grad()
    def chat_many(
        self,
        image: ImageLike | None,
        questions: Sequence[str],
        regions: Sequence[Sequence[Region]] | None = None,
        grounded: bool = False,
        *,
        max_new_tokens: int = 128,
        min_new_tokens: int = 0,
    ) -> list[Reply]:
        """Answer independent questions about one image together. `regions` has a list for each question."""
        regions = [()] * len(questions) if regions is None else regions
        if isinstance(questions, str) or len(regions) != len(questions):
            raise DeixisError("questions are a list of strings, and regions a list with one list for each question")
        require_few(questions, "questions")
        seen = self._look(image, grounded, any(map(_regions, regions)))
        conversations = [
            [Turn(fill_placeholders([question + GROUNDING_REQUEST * grounded], some)[0])]
            for question, some in zip(questions, regions, strict=True)
        ]
        # Apart by the weights that answer them, so that no answer depends on what else was asked.
        together: dict[Stepper, list[int]] = {}
        for index, conversation in enumerate(conversations):
            together.setdefault(self._stepper_for([conversation], grounded), []).append(index)
        answers: dict[int, Answer] = {}
        for indices in together.values():
            some = [conversations[index] for index in indices]
            said = self.continue_turns(seen, some, max_new_tokens, grounded, min_new_tokens=min_new_tokens)
            answers.update(zip(indices, said, strict=True))
        return [self._read_reply(seen, answers[index]) for index in range(len(conversations))]

    @torch.no_grad()
    def ground(
        self,
        image: ImageLike,
        phrases: str | Sequence[str],
        threshold: float | None = None,
        *,
        tiles: bool | None = None,
        limit: int | None = None,
    ) -> list[Grounding]:
        """One grounding for each phrase. Instances that score under `threshold` are left out.

        With `tiles`, a large image is also searched tile by tile for small objects. The default is whether the
        checkpoint was trained that way. With a `limit`, a phrase gets at most that many instances.
        """
        self._require_grounding()
        phrases = [phrases] if isinstance(phrases, str) else list(phrases)
        if not all(isinstance(phrase, str) and phrase.strip() for phrase in phrases):
            raise DeixisError("each phrase is a string that is not empty")
        require_few(phrases, "phrases")
        if limit is not None and limit < 1:
            raise DeixisError(f"limit is at least 1, not {limit}")
        if threshold is not None and not 0 <= threshold <= 1:
            raise DeixisError(f"threshold is from 0 to 1, not {threshold}")
        seen, network = self.encode(image), self.network
        use_tiles = network.config.tiles if tiles is None else tiles
        sides = tile_sides(seen.size, network.tower.prepare.side) if use_tiles else []
        kept = search_tiles(lambda window: self.detect(seen.tile(window), phrases, threshold), seen.size, sides)

        # SAM is the larger cost, so it runs only for what was kept, and for all of a tile's phrases together.
        by_window: dict[Window, list[tuple[int, Detection]]] = {}
        for index, placed in enumerate(kept):
            for window, one in placed[:limit]:
                by_window.setdefault(window, []).append((index, one))
        found: list[list[Instance]] = [[] for _ in phrases]
        for window, some in by_window.items():
            for (index, _), instance in zip(some, seen.tile(window).outline([one for _, one in some]), strict=True):
                found[index].append(instance.moved(*window[:2], seen.size))
        for instances in found:
            instances.sort(key=lambda one: -one.score)
        return [Grounding(phrase, (0, len(phrase)), one) for phrase, one in zip(phrases, found, strict=True)]

    @torch.no_grad()
    def describe(
        self,
        image: ImageLike,
        regions: Sequence[Region],
        max_new_tokens: int = 24,
        *,
        min_new_tokens: int = 0,
        zoom: bool = False,
    ) -> list[str]:
        """A short caption for each region. With `zoom`, each small one is looked at in a crop of its own."""
        seen = self.encode(image)
        by_window: dict[Window, list[int]] = {}
        for index, region in enumerate(regions := _regions(regions)):
            window = window_around(region.bounds(seen.size), seen.size) if zoom else (0, 0, *seen.size)
            by_window.setdefault(window, []).append(index)
        answers: dict[int, Answer] = {}
        for window, indices in by_window.items():
            turns = [[describe_turn(regions[index].within(window))] for index in indices]
            said = self.continue_turns(seen.tile(window), turns, max_new_tokens, min_new_tokens=min_new_tokens)
            answers.update(zip(indices, said, strict=True))
        return [self.network.codec.decode(answers[index].ids).strip() for index in range(len(regions))]

    def recognize(
        self, image: ImageLike, top_k: int = 10, region: Region | None = None, *, search: Search = "one-shot"
    ) -> list[Label]:
        """The likeliest names for what the image or one region of it shows, best first and without repeats."""
        _regions([] if region is None else [region])
        return self.recognizer.recognize(self.encode(image), top_k, region, search)

    def ground_all(
        self, image: ImageLike, top_k: int = 10, threshold: float | None = None, *, tiles: bool | None = None
    ) -> list[Grounding]:
        """`ground` for each label that `recognize` gives. One that cannot be outlined has no instances."""
        self._require_grounding()
        return self.ground(image, [label.text for label in self.recognize(image, top_k)], threshold, tiles=tiles)

    @property
    def can_recognize(self) -> bool:
        return "recognizer" in vars(self) or find_recognizer(self.folder, self.network.config) is not None

    @cached_property
    def recognizer(self) -> Recognizer:
        """Loaded on first use."""
        if not (folder := find_recognizer(self.folder, self.network.config)):
            raise DeixisError("this checkpoint cannot recognize: it has no recognizer; train/recognizer.py trains one")
        return Recognizer.beside(self.network, load_recognizer(folder, self.network.dtype))

    def encode(self, image: ImageLike) -> EncodedImage:
        """The image with its encodings, which are kept until another image comes."""
        picture, latest = load_image(image), self._latest
        if latest is None or latest.size != picture.size or latest.image.tobytes() != picture.tobytes():
            latest = self._latest = EncodedImage(self.network, picture)
        return latest

    def forget(self) -> None:
        """Drop the last image's encodings."""
        self._latest = None

    @property
    def can_ground(self) -> bool:
        return self._grounding_part in self.network.trained

    def require(self, part: Part, purpose: str) -> None:
        if part not in self.network.trained:
            raise DeixisError(f"this checkpoint cannot {purpose}: no stage has trained its {part}")

    def _require_grounding(self) -> None:
        self.require(self._grounding_part, "ground phrases")

    @property
    def _grounding_part(self) -> Part:
        return "head" if self.network.config.style == "seg" else "tokens"

    def _look(self, image: ImageLike | None, grounded: bool, points: bool) -> EncodedImage | None:
        if image is None and (points or grounded):
            raise DeixisError("regions, marks and grounded answers need an image")
        if grounded:
            self._require_grounding()
            self.require("tokens", "ground its answers")
        return None if image is None else self.encode(image)

    def _stepper_for(self, conversations: Sequence[Conversation], grounded: bool) -> Stepper:
        uses_base = self.network.config.plain_chat == "base" and "lora" in self.network.trained
        return self._base_stepper if uses_base and not grounded and all(map(is_plain, conversations)) else self._stepper

    @cached_property
    def _base_stepper(self) -> Stepper:
        return Stepper(self.network.without_adapters(), self.attention)

    def _rows(self, seen: EncodedImage | None, conversations: Sequence[Conversation]) -> Iterator[tuple[Row, Tensor]]:
        codec, size = self.network.codec, seen.size if seen else None
        encoded = [codec.encode(conversation, size, finished=False) for conversation in conversations]
        for start in range(0, len(encoded), _BRANCHES_PER_PASS):
            group = Group.of(size, encoded[start : start + _BRANCHES_PER_PASS], codec)
            row = pack([group], codec, self.network.config.sampler)
            if row.regions:
                self.require("sampler", "read regions")
            snaps = any(region.snap for region in row.regions)
            features = seen.features(dense=bool(row.regions), sam=snaps) if seen else None
            yield row, self.network.embed(row, features, with_regions=bool(row.regions))

    @torch.no_grad()
    def continue_turns(
        self,
        seen: EncodedImage | None,
        conversations: Sequence[Conversation],
        max_new_tokens: int,
        grounded: bool = False,
        temperature: float = 0.0,
        min_new_tokens: int = 0,
        on_token: Callable[[Answer], None] | None = None,
    ) -> list[Answer]:
        """The tokens that follow each conversation's last question."""
        if not temperature >= 0 or max_new_tokens < 1:
            raise DeixisError("temperature is at least 0, and max_new_tokens at least 1")
        answers, stepper = [], self._stepper_for(conversations, grounded)
        for row, embeddings in self._rows(seen, conversations):
            with stepper.lock:
                answers += generate(
                    stepper,
                    row,
                    embeddings,
                    max_new_tokens=max_new_tokens,
                    min_new_tokens=min_new_tokens,
                    grounded=grounded,
                    temperature=temperature,
                    on_token=on_token,
                )
        return answers

    @torch.no_grad()
    def detect(self, seen: EncodedImage, phrases: list[str], threshold: float | None) -> list[list[Detection]]:
        """Each phrase's boxes in one picture, without masks."""
        network, conversations = self.network, [[locate_turn(phrase.strip())] for phrase in phrases]
        found = []
        if network.config.style == "text":
            for answer in self.continue_turns(seen, conversations, _BOX_LIST_TOKENS):
                boxes, _ = read_boxes(network.codec.decode(answer.ids), seen.size, network.codec.bins)
                found.append(
                    [Detection(box, answer.confidence) for box in boxes if answer.confidence >= (threshold or 0)]
                )
            return found
        if network.aligner:
            encoded = [network.codec.encode_phrase(phrase) for phrase in phrases]
            for start in range(0, len(encoded), _BRANCHES_PER_PASS):
                found += self._read_head(seen, None, encoded[start : start + _BRANCHES_PER_PASS], threshold)
            return found
        # The answer's form is known, so it is read in one pass instead of being generated.
        for row, embeddings in self._rows(seen, conversations):
            attend = plan_attention(row.layout, self.attention, network.dtype, network.device)
            states = network.states(embeddings, row.layout, attend, row.seg_slots)
            found += self._read_head(seen, states, row.phrases, threshold)
        return found

    def _read_reply(self, seen: EncodedImage | None, answer: Answer) -> Reply:
        codec = self.network.codec
        if seen is None:
            return Reply(codec.decode(answer.ids).strip(), [])
        ranges = codec.phrase_ranges(answer.ids)
        # The text alternates: before a phrase, the phrase, between phrases, the next phrase...
        whole = codec.decode(answer.ids)
        cuts = [0, *(len(codec.decode(answer.ids[:index])) for pair in ranges for index in pair), len(whole)]
        pieces = [whole[start:end] for start, end in pairwise(cuts)]
        found = []
        if codec.style == "text":
            for index in range(2, len(pieces), 2):
                boxes, pieces[index] = read_boxes(pieces[index], seen.size, codec.bins)
                found.append([Detection(box, answer.confidence) for box in boxes])
        elif ranges:
            phrases = [answer.ids[start:end] for start, end in ranges]
            found = self._read_head(seen, torch.stack(answer.seg_states), phrases, None)

        text = "".join(pieces)
        margin = len(text) - len(text.lstrip())
        groundings = []
        for index, detections in zip(range(1, len(pieces), 2), found, strict=True):
            if phrase := pieces[index].strip():
                start = len("".join(pieces[:index])) + pieces[index].index(phrase) - margin
                groundings.append(Grounding(phrase, (start, start + len(phrase)), seen.outline(detections)))
        return Reply(text.strip(), groundings)

    def _read_head(
        self, seen: EncodedImage, states: Tensor | None, phrases: list[list[int]], threshold: float | None
    ) -> list[list[Detection]]:
        images = torch.zeros(len(phrases), dtype=torch.long)
        proposals = self.network.propose(seen.features(dense=True), images, states, phrases)
        threshold = self.network.config.head.threshold if threshold is None else threshold
        proposals = replace(proposals, logits=proposals.logits.cpu(), boxes=proposals.boxes.cpu())
        found = []
        for index in range(len(phrases)):
            boxes, scores = proposals.select(index, threshold)
            prompt = None if proposals.prompts is None else proposals.prompts[index]
            pixels = (boxes * torch.tensor(seen.size * 2)).tolist()
            found.append(
                [Detection(tuple(box), score, prompt) for box, score in zip(pixels, scores.tolist(), strict=True)]
            )
        return found

    def _marked_instance(self, seen: EncodedImage, mark: Region, score: float) -> Instance:
        mask = (
            mark.data
            if mark.kind == "mask"
            else to_mask(self.network.sam.outline(seen.sam, seen.size, mark), seen.size)
        )
        outlined = Region.mask(mask) if mask.any() and mark.kind != "box" else mark
        return Instance(outlined.bounds(seen.size), CompactMask.of(mask), score)


def _regions(regions: Sequence[Region]) -> list[Region]:
    if isinstance(regions, Region) or not all(isinstance(region, Region) for region in regions):
        raise DeixisError("regions are a list made with Region.point, Region.box, Region.scribble or Region.mask")
    require_few(regions, "regions")
    return list(regions)
