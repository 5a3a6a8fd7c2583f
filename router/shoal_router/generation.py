"""One admitted request, as the stream of events that an API reads."""

from typing import Self

from shoal_router.request import Event
from shoal_router.validation import Prepared


class Generation:
    """Yields events until one has `finish`, or raises GenerationFailed or Unavailable.

    It runs from admission, read or not, so always close it (`with generation:`). Closing early
    cancels it. One task reads it at a time; cancelling that task's wait loses no event.
    """

    prepared: Prepared

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        raise NotImplementedError

    async def collect(self) -> list[Event]:
        """Every event, waking the caller only once. Closes the generation, even if cancelled."""
        raise NotImplementedError

    def close(self) -> None:
        """Safe to repeat."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
