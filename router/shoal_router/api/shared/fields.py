"""The types of every dialect's fields, and the sampling fields that they all have.

Bodies check types. The engine checks values, so that a limit is stated once for every API.
"""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Json,
    ValidationInfo,
    create_model,
)

from shoal_proto.parameters import NAMED_PARAMETERS
from shoal_router.api.core.lists import check_list
from shoal_router.errors import Refused, shown
from shoal_router.request import TokenRules

Item = TypeVar("Item")

# Stops at the first bad item: a megabyte of them must not make a megabyte of errors.
Items = Annotated[list[Item], Field(fail_fast=True)]
Numbers = Annotated[dict[str, float], Field(fail_fast=True)]
Integer = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Priority = Annotated[
    int | None, Field(ge=-(2**31), lt=2**31, description="Lower goes first. The default is 0.")
]
OFF = -1  # how clients of vLLM and llama.cpp switch off a count
# A text, its token ids, or a list of either.
Inputs = str | Items[str] | Items[int] | Items[Items[int]]

# A key that shows that a body is a single request. It cannot match inside a string.
_SINGLE_REQUEST = re.compile(rb'"(prompt|inputs)"\s*:\s*("|\[\s*\d)|"messages"\s*:')


def listed(inputs: Any) -> list[str | list[int]]:
    """Each prompt in a value of the type `Inputs`."""
    is_one = isinstance(inputs, str) or not inputs or isinstance(inputs[0], int)
    return [inputs] if is_one else list(inputs)


def may_be_list(start_of_body: bytes) -> bool:
    """For a route that takes one request or several."""
    return not _SINGLE_REQUEST.search(start_of_body)


def _refuse_long_list(items: object, info: ValidationInfo) -> object:
    if info.context and isinstance(items, list) and items and not isinstance(items[0], int):
        check_list(info.context, str(info.field_name), len(items))  # the context is the Call
    return items


# Refuses a long list before its items are checked: a million of them would hold up every stream.
ShortList = Annotated[Item, BeforeValidator(_refuse_long_list)]


def fields_of(body: object) -> Mapping[str, Any]:
    """For a union's discriminator, which gets the body as JSON, and again once it is validated."""
    return body if isinstance(body, dict) else getattr(body, "__dict__", {})


class Body(BaseModel):
    """Ignores unknown fields, and converts nothing: "5" is not a number."""

    # Any limit on strings makes pydantic read them, and so refuse a lone surrogate by field name.
    model_config = ConfigDict(strict=True, str_min_length=0)

    def model_post_init(self, context: object, /) -> None:
        """Running any Python for each object lets the event loop take the GIL during validation."""


def _named_parameter_fields() -> dict[str, Any]:
    types: dict[type, Any] = {float: float, int: Integer, bool: bool}
    return {
        name: (types[named.value_type] | None, Field(None, description=named.description))
        for name, named in NAMED_PARAMETERS.items()
    }


if TYPE_CHECKING:
    _NamedParameters = Body
else:
    _NamedParameters = create_model("NamedParameters", __base__=Body, **_named_parameter_fields())


class SamplingFields(_NamedParameters):
    """A field that is null or absent is off."""

    extra_parameters: Numbers | None = Field(
        None, description="Parameters of logits processors that have no field here."
    )
    logit_bias: Numbers | Items[float] | None = Field(
        None, description="Added to logits: a map from token id, or a list indexed by token id."
    )
    allowed_token_ids: Items[Integer] | None = Field(None, description="Generate only these.")
    bad_words: Items[str] | None = Field(None, description="Never generate their tokens.")
    dry_sequence_breakers: Items[str] | Json[Items[str]] | None = Field(
        None, description="DRY follows no repeat across these. A list, or its JSON text."
    )
    stop: str | Items[str] | None = Field(None, description="Generation ends at any of these.")
    ignore_eos: bool | None = None
    cache_salt: str | None = Field(None, description="Only equal salts share cached prefixes.")
    priority: Priority = None

    def processor_parameters(self) -> dict[str, float]:
        values = {name: getattr(self, name) for name in NAMED_PARAMETERS}
        given = {name: value for name, value in values.items() if value is not None}
        return {**(self.extra_parameters or {}), **given}

    def stop_strings(self) -> list[str]:
        if isinstance(self.stop, str):
            return [self.stop] if self.stop else []
        return self.stop or []

    def token_rules(self) -> TokenRules | None:
        return TokenRules.of(self.allowed_token_ids or (), self.bad_words or ())

    def bias_by_token(self) -> dict[int, float]:
        if isinstance(self.logit_bias, list):
            return {token: bias for token, bias in enumerate(self.logit_bias) if bias}
        return {_token_id(key): bias for key, bias in (self.logit_bias or {}).items()}


def _token_id(key: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", key):
        raise Refused(f'`logit_bias` has the key {shown(key)}: keys are token ids, such as "42"')
    return int(key)


def first_set(*values: Item | None) -> Item | None:
    return next((value for value in values if value is not None), None)
