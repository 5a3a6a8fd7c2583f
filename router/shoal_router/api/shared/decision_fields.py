"""What the bodies of /v1/decisions and /v1/systemone have in common."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from shoal_router.api.core.call import Call
from shoal_router.api.shared.decisions import Decided, decide
from shoal_router.api.shared.fields import Body, Item, Priority
from shoal_router.api.shared.model_names import model_or_adapter
from shoal_router.chat.content import Content
from shoal_router.chat.decisions.questions import Question, check_count
from shoal_router.chat.formats.base import to_json
from shoal_router.request import Request


def _refuse_too_many(questions: object) -> object:
    if isinstance(questions, list | dict):
        check_count(len(questions))
    return questions


# Counts them before they are read.
Questions = Annotated[Item, BeforeValidator(_refuse_too_many)]


def text_of(value: object) -> str:
    """Text as it is, nothing for null, and any other value as JSON."""
    return value if isinstance(value, str) else "" if value is None else to_json(value)


class DecisionFields(Body):
    model: str | None = None
    adapter_id: str | None = None
    cache_salt: str | None = Field(None, description="Only equal salts share cached prefixes.")
    priority: Priority = None

    def read(self) -> tuple[Content, Sequence[Question]]:
        """The input and the questions. Raises Refused. Takes a time that grows with the body."""
        raise NotImplementedError

    def response(self, decided: Decided) -> Mapping[str, Any]:
        raise NotImplementedError

    def base_request(self, call: Call) -> Request:
        model = model_or_adapter(call, self.model, self.adapter_id)
        return Request(
            id=call.id,
            prompt="",
            model_name=model.model_name,
            adapter_id=model.adapter_id,
            cache_salt=self.cache_salt or "",
            priority=self.priority or 0,
        )

    async def decide(self, call: Call, base: Request, *, background: bool = False) -> Decided:
        evidence, questions = await call.offload.run(self.read)
        return await decide(call, evidence, questions, base, background=background)
