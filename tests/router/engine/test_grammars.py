"""One request's grammar harms no other request."""

import asyncio
import json
import threading
import time

import psutil
import pytest
from llguidance import LLParserLimits

from shoal_router.engine import grammars, masks
from shoal_router.errors import GenerationFailed, InvalidRequest, Overloaded, Unavailable
from shoal_router.request import Grammar
from shoal_router.text import grammar, grammar_trial
from shoal_router.text.grammar_limits import MAX_GRAMMAR_CHARACTERS
from shoal_router.text.grammar_source import translations
from tests.support.engine.pretend_model import LETTERS
from tests.support.engine.pretend_shard import PretendShard, pretend_engine
from tests.support.engine.requests import begin, generate, ids_of, metric, prepare, text_of, until
from tests.support.loops import on_loop


def regex(pattern):
    return {"grammar": Grammar("regex", pattern)}


@pytest.fixture
def held_trials(monkeypatch):
    """Trials of grammars with "slow" in them fail the cheap limit, and then wait for this event."""
    gate, is_affordable = threading.Event(), grammar_trial.TrialRunner.is_affordable

    def held(runner, source):
        if "slow" not in source:
            return is_affordable(runner, source)
        return runner._cpu_seconds > 1 and gate.wait(30)

    monkeypatch.setattr(grammar_trial.TrialRunner, "is_affordable", held)
    yield gate
    gate.set()


@pytest.mark.parametrize("speculate", [0, 4])
@on_loop
async def test_a_request_that_exhausts_its_lexer_fails_alone(monkeypatch, speculate):
    def few_states(**options):  # which a byte tokenizer reaches in a moment
        return LLParserLimits(max_lexer_states=150, **options)

    monkeypatch.setattr(grammar, "LLParserLimits", few_states)
    words = regex(r"([a-z]+ ?){1,200}")
    shard = PretendShard(lambda row, *_: 67 + len(row.output) % 3)
    async with pretend_engine(shard, speculate=speculate) as engine:
        before = ids_of(await generate(engine, **words))
        for _ in range(2):
            with pytest.raises(GenerationFailed, match="lexer"):
                await generate(engine, max_new_tokens=400, **words)
            assert ids_of(await generate(engine, **words)) == before


@on_loop
async def test_a_repeated_grammar_is_compiled_ahead_for_one_sequence_of_its_salt(monkeypatch):
    made, compile_ = [], grammars.Grammars._compile

    def counted(self, source):
        made.append(compile_(self, source))
        return made[-1]

    monkeypatch.setattr(grammars.Grammars, "_compile", counted)
    async with pretend_engine() as engine:
        for _ in range(2):
            await generate(engine, **regex("abc"))
        await until(lambda: len(made) == 3)
        assert text_of(await generate(engine, cache_salt="other", **regex("abc"))) == "abc"
        assert len(made) == 4
        answers = await asyncio.gather(*(generate(engine, **regex("abc")) for _ in range(2)))
        assert list(map(text_of, answers)) == ["abc", "abc"]
        await generate(engine, **regex("new"))  # which waits for any compilation before it
        assert len(made) == 7  # one of the two had the spare, and another was made after them


@on_loop
async def test_known_and_cheap_grammars_pass_a_queue_of_costly_ones(held_trials):
    async with pretend_engine(max_concurrent_requests=4) as engine:
        await prepare(engine, **regex("known"))
        queue = [asyncio.create_task(prepare(engine, **regex(f"slow{n}"))) for n in range(3)]
        assert text_of(await generate(engine, **regex("cheap"))) == "cheap"

        queue += [asyncio.create_task(prepare(engine, **regex("slow3"))) for _ in range(2)]
        await asyncio.sleep(0)
        assert text_of(await generate(engine, **regex("known"))) == "known"
        with pytest.raises(Overloaded, match="4 new grammars"):
            await prepare(engine, **regex("another"))

        for abandoned in (queue.pop(1), queue.pop()):  # the second shares its check
            abandoned.cancel()
            await asyncio.wait([abandoned])
        assert await prepare(engine, **regex("another"))
        held_trials.set()
        assert all(each.grammar for each in await asyncio.gather(*queue))


@on_loop
async def test_a_request_cancelled_while_its_grammar_compiles_frees_its_slot():
    shard = PretendShard()
    async with pretend_engine(shard) as engine:
        (await begin(engine, **regex("abc"))).close()
        assert metric(engine, "shoal_requests_open") == 0
        assert text_of(await generate(engine, **regex("abc"))) == "abc"
        assert len(shard.sequences) == 1


@on_loop
async def test_a_trial_that_cannot_run_is_logged_and_tried_again(monkeypatch, caplog):
    def no_descriptors(*_, **__):
        raise OSError(24, "Too many open files")

    earlier = set(psutil.Process().children())
    async with pretend_engine() as engine:
        with monkeypatch.context() as patch:
            patch.setattr(grammar_trial.subprocess, "Popen", no_descriptors)
            with pytest.raises(Unavailable, match="Too many open files"):
                await prepare(engine, **regex("abc"))
        assert "Too many open files" in caplog.text
        assert await prepare(engine, **regex("abc"))

        children = set(psutil.Process().children()) - earlier
        [helper] = [each for each in children if grammar_trial.__name__ in each.cmdline()]
        helper.kill()
        await until(lambda: helper.status() == psutil.STATUS_ZOMBIE)
        assert await prepare(engine, **regex("def"))


@pytest.mark.parametrize("token", ["<[258]>", "<[^0-2]>", "<|im_start|>"])
@on_loop
async def test_a_special_token_does_not_hide_a_costly_grammar_from_its_trial(monkeypatch, token):
    monkeypatch.setattr(grammars, "MAX_COMPILE_SECONDS", 0.1)
    costly = {"type": "object", "properties": {str(index): {} for index in range(9000)}}
    async with pretend_engine() as engine:
        assert await prepare(engine, grammar=Grammar("lark", f'start: "a" {token} %json {{}}'))
        with pytest.raises(InvalidRequest, match="simplify it"):
            source = f'start: "a" {token} %json {json.dumps(costly)}'
            await prepare(engine, grammar=Grammar("lark", source))


@on_loop
async def test_a_schema_that_is_not_strict_gives_up_only_what_does_not_compile():
    either = {"anyOf": [{"const": 7}, {"type": "array", "items": {"format": "path"}}]}
    padded = json.dumps({**either, "description": "." * MAX_GRAMMAR_CHARACTERS})
    async with pretend_engine() as engine:
        [seven] = await engine.tokenizer.encode("7", add_special_tokens=False)
        checked = (await prepare(engine, grammar=Grammar("json_schema", padded, False))).grammar
        constraint = await engine._grammars.compile(checked)
        mask = int.from_bytes(constraint.masks([])[0], "little")
        assert mask >> seven & 1 and mask.bit_count() == 2  # or a bracket
        with pytest.raises(InvalidRequest, match="`format` of 'path'"):
            await prepare(engine, grammar=Grammar("json_schema", json.dumps(either)))


def test_a_short_schema_that_takes_long_to_read_is_left_to_the_costly_queue():
    doubling = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(50)}
    explosive = Grammar("json_schema", json.dumps({"$ref": "#/$defs/d0", "$defs": doubling}), False)
    assert not list(translations(explosive, quick=True))
    assert next(translations(explosive))
    assert len(list(translations(Grammar("json_schema", '{"type": "null"}'), quick=True))) == 1


@pytest.fixture
def held_masks(monkeypatch):
    """A grammar takes no token until this event is set."""
    gate, advance = threading.Event(), grammar.Constraint.advance
    monkeypatch.setattr(grammar.Constraint, "advance", lambda *a: gate.wait(30) and advance(*a))
    yield gate
    gate.set()


@pytest.mark.parametrize("in_flight", [1, 2])
@on_loop
async def test_steps_are_sent_and_tokens_read_while_masks_are_computed(held_masks, in_flight):
    shard = PretendShard()
    async with pretend_engine(shard, steps_in_flight=in_flight) as engine:
        with await begin(engine, **regex("abcdef")) as generation:
            first = await anext(generation)
            await until(lambda: shard.unanswered == in_flight)
            assert len(shard.steps) == 1
            held_masks.set()
            assert first.text + text_of(await generation.collect()) == "abcdef"


@on_loop
async def test_a_grammar_loses_no_token_when_the_shards_fail_during_its_masks(held_masks):
    shard = PretendShard()
    async with pretend_engine(shard, max_shard_restarts=1) as engine:
        generation = await begin(engine, **regex("abcdef"))
        await until(lambda: shard.steps and shard.unanswered)
        await shard.kill()
        successor = await PretendShard().listen(shard.address)
        try:
            await until(lambda: successor.unanswered)
            held_masks.set()
            assert text_of(await generation.collect()) == "abcdef"
        finally:
            await successor.kill()


@pytest.mark.parametrize("choices", [1, 3])
@pytest.mark.parametrize("in_flight", [1, 2])
@on_loop
async def test_a_late_mask_holds_up_no_other_sequence(monkeypatch, in_flight, choices):
    gate, advance = threading.Event(), grammar.Constraint.advance

    def held_at_z(constraint, token_id):
        assert token_id != LETTERS[-1] or gate.wait(30)
        advance(constraint, token_id)

    monkeypatch.setattr(grammar.Constraint, "advance", held_at_z)
    async with pretend_engine(steps_in_flight=in_flight) as engine:
        plain = ids_of(await generate(engine))
        held = [await begin(engine, **regex("abzcdefg")) for _ in range(choices)]
        try:
            await until(lambda: held[0].progress.generated_tokens == 3)
            others = generate(engine), generate(engine, **regex("abcdef"))
            beside, constrained = await asyncio.wait_for(asyncio.gather(*others), 20)
            assert (ids_of(beside), text_of(constrained)) == (plain, "abcdef")
            assert all(each.progress.generated_tokens <= 3 for each in held)
        finally:
            gate.set()
        assert [text_of(await each.collect()) for each in held] == ["abzcdefg"] * choices


@pytest.mark.parametrize("in_flight", [1, 2])
@on_loop
async def test_a_sequence_with_costly_masks_sits_out_steps_until_they_are_cheap(
    monkeypatch, in_flight
):
    advance, clock = grammar.Constraint.advance, threading.local()

    def costly_at_z(constraint, token_id):
        clock.seconds = getattr(clock, "seconds", 0) + (token_id == LETTERS[-1])
        advance(constraint, token_id)

    monkeypatch.setattr(grammar.Constraint, "advance", costly_at_z)
    monkeypatch.setattr(time, "thread_time", lambda: getattr(clock, "seconds", 0))
    monkeypatch.setattr(masks, "_MIN_PATIENCE", 1.5)
    shard, text = PretendShard(), "z" * 5 + "a" * 45
    async with pretend_engine(shard, steps_in_flight=in_flight, speculate=0) as engine:
        await prepare(engine, **regex(text))
        with await begin(engine, max_new_tokens=900):
            assert text_of(await generate(engine, max_new_tokens=60, **regex(text))) == text
        assert metric(engine, "shoal_preemptions_total") == 0
    taken = "".join("x" if step.masks_follow else "." for step in shard.steps).strip(".")
    assert "x." in taken[:6] and taken.endswith("x" * 10)


@on_loop
async def test_the_masks_of_a_long_draft_do_not_hold_up_other_sequences(monkeypatch):
    """Each of them is cheap, but together they would take longer than a step waits."""
    compute, draft_masks = grammar.Constraint._compute_mask, grammar.Constraint.masks
    clock, calls = threading.local(), []

    def taking_a_second(constraint, matcher):
        clock.seconds = getattr(clock, "seconds", 0) + 1
        return compute(constraint, matcher)

    def counted(constraint, draft, *limit):
        found = draft_masks(constraint, draft, *limit)
        calls.append((len(draft), len(found) - 1))
        return found

    monkeypatch.setattr(grammar.Constraint, "_compute_mask", taking_a_second)
    monkeypatch.setattr(grammar.Constraint, "masks", counted)
    monkeypatch.setattr(time, "thread_time", lambda: getattr(clock, "seconds", 0))
    monkeypatch.setattr(masks, "_CHEAP_SECONDS", 100)
    monkeypatch.setattr(masks, "_MIN_PATIENCE", 4)
    text = "abcdefgh" * 10
    async with pretend_engine(speculate=8) as engine:
        await prepare(engine, **regex(text))
        with await begin(engine, max_new_tokens=900):
            assert text_of(await generate(engine, max_new_tokens=90, **regex(text))) == text
    drafted, masked = map(max, zip(*calls, strict=True))
    assert drafted > 4 > masked > 0
