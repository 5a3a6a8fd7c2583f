"""Digests of a request's prompt, by which requests that begin alike are recognised."""

import zlib
from array import array

from shoal._models import AnyRequest, TokensRequest
from shoal_proto import generation_pb2 as pb

_MIN_PREFIX_BYTES = 64
_Prompted = pb.GenerateRequest | pb.OpenAIRequest | pb.DecideRequest


def prefix_digests(request: AnyRequest) -> list[int]:
    """A digest for each of some prefixes, shortest first. Every prompt has at least one.

    The prefixes grow by an eighth at a time, so even a megabyte has fewer than a hundred.
    """
    if isinstance(request, pb.InfoRequest | pb.ModelsRequest | TokensRequest):
        return []
    if isinstance(request, pb.EmbedRequest | pb.RerankRequest | pb.ClassifyRequest):
        return [zlib.crc32(request.SerializeToString())]  # an encoder caches no prefix
    given = _parameters_of(request)
    prompt = memoryview(_prompt_bytes(request))
    # A server shares no cached prefix between models, adapters or salts.
    digest = zlib.crc32(f"{request.model}\0{given.adapter_id}\0{given.cache_salt}".encode())
    digests: list[int] = []
    start, end = 0, _MIN_PREFIX_BYTES
    while end <= len(prompt) or not digests:
        digests.append(digest := zlib.crc32(prompt[start:end], digest))
        start, end = end, end + max(_MIN_PREFIX_BYTES, end // 8)
    return digests


def _parameters_of(request: _Prompted) -> pb.Parameters | pb.DecideRequest:
    if isinstance(request, pb.DecideRequest):
        return request
    return request.defaults if isinstance(request, pb.OpenAIRequest) else request.parameters


def _prompt_bytes(request: _Prompted) -> bytes:
    if isinstance(request, pb.DecideRequest):
        return b"".join(each.text.encode() or each.SerializeToString() for each in request.input)
    if isinstance(request, pb.OpenAIRequest):
        return request.body.encode()
    if request.HasField("chat"):
        # Templates put the tools first. A message's own bytes would begin with its length.
        tools = (tool.SerializeToString() for tool in request.chat.tools)
        turns = (
            f"{each.role}\0{each.content}\0".encode()
            + b"".join(part.SerializeToString() for part in each.parts)
            for each in request.chat.messages
        )
        return b"".join((*tools, *turns))
    return request.prompt.encode() or array("I", request.token_ids.ids).tobytes()
