"""A server's list of models, and which of them a request is for."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from shoal._errors import refusing
from shoal._responses import from_fields
from shoal._window import WireRequest
from shoal_proto import generation_pb2 as pb

TokensRequest = pb.TokenizeRequest | pb.DetokenizeRequest
AnyRequest = WireRequest | TokensRequest | pb.InfoRequest | pb.ModelsRequest
Named = TypeVar("Named", bound=WireRequest | TokensRequest | pb.InfoRequest)

_TASKS: dict[type, str] = {
    pb.EmbedRequest: "embed",
    pb.RerankRequest: "rerank",
    pb.ClassifyRequest: "classify",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelStatus:
    name: str
    names: tuple[str, ...]  # all that it answers to, `name` first
    model_id: str
    adapters: tuple[str, ...]
    tasks: tuple[str, ...]
    state: str  # "unloaded", "loading", "loaded", "unloading" or "failed"
    error: str | None  # its last failure, until it has loaded again
    memory_bytes: int  # its share of the server's budget while it is loaded; 0 if there is none
    expires_at: float | None  # when it will be unloaded if it stays idle, as time.time() counts
    running: int  # requests
    waiting: int
    max_total_tokens: int  # 0 until it has been loaded


class Choice(NamedTuple):
    """A server gives one model to all the requests that make the same choice."""

    name: str = ""
    task: str = ""  # which decides only if there is no name


def choice_of(request: AnyRequest) -> Choice:
    if isinstance(request, pb.ModelsRequest):
        return Choice()
    if request.model:
        return Choice(request.model)
    if isinstance(request, pb.InfoRequest):
        return Choice(task=request.task)
    return Choice(task=_TASKS.get(type(request), "generate"))


def for_model(request: Named, name: str | None) -> Named:
    if name is not None:
        with refusing("model must be a model's name"):
            request.model = name
    return request


def info_request(task: str | None) -> pb.InfoRequest:
    with refusing('task must be "generate", "embed", "rerank" or "classify"'):
        return pb.InfoRequest(task=task or "")


def to_models(message: pb.ModelsResponse) -> list[ModelStatus]:
    return [from_fields(ModelStatus, each) for each in message.models]
