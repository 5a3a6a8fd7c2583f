"""The examples in the README and docs/ work as they are written."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from shoal_launcher import cli
from shoal_launcher.commands.serve import tgi_launcher
from shoal_shard.models.architectures import ARCHITECTURES
from shoal_shard.sampling import sampler
from tests.release.examples import EXAMPLES, NOT_RUN, matching
from tests.release.pages import PAGES, ROOT, blocks, shell_commands
from tests.support.e2e.harness import clean_environment
from tests.support.models.checkpoints import GROUPED, MIXED, logits_of, make_config, make_model
from tests.support.models.running import assert_matches, load
from tests.support.shard.driver import Driver


def commands(program):
    """Every shell command that runs the program, as its words from the program on."""
    found = [
        (page, words[words.index(program) :])
        for page in PAGES
        for words in map(shlex.split, shell_commands(page))
        if program in words and words[0] != "docker"
    ]
    assert found
    return [pytest.param(words, id=f"{page}: {' '.join(words[:2])}") for page, words in found]


def run(words, server, folder, stdin=""):
    environment = clean_environment({"SHOAL_SERVER": server.grpc_address, "NO_PROXY": "*"})
    done = subprocess.run(
        words, input=stdin, text=True, capture_output=True, cwd=folder, env=environment, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_every_shell_command_has_a_test():
    untested = [(page, command) for page in PAGES for command in shell_commands(page)]
    for page, pattern in [*EXAMPLES.values(), *NOT_RUN]:
        found = matching(page, pattern)
        assert len(found) == 1, f"{pattern!r} in examples.py must match one command of {page}"
        untested.remove((page, *found))
    assert not untested, "name these in examples.py, and run them in shell_examples.py"

    tests = Path(__file__).with_name("shell_examples.py").read_text()
    unused = [name for name in EXAMPLES if not re.search(f"[\"']{re.escape(name)}[\"']", tests)]
    assert not unused, "run these in shell_examples.py"


@pytest.mark.parametrize("words", [*commands("shoal"), *commands("text-generation-launcher")])
def test_commands_parse(words, tmp_path, monkeypatch):
    """A quick check of the flags. shell_examples.py runs the commands, which takes minutes."""
    monkeypatch.chdir(tmp_path)
    words = words[: words.index("<")] if "<" in words else words
    for word in words:
        if re.fullmatch(r"\w+\.(txt|jsonl|csv|pem)", word):
            Path(word).touch()
    if words[0] == "shoal":
        command, arguments = cli.shoal.commands[words[1]], words[2:]
    else:
        command, arguments = tgi_launcher, words[1:]
    assert command.make_context(words[0], arguments).args == []


@pytest.mark.parametrize("words", commands("make"))
def test_make_targets_exist(words):
    assert re.search(rf"^{words[1]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize("words", commands("curl"))
def test_curl_commands_get_answers(words, server, tmp_path):
    assert any("127.0.0.1:3000/" in word for word in words)
    local = [word.replace("127.0.0.1:3000", f"127.0.0.1:{server.http_port}") for word in words]
    answer = run([*local, "--silent", "--show-error", "--fail"], server, tmp_path)
    assert re.search('"(generated_text|content)":"[^"]', answer)


@pytest.mark.parametrize(
    ("page", "word"),
    [("README.md", "three"), ("docs/client.md", "Paris"), ("docs/decisions.md", "0.")],
)
def test_client_examples_run(page, word, server, tmp_path):
    assert word in run([sys.executable, "-c", "\n".join(blocks(page, "python"))], server, tmp_path)


def test_the_example_architecture_matches_transformers(tmp_path, monkeypatch):
    exec(*blocks("docs/dev/extending.md", "python", "An architecture"), names := {})
    monkeypatch.setitem(ARCHITECTURES, "ministral", names["Ministral"])
    model = make_model(make_config("ministral", **GROUPED, **MIXED, head_dim=14))
    model.save_pretrained(tmp_path)
    assert isinstance(load(tmp_path).model, names["Ministral"])
    assert_matches(tmp_path, logits_of(model))


def test_the_example_processor_keeps_the_tokens_that_it_says(tiny_llama, monkeypatch):
    exec(*blocks("docs/dev/extending.md", "python", "A logits processor"), names := {})
    monkeypatch.setattr(sampler, "PROCESSORS", (*sampler.PROCESSORS, names["TopA"]))
    driver = Driver(tiny_llama)
    for row, parameters in enumerate([{}, {"top_a": 0.5}]):
        driver.add(row, [5, 6], seed=1, parameters=parameters, processed_logprobs=True, top_n=259)
    top = driver.step().top_tokens
    plain, kept = (torch.tensor(top[row].logprobs).exp() for row in (0, 1))
    expected = (plain >= 0.5 * plain.max() ** 2).sum()
    assert 1 < expected < len(plain)
    assert (kept > 0).sum() == expected
