"""The grammars for tool calls against the parser of what they allow."""

import json
import random
from itertools import pairwise

import pytest

from shoal_router.chat.conversation import Chat, NamedTool, Tool
from shoal_router.chat.reply import ReplyParser
from shoal_router.chat.template import ChatTemplate
from shoal_router.chat.tools import Tags, spell_call, tool_use
from shoal_router.errors import ToolError
from shoal_router.request import FinishReason
from shoal_router.text.grammar import GrammarCompiler
from shoal_router.text.grammar_source import translate
from shoal_router.text.tokenizer import Tokenizer
from tests.router.api.templates import TAGGED, byte_tokenizer

NOTE = {
    "$defs": {"place": {"properties": {"x": {"enum": [1, "}"]}}, "additionalProperties": False}},
    "properties": {"text": {"type": "string", "maxLength": 6}, "at": {"$ref": "#/$defs/place"}},
    "required": ["text"],
}
NOTE["$defs"]["place"]["type"] = "object"
TOOLS = [Tool({"name": "note", "parameters": NOTE}), Tool({"name": 'né "{}" \\'})]
SOME_TAGS = Tags(0, 0, ())


def use_of(choice="auto", tags=None, several=None, tools=TOOLS):
    chat = Chat(messages=[], tools=tools, tool_choice=choice, parallel_tool_calls=several)
    return tool_use(chat, tags)


def parse(use, text, cuts=()):
    """Checks that the deltas join into the parser's result, as a client would join them."""
    parser, joined, calls = ReplyParser(use), "", []
    edges = list(pairwise([0, *cuts, len(text)]))
    for number, (start, stop) in enumerate(edges, 1):
        delta = parser.feed(text[start:stop], last=number == len(edges))
        joined += delta.text
        assert len({call.index for call in delta.calls}) == len(delta.calls)
        for call in delta.calls:
            if call.opens:
                calls.append([call.opens.id, call.opens.name, ""])
            assert call.index == len(calls) - 1
            calls[-1][2] += call.arguments
    assert joined == parser.text
    assert calls == [[call.id, call.name, call.arguments] for call in parser.calls]
    return joined, [tuple(call[1:]) for call in calls], parser.ends_in_calls(FinishReason.EOS_TOKEN)


def random_cuts(rng, text):
    return sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) + 1)))


class Model:
    """Writes whatever a grammar allows."""

    def __init__(self, folder):
        self.pretrained = byte_tokenizer(folder, TAGGED)
        self.tags = ChatTemplate(self.pretrained).tags
        self.eos = self.pretrained.eos_token_id
        self._compiler = GrammarCompiler(Tokenizer(self.pretrained, None), {self.eos})
        self._favourites = self.pretrained.encode('{}"\\\n <tool_call><think><|im_end|>')

    def _start(self, use):
        return self._compiler.compile(translate(use.grammar()), len(self.pretrained))

    def _allowed(self, constraint):
        mask = int.from_bytes(constraint.masks([])[0], "little")
        return [id for id in range(len(self.pretrained)) if mask >> id & 1]

    def write(self, use, rng):
        constraint, ids = self._start(use), []
        while True:
            allowed = self._allowed(constraint)
            liked = [id for id in self._favourites if id in allowed]
            token = rng.choice(liked if liked and rng.random() < 0.5 else allowed)
            if token == self.eos:
                return self.pretrained.decode(ids, skip_special_tokens=True)
            constraint.advance(token)
            ids.append(token)

    def can_write(self, use, text):
        constraint = self._start(use)
        for token in self.pretrained.encode(text):
            if token not in self._allowed(constraint):
                return False
            constraint.advance(token)
        return self.eos in self._allowed(constraint)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("tagged"))


@pytest.mark.parametrize("tagged", [False, True])
@pytest.mark.parametrize("choice", ["auto", "required", "note"])
def test_all_that_a_grammar_allows_parses_into_valid_calls(model, tagged, choice):
    rng, counts = random.Random(0), set()
    use = use_of(choice, model.tags if tagged else None, several=True)
    for _ in range(60):
        reply = model.write(use, rng)
        text, calls, whole = parse(use, reply)
        assert parse(use, reply, random_cuts(rng, reply)) == (text, calls, whole)
        counts.add(min(len(calls), 2))
        if not calls:
            assert text == reply
            continue
        assert whole
        frame = "<tool_call>\n{}\n</tool_call>" if tagged else "{}"
        spelt = "\n".join(frame.format(spell_call(*call)) for call in calls)
        assert reply.removesuffix(spelt).rstrip(" \t\r\n") == text
        for name, arguments in calls:
            keys = json.loads(arguments).keys()
            assert {"text"} <= keys <= {"text", "at"} if name == "note" else not keys
            assert name == "note" or (name == TOOLS[1].name and choice != "note")
    assert counts == ({0, 1, 2} if choice == "auto" else {1, 2})


@pytest.mark.parametrize("tags", [None, SOME_TAGS])
def test_any_text_parses_the_same_however_it_is_cut(tags):
    rng, use, called = random.Random(1), use_of(tags=tags), 0
    parts = [*'{}"\\ \n<é', "<tool_", "call>", "</tool_call>", '{"name": "', '", "arguments": ']
    parts += ["<tool_call>", spell_call("note", '{"text": "}"}'), r"\u12", r"\ud83d"]
    for _ in range(1500):
        reply = "".join(rng.choices(parts, k=rng.randrange(12)))
        whole = parse(use, reply)
        assert parse(use, reply, random_cuts(rng, reply)) == whole
        opened = "<tool_call>" in reply if tags else reply.lstrip().startswith("{")
        assert opened or whole == (reply, [], False)
        called += bool(whole[1])
    assert called > 50


def test_a_call_cut_short_is_never_whole():
    reply = spell_call("note", '{"text": "a}", "at": {"x": 1}}')
    for length in range(len(reply) - 1):
        text, _, whole = parse(use_of(), reply[:length])
        assert (text, whole) == ("", False)
    parser = ReplyParser(use_of())
    parser.feed(reply, last=True)
    assert parser.ends_in_calls(FinishReason.EOS_TOKEN)
    assert not parser.ends_in_calls(FinishReason.LENGTH)


def test_what_each_choice_allows(model):
    call = spell_call("note", '{"text": "a"}')
    tagged = f"<tool_call>\n{call}\n</tool_call>"
    assert model.can_write(use_of(), 'It is {"sunny"}.\n')
    assert not model.can_write(use_of(), ' {"sunny": true}')
    assert not model.can_write(use_of("required"), "No.")
    assert not model.can_write(use_of(), f"{call}\n{call}")
    assert model.can_write(use_of(tags=model.tags), f"<think>{{Hm}}\n{tagged}\n{tagged}")
    assert not model.can_write(use_of(tags=model.tags, several=False), f"{tagged}\n{tagged}")
    assert not model.can_write(use_of("note", tags=model.tags), f"{tagged}\n{tagged}")


def test_a_tool_may_be_named_like_a_choice():
    tools = [*TOOLS, Tool({"name": "none"})]
    assert use_of("none", tools=tools) is None
    assert use_of(NamedTool("none"), tools=tools).tools == tools[-1:]


@pytest.mark.parametrize(
    ("choice", "tools", "message"),
    [
        ("required", [], "no `tools`"),
        ("other", TOOLS, "'other'.*note"),
        ("auto", TOOLS * 2, "two tools"),
        ("auto", [Tool({"name": ""})], "1 to 128"),
        ("auto", [Tool({"name": "f", "parameters": {"type": "array"}})], "for an object"),
        ("auto", [Tool({"name": "f", "parameters": 3})], "for an object"),
    ],
)
def test_bad_tools_are_refused(choice, tools, message):
    with pytest.raises(ToolError, match=message):
        use_of(choice, tools=tools).grammar()
