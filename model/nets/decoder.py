"""Running a language model over one row: by transformers' own forward pass, or faster for the Llama family."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from deixis.model.attention import Attend
from deixis.model.devices import compiled
from deixis.model.nets.frozen import FrozenLinear

_LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3", "qwen2_5_vl_text", "qwen3_vl_text")


class Decoder:
    """For any transformers language model. It is the reference for `LlamaDecoder`."""

    can_be_graphed = False

    def __init__(self, language: Any) -> None:
        self.language = language
        self.depth: int = language.config.num_hidden_layers
        self.compiles = False  # in passes with gradients

    def __call__(self, embeddings: Tensor, positions: Tensor, attend: Attend, slots: Tensor | None = None) -> Tensor:
        """The last hidden states at `slots`, [slots, width], from `embeddings` [tokens, width]."""
        output = self.language(inputs_embeds=embeddings[None], position_ids=positions, use_cache=False, attend=attend)
        return output.last_hidden_state[0, slice(None) if slots is None else slots]

    def recompute(self, blocks: int, reentrant: bool) -> None:
        """Keep no activations of the first `blocks`, which then run again in the backward pass."""
        layers = (module for module in self.language.modules() if isinstance(module, GradientCheckpointingLayer))
        for index, layer in enumerate(layers):
            layer.gradient_checkpointing = index < blocks
            layer._gradient_checkpointing_func = partial(_recomputing, reentrant=reentrant)

    def freeze(self) -> None:
        """Give up training and moving for speed."""


class LlamaDecoder(Decoder):
    """Each block is two halves around attention. They compile once for all blocks, rows and attention back ends."""

    can_be_graphed = True

    def __init__(self, language: Any) -> None:
        super().__init__(language)
        self._blocks = [_Block(layer) for layer in language.layers]
        self._recomputed, self._reentrant = 0, False

    def __call__(self, embeddings: Tensor, positions: Tensor, attend: Attend, slots: Tensor | None = None) -> Tensor:
        """`embeddings` may be several times as wide: the rest is added after the first blocks, as Qwen3-VL asks."""
        hidden, *later = embeddings.split(self.language.config.hidden_size, 1)
        cos, sin = (table[0, :, None] for table in self.language.rotary_emb(hidden, positions))
        cos, sin = cos.clone(), torch.cat([-sin.chunk(2, -1)[0], sin.chunk(2, -1)[1]], -1)
        training = torch.is_grad_enabled()
        prepare: Any = compiled if self.compiles and training and len(hidden) > 1 else lambda half: half
        before, after = prepare(_Block.before_attention), prepare(_Block.after_attention)

        def run(hidden: Tensor, index: int) -> Tensor:
            block = self._blocks[index]
            query, key, value = (heads.transpose(0, 1)[None] for heads in before(block, hidden, cos, sin))
            attended = attend(index, query, key, value, block.scale)[0].transpose(0, 1).flatten(1)
            if slots is not None and index == self.depth - 1:  # nothing reads the other tokens any more
                return block.after_attention(hidden[slots], attended[slots])
            return after(block, hidden, attended)

        if slots is not None and len(later) >= self.depth:  # the model has been cut short
            later[self.depth - 1] = later[self.depth - 1][slots]
        hidden = hidden.clone()  # or the first block, given a view, would be compiled apart
        for index in range(self.depth):
            recomputes = training and index < self._recomputed
            hidden = _recomputing(run, hidden, index, reentrant=self._reentrant) if recomputes else run(hidden, index)
            hidden = hidden + later[index] if index < len(later) else hidden
        return self.language.norm(hidden)

    def recompute(self, blocks: int, reentrant: bool) -> None:
        self._recomputed, self._reentrant = blocks, reentrant

    def freeze(self) -> None:
        for block in self._blocks:
            block.freeze()


class _Block:
    def __init__(self, layer: Any) -> None:
        self.layer, self.head_width, self.scale = layer, layer.self_attn.head_dim, layer.self_attn.scaling
        self.joined: dict[str, FrozenLinear] = {}

    def before_attention(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Query, key and value, [tokens, heads, d]. `sin` [tokens, 1, d] has its first half negated."""
        attention = self.layer.self_attn
        projected = self._project(attention, ("q_proj", "k_proj", "v_proj"), self.layer.input_layernorm(hidden))
        query, key, value = (one.unflatten(1, (-1, self.head_width)) for one in projected)
        if hasattr(attention, "q_norm"):
            query, key = attention.q_norm(query), attention.k_norm(key)
        query, key = (torch.addcmul(one * cos, _swap_halves(one), sin) for one in (query, key))
        return query, key, value

    def after_attention(self, hidden: Tensor, attended: Tensor) -> Tensor:
        layer = self.layer
        hidden = hidden + _linear(layer.self_attn.o_proj, attended)
        gate, up = self._project(layer.mlp, ("gate_proj", "up_proj"), layer.post_attention_layernorm(hidden))
        return hidden + _linear(layer.mlp.down_proj, layer.mlp.act_fn(gate) * up)

    def freeze(self) -> None:
        attention, mlp = self.layer.self_attn, self.layer.mlp
        for owner, names in ((attention, ("q_proj", "k_proj", "v_proj")), (mlp, ("gate_proj", "up_proj"))):
            self.joined[names[0]] = FrozenLinear([owner._modules.pop(name) for name in names])
        attention.o_proj, mlp.down_proj = FrozenLinear([attention.o_proj]), FrozenLinear([mlp.down_proj])
        for name, norm in list(self.layer.named_modules()):
            if hasattr(norm, "variance_epsilon"):  # one kernel in place of seven
                fused = nn.RMSNorm(norm.weight.shape, norm.variance_epsilon)
                fused.weight = norm.weight
                self.layer.set_submodule(name, fused)

    def _project(self, owner: nn.Module, names: Sequence[str], inputs: Tensor) -> Sequence[Tensor]:
        if self.joined:
            return self.joined[names[0]].each(inputs)
        return [_linear(getattr(owner, name), inputs) for name in names]


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    if not hasattr(layer, "lora_A"):
        return layer(inputs)
    # PEFT would scale the adapter's wide output, where its narrow middle is enough.
    narrow = layer.lora_A["default"](inputs) * layer.scaling["default"]
    return layer.base_layer(inputs) + layer.lora_B["default"](narrow)


def _recomputing(block: Callable[..., Tensor], hidden: Tensor, *more: Any, reentrant: bool) -> Tensor:
    if reentrant and not hidden.requires_grad:
        hidden = hidden.detach().requires_grad_()  # or the block's own weights would get no gradients
    return checkpoint(block, hidden, *more, use_reentrant=reentrant)


def _swap_halves(heads: Tensor) -> Tensor:
    return heads.unflatten(-1, (2, -1)).flip(-2).flatten(-2)


def choose_decoder(language: Any) -> Decoder:
    config = language.config
    if config.model_type not in _LLAMA_FAMILY:
        return Decoder(language)
    # These two read the longest position back from the device, which a CUDA graph cannot do.
    rescales = config.rope_parameters.get("rope_type") in ("dynamic", "longrope")
    return Decoder(language) if rescales else LlamaDecoder(language)
