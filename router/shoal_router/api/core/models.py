"""The models that the operator listed: which one a call means, and which are loaded."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shoal_router.api.core.listed import ListedModel
from shoal_router.api.core.loaded import import_libraries
from shoal_router.api.core.room import plan_room
from shoal_router.api.core.status import ServerStatus
from shoal_router.config import DEFAULT_MODEL_NAME, ModelList, ShardKeeper
from shoal_router.engine.shared import Shared
from shoal_router.errors import NotFound, Refused, RouterError, shown
from shoal_router.metrics.several import ServerMetrics
from shoal_router.request import Task

DEFAULT_NAMES = (None, "", DEFAULT_MODEL_NAME)
_TAG = ":latest"


class Names(NamedTuple):
    model: str | None = None
    adapter: str | None = None


def names_in(body: Any) -> Names:
    """What a JSON body says of its model, in any dialect. A list has its first request's."""
    match body:
        case {"requests": [dict(first), *_]} if "model" not in body:
            body = first
    match body:
        case (
            {"adapter_id": str(x)} | {"parameters": {"adapter_id": str(x)}} | {"lora_name": str(x)}
        ):
            adapter: str | None = x
        case _:
            adapter = None
    model = body.get("model") if isinstance(body, dict) else None
    return Names(model if isinstance(model, str) else None, adapter)


class Models:
    def __init__(self, listing: ModelList, keepers: Sequence[ShardKeeper]) -> None:
        self.budget = listing.budget
        self.on_demand = listing.budget is not None
        self.shared = Shared(listing.config.validation_workers, on_demand=self.on_demand)
        on_change = self._make_room if self.on_demand else None
        self._models = [
            ListedModel(entry, keeper, self.shared, on_change)
            for entry, keeper in zip(listing.entries, keepers, strict=True)
        ]
        self.first = self._models[0]
        self.metrics = ServerMetrics()
        self._by_name = {name: x for x in self._models for name in x.config.model_names}
        self._is_stopped = False

    def __iter__(self) -> Iterator[ListedModel]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    def find(self, name: str | None) -> ListedModel | None:
        """The model that has this name, or else the first with an adapter of this name."""
        return None if name is None else self._owner(self.untagged(name))

    def untagged(self, name: str) -> str:
        """Ollama's clients say NAME:latest for NAME, on any route."""
        is_tagged = name.endswith(_TAG) and not self._owner(name)
        return name.removesuffix(_TAG) if is_tagged and self._owner(name[: -len(_TAG)]) else name

    def choose(
        self, name: str | None, task: Task | None, adapter: str | None = None
    ) -> ListedModel:
        """Raises NotFound or Refused. An only model is always chosen, and judges for itself."""
        if len(self) == 1:
            return self.first
        if model := self.find(name):
            return model
        if name not in DEFAULT_NAMES:
            raise self.not_found(name)
        able = (model for model in self if task is None or task in model.tasks)
        if model := self.find(adapter) or next(able, None):
            return model
        raise Refused(f"no model here can {task}: {self._abilities()}")

    def require_task(self, name: str | None, task: Task | None) -> None:
        """Raises Refused before a model is loaded, and others unloaded, only for it to refuse."""
        model = self.find(name) if len(self) > 1 else None
        if task and model and model.tasks and task not in model.tasks:
            raise Refused(f"{model.name} cannot {task}: {self._abilities()}")

    def not_found(self, name: str | None) -> NotFound:
        names = [*self._by_name, *(each for model in self for each in model.adapter_names)]
        return NotFound(
            f"`model` is {shown(name)}, which is not served here: give one of {', '.join(names)}"
        )

    def status(self) -> ServerStatus:
        return ServerStatus(
            grpc_port=self.first.config.grpc_port,
            on_demand=self.on_demand,
            memory_budget_bytes=self.budget,
            models=[model.status() for model in self],
        )

    def render_metrics(self) -> bytes:
        """The body of /metrics."""
        if self.budget is None and self.first.loaded:
            return self.first.loaded.engine.metrics.render()
        series = {
            x.name: x.loaded.engine.metrics.collect() if x.loaded else x.past_series for x in self
        }
        return self.metrics.render(self.budget or 0, [x.status() for x in self], series)

    @property
    def healthy(self) -> bool:
        """A model that loads on demand may fail, and the server still does its work."""
        return self.on_demand or bool(self.first.loaded and self.first.loaded.engine.healthy)

    async def open(self) -> None:
        """Loads what must be there before any call. Raises RouterError. May be cancelled."""
        if self.on_demand:
            await self.shared.while_loading(import_libraries)
        else:
            await self.first.load()

    async def wait_failed(self) -> RouterError:
        """Returns the error to exit with, once a model that nothing will start again has failed."""
        if self.on_demand or not self.first.loaded:
            return await asyncio.Future[RouterError]()
        return await self.first.loaded.engine.wait_failed()

    def stop_recovering(self) -> None:
        for model in self:
            if model.loaded:
                model.loaded.engine.stop_recovering()

    def stop(self, reason: str) -> None:
        """Ends every call with Unavailable(reason), and loads no more."""
        self._is_stopped = True
        for model in self:
            model.stop(reason)

    async def close(self) -> None:
        self._is_stopped = True
        await asyncio.gather(*(model.close() for model in self))
        self.shared.close()

    def _owner(self, name: str) -> ListedModel | None:
        return self._by_name.get(name) or next((x for x in self if name in x.adapter_names), None)

    def _abilities(self) -> str:
        return "; ".join(f"{x.name} can {' and '.join(x.tasks) or 'not load'}" for x in self)

    def _make_room(self) -> None:
        if self._is_stopped or self.budget is None:
            return
        plan = plan_room(self._models, self.budget)
        for model in self:
            model.set_making_way(model in plan.making_way)
        for model in plan.to_load:
            model.start()
