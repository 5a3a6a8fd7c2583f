"""The routes that embed and rerank, over a shard whose vector tells which tokens it was given."""

import json
import logging

import grpc
import numpy as np
import pytest

from shoal_proto import generation_pb2 as pb
from tests.support.api.pooling import LIMIT, Z, serving
from tests.support.api.router import router
from tests.support.loops import on_loop

LONG = "a" * 30 + "z"


def vectors(answer):
    return [each["embedding"] for each in answer["data"]]


def scores(answer):
    return {each["index"]: each["relevance_score"] for each in answer["results"]}


async def assert_refused(served, route, words, **body):
    response = await served.post(route, **body)
    assert response.status_code in (400, 422) and words in response.text, response.text


@on_loop
async def test_teis_routes_cut_a_long_input_and_say_so(caplog):
    caplog.set_level(logging.INFO, "shoal_router.api.core.call_log")
    async with serving("embed") as served:
        for route in ("/embed", "/", "/invocations"):
            response = await served.post(route, inputs=["az", LONG], normalize=False)
            assert response.json() == [[1, 2], [0, LIMIT]]
            assert response.headers["x-truncated-inputs"] == "1"
            assert response.headers["x-compute-tokens"] == str(2 + LIMIT)
            assert response.headers["x-compute-characters"] == str(2 + len(LONG))
            await assert_refused(served, route, "the limit is 20", inputs=LONG, truncate=False)
        nested = {"normalize": False, "truncation_direction": "Left"}
        assert await served.answer("/", inputs=LONG, parameters=nested) == [[1, LIMIT]]
        exact = await served.post("/embed", inputs="a" * LIMIT)
        assert exact.headers["x-truncated-inputs"] == "0"
        assert (await served.post("/embed", inputs=[])).status_code == 400
    assert "truncated inputs 1" in caplog.text


@pytest.mark.parametrize("auto_truncate", [False, True])
@on_loop
async def test_openais_route_and_grpc_cut_only_under_the_flag(auto_truncate):
    async with serving("embed", auto_truncate=auto_truncate) as served:
        request = pb.EmbedRequest(inputs=[{"text": "a"}, {"text": LONG}])
        for route in ("/v1/embeddings", "/embeddings"):
            await assert_refused(served, route, "the limit is 20", input=LONG, truncate=False)
            if auto_truncate:
                assert (await served.answer(route, input=["a", LONG]))["truncated"] == [1]
            else:
                await assert_refused(served, route, "--auto-truncate", input=LONG)
        if auto_truncate:
            assert (await served.stub.Embed(request)).truncated == [1]
            request.options.no_auto_truncate = True
        with pytest.raises(grpc.aio.AioRpcError, match="the limit is 20"):
            await served.stub.Embed(request)


@on_loop
async def test_every_route_for_documents_gives_the_same_answer():
    body = {"model": "m", "query": "q", "documents": [LONG, {"text": "zz", "id": 7}, "z"]}
    async with serving("rerank") as served:
        for route in ("/v1/rerank", "/v2/rerank", "/rerank", "/", "/invocations"):
            answer = await served.answer(route, **body, top_n=2)
            assert answer["truncated"] == [0]
            assert answer["results"] == [
                {"index": 1, "relevance_score": 2, "document": {"text": "zz"}},
                {"index": 2, "relevance_score": 1, "document": {"text": "z"}},
            ]
            await assert_refused(served, route, "document 0: ", **body, truncation=False)
        for route in ("/rerank", "/", "/invocations"):
            response = await served.post(route, query="q", texts=[LONG, "z"], raw_scores=True)
            assert response.json() == [{"index": 1, "score": 1}, {"index": 0, "score": 0}]
            assert response.headers["x-truncated-inputs"] == "1"
            await assert_refused(served, route, "`texts` is required", query="q")


@on_loop
async def test_limits_on_a_document_and_a_query_are_honoured():
    body = {"query": "q", "documents": ["aaz", LONG]}
    async with serving("rerank", max_client_batch_size=4) as served:
        for fields, expected, truncated in [
            ({"max_tokens_per_doc": 2}, {0: 0, 1: 0}, [0, 1]),
            ({"max_tokens_per_doc": 30}, {0: 1, 1: 0}, [1]),
            ({"max_tokens_per_doc": 31}, {0: 1, 1: 1}, []),
            ({"max_tokens_per_doc": 31, "truncate_prompt_tokens": 9}, {0: 1, 1: 0}, [1]),
            ({"max_chunks_per_doc": 2}, {0: 1, 1: 1}, []),
            ({"truncation_side": "left"}, {0: 1, 1: 1}, [1]),
            ({"query": "zzz", "max_tokens_per_query": 2}, {0: 3, 1: 2}, [0, 1]),
        ]:
            answer = await served.answer("/v2/rerank", **body | fields)
            assert (scores(answer), answer["truncated"]) == (expected, truncated), fields
        many = {"query": "q", "documents": [LONG * 4], "max_tokens_per_doc": 999}
        await assert_refused(served, "/v2/rerank", "more than 4 chunks", **many)
        found = await served.stub.Rerank(pb.RerankRequest(**body, max_tokens_per_doc=30))
        assert (found.scores, found.order, found.truncated) == ([1, 0], [0, 1], [1])


@on_loop
async def test_rank_fields_choose_what_is_read():
    body = {"query": "q", "documents": [{"a": "zz", "b": 7, "text": "z"}]}
    async with serving("rerank") as served:
        assert scores(await served.answer("/v1/rerank", **body, rank_fields=["a"])) == {0: 2}
        await served.answer("/v1/rerank", **body, rank_fields=["b", "c", "a"])
        assert served.last_prompt() == "qb: 7\na: zz"
        await assert_refused(served, "/v1/rerank", "none of the keys", **body, rank_fields=["c"])


@on_loop
async def test_predict_takes_a_text_a_pair_or_a_list():
    async with serving("rerank") as served:
        one = await served.answer("/predict", inputs="a")
        assert one == [{"score": 0.5, "label": "LABEL_0"}]
        assert await served.answer("/", inputs=["a", "b"]) == one
        listed = await served.answer("/predict", inputs=[["z", "zz"], ["z"]], raw_scores=True)
        assert [each["score"] for [each] in listed] == [3, 1]
        await assert_refused(served, "/predict", "3 texts", inputs=["a", "b", "c"])
        await assert_refused(served, "/predict", "0 texts", inputs=[[]])


@on_loop
async def test_similarity_is_the_cosine():
    inputs = {"source_sentence": "a", "sentences": ["z", "bb"]}
    async with serving("embed") as served:
        for route in ("/similarity", "/"):
            found = await served.answer(route, inputs=inputs, parameters={})
            np.testing.assert_allclose(found, [0.5**0.5, 1], atol=1e-6)


@on_loop
async def test_fields_that_would_change_a_vector_are_honoured_or_refused():
    async with serving("embed", prompts={"query": "z", "passage": "zz"}) as served:
        for fields, expected in [
            ({"input_type": "search_query"}, [1, 2]),
            ({"task": "retrieval.passage"}, [2, 3]),
            ({"output_dimension": 1, "prompt_name": "query"}, [1]),
            ({"input": "zzz", "use_activation": True, "dimensions": 1}, [1]),
            ({"user": "a", "add_special_tokens": True, "late_chunking": False}, [0, 1]),
        ]:
            answer = await served.answer("/v1/embeddings", **{"input": "a"} | fields)
            assert vectors(answer) == [expected]
        for name, value in [
            ("input_type", "clustering"),
            ("instruction", "Find it"),
            ("add_special_tokens", False),
            ("embed_dtype", "float16"),
            ("late_chunking", True),
            ("adapter_id", "a"),
        ]:
            await assert_refused(served, "/v1/embeddings", f"`{name}`", input="a", **{name: value})
        await assert_refused(served, "/", "`encoding_format`", inputs="a", encoding_format="base64")
        await assert_refused(served, "/embed", "use `dimensions`", inputs="a", dimension=1)
        assert await served.answer("/embed", inputs="zz", normalized=False) == [[2, 2]]
        await assert_refused(served, "/embed_all", "each token", inputs="a")
        await assert_refused(served, "/embed_sparse", "SPLADE", inputs="a")


@on_loop
async def test_token_ids_are_refused_under_a_name_that_the_server_lacks():
    remedy = "check_embedding_ctx_length=False"
    async with serving("embed") as served:
        for ids in ([Z], [[Z], [Z]]):
            await assert_refused(served, "/v1/embeddings", remedy, model="ada", input=ids)
        for model in ("pretend", "tgi", "", None):
            assert vectors(await served.answer("/v1/embeddings", model=model, input=[Z])) == [
                [1, 1]
            ]
        assert vectors(await served.answer("/v1/embeddings", model="ada", input="z")) == [[1, 1]]


@on_loop
async def test_tokenize_and_decode_have_teis_shapes():
    async with serving("embed", prompts={"query": "z"}) as served:
        first = {"id": Z, "text": "z", "special": False, "start": 0, "stop": 1}
        assert await served.answer("/tokenize", inputs="z") == [[first]]
        assert await served.answer("/tokenize", inputs=["", "z"]) == [[], [first]]
        assert await served.answer("/tokenize", inputs="", prompt_name="query") == [[first]]
        assert await served.answer("/decode", ids=[Z, 2]) == ["z"]
        [marked, empty] = await served.answer(
            "/decode", ids=[[Z, 2], []], skip_special_tokens=False
        )
        assert marked.startswith("z<") and empty == ""
        await assert_refused(served, "/decode", "0 to 258, but `ids` has 259", ids=[Z, 259])
        await assert_refused(served, "/tokenize", "lone surrogate", inputs="\ud800")


@pytest.mark.parametrize("tag", [None, "feature-extraction"])
@on_loop
async def test_a_model_that_also_generates_embeds_at_the_root_if_published_so(tag):
    async with serving("embed", only_pools=False, model_pipeline_tag=tag) as served:
        served.say("hi")
        [asked] = await served.answer("/", inputs="z", parameters={"max_new_tokens": 5})
        [unsaid] = await served.answer("/", inputs="z", normalize=False)
        assert asked["generated_text"].endswith("hi")
        assert unsaid == ([1, 1] if tag else asked)


@on_loop
async def test_a_completion_refuses_token_ids_under_a_name_that_the_server_lacks():
    async with router() as served:
        for route in ("/v1/completions", "/v1/completions/render"):
            words = "set `model` to pretend"
            await assert_refused(served, route, words, model="gpt2", prompt=[[Z]], max_tokens=1)
            assert await served.answer(route, model="gpt2", prompt="z", max_tokens=1)
            assert await served.answer(route, model="pretend", prompt=[Z], max_tokens=1)


@pytest.mark.parametrize(
    ("task", "route", "model_type"),
    [
        ("embed", "/embeddings", {"embedding": {"pooling": "last_token"}}),
        (
            "rerank",
            "/v2/rerank",
            {"reranker": {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}},
        ),
    ],
)
@on_loop
async def test_info_and_errors_are_in_the_form_that_clients_read(task, route, model_type):
    async with serving(task) as served:
        info = (await served.http.get("/info")).json()
        assert (info["model_type"], info["max_input_length"]) == (model_type, LIMIT)
        response = await served.post(route)
        assert response.status_code == 400 and "is required" in response.json()["error"]["message"]


@on_loop
async def test_inputs_share_a_cached_prefix_only_under_one_salt():
    async with serving("embed", last_token_only=True) as served:

        async def computed(send):
            before = served.shard.model.computed_tokens
            await send
            return served.shard.model.computed_tokens - before

        def over_grpc(salt):
            request = pb.EmbedRequest(inputs=[{"text": "a" * 17}], options={"cache_salt": salt})
            return served.stub.Embed(request)

        assert await computed(served.answer("/embed", inputs="a" * 17, cache_salt="one")) == 17
        assert await computed(over_grpc("two")) == 17
        assert await computed(over_grpc("one")) == 1


@on_loop
async def test_a_batch_line_takes_only_the_defaults_that_it_omits_and_names_its_adapter():
    async def answer(served, route, body, **fields):
        message = pb.OpenAIRequest(route=route, body=json.dumps(body), **fields)
        return await served.stub.GenerateOpenAI(message)

    async with serving("embed", adapters=["tuned"]) as served:
        defaults = {"pooling_defaults": {"truncate": 5, "truncate_left": True}}
        for fields, expected in [
            ({}, [1, 5]),
            ({"truncate": True}, [1, LIMIT]),
            ({"truncate_prompt_tokens": 7, "truncation_side": "right"}, [0, 7]),
        ]:
            body = {"input": LONG, "model": "tuned"} | fields
            found = (await answer(served, "/v1/embeddings", body, **defaults)).embed
            assert (found.embeddings[0].values, found.truncated) == (expected, [0])
            assert found.fingerprints.adapter == "digest of tuned"
    async with serving("rerank", adapters=["tuned"]) as served:
        for route, key in [("/v1/rerank", "documents"), ("/rerank", "texts")]:
            body = {"query": "q", key: [LONG, "zz", "z"], "top_n": 2, "raw_scores": True}
            found = (
                await answer(served, route, body, pooling_defaults={"adapter_id": "tuned"})
            ).rerank
            assert (found.scores, found.order, found.truncated) == ([0, 2, 1], [1, 2], [0])
            assert found.fingerprints.adapter == "digest of tuned"
