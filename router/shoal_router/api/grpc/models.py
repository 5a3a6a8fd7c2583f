"""Which model a gRPC request is for. Its `model` means what that field does over HTTP."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shoal_proto import generation_pb2 as pb
from shoal_router.api.core.call import Call
from shoal_router.api.core.models import Names, names_in
from shoal_router.api.grpc.bodies import POOLING_BODIES, parsed_body
from shoal_router.api.openai.embeddings import EmbeddingsRequest
from shoal_router.api.shared.model_names import model_or_adapter
from shoal_router.errors import NotFound
from shoal_router.request import Task

_TASKS: dict[type, Task | None] = {
    pb.EmbedRequest: Task.EMBED,
    pb.RerankRequest: Task.RERANK,
    pb.ClassifyRequest: Task.CLASSIFY,
    pb.TokenizeRequest: None,
    pb.DetokenizeRequest: None,
}


class UnknownModel(NotFound):
    """The message's own `model` field names nothing here."""


@contextmanager
def naming_unknown_models() -> Iterator[None]:
    try:
        yield
    except NotFound as error:
        raise UnknownModel(*error.args) from None


async def use_model(call: Call, message: Any) -> None:
    """Gives the call its model. If `model` names an adapter, the message gets that `adapter_id`."""
    if call.has_model and not message.model:
        return
    is_body, task = isinstance(message, pb.OpenAIRequest), _task(message)
    in_body = await call.offload.run(_in_body, call, message) if is_body else Names()
    if in_body.model:
        call.models.require_task(in_body.model, task)
        await call.use_model(in_body.model, task)
        return
    is_list = isinstance(message, pb.GenerateBatchRequest) and message.requests
    first = message.requests[0] if is_list else message
    holder = _adapter_holder(first)
    adapter = in_body.adapter or (holder.adapter_id if holder is not None else None)
    name = message.model or first.model
    call.models.require_task(name, task)
    with naming_unknown_models():
        await call.use_model(name, task, adapter or None)
        _apply_name(call, message, message.model)


def item_model(call: Call, item: pb.GenerateRequest, default: str) -> None:
    """For an item of a list, which must be for the call's model or for one of its adapters."""
    _apply_name(call, item, item.model or default)


def _apply_name(call: Call, message: Any, name: str) -> None:
    if name:
        holder = _adapter_holder(message)
        named = model_or_adapter(call, name, None if holder is None else holder.adapter_id)
        if holder is not None and named.adapter_id:
            holder.adapter_id = named.adapter_id


def _in_body(call: Call, message: pb.OpenAIRequest) -> Names:
    return names_in(parsed_body(call, message))


def _adapter_holder(message: Any) -> Any:
    """The message, or the part of it, that has `adapter_id`. None if there is no such field."""
    match message:
        case pb.GenerateRequest():
            return message.parameters
        case pb.EmbedRequest() | pb.RerankRequest() | pb.ClassifyRequest():
            return message.options
        case pb.OpenAIRequest():
            return message.pooling_defaults if message.route in POOLING_BODIES else message.defaults
        case pb.DecideRequest():
            return message
    return None


def _task(message: Any) -> Task | None:
    if isinstance(message, pb.OpenAIRequest) and message.route in POOLING_BODIES:
        return Task.EMBED if POOLING_BODIES[message.route] is EmbeddingsRequest else Task.RERANK
    if isinstance(message, pb.TokenizeRequest) and message.HasField("chat"):
        return Task.GENERATE
    return _TASKS.get(type(message), Task.GENERATE)
