"""The OpenAPI description. The schemas of results come from the classes that make them."""

from importlib.metadata import version
from typing import Any

import msgspec

from blockmark import Result
from blockmark_stream.alerts.views import Point
from blockmark_stream.records.events import MAX_NAME_LENGTH, MAX_REVISION, MAX_SEQ, Rejection
from blockmark_stream.records.updates import Envelope
from blockmark_stream.web.backend import Summary


def _named(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties}


def _json(description: str, schema: object) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _operation(summary: str, responses: dict[str, Any], body: object = None, **more: object) -> dict[str, Any]:
    request = {"requestBody": {"required": True, **_json("", body)}} if body else {}
    refusal = {"default": _json("A refusal", _named("Refusal"))}
    return {"summary": summary, **request, "responses": responses | refusal, **more}


def _schemas() -> dict[str, Any]:
    types = (Result, Envelope, Rejection, Point, Summary)
    schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")[1]
    string, boolean = {"type": "string"}, {"type": "boolean"}
    history = {"type": "array", "items": _named("Point")}
    any_update = {"anyOf": [_named("Update"), _named("Pooled"), _object(deleted=boolean)]}
    return schemas | {
        "Update": {"allOf": [_object(id=string), _named("Result"), _named("Envelope")]},
        "Pooled": {
            "allOf": [
                _object(author=string, posts={"type": "integer"}, post_ids={"type": "array", "items": string}),
                _named("Result"),
                _named("Envelope"),
            ]
        },
        "Acknowledgement": _object(
            accepted={"type": "integer"},
            updates={"type": "array", "items": any_update},
            rejections={"type": "array", "items": _named("Rejection")},
        ),
        "Event": _object(
            id={"type": ["string", "integer"], "maxLength": MAX_NAME_LENGTH},
            text=string,
            tokens={"type": "array", "items": {"type": "integer", "minimum": 0}},
            seq={"type": "integer", "minimum": 0, "exclusiveMaximum": MAX_SEQ},
            final=boolean,
            author=string,
            revision={"type": "integer", "minimum": 0, "exclusiveMaximum": MAX_REVISION},
            deleted=boolean,
        ),
        "Stream": {"allOf": [_named("Update"), _object(history=history, text={"type": ["string", "null"]})]},
        "Author": {"allOf": [_named("Pooled"), _object(history=history)]},
        "Checked": {"allOf": [_named("Result"), _object(history=history)]},
        "Refusal": _object(code=string, message=string),
    }


def describe() -> dict[str, Any]:
    def by(name: str) -> list[dict[str, object]]:
        return [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}}]

    def text(summary: str, media: str, **more: object) -> dict[str, Any]:
        return {"get": _operation(summary, {"200": {"description": summary, "content": {media: {}}}}, **more)}

    events = {"anyOf": [_named("Event"), {"type": "array", "items": _named("Event")}]}
    answer = _named("Acknowledgement")
    answers = {"200": _json("Some were accepted", answer), "400": _json("None was", answer)}
    erased = {"204": {"description": "Nothing is held any more"}}
    checked = {"200": _json("The result", _named("Checked"))}
    paths = {
        "/v1/events": {"post": _operation("Submit one event or an array of them", answers, events)},
        "/v1/check": {
            "post": _operation("Score a text, storing nothing and alerting nobody", checked, _named("Event"))
        },
        "/v1/streams/{id}": {
            "parameters": by("id"),
            "get": _operation("A stream's latest update", {"200": _json("The stream", _named("Stream"))}),
            "delete": _operation("Erase a stream's state, results and text", erased),
        },
        "/v1/authors/{author}": {
            "parameters": by("author"),
            "get": _operation("An author's pooled evidence", {"200": _json("The author", _named("Author"))}),
            "delete": _operation("Erase an author's pool, and their posts' results and text", erased),
        },
        "/v1/updates": text("Updates as server-sent events; Last-Event-ID resumes", "text/event-stream"),
        "/v1/summary": {"get": _operation("What the live page shows", {"200": _json("A summary", _named("Summary"))})},
        "/metrics": text("Prometheus metrics", "text/plain"),
        "/healthz": text("Whether the process is alive", "application/json", security=[]),
        "/readyz": text("Whether it can take work", "application/json", security=[]),
        "/": text("The live page", "text/html", security=[]),
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Blockmark", "version": version("blockmark")},
        "paths": paths,
        "components": {"schemas": _schemas(), "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}, {}],
    }
