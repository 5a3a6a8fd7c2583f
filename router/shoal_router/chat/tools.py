"""Which tools a reply may call, and the grammar of their arguments.

A strict tool is held to its whole schema, or refused. Any other tool is never refused for its
schema: it is held to as much of it as can be enforced and fits in the grammar. A custom tool's
input is held to its whole grammar, or refused.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from shoal_router.chat.conversation import Chat, NamedTool, Tool
from shoal_router.chat.formats.base import Format
from shoal_router.chat.grammar.arguments.custom.writing import InvalidGrammar
from shoal_router.chat.grammar.arguments.untyped import unmistakable
from shoal_router.chat.grammar.rules import Rules, TooLarge, one_of
from shoal_router.chat.reply.markers import Markers
from shoal_router.errors import ToolError, shown
from shoal_router.request import Grammar
from shoal_router.text.grammar_limits import MAX_GRAMMAR_CHARACTERS
from shoal_router.text.schemas.keywords import SchemaReading
from shoal_router.text.schemas.schema import read_parameters
from shoal_router.text.schemas.shapes import ANY_OBJECT, Scalar, Shape, outline
from shoal_router.text.schemas.trial import Trials, compiles

MAX_NAME_CHARACTERS = 128

# The rest is for the tools' names, the reasoning and a response format.
_MAX_STRICT_CHARACTERS = MAX_GRAMMAR_CHARACTERS - 10_000
_MAX_LENIENT_CHARACTERS = MAX_GRAMMAR_CHARACTERS - 50_000
_REMEMBERED_LISTS, _MAX_REMEMBERED_CHARACTERS = 16, 262_144


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    """What one reply may call."""

    tools: Sequence[Tool]
    required: bool
    several: bool


@dataclass(frozen=True)
class CompiledTools:
    rules: Rules  # never added to: copy it
    arguments: Mapping[str, str]  # by each tool's name, the rule for its arguments
    shapes: Mapping[str, Shape]


def tool_use(chat: Chat, format_: Format) -> ToolUse | None:
    """None if the reply is to be plain text. Raises ToolError."""
    choice, tools = chat.tool_choice, chat.tools
    _check_names([tool.name for tool in tools])
    if chat.allowed_tools is not None:
        if unknown := set(chat.allowed_tools).difference(tool.name for tool in tools):
            raise ToolError(f"`tool_choice` allows {shown(min(unknown))}, which is not in `tools`")
        tools = [tool for tool in tools if tool.name in chat.allowed_tools]
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if not tools:
        raise ToolError("`tool_choice` asks for a tool, but there are no `tools`")
    several = chat.parallel_tool_calls
    if several is None:
        several = format_.calls_several and choice in ("auto", "required")
    if choice not in ("auto", "required"):
        tools = [_named(tools, choice.name if isinstance(choice, NamedTool) else choice)]
    several = several and format_.can_call_several
    return ToolUse(tools=tools, required=choice != "auto", several=several)


@dataclass(frozen=True)
class _ToolList:
    """Its key is text, as dictionaries compare equal whatever their order, and 1 equals True."""

    key: tuple[tuple[str, Grammar | None], ...]
    cache_salt: str
    tools: Sequence[Tool] = field(compare=False)


class ToolCompiler:
    """An agent sends the same tools in every turn, so the latest lists are remembered."""

    def __init__(self, format_: Format, markers: Markers) -> None:
        def compile_list(listed: _ToolList) -> CompiledTools:
            return _compile(listed.tools, format_, markers, listed.cache_salt)

        self._afresh, self._remembered = compile_list, lru_cache(_REMEMBERED_LISTS)(compile_list)

    def compile(self, tools: Sequence[Tool], cache_salt: str) -> CompiledTools:
        """Blocks. Raises ToolError for a strict tool."""
        key = tuple((repr(tool.function), tool.input_grammar) for tool in tools)
        size = sum(len(text) + len(grammar.source if grammar else "") for text, grammar in key)
        compile_list = self._remembered if 0 < size <= _MAX_REMEMBERED_CHARACTERS else self._afresh
        return compile_list(_ToolList(key, cache_salt, tools))


def _compile(
    tools: Sequence[Tool], format_: Format, markers: Markers, cache_salt: str
) -> CompiledTools:
    if not tools:
        return CompiledTools(Rules(markers), {}, {})
    readings = {
        tool.name: SchemaReading(strict=_must_enforce(tool), cache_salt=cache_salt)
        for tool in tools
    }
    shapes = {tool.name: _shape(tool, readings[tool.name]) for tool in tools}
    # If the grammar fills up, it is the largest of the lenient tools that lose detail.
    ordered = sorted(tools, key=lambda tool: (not _must_enforce(tool), len(str(_schema(tool)))))
    # Constraints that each compile may be too much together. Then the next attempt drops detail.
    for min_simplification in range(3):
        compiler = _Compiler(format_, markers, Trials(cache_salt))
        for tool in ordered:
            if _must_enforce(tool):
                compiler.add_strict(tool.name, shapes[tool.name], readings[tool.name].unenforced)
            else:
                compiler.add_lenient(tool.name, shapes[tool.name], min_simplification)
        if compiles(compiler.rules.grammar(one_of(compiler.arguments.values()))):
            arguments = {name: compiler.arguments[name] for name in shapes}
            return CompiledTools(compiler.rules, arguments, shapes)
    raise ToolError(
        "the schemas of the strict tools are too complex to enforce together: "
        "simplify them, or leave out `strict`"
    )


class _Compiler:
    def __init__(self, format_: Format, markers: Markers, trials: Trials) -> None:
        self.rules = Rules(markers)
        self.arguments: dict[str, str] = {}
        self._format = format_
        self._trials = trials
        self._any_arguments: str | None = None

    def add_strict(self, name: str, shape: Shape, unread: Sequence[str]) -> None:
        try:
            unenforced = unread or self._add(name, shape, _MAX_STRICT_CHARACTERS, strict=True)
        except InvalidGrammar as error:
            raise ToolError(
                f"the grammar of the tool {name!r} cannot be enforced: {error}"
            ) from None
        except TooLarge:
            raise ToolError(
                f"with {name!r}, the strict tools need a grammar of over {_MAX_STRICT_CHARACTERS} "
                "characters: send fewer, or leave out `strict`"
            ) from None
        if unenforced:
            raise ToolError(
                f"the tool {name!r} is strict, and Shoal cannot enforce {unenforced[0]}: "
                "change its schema, or leave out `strict`"
            )

    def add_lenient(self, name: str, shape: Shape, min_simplification: int) -> None:
        for version in [shape, outline(shape, 1)][min_simplification:]:
            try:
                self._add(name, version, _MAX_LENIENT_CHARACTERS)
            except TooLarge:
                continue
            return
        if self._any_arguments is None:
            self._add(name, ANY_OBJECT, MAX_GRAMMAR_CHARACTERS)
            self._any_arguments = self.arguments[name]
        self.arguments[name] = self._any_arguments

    def _add(self, name: str, shape: Shape, max_size: int, *, strict: bool = False) -> list[str]:
        """Returns what is not enforced. Raises TooLarge, having added nothing."""
        values = self._format.value_rules(self.rules.copy(max_size), self._trials)
        if strict and not values.quotes_arguments:
            shape = unmistakable(shape, values.unenforced)
        self.arguments[name] = values.arguments(shape)
        self.rules = values.rules
        return values.unenforced


def _must_enforce(tool: Tool) -> bool:
    return tool.is_strict or tool.input_grammar is not None


def _shape(tool: Tool, reading: SchemaReading) -> Shape:
    shape = read_parameters(_schema(tool), reading)
    if tool.input_grammar:
        [arguments] = shape.objects
        text = Shape([Scalar("string", [("grammar", tool.input_grammar)])])
        arguments.properties = dict.fromkeys(arguments.properties, text)
    return shape


def _schema(tool: Tool) -> object:
    schema = tool.function.get("parameters")
    return schema if schema or schema is False else {"properties": {}}


def _check_names(names: Sequence[str]) -> None:
    for name in names:
        if not 1 <= len(name) <= MAX_NAME_CHARACTERS:
            raise ToolError(
                f"a tool's name has {len(name)} characters, "
                f"and must have 1 to {MAX_NAME_CHARACTERS}"
            )
        if names.count(name) > 1:
            raise ToolError(f"two tools are named {name!r}")


def _named(tools: Sequence[Tool], name: str) -> Tool:
    for tool in tools:
        if tool.name == name:
            return tool
    names = ", ".join(tool.name for tool in tools)
    raise ToolError(f"`tool_choice` is {shown(name)}: use auto, none, required or a tool: {names}")
