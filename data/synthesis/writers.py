"""A language model that answers one prompt: a local transformers model, or an OpenAI-compatible endpoint."""

import os
from functools import cached_property
from typing import Any, Protocol

import torch
import transformers

from deixis.model import hub
from deixis.model.devices import choose_device, choose_dtype
from deixis.model.errors import DeixisError
from deixis.model.markup import escaper

Messages = list[dict[str, str]]
_MAX_TOKENS = 400


class Writer(Protocol):
    name: str
    parallel: int  # how many prompts it can take at once

    def __call__(self, messages: Messages) -> str: ...


class LocalWriter:
    parallel = 1

    def __init__(self, source: str) -> None:
        self.name = source

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        source, device = hub.pin(self.name), choose_device()
        tokenizer = hub.load(transformers.AutoTokenizer, source)
        if not tokenizer.chat_template:
            raise DeixisError(f"{self.name} has no chat template; choose an instruction-tuned model")
        return tokenizer, hub.load_model(transformers.AutoModelForCausalLM, source, choose_dtype("auto", device)).to(
            device
        )

    @torch.no_grad()
    def __call__(self, messages: Messages) -> str:
        tokenizer, model = self._loaded
        as_text = escaper(tokenizer)
        messages = [message | {"content": as_text(message["content"])} for message in messages]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        output = model.generate(**inputs.to(model.device), max_new_tokens=_MAX_TOKENS, do_sample=False)
        return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


class EndpointWriter:
    """The key comes from OPENAI_API_KEY, and is never written anywhere."""

    parallel = 8

    def __init__(self, model: str, url: str, temperature: float | None = None) -> None:
        import openai

        self.name, self._key, self._errors = model, os.environ.get("OPENAI_API_KEY"), openai.OpenAIError
        self._client = openai.OpenAI(base_url=url, api_key=self._key or "none", max_retries=4)
        self._sampling: dict[str, Any] = {} if temperature is None else {"temperature": temperature}

    def __call__(self, messages: Any) -> str:
        try:
            reply = self._client.chat.completions.create(model=self.name, messages=messages, **self._sampling)
        except self._errors as error:
            # Servers quote a wrong key back.
            raise DeixisError(f"the endpoint failed: {self._hide(' '.join(str(error).split())):.300}") from None
        if not getattr(reply, "choices", None):
            raise DeixisError("the endpoint's reply is not a chat completion; its address usually ends in /v1")
        return self._hide(reply.choices[0].message.content or "")

    def _hide(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key and len(self._key) >= 8 else text
