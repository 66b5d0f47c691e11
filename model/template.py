"""A backbone's chat template, reduced to the fixed text around questions and answers."""

import re
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from deixis.model.errors import DeixisError

_SLOT = "DEIXISSLOT"

# Lets a text-only model's template take messages that hold an image.
_FLATTEN_CONTENT = (
    "{% set flat = namespace(messages=[]) %}{% for message in messages %}{% set content %}"
    "{% for part in message['content'] %}{{ '<image>\\n' if part['type'] == 'image' else part['text'] }}{% endfor %}"
    "{% endset %}{% set flat.messages = flat.messages + [{'role': message['role'], 'content': content}] %}{% endfor %}"
    "{% set messages = flat.messages %}"
)
_PLAIN_CHAT = (
    "{% for message in messages %}{{ message['role'] | upper }}: {{ message['content'] }} {% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def multimodal_template(text_template: str | None) -> str:
    return _FLATTEN_CONTENT + (text_template or _PLAIN_CHAT)


@dataclass(frozen=True)
class ChatTemplate:
    """A conversation is: an opening, question, `before_answer`, answer, `stop`, `before_question`, question..."""

    image_opening: str
    text_opening: str
    before_answer: str
    stop: str
    before_question: str

    @classmethod
    def of(cls, processor: Any) -> "ChatTemplate":
        if not processor.chat_template:
            raise DeixisError("the backbone's processor has no chat template")
        image_opening, before_answer, after_answer, *_ = _fixed_text(processor, [{"type": "image"}])
        tokenizer = processor.tokenizer
        controls = sorted((token.content for token in tokenizer.added_tokens_decoder.values()), key=len, reverse=True)
        closing = re.match(rf"\s*({'|'.join(map(re.escape, controls))})", after_answer)
        # LLaVA's template closes an answer with a space, from which a model could never learn to stop.
        stop, rest = (
            (closing[1], after_answer[closing.end() :]) if closing else (tokenizer.eos_token, after_answer.lstrip())
        )
        return cls(image_opening, _fixed_text(processor, [])[0], before_answer, stop, rest)


def _fixed_text(processor: Any, images: list[dict[str, str]]) -> list[str]:
    slot = {"type": "text", "text": _SLOT}
    messages = [{"role": role, "content": [slot]} for role in ("user", "assistant", "user")]
    messages[0]["content"] = [*images, slot]
    try:
        return processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True).split(_SLOT)
    except TemplateError as error:
        raise DeixisError(f"the backbone's chat template fails: {error}") from None
