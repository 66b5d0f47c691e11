"""The routes. The server keeps nothing between requests, so no user can get another's results."""

import json
from collections.abc import AsyncIterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from deixis.data.export import to_coco
from deixis.model.errors import DeixisError
from deixis.model.grounded import GroundedModel
from deixis.scripts import jobs
from deixis.scripts.web import answers, completions, inputs
from deixis.scripts.web.guard import MAX_REQUEST_BYTES, Guard, error_json, refusal
from deixis.scripts.web.inputs import read_image, read_regions
from deixis.scripts.web.worker import Worker, explain


class _AsciiJson(JSONResponse):
    """JSON may hold half of a surrogate pair, which UTF-8 cannot."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


def create_app(model: GroundedModel, fields: Sequence[dict[str, Any]] = (), host_names: Sequence[str] = ()) -> FastAPI:
    """`fields` has the name and port of each running 3D viewer."""
    # FastAPI's own documentation pages load their scripts from other hosts.
    app = FastAPI(title="Deixis", version=version("deixis"), docs_url=None, redoc_url=None)
    app.add_middleware(Guard, names=host_names, viewer_ports=[field["port"] for field in fields])
    for kind in (RequestValidationError, HTTPException, DeixisError, Exception):
        app.add_exception_handler(kind, _refuse)
    worker = Worker()

    @app.get("/v1/info")
    async def info() -> Response:
        can = {"ground": model.can_ground, "recognize": model.can_recognize}
        can["read_regions"] = "sampler" in model.network.trained
        limits = {"request_bytes": MAX_REQUEST_BYTES, "items": inputs.MAX_ITEMS}
        threshold = model.network.config.head.threshold
        return _AsciiJson(
            {"version": app.version, "can": can, "threshold": threshold, "limits": limits, "fields": fields}
        )

    @app.post("/v1/ask")
    async def ask(request: inputs.AskInput) -> Response:
        if not request.stream:
            return _AsciiJson(await worker.run(lambda: answers.ask(model, request)))
        events = await worker.stream(lambda on_text: answers.ask(model, request, on_text))
        return StreamingResponse(_json_lines(events), media_type="application/x-ndjson")

    @app.post("/v1/ground")
    async def ground(request: inputs.GroundInput) -> Response:
        options = request.model_dump(exclude={"image"})
        return _AsciiJson(await worker.run(lambda: jobs.ground(model, read_image(request.image), **options)))

    @app.post("/v1/ground_all")
    async def ground_all(request: inputs.GroundAllInput) -> Response:
        options = request.model_dump(exclude={"image"})
        return _AsciiJson(await worker.run(lambda: jobs.ground_all(model, read_image(request.image), **options)))

    @app.post("/v1/describe")
    async def describe(request: inputs.DescribeInput) -> Response:
        def work() -> dict[str, Any]:
            image = read_image(request.image)
            return jobs.describe(model, image, read_regions(request.regions, image))

        return _AsciiJson(await worker.run(work))

    @app.post("/v1/recognize")
    async def recognize(request: inputs.RecognizeInput) -> Response:
        def work() -> dict[str, Any]:
            image = read_image(request.image)
            regions = read_regions([request.region] if request.region else [], image)
            return jobs.recognize(model, image, request.top_k, regions)

        return _AsciiJson(await worker.run(work))

    @app.post("/v1/outline")
    async def outline(request: inputs.OutlineInput) -> Response:
        return _AsciiJson(await worker.run(lambda: answers.outline(model, request)))

    @app.post("/v1/preview")
    async def preview(request: inputs.ImageInput) -> Response:
        return _AsciiJson(await worker.run(lambda: answers.preview(request)))

    @app.post("/v1/coco")
    def coco(request: inputs.CocoInput) -> Response:
        return _AsciiJson(to_coco(request.results))

    @app.get("/v1/models")
    async def models() -> Response:
        return _AsciiJson(completions.MODELS)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: completions.CompletionInput) -> Response:
        asked = request.as_question()
        if not request.stream:
            return _AsciiJson(completions.whole(await worker.run(lambda: answers.ask(model, asked))))
        events = await worker.stream(lambda on_text: answers.ask(model, asked, on_text))
        return StreamingResponse(completions.chunks(events), media_type="text/event-stream")

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


async def _json_lines(events: AsyncIterator[Any]) -> AsyncIterator[str]:
    async for event in events:
        if isinstance(event, Exception):
            yield error_json(*explain(event)) + "\n"
        else:
            yield json.dumps({"text": event} if isinstance(event, str) else event) + "\n"


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        faults = (f"{'.'.join(map(str, one['loc'][1:])) or 'the request'}: {one['msg']}" for one in error.errors()[:5])
        return refusal("; ".join(faults), 400)
    if isinstance(error, HTTPException):
        return refusal(error.detail, error.status_code)
    return refusal(*explain(error))
