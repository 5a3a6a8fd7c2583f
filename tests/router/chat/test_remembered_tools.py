"""Remembering a list of tools never gives a request another's grammar."""

import pytest

from shoal_router.chat.conversation import Tool
from shoal_router.chat.formats import choose_format
from shoal_router.chat.reply.markers import Markers
from shoal_router.chat.tools import ToolCompiler
from shoal_router.request import Grammar
from tests.support.chat.model import tool


def new_compiler():
    format_ = choose_format("", "hermes")
    return ToolCompiler(format_, Markers(format_.markers, {}))


def having(**properties):
    return [tool("note", {"properties": properties, "required": list(properties)})]


def custom(pattern):
    return [Tool(having(input={"type": "string"})[0].function, Grammar("regex", pattern))]


def test_a_list_is_compiled_once_for_each_salt():
    compiler = new_compiler()
    first = compiler.compile(having(a={}), "")
    assert compiler.compile(having(a={}), "") is first
    assert compiler.compile(having(a={}), "other") is not first


def test_a_huge_list_is_not_kept():
    compiler, tools = new_compiler(), having(a={"description": "." * 300_000})
    assert compiler.compile(tools, "") is not compiler.compile(tools, "")


@pytest.mark.parametrize(
    "lists",
    [
        (having(a={}, b={}), having(b={}, a={})),
        (having(a={"const": 1}), having(a={"const": True})),
        (custom("x+"), custom("y+")),
    ],
    ids=["order", "type", "grammar"],
)
def test_lists_that_look_alike_each_get_their_own_grammar(lists):
    def grammar(compiler, tools):
        compiled = compiler.compile(tools, "")
        return compiled.rules.grammar(compiled.arguments["note"])

    shared = new_compiler()
    expected = [grammar(new_compiler(), tools) for tools in lists]
    assert expected[0] != expected[1]
    assert [grammar(shared, tools) for tools in lists] == expected
