"""The fast paths through the language model, each beside its plain reference."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers
from helpers import as_if_trained, needs_cuda, picture, read_row
from peft import LoraConfig, inject_adapter_in_model
from test_branches import ITEMS

from deixis.model import DeixisError, GroundedModel, Region
from deixis.model.attention import IMPLEMENTATION, plan_attention
from deixis.model.branches import Layout
from deixis.model.checkpoint import merge_lora
from deixis.model.nets.decoder import Decoder, LlamaDecoder, choose_decoder
from deixis.model.stepper import Stepper
from deixis.train.memory import blocks_to_recompute, choose_row_tokens

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def language_model(family):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        family, **sizes, num_key_value_heads=2, head_dim=8, vocab_size=50, pad_token_id=0
    )
    language = transformers.AutoModel.from_config(config)
    for parameter in language.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    language.set_attn_implementation(IMPLEMENTATION)
    return language


def run(decoder, embeddings, slots=None):
    layout = Layout.of([(4, [3, 2]), (0, [5])])
    return decoder(embeddings, layout.position[None], plan_attention(layout, "sdpa", torch.float32, CPU), slots)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("adapted", [False, True])
def test_the_llama_decoder_equals_transformers_in_values_and_gradients(family, adapted):
    language, slots = language_model(family), torch.tensor([8, 2, 13, 2])
    if adapted:
        inject_adapter_in_model(LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False), language)
        language.requires_grad_()
    embeddings = torch.randn(14, 32, requires_grad=True)
    lean, inputs = choose_decoder(language), [embeddings, *language.layers.parameters()]
    assert isinstance(lean, LlamaDecoder)
    fast, plain = (run(decoder, embeddings, slots) for decoder in (lean, Decoder(language)))
    torch.testing.assert_close(fast, plain)
    weights = torch.randn_like(plain)
    gradients = (torch.autograd.grad(one, inputs, weights) for one in (fast, plain))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    merge_lora(SimpleNamespace(language=language))
    lean.freeze()
    with torch.no_grad():
        torch.testing.assert_close(run(lean, embeddings, slots), plain)


@pytest.mark.parametrize("family", ["llama", "gemma"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_only_the_chosen_blocks_are_recomputed_and_gradients_stay(family, reentrant):
    language, embeddings, calls = language_model(family).train(), torch.randn(14, 32, requires_grad=True), []
    decoder = choose_decoder(language)
    for index, layer in enumerate(language.layers):
        layer.mlp.up_proj.register_forward_hook(lambda *_, index=index: calls.append(index))
    gradients = []
    for blocks in (0, 2):
        decoder.recompute(blocks, reentrant)
        language.zero_grad()
        run(decoder, embeddings).sin().sum().backward()
        gradients.append([one.grad for one in language.layers.parameters()])
    assert calls == [0, 1, 2, 0, 1, 2, 1, 0]
    torch.testing.assert_close(*gradients)


def test_less_memory_recomputes_more_blocks(network):
    counts = [blocks_to_recompute(network, 1000, 100, free) for free in (1e9, 3e7, 2.5e7, 0)]
    assert counts == [0, 0, 1, 2]
    plenty, some, none = (choose_row_tokens(network, free, with_heads=False) for free in (1e12, 1e8, 0))
    assert (plenty, none) == (4096, 2048) and none < some < plenty
    assert not blocks_to_recompute(network, some, some // 3, 1e8)


def capture_on_cpu(stepper, inputs, span):
    """Like a CUDA graph, it reads and writes fixed tensors, and is wrong once the cache has moved."""
    states, capacity = stepper._run(inputs, span), stepper._cache.capacity

    def replay():
        assert stepper._cache.capacity == capacity
        states.copy_(stepper._run(inputs, span))

    return SimpleNamespace(graph=SimpleNamespace(replay=replay), inputs=inputs, states=states)


@pytest.mark.parametrize("device", [*DEVICES, "cpu, padded as for graphs"])
def test_frozen_steps_equal_one_pass_as_the_cache_grows_and_branches_end(any_network, device, monkeypatch):
    if "graphs" in device:
        device = "cpu"
        monkeypatch.setattr(Stepper, "_uses_graphs", True)
        monkeypatch.setattr(Stepper, "_capture", capture_on_cpu)
    network, device = any_network, torch.device(device)
    network.place(device, torch.float32, torch.float32)
    lengths = [300, 40, 170]
    layout = Layout.of([(90, lengths)], pictured=[0])
    ids = torch.randint(256, (len(layout),), generator=torch.Generator().manual_seed(0))
    whole = network.states(network.embed_ids(ids), layout, plan_attention(layout, "sdpa", torch.float32, device))
    network.freeze()
    stepper = Stepper(network, "auto")
    for steps in (max(lengths), 5):  # the second row finds the first one's keys and graphs
        with torch.no_grad():
            stepper.start(network.embed_ids(ids[:90]), layout[:90], torch.tensor([89]))
            for position in range(90, 90 + steps):
                slots = (layout.position == position).nonzero()[:, 0]
                torch.testing.assert_close(stepper.step(ids[slots], layout[slots]), whole[slots], atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_a_frozen_model_answers_as_before(any_network, device):
    network, regions = as_if_trained(any_network), [Region.point(9, 9), Region.box(20, 10, 80, 40)]
    merge_lora(network)
    network.place(torch.device(device), torch.float32, torch.float32)

    def results():
        model = GroundedModel(network)
        found = [one.instances[0] for one in model.ground(picture(), ["cup", "a dog"], threshold=0, limit=1)]
        return model.describe(picture(), regions, 8), [one.score for one in found], [one.mask for one in found]

    before = results()
    network.freeze()
    captions, scores, masks = results()
    assert (captions, scores) == (before[0], pytest.approx(before[1], rel=1e-2))
    assert all((new == old).mean() > 0.99 for new, old in zip(masks, before[2], strict=True))


def test_questions_asked_together_or_from_threads_get_their_own_answers(network):
    model, questions = GroundedModel(as_if_trained(network)), ["Who?", "What is <region>?", "Why not, then?"]
    regions = [[], [Region.point(9, 9)], []]
    alone = [model.chat(picture(), *pair, max_new_tokens=9).text for pair in zip(questions, regions, strict=True)]
    assert len(set(alone)) == 3
    assert [reply.text for reply in model.chat_many(picture(), questions, regions, max_new_tokens=9)] == alone
    with ThreadPoolExecutor(3) as pool:
        replies = pool.map(lambda *pair: model.chat(picture(), *pair, max_new_tokens=9).text, questions, regions)
    assert list(replies) == alone
    with pytest.raises(DeixisError, match="one list for each question"):
        model.chat_many(picture(), questions, regions[:2])


@needs_cuda
def test_compiled_blocks_with_flex_attention_equal_the_plain_ones(network):
    network = as_if_trained(network)
    network.place(torch.device("cuda"), torch.float32, torch.float32)
    parameters = [
        one.requires_grad_() for part in ("lora", "projector") for one in network.parameters_of(part).values()
    ]
    results = []
    for network.decoder.compiles, backend in ((False, "sdpa"), (True, "flex")):
        _, _, states = read_row(network, ITEMS, backend=backend)
        results.append([states, *torch.autograd.grad(states.sin().sum(), parameters)])
    for fast, plain in zip(*results, strict=True):
        assert (fast - plain).norm() < 5e-3 * plain.norm()
