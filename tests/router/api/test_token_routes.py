"""vLLM's routes and fields for token ids, over a pretend shard."""

import asyncio

import pytest

import shoal
from tests.support.api.fields import CHAT, COMPLETIONS, PROMPTS, refusal_of
from tests.support.api.pooling import serving
from tests.support.api.router import HELLO, router, token_ids
from tests.support.loops import on_loop

RESET = "/reset_prefix_cache"


@on_loop
async def test_vllms_bodies_are_tokenised_beside_tgis_and_teis():
    async with router() as served:
        listed = await served.answer("/tokenize", prompt="a é", return_token_strs=True)
        assert listed["tokens"] == token_ids("a é") and listed["count"] == 4
        assert listed["token_strs"] == ["a", "Ġ", "Ã", "©"]
        assert await served.answer("/detokenize", tokens=listed["tokens"]) == {"prompt": "a é"}
        assert len(await served.answer("/tokenize", inputs="a é", prompt="other")) == 4
        opened = (await served.answer("/tokenize", messages=HELLO))["tokens"]
        assert opened == (await served.answer(f"{CHAT}/render", messages=HELLO))["token_ids"]
        closed = await served.answer("/tokenize", messages=HELLO, add_generation_prompt=False)
        assert 0 < closed["count"] < len(opened) and opened[: closed["count"]] == closed["tokens"]
        for wrong in (-1, 10**30):
            assert "must be from 0 to" in (await served.post("/detokenize", tokens=[wrong])).text
        assert "`prompt` must be" in (await served.post("/tokenize", prompt=5)).text
    async with serving("embed") as served:
        assert (await served.answer("/tokenize", prompt="ab"))["tokens"] == token_ids("ab")


@on_loop
async def test_the_token_fields_are_bounded_on_every_route():
    cases = [
        ({"allowed_token_ids": [3, 10**6]}, "`allowed_token_ids` has 1000000"),
        ({"allowed_token_ids": [-1]}, "`allowed_token_ids` has -1"),
        ({"allowed_token_ids": [3] * 9999}, "but has 9999"),
        ({"bad_words": ["a"] * 129}, "at most 128"),
        ({"dry_multiplier": 1, "dry_sequence_breakers": ["a"] * 129}, "at most 128"),
        ({"dry_multiplier": 1, "dry_sequence_breakers": ["\ud800"]}, "Unicode"),
        ({"bad_words": [""]}, "from 1 to 256 characters"),
        ({"bad_words": ["a" * 16]}, "from 1 to 16 tokens"),
        ({"bad_words": ["\ud800"]}, "Unicode"),
    ]
    async with router() as served:
        for path in PROMPTS:
            for fields, words in cases:
                assert words in await refusal_of(served, path, **fields)
        for path in (CHAT, COMPLETIONS):
            for count in (-1, 1000):
                refusal = await refusal_of(served, path, prompt_logprobs=count)
                assert "`prompt_logprobs` must be from 0" in refusal
        assert not served.shard.sequences


@on_loop
async def test_a_reset_empties_one_salts_cache_and_needs_the_key():
    async def cached(salt):
        body = {"prompt": "fish " * 40, "max_tokens": 1, "cache_salt": salt}
        usage = (await served.answer(COMPLETIONS, **body))["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    async with router(api_key="key") as served:
        assert (await served.http.post(RESET)).status_code == 401
        served.http.headers["authorization"] = "Bearer key"
        assert [await cached(salt) for salt in (None, "a", None, "a")] == [False, False, True, True]
        assert (await served.http.post(f"{RESET}?reset_external=true")).json() == {"success": True}
        assert [await cached(salt) for salt in (None, "a", None)] == [False, True, True]
        assert (await served.post(RESET, salt="a")).status_code == 422
        for _ in range(2):
            await served.answer(RESET, cache_salt="a")
            assert [await cached(salt) for salt in (None, "a", "a")] == [True, False, True]

        served.shard.gate.clear()
        running = asyncio.create_task(cached(None))
        await served.until_metric("shoal_requests_open", 1)
        await served.answer(RESET)
        served.shard.gate.set()
        assert await running and not await cached(None)


@on_loop
async def test_the_clients_tokenise_as_they_prompt_and_get_the_text_back():
    options = {"tools": [{"name": "f"}], "tool_prompt": "Use f."}
    async with router() as served, shoal.AsyncClient(served.grpc_address) as client:
        for prompt, given in ("a é", {}), (HELLO, options):
            ids = await client.tokenize(prompt, **given)
            sent = await client.generate(prompt, max_new_tokens=1, return_token_ids=True, **given)
            assert tuple(ids) == sent.prompt_token_ids
            text = await client.detokenize(ids)
            assert {"prompt": text} == await served.answer("/detokenize", tokens=ids)
        assert "Use f." in text and "<|im_start|>" in text
        assert await client.detokenize([]) == ""
        with shoal.Client(served.grpc_address) as blocking:
            assert await asyncio.to_thread(blocking.tokenize, HELLO, **options) == ids
            assert await asyncio.to_thread(blocking.detokenize, iter(ids)) == text
        for call, words in [
            (lambda: client.detokenize([10**6]), "`token_ids` has 1000000"),
            (lambda: client.detokenize([-1]), "a list of token ids"),
            (lambda: client.detokenize("text"), "a list of token ids"),
            (lambda: client.tokenize([1, 2]), "these are token ids"),
            (lambda: client.tokenize("a", truncate=1), "does not take truncate"),
        ]:
            with pytest.raises(shoal.InvalidRequestError, match=words):
                await call()


@on_loop
async def test_a_client_resets_every_replica_that_it_can_and_reports_the_others():
    async def cached(served, salt):
        body = {"prompt": "fish " * 40, "max_tokens": 1, "cache_salt": salt}
        usage = (await served.answer(COMPLETIONS, **body))["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    async def states():
        return [await cached(each, salt) for each in (first, last) for salt in (None, "a")]

    async with router() as first, router(api_key="key") as locked, router() as last:
        await states()
        async with shoal.AsyncClient([first.grpc_address, last.grpc_address]) as client:
            await client.reset_prefix_cache(cache_salt="a")
        assert await states() == [True, False] * 2
        with (
            shoal.Client([each.grpc_address for each in (first, locked, last)]) as client,
            pytest.raises(shoal.AuthenticationError),
        ):
            await asyncio.to_thread(client.reset_prefix_cache)
        assert await states() == [False, True] * 2
