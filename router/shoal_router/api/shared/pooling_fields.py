"""The fields of the routes that pool, under each name that clients use."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import ClassVar, Literal

from pydantic import (
    AliasChoices,
    Field,
    model_validator,
)

from shoal_router.api.core.call import Call
from shoal_router.api.shared.fields import Body, Integer, Priority
from shoal_router.api.shared.misspelt import refuse_misspelt
from shoal_router.api.shared.model_names import named_model
from shoal_router.api.shared.pooling import TO_FIT, PoolingOptions, best_first, unasked_truncation
from shoal_router.api.shared.unsupported import Unsupported, refuse_unsupported
from shoal_router.errors import Refused, shown

_USE_MODEL = Unsupported("name the adapter in `model`")
_USE_PROMPT_NAME = Unsupported("put it before the text, or use `prompt_name`")
_ONLY_FLOATS = Unsupported("vectors are float32", ("float", "float32", ["float"]))
_ONE_VECTOR = Unsupported("each input is embedded alone, as one vector")

UNSUPPORTED_IN_POOLING = {
    "adapter_id": _USE_MODEL,
    "lora_path": _USE_MODEL,
    # vLLM
    "instruction": _USE_PROMPT_NAME,
    "chat_template": _USE_PROMPT_NAME,
    "chat_template_kwargs": _USE_PROMPT_NAME,
    "messages": Unsupported("send text"),
    "add_special_tokens": Unsupported("send token ids to /embed, which adds nothing", (True,)),
    "embed_dtype": _ONLY_FLOATS,
    "endianness": Unsupported("base64 is little-endian", ("native", "little")),
    # Jina
    "embedding_type": Unsupported("use `encoding_format`", ("float", ["float"])),
    "late_chunking": _ONE_VECTOR,
    "return_multivector": _ONE_VECTOR,
    "return_embeddings": Unsupported("a cross-encoder gives only scores"),
    "max_doc_length": Unsupported("use `max_tokens_per_doc`"),
    # Cohere and Voyage
    "embedding_types": _ONLY_FLOATS,
    "output_dtype": _ONLY_FLOATS,
    "relevant_spans.mode": Unsupported("a cross-encoder gives only scores", ("disabled",)),
}

# The prompts that sentence-transformers looks for, in order, for each kind of text.
_QUERY, _DOCUMENT = ("query",), ("document", "passage", "corpus")
_PROMPTS_BY_INPUT_TYPE = {
    **dict.fromkeys(("query", "search_query", "retrieval.query"), _QUERY),
    **dict.fromkeys(("document", "passage", "search_document", "retrieval.passage"), _DOCUMENT),
}


class PoolingFields(Body):
    _UNSUPPORTED: ClassVar[Mapping[str, Unsupported]] = UNSUPPORTED_IN_POOLING
    # What the API's maker does with a body that does not say.
    TRUNCATES: ClassVar[bool] = False
    NORMALIZES: ClassVar[bool | None] = None  # None: as the model's files say

    model: str | None = Field(None, description="One of the names in `/v1/models`.")
    truncate: bool | None = Field(
        None,
        validation_alias=AliasChoices("truncate", "truncation"),
        description="Cut an input that is too long, or else refuse it.",
    )
    truncate_prompt_tokens: Integer | None = Field(
        None, ge=-1, description="The most tokens to keep of an input; -1 is as `truncate`."
    )
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = Field(
        None,
        validation_alias=AliasChoices("truncation_direction", "truncation_side"),
        description="The end that is cut. The default is `right`.",
    )
    normalize: bool | None = Field(
        None,
        validation_alias=AliasChoices("normalize", "normalized", "use_activation", "activation"),
        description="Give a vector unit length, or turn logits into probabilities.",
    )
    prompt_name: str | None = Field(None, description="One of the model's prompts, like `query`.")
    cache_salt: str | None = Field(None, description="Only equal salts share cached prefixes.")
    priority: Priority = None

    @model_validator(mode="before")
    @classmethod
    def _read_other_forms(cls, body: object) -> object:
        """Hugging Face's clients may put any field inside `parameters`."""
        if isinstance(body, dict) and isinstance(body.get("parameters"), dict):
            body = body["parameters"] | body
        refuse_unsupported(body, cls._UNSUPPORTED)
        refuse_misspelt(body, cls, _aliases(cls))
        return body

    def options(self, call: Call) -> PoolingOptions:
        named = named_model(call, self.model)
        return PoolingOptions(
            truncate=self._limit(call),
            truncate_left=self.truncation_direction in ("left", "Left"),
            prompt_name=self.prompt_name,
            normalize=self.NORMALIZES if self.normalize is None else self.normalize,
            model_name=named.model_name,
            adapter_id=named.adapter_id,
            cache_salt=self.cache_salt or "",
            priority=self.priority or 0,
        )

    def _limit(self, call: Call) -> int | None:
        if self.truncate_prompt_tokens is not None:
            return TO_FIT if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
        if self.truncate is not None:
            return TO_FIT if self.truncate else None
        return TO_FIT if self.TRUNCATES else unasked_truncation(call)


class EmbeddingFields(PoolingFields):
    dimensions: Integer | None = Field(
        None,
        validation_alias=AliasChoices("dimensions", "output_dimension"),
        description="Keep only a vector's first values.",
    )
    input_type: str | None = Field(
        None,
        validation_alias=AliasChoices("input_type", "task"),
        description="`query` or `document`: use the model's prompt for such texts, if it has one.",
    )

    def options(self, call: Call) -> PoolingOptions:
        options, pooling = super().options(call), call.engine.info.pooling
        if self.input_type and self.prompt_name is None and pooling:
            return replace(options, prompt_name=_prompt_for(self.input_type, pooling.prompts))
        return options


class ScoringFields(PoolingFields):
    TRUNCATES: ClassVar[bool] = True

    raw_scores: bool | None = Field(None, description="Logits, in place of probabilities.")

    def options(self, call: Call) -> PoolingOptions:
        options = super().options(call)
        if self.raw_scores is None:
            return options
        return replace(options, normalize=not self.raw_scores)


class RerankFields(ScoringFields):
    """A limit of 0 is none, as in vLLM."""

    query: str
    top_n: Integer | None = Field(
        None,
        ge=0,
        validation_alias=AliasChoices("top_n", "top_k"),
        description="List only the best documents.",
    )
    max_tokens_per_query: Integer | None = Field(None, ge=0, description="Cut the query to this.")
    max_tokens_per_doc: Integer | None = Field(
        None, ge=0, description="Read this much of each document, in chunks if it does not fit."
    )
    max_chunks_per_doc: Integer | None = Field(
        None, ge=0, description="Read this many chunks of each document. The best one counts."
    )

    def options(self, call: Call) -> PoolingOptions:
        return replace(
            super().options(call),
            max_query_tokens=self.max_tokens_per_query or None,
            max_document_tokens=self.max_tokens_per_doc or None,
            max_chunks=self.max_chunks_per_doc or None,
        )

    def best(self, scores: Sequence[float]) -> list[int]:
        """The indexes of the documents to list, the most relevant first."""
        return best_first(scores)[: self.top_n or None]


@cache
def _aliases(model: type[Body]) -> frozenset[str]:
    aliases = (each.validation_alias for each in model.model_fields.values())
    return frozenset(
        str(name) for each in aliases if isinstance(each, AliasChoices) for name in each.choices
    )


def _prompt_for(input_type: str, prompts: Mapping[str, str]) -> str | None:
    if input_type in prompts:
        return input_type
    if input_type not in _PROMPTS_BY_INPUT_TYPE:
        known = ", ".join(dict.fromkeys(["query", "document", *prompts]))
        raise Refused(f"`input_type` or `task` is {shown(input_type)}, and must be one of {known}")
    return next((name for name in _PROMPTS_BY_INPUT_TYPE[input_type] if prompts.get(name)), None)
