"""Questions and answers in the form of OpenAI's chat completions."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any, Literal

from pydantic import BaseModel, Field

from deixis.model.errors import DeixisError
from deixis.scripts.web.guard import error_json
from deixis.scripts.web.inputs import MAX_ITEMS, AskInput, Regions
from deixis.scripts.web.worker import explain

_NAME = "deixis"
MODELS = {"object": "list", "data": [{"id": _NAME, "object": "model", "created": 0, "owned_by": _NAME}]}


class _Address(BaseModel):
    url: str


class _Part(BaseModel):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: _Address | None = None


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[_Part] | str

    @property
    def parts(self) -> list[_Part]:
        return [_Part(type="text", text=self.content)] if isinstance(self.content, str) else self.content


class CompletionInput(BaseModel):
    """Clients send many other keys, such as `model` and `top_p`. They are ignored."""

    messages: list[_Message] = Field(min_length=1, max_length=2 * MAX_ITEMS)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    n: Literal[1] | None = None
    stream: bool | None = False
    grounded: bool = False
    regions: Regions
    marks: Regions

    def as_question(self) -> AskInput:
        """The model knows only questions and answers, so a system message joins the question after it."""
        images = {part.image_url.url for message in self.messages for part in message.parts if part.image_url}
        if len(images) > 1:
            raise DeixisError(f"a conversation is about one image, not {len(images)}")
        if self.messages[-1].role != "user":
            raise DeixisError("the last message must be the user's")
        history: list[tuple[str, str]] = []
        said: list[str] = []
        for message in self.messages:
            texts = [part.text for part in message.parts if part.text]
            if message.role == "assistant":
                history.append(("\n".join(said), "\n".join(texts)))
                said = []
            else:
                said += texts
        if len(history) > MAX_ITEMS:
            raise DeixisError(f"{len(history)} turns are more than the limit of {MAX_ITEMS}")
        return AskInput(
            image=next(iter(images), None),
            question="\n".join(said),
            history=history,
            regions=self.regions,
            marks=self.marks,
            grounded=self.grounded,
            max_new_tokens=self.max_completion_tokens or self.max_tokens or 128,
            temperature=self.temperature or 0.0,
        )


def whole(result: dict[str, Any]) -> dict[str, Any]:
    message = {"role": "assistant", "content": result["text"], "groundings": result["groundings"]}
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(result)}
    return _envelope("chat.completion") | {"choices": [choice]}


async def chunks(events: AsyncIterator[Any]) -> AsyncIterator[str]:
    """Server-sent events. The last chunk has the groundings."""
    envelope, sent = _envelope("chat.completion.chunk"), ""

    def chunk(finish_reason: str | None = None, **delta: Any) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return f"data: {json.dumps(envelope | {'choices': [choice]})}\n\n"

    yield chunk(role="assistant", content="")
    async for event in events:
        if isinstance(event, Exception):
            yield f"data: {error_json(*explain(event))}\n\n"
        elif isinstance(event, dict):
            yield chunk(_finish_reason(event), content=event["text"][len(sent) :], groundings=event["groundings"])
        elif event.startswith(sent) and event != sent:
            yield chunk(content=event[len(sent) :])
            sent = event
    yield "data: [DONE]\n\n"


def _finish_reason(result: dict[str, Any]) -> str:
    return "length" if result["truncated"] else "stop"


def _envelope(kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": _NAME}
