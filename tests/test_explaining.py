import numpy as np
import pytest
import torch
from helpers import as_if_trained, picture

from deixis.model import DeixisError, GroundedModel
from deixis.model.conversation import Turn
from deixis.model.drawing import draw_attention
from deixis.model.explaining import explain_answer
from deixis.model.results import WordAttention


def test_streamed_text_grows_to_the_answer(network):
    seen = []
    reply = GroundedModel(network).chat(
        picture(), "Why?", answer_start="It is", max_new_tokens=9, min_new_tokens=9, on_text=seen.append
    )
    assert len(seen) == 9 and all(text.startswith("It is") for text in seen)
    assert seen[-1] == reply.text.rstrip("\ufffd").strip()


def test_each_word_gets_a_map_and_the_answer_stays_the_same(any_network):
    model = GroundedModel(as_if_trained(any_network))
    options = {"answer_start": "A red dog, ", "history": [("Hi", "Hello")], "max_new_tokens": 8, "grounded": True}
    reply = model.chat(picture(), "What?", explain=True, **options)
    plain = model.chat(picture(), "What?", **options)
    assert reply.text == plain.text and not plain.attention
    assert [one.word for one in reply.attention] == reply.text.split()
    assert all(one.map.ndim == 2 and one.map.sum() == pytest.approx(1) for one in reply.attention)
    with pytest.raises(DeixisError, match="needs an image"):
        model.chat(None, "What?", explain=True)


@torch.no_grad()
def test_maps_are_transformers_own_attention_of_each_words_tokens(network):
    model, said = GroundedModel(network), network.codec.encode_text(" ab c")
    row, embeddings = next(model._rows(model.encode(picture()), [[Turn(["What?"])]]))
    maps = explain_answer(network, row, embeddings, said, "ab c")
    network.language.set_attn_implementation("eager")
    whole = torch.cat([embeddings, network.embed_ids(torch.tensor(said))])
    weights = torch.cat(network.language(inputs_embeds=whole[None], output_attentions=True).attentions).sum((0, 1))
    for one, readers in zip(maps, ([1, 2], [4]), strict=True):  # a token a letter
        expected = weights[len(row.ids) + torch.tensor(readers)][:, row.image_slots].sum(0)
        np.testing.assert_allclose(one.map.ravel(), expected / expected.sum(), atol=1e-5)


def test_the_picture_is_lit_where_a_word_looked():
    right = WordAttention("dog", np.array([[0, 0, 0, 1.0]]))
    sheet = np.asarray(draw_attention(picture(224, 100).point(lambda _: 200), [right]).convert("L"))
    assert sheet[60, 228 + 10] == 40 and sheet[60, 228 + 210] > 180 and right.peak((224, 100)) == (196, 50)
