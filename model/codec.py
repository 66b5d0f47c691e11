"""Conversations to token ids, and generated ids back to text."""

from dataclasses import dataclass
from typing import Any

from deixis.model.config import Style
from deixis.model.conversation import Conversation, Mention, Turn, write_parts
from deixis.model.errors import DeixisError
from deixis.model.image import Size
from deixis.model.limits import CHARACTERS_A_TOKEN
from deixis.model.markup import BREAK, LEARNED_TOKENS, REGION, escaper
from deixis.model.nets.backbone import Backbone
from deixis.model.region import Region
from deixis.model.template import ChatTemplate


@dataclass(frozen=True)
class Tokens:
    """One conversation, with its image expanded to one slot for each image token."""

    ids: list[int]
    is_answer: list[bool]
    regions: list[Region]  # one for each <region>
    mentions: list[Mention]  # one for each <seg>
    is_caption: bool = False  # its one answer is just what its one region shows
    lost_turns: int = 0  # cut from its end, for it to fit


class Codec:
    def __init__(self, backbone: Backbone, style: Style, max_tokens: int, places_regions: bool = True) -> None:
        processor = backbone.processor
        self.tokenizer = processor.tokenizer
        self.tokenizer.add_tokens([*LEARNED_TOKENS, REGION, processor.image_token], special_tokens=True)
        self.template = ChatTemplate.of(processor)
        self.style, self.max_tokens, self.image_tokens = style, max_tokens, backbone.image_tokens
        self.bins, self._places_regions = backbone.bins, places_regions
        self._image_opening = self.template.image_opening.replace(processor.image_token, backbone.image_text)

        to_id = self.tokenizer.convert_tokens_to_ids
        self.phrase_start, self.phrase_end, self.seg = learned = to_id(list(LEARNED_TOKENS))
        self.region, self.image, self.stop = to_id([REGION, processor.image_token, self.template.stop])
        if learned != list(range(self.phrase_start, self.region)):
            raise DeixisError(f"the backbone's tokenizer already uses one of {', '.join([*LEARNED_TOKENS, REGION])}")
        added = self.tokenizer.added_tokens_decoder
        self.control_ids = {index for index, token in added.items() if token.special}
        self._escape = escaper(self.tokenizer)
        self.image_start: int = self._tokenize(self._image_opening)["input_ids"].index(self.image)

    def encode(self, conversation: Conversation, size: Size | None, *, finished: bool) -> Tokens:
        """`size` is the image's, if there is one. Unless `finished`, the last answer is left open to be continued.

        A finished conversation that is too long loses whole turns from its end.
        """
        text = self._image_opening if size else self.template.text_opening
        answers: list[tuple[int, int]] = []
        regions: list[Region] = []
        mentions: list[Mention] = []
        characters = 0
        for number, turn in enumerate(conversation):
            characters += max(_characters(turn), CHARACTERS_A_TOKEN)  # no turn is less than a token
            if characters > CHARACTERS_A_TOKEN * self.max_tokens:
                if number and finished:
                    break
                raise DeixisError(f"the conversation is far longer than the limit of {self.max_tokens} tokens")
            text += self.template.before_question if number else ""
            text = write_parts(text, turn.question, size, self.style, self._escape, self.bins, self._places_regions)
            text += self.template.before_answer
            # Tokenizers join a space to the word after it, so that space belongs to the answer.
            start = len(text.rstrip(" "))
            text = write_parts(text, turn.answer, size, self.style, self._escape, self.bins)
            text = text + self.template.stop if finished or number < len(conversation) - 1 else text.rstrip(" ")
            answers.append((start, len(text)))
            regions += [part for part in turn.question if isinstance(part, Region)]
            mentions += [part for part in turn.answer if isinstance(part, Mention) and self.style == "seg"]

        encoded = self._tokenize(text)
        ids: list[int] = []
        is_answer: list[bool] = []
        turn_ends = [0] * len(answers)
        number = 0
        for token, (begin, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            number += number < len(answers) - 1 and begin >= answers[number][1]
            repeats = self.image_tokens if token == self.image else 1
            ids += [token] * repeats
            is_answer += [end > answers[number][0]] * repeats
            turn_ends[number] = len(ids)

        keep = max((end for end in turn_ends if end <= self.max_tokens), default=0)
        if not keep or (keep < len(ids) and not finished):
            needed = turn_ends[0] if finished else len(ids)
            raise DeixisError(f"the conversation needs {needed} tokens with its image; the limit is {self.max_tokens}")
        ids, is_caption = ids[:keep], len(conversation) == 1 and conversation[0].is_caption
        regions, mentions = regions[: ids.count(self.region)], mentions[: ids.count(self.seg)]
        lost = len(conversation) - sum(end <= keep for end in turn_ends)
        return Tokens(ids, is_answer[:keep], regions, mentions, is_caption, lost)

    def encode_text(self, text: str) -> list[int]:
        return self.tokenizer(self._escape(text), add_special_tokens=False)["input_ids"]

    def encode_phrase(self, phrase: str) -> list[int]:
        """For a head that reads it without a conversation."""
        ids = self.encode_text(phrase) if len(phrase) <= CHARACTERS_A_TOKEN * self.max_tokens else None
        if ids is None or len(ids) > self.max_tokens:
            raise DeixisError(f"the phrase is longer than the limit of {self.max_tokens} tokens")
        return ids

    def decode(self, ids: list[int]) -> str:
        """Text without markup."""
        text = self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text.replace(BREAK, "")

    def phrase_ranges(self, ids: list[int]) -> list[tuple[int, int]]:
        """For each closed phrase, the slice of `ids` between its two markers."""
        starts = [index + 1 for index, token in enumerate(ids) if token == self.phrase_start]
        ends = [index for index, token in enumerate(ids) if token == self.phrase_end]
        return list(zip(starts, ends, strict=False))

    def _tokenize(self, text: str) -> Any:
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        return self.tokenizer(text, add_special_tokens=not has_bos, return_offsets_mapping=True, verbose=False)


def _characters(turn: Turn) -> int:
    parts = (*turn.question, *turn.answer)
    return sum(
        len(one if isinstance(one, str) else one.name if isinstance(one, Region) else one.phrase) for one in parts
    )
