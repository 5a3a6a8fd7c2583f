"""All that the APIs use: prepare a request, admit it, read its events."""

from collections.abc import Callable
from typing import Self

from shoal_router.config import RouterConfig
from shoal_router.errors import RouterError
from shoal_router.generation import Generation
from shoal_router.info import EngineInfo
from shoal_router.metrics import Metrics
from shoal_router.request import Request
from shoal_router.text.tokenizer import Tokenizer
from shoal_router.validation import Prepared


class Engine:
    """Belongs to the event loop that started it.

    prepared = await engine.prepare(request)
    [generation] = engine.admit(prepared)
    with generation:
        async for event in generation: ...

    It keeps every tgi_request_* and tgi_batch_* metric itself, counting once for each `prepare`.
    """

    info: EngineInfo
    tokenizer: Tokenizer
    metrics: Metrics

    @classmethod
    async def start(
        cls, config: RouterConfig, on_shard_failure: Callable[[int, str], None]
    ) -> Self:
        """Waits for the shards and warms them up. Raises RouterError. May be cancelled."""
        raise NotImplementedError

    async def prepare(self, request: Request) -> Prepared:
        """Validates, tokenises and compiles the grammar. Raises InvalidRequest.

        A prompt of token ids is used as it is, so `replace(request, prompt=prepared.token_ids)`
        makes further choices cheaply. A temperature of 0 is the API's to turn into greedy.
        """
        raise NotImplementedError

    def admit(self, *prepared: Prepared) -> list[Generation]:
        """Starts all or none, now. Raises Overloaded or Unavailable.

        Raises InvalidRequest if there are more than could ever be admitted together.
        """
        raise NotImplementedError

    async def admit_background(self, *prepared: Prepared) -> list[Generation]:
        """As `admit`, but waits for room, first come first served, and leaves some for `admit`.

        Never raises Overloaded. Cancelling the wait gives up the place. A place is freed when its
        generation ends, whether or not its events have been read.
        """
        raise NotImplementedError

    @property
    def healthy(self) -> bool:
        """False while the shards are down or restarting, and once draining."""
        raise NotImplementedError

    async def wait_failed(self) -> RouterError:
        """Returns the error to exit with, once the shards have failed for good.

        By then every open generation holds its Unavailable.
        """
        raise NotImplementedError

    async def drain(self, timeout: float) -> None:
        """Refuses new work, and lets open generations end; those that do not get Unavailable."""
        raise NotImplementedError

    async def close(self) -> None:
        """Ends whatever is open and disconnects from the shards. Always call it last."""
        raise NotImplementedError
