"""A pytest plugin that marks the tests in a table as slow. New tests use `pytest.mark.slow`."""

import re

import pytest

# For each folder, the names of its slow tests, at any depth. `*` matches any text.
# A name without brackets stands for every parameter set of that test.
SLOW = {
    "tests/client": [
        "test_a_frozen_server_is_given_up",
    ],
    "tests/router": [
        # These wait for real timeouts.
        "test_a_client_may_ping_during_a_long_call",
        "test_a_client_that_never_takes_its_answer_is_cut_off",
        "test_a_connection_is_not_idle_while_its_request_runs",
        "test_a_connection_that_brings_no_request_is_closed",
        "test_a_grammar_that_exhausts_the_compiler_harms_nobody",
        # These send many requests.
        "test_a_burst_of_calls_is_answered_or_refused_and_never_cancelled",
        "test_crowded_requests_get_what_each_would_alone",
        "test_grammars_hold_beside_other_requests",
        # This starts a new interpreter.
        "test_the_router_loads_a_tokenizer_without_torch",
    ],
    "tests/shard": [
        # These start new interpreters. On one shard, every architecture stays in the quick tier.
        "test_a_native_model_imports_no_modelling_code",
        *(
            pattern
            for shards in (2, 3, 4, 5)
            for pattern in (
                f"test_logits_match_transformers_and_peft[*-{shards}-*]",
                f"test_cpu_logits_are_the_same_bits_in_any_batch_chunk_or_shard_count[*-{shards}]",
            )
        ),
        # These compile the CUDA kernels, and share the result.
        "test_every_kernel_compiles_and_fits",
        "test_no_batch_size_compiles_a_kernel_again",
        "test_16_bit_attention_uses_tensor_cores",
        # These run long in Triton's interpreter.
        "test_a_whole_model_through_the_kernels",
        "test_attention_on_ragged_batches",
        "test_keep_best",
    ],
}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by marker
def pytest_collection_modifyitems(session, items):
    stale = []
    for folder, names in SLOW.items():
        in_folder = [item for item in items if item.nodeid.startswith(f"{folder}/")]
        for name in names:
            pattern = re.compile(re.escape(name).replace(r"\*", ".*") + r"(\[.*\])?")
            found = [item for item in in_folder if pattern.fullmatch(item.name)]
            for item in found:
                item.add_marker(pytest.mark.slow)
            if not found:
                stale.append(f"{name} in {folder}")
    if stale and collected_everything(session):
        raise pytest.UsageError(
            f"tests/tiers.py lists tests that do not exist: {', '.join(stale)}. "
            "Correct or remove those entries."
        )


def collected_everything(session):
    """Whether a test that was not collected is sure not to exist."""
    config = session.config
    narrowed = any(config.getoption(name, None) for name in ("lf", "ignore", "ignore_glob"))
    whole = config.args_source == pytest.Config.ArgsSource.TESTPATHS
    return whole and not narrowed and not session.testsfailed
