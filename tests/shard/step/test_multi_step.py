"""A multi-step decode gives the tokens and logprobs of single steps, bit for bit."""

import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.models.checkpoints import edit_tensors, make_case, save_case
from tests.support.shard.driver import Driver

PROMPT = [(7 * i) % 150 + 3 for i in range(24)]
NUCLEUS = {"seed": 5, "parameters": {"temperature": 0.7, "top_k": 40, "top_p": 0.9}}


@pytest.fixture(scope="module")
def driver(tiny_llama):
    return Driver(tiny_llama, threads=2)


def in_calls(driver, extras, **options):
    """Each token with its logprob and top tokens, for each call after the prompt's."""
    driver.clear()
    driver.add(3, PROMPT, **options)
    responses = [driver.step(extra_steps=extra) for extra in (0, *extras)]
    assert all(each.token_counts == [len(each.token_ids)] for each in responses)
    return [
        [
            (token, each.logprobs[at], each.top_tokens.get(at))
            for at, token in enumerate(each.token_ids)
        ]
        for each in responses[1:]
    ]


def assert_extra_steps_change_nothing(driver, **options):
    expected = [drawn for [drawn] in in_calls(driver, [0] * 12, **options)]
    assert all(bool(top) == bool(options.get("top_n")) for *_, top in expected)
    assert in_calls(driver, [7, 2, 0], **options) == [expected[:8], expected[8:11], expected[11:]]


@pytest.mark.parametrize(
    "options",
    [{}, {"seed": 1}, NUCLEUS, NUCLEUS | {"processed_logprobs": True}],
    ids=["greedy", "sampled", "nucleus", "processed"],
)
@pytest.mark.parametrize("top_n", [0, 3, 60])
def test_a_multi_step_decode_gives_the_tokens_of_single_steps(driver, options, top_n):
    assert_extra_steps_change_nothing(driver, top_n=top_n, **options)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gpt_oss", "gemma3_text"])
def test_so_it_does_with_windows_experts_and_an_adapter(case, tmp_path):
    save_case(make_case(case), tmp_path)
    driver = Driver(tmp_path, length=96, threads=1, lora_adapters={"broad": tmp_path / "broad"})
    assert any(spec.window for spec in driver.runner.caches.specs)
    assert_extra_steps_change_nothing(driver, adapter="broad", **NUCLEUS)


def test_so_it_does_with_granites_factor_on_the_logits(tmp_path):
    make_case("granite").save_pretrained(tmp_path)
    assert_extra_steps_change_nothing(Driver(tmp_path, threads=1), **NUCLEUS)


@pytest.mark.parametrize("options", [{"logit_bias": {5: 1}}, {"parameters": {"min_p": 0.1}}])
def test_other_options_get_one_token_a_call(driver, options):
    assert len(in_calls(driver, [7], **options)[0]) == 1


@pytest.mark.parametrize("last", [0, 3])
def test_a_multi_step_decode_stops_at_the_end_of_the_sequence(driver, monkeypatch, last):
    [whole] = in_calls(driver, [7], seed=1)
    monkeypatch.setattr(driver.runner._multi_step, "_eos_ids", {whole[last][0]})
    assert in_calls(driver, [7], seed=1) == [whole[: last + 1]]


def test_a_multi_step_decode_keeps_the_tokens_before_one_that_cannot_be_chosen(
    driver, tiny_llama, tmp_path
):
    [whole] = in_calls(driver, [7], seed=1)
    path = shutil.copytree(tiny_llama, tmp_path / "model") / "model.safetensors"
    name, bad = "model.embed_tokens.weight", torch.tensor(whole[2][0])
    edit_tensors(path, {name: load_file(path)[name].index_fill(0, bad, math.nan)})
    spoilt = Driver(path.parent, threads=1)
    assert in_calls(spoilt, [7], seed=1) == [whole[:3]]
    assert "position 28" in spoilt.step(extra_steps=3).errors[0]
