"""Every HTTP error: its status, and its body in TGI's shape or, under /v1, in OpenAI's."""

import re
import reprlib
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from shoal_router.api.errors import Unauthenticated, message_of
from shoal_router.api.http.responses import JsonResponse
from shoal_router.errors import InvalidRequest, Overloaded, Refused, RequestError, Unavailable

_STATUSES = {Unauthenticated: 401, InvalidRequest: 422, Overloaded: 429, Unavailable: 503}
_GENERATION_FAILED = 424
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_OPENAI_TYPES = {401: "authentication_error", 424: "server_error", 429: "rate_limit_error"}
_OPENAI_NAMES = {"`max_new_tokens`": "`max_tokens`", "`top_n_tokens`": "`top_logprobs`"}
_MAX_PROBLEMS_SHOWN = 6
_FIELD_OR_INDEX = re.compile(r"(?!(?:str|int)$)[a-z0-9_]+")  # and not the name of a union's branch


class BadBody(Refused):
    """Refused before it could be read as JSON."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _NoRoute(RequestError):
    error_type = "not_found"


class ErrorBody(TypedDict):
    error: str
    error_type: str


class OpenAIError(TypedDict):
    message: str
    type: str
    param: None
    code: str
    http_status_code: int


class OpenAIErrorBody(TypedDict):
    error: OpenAIError
    error_type: str


def native_error(error: RequestError) -> ErrorBody:
    prefix = "Input validation error: " if error.error_type == InvalidRequest.error_type else ""
    return {"error": prefix + message_of(error), "error_type": error.error_type}


def openai_error(error: RequestError) -> OpenAIErrorBody:
    return _as_openai(native_error(error), _status(error))


def _as_openai(body: ErrorBody, status: int) -> OpenAIErrorBody:
    usual_type = "server_error" if status >= 500 else "invalid_request_error"
    message = body["error"]
    for native_name, name in _OPENAI_NAMES.items():
        message = message.replace(native_name, name)
    return {
        "error": {
            "message": message,
            "type": _OPENAI_TYPES.get(status, usual_type),
            "param": None,
            "code": body["error_type"],
            "http_status_code": status,
        },
        "error_type": body["error_type"],
    }


def _status(error: RequestError) -> int:
    if isinstance(error, BadBody):
        return error.status
    statuses = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return next(statuses, _GENERATION_FAILED)


def error_response(request: Request, error: RequestError) -> Response:
    status = _status(error)
    return _response(request, status, native_error(error), _HEADERS.get(status))


def _response(
    request: Request, status: int, body: ErrorBody, headers: Mapping[str, str] | None = None
) -> Response:
    openai = request.scope["path"].startswith("/v1/")
    response = JsonResponse(_as_openai(body, status) if openai else body, status, headers)
    if call := getattr(request.state, "call", None):
        response.headers["x-request-id"] = call.id
    return response


def refusal_of(problems: Sequence[Mapping[str, Any]]) -> Refused:
    """One message from pydantic's list of problems, which has one for each branch of a union."""
    by_field: dict[str, list[Mapping[str, Any]]] = {}
    for problem in problems:
        steps = (str(step) for step in problem["loc"])
        path = ".".join(step for step in steps if _FIELD_OR_INDEX.fullmatch(step))
        by_field.setdefault(path, []).append(problem)
    paths = list(by_field)[:_MAX_PROBLEMS_SHOWN]
    innermost = (path for path in paths if not any(each.startswith(f"{path}.") for each in paths))
    return Refused("; ".join(_describe(path, by_field[path]) for path in innermost))


def _describe(path: str, problems: Sequence[Mapping[str, Any]]) -> str:
    where = f"`{path}`" if path else "the body"
    if problems[0]["type"] == "missing":
        return f"{where} is required"
    if problems[0]["type"] == "string_unicode":
        return f"{where} has a lone surrogate, and must be valid Unicode"
    rules = dict.fromkeys(each["msg"].removeprefix("Input should be ") for each in problems)
    return f"{where} must be {' or '.join(rules)}, but is {reprlib.repr(problems[0]['input'])}"


async def _on_request_error(request: Request, error: RequestError) -> Response:
    request.state.call.report(error)
    return error_response(request, error)


async def _on_invalid_field(request: Request, error: RequestValidationError) -> Response:
    within_body = [{**problem, "loc": problem["loc"][1:]} for problem in error.errors()]
    return await _on_request_error(request, refusal_of(within_body))


async def _on_no_route(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path']} (see /docs)"
    if request.method == "POST":
        request.state.call.report(_NoRoute())
    return _response(request, error.status_code, native_error(_NoRoute(message)), error.headers)


async def _on_bug(request: Request, _: Exception) -> Response:
    message = "the server failed unexpectedly: its log has the cause"
    return _response(request, 500, {"error": message, "error_type": "incomplete_generation"})


EXCEPTION_HANDLERS: Mapping[
    int | type[Exception], Callable[[Request, Any], Coroutine[Any, Any, Response]]
] = {
    RequestError: _on_request_error,
    RequestValidationError: _on_invalid_field,
    HTTPException: _on_no_route,
    Exception: _on_bug,
}
