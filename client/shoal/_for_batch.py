"""All that `shoal batch` uses of the client beyond its public names.

A job builds protobuf requests itself, of any task, and stores their outcomes in any order.
"""
# ruff: noqa: F401

from collections.abc import Generator, Iterator

from shoal._client.blocking import Client
from shoal._client.failover import answering
from shoal._decisions import decide_request
from shoal._messages import image_part
from shoal._models import for_model
from shoal._pooling import classify_request, embed_request, rerank_request
from shoal._requests import ALIASES, GRAMMARS, check_parameters, openai_request, to_wire
from shoal._responses import Choices, json_format
from shoal._window import Answer, InOrder, Item, Outcome, WireRequest, WithFallback


def as_completed(
    client: Client, items: Iterator[Item], model: str | None, task: str | None
) -> Generator[tuple[int, Outcome], None, None]:
    """Sends the items, and yields each one's index and outcome in the order that they finish.

    The request slots of the model that `model` or `task` chooses decide how many are sent at once.
    """
    return client._as_completed(items, None, model, task)
