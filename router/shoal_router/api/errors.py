"""Refusals that an API makes itself, before the engine sees the request."""

from shoal_router.errors import InvalidRequest, RequestError

_MAX_MESSAGE_BYTES = 2000  # gRPC may spell each as three, in a header of 8 KiB at most


class Refused(InvalidRequest):
    metric_label = "validation"


class TemplateError(Refused):
    error_type = "template_error"
    metric_label = "template"


class ToolError(Refused):
    error_type = "tool_error"


class ListTooLong(Refused):
    error_type = "batch size exceeded"


class Unauthenticated(RequestError):
    error_type = "authentication"


def message_of(error: RequestError) -> str:
    """Short and encodable, whatever input it quotes."""
    message = str(error).encode(errors="backslashreplace")
    if len(message) > _MAX_MESSAGE_BYTES:
        message = message[:_MAX_MESSAGE_BYTES] + b"..."
    return message.decode(errors="ignore")
