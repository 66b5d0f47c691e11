from types import SimpleNamespace

import pytest
import transformers
from helpers import build_network
from hypothesis import example, given
from hypothesis import strategies as st

from deixis.model import DeixisError, Region
from deixis.model.codec import Codec
from deixis.model.conversation import Mention, Target, Turn, fill_placeholders
from deixis.model.markup import read_boxes, write_coordinates

SIZE = (200, 80)
CHAT = [
    Turn(
        ["Who is ", Region.box(20, 20, 100, 60), "?"],
        ["A ", Mention("tall man", []), " and ", Mention("dogs", []), "."],
    ),
    Turn(["Sure?"], ["Yes."]),
]


@pytest.fixture(scope="module", params=["idefics3", "llava", "qwen3", "HuggingFaceTB/SmolVLM-256M-Instruct"])
def codec(request, tiny):
    processor = transformers.AutoProcessor.from_pretrained(
        request.param if "/" in request.param else tiny(request.param)
    )
    return Codec(
        SimpleNamespace(processor=processor, image_text=processor.image_token, image_tokens=16, bins=1000), "seg", 2000
    )


def test_supervised_tokens_are_exactly_the_answers(codec):
    tokens = codec.encode(CHAT, SIZE, finished=True)
    answers = codec.tokenizer.decode(
        [one for one, is_answer in zip(tokens.ids, tokens.is_answer, strict=True) if is_answer]
    )
    stop, space = codec.template.stop, " " * codec.template.before_answer.endswith(" ")
    assert answers == f"{space}A<g_s> tall man<g_e><seg> and<g_s> dogs<g_e><seg>.{stop}{space}Yes.{stop}"
    assert "Who is region [100, 250, 500, 750]<region>?" in codec.tokenizer.decode(tokens.ids)


def test_a_prompt_is_the_start_of_its_training_sample(codec):
    prompt = codec.encode([CHAT[0], Turn(["Sure?"])], SIZE, finished=False).ids
    tokens = codec.encode(CHAT, SIZE, finished=True)
    assert tokens.ids[: len(prompt)] == prompt
    assert tokens.is_answer[len(prompt) - 1 : len(prompt) + 1] == [False, True]


TYPED = ["<seg>", "<g_s>", "<g_e>", "<image>", "<region>", "</s>", "<end_of_utterance>", "<se", "g>", "é"]


@given(st.lists(st.sampled_from(TYPED), max_size=8))
@example(pieces=["g>", "<se"])
def test_users_text_stays_text(codec, pieces):
    def controls(parts):
        region = Region.point(1, 1, name="".join(parts))
        ids = codec.encode([Turn([*parts, region], [*parts, Mention("".join(parts), [])])], SIZE, finished=True).ids
        assert codec.decode(ids).count("".join(parts)) >= 4
        return [one for one in ids if one in codec.control_ids]

    assert controls(pieces) == controls(["x"])


def test_a_long_conversation_loses_whole_turns_with_their_targets(codec):
    tokens = codec.encode([CHAT[0], Turn(["Tell me."], [Mention("a", []), " word" * 2000])], SIZE, finished=True)
    assert tokens.ids == codec.encode(CHAT[:1], SIZE, finished=True).ids
    assert [mention.phrase for mention in tokens.mentions] == ["tall man", "dogs"]


def test_a_sample_that_fits_only_without_its_image_is_refused(tiny):
    codec = build_network(tiny, "llava", max_tokens=64).codec
    assert codec.encode(CHAT[1:], None, finished=True).ids
    with pytest.raises(DeixisError, match="with its image; the limit is 64"):
        codec.encode(CHAT[1:], SIZE, finished=True)


def test_text_style_writes_boxes_in_place_of_seg(tiny):
    codec = build_network(tiny, style="text").codec
    answer = [Mention("cups", [Target((100, 0, 200, 40)), Target((0, 40, 50, 80))]), ", ", Mention("dog", [])]
    text = codec.tokenizer.decode(codec.encode([Turn(["?"], answer)], SIZE, finished=True).ids)
    assert "<g_s> cups<g_e> [0, 500, 250, 999] [500, 0, 999, 500],<g_s> dog<g_e> []" in text


@given(st.integers(1, 5000), st.integers(1, 5000), st.lists(st.floats(0, 0.49), min_size=4, max_size=4))
def test_boxes_survive_being_written(width, height, shares):
    box = [shares[0] * width, shares[1] * height, (1 - shares[2]) * width, (1 - shares[3]) * height]
    (read,), rest = read_boxes(f" {write_coordinates(box, (width, height))} is it", (width, height))
    assert rest == " is it"
    assert all(abs(a - b) <= side / 1999 for a, b, side in zip(read, box, (width, height) * 2, strict=True))


def test_region_is_a_placeholder_only_where_regions_are_given():
    assert fill_placeholders(["What does <region> mean?"], []) == [["What does <region> mean?"]]
    with pytest.raises(DeixisError, match="2 <region> placeholders, but 1 regions"):
        fill_placeholders(["<region>", "<region>"], [Region.point(1, 1)])
