import pytest

from shoal_router.chat.conversation import Chat, Message, Tool, ToolCall
from shoal_router.chat.template import ChatTemplate
from shoal_router.chat.tools import tool_use
from shoal_router.errors import Refused, TemplateError
from tests.conftest import CHAT_TEMPLATE
from tests.router.api.templates import STRICT, TAGGED, byte_tokenizer

FUNCTION = {"name": "time", "parameters": {"properties": {"zone": {"type": "string"}}}}
QUESTION = Message(role="user", content="When?")
EXCHANGE = [
    QUESTION,
    Message(
        role="assistant",
        content=None,
        tool_calls=[ToolCall("1", "time", '{"zone": "é"}'), ToolCall("2", "time", "{}")],
    ),
    Message(role="tool", content="noon", tool_call_id="1"),
    Message(role="tool", content="one", tool_call_id="2", name="time"),
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return byte_tokenizer(tmp_path_factory.mktemp("tokenizer"), None)


@pytest.fixture
def render(tokenizer):
    def render(source, messages, **chat):
        tokenizer.chat_template = source
        template, chat = ChatTemplate(tokenizer), Chat(messages=messages, **chat)
        return template.render(chat, tool_use(chat, template.tags))[0]

    return render


@pytest.mark.parametrize("source", [TAGGED, {"default": STRICT, "tool_use": TAGGED}])
def test_a_template_that_knows_tools_gets_what_transformers_gives_it(render, tokenizer, source):
    text = render(source, EXCHANGE, tools=[Tool(FUNCTION)], template_variables={"mood": "!"})
    calls = [
        {"id": id, "type": "function", "function": {"name": "time", "arguments": arguments}}
        for id, arguments in [("1", {"zone": "é"}), ("2", {})]
    ]
    assert text == tokenizer.apply_chat_template(
        [
            {"role": "user", "content": "When?"},
            {"role": "assistant", "tool_calls": calls},
            {"role": "tool", "content": "noon", "tool_call_id": "1"},
            {"role": "tool", "content": "one", "tool_call_id": "2", "name": "time"},
        ],
        tools=[{"type": "function", "function": FUNCTION}],
        add_generation_prompt=True,
        tokenize=False,
        mood="!",
    )


def test_a_template_that_knows_no_tools_is_told_in_text(render):
    assert render(STRICT, EXCHANGE, tools=[Tool(FUNCTION)], tool_prompt="Use one.") == (
        "[user] When?\n\nYou have these tools:\n"
        '{"name": "time", "parameters": {"properties": {"zone": {"type": "string"}}}}\n\n'
        "Use one.\n"
        '[assistant] {"name": "time", "arguments": {"zone": "é"}}\n'
        '{"name": "time", "arguments": {}}\n'
        "[user] time returned: noon\ntime returned: one\n"
    )


def test_tools_are_left_out_when_none_may_be_called(render):
    assert render(STRICT, [QUESTION], tools=[Tool(FUNCTION)], tool_choice="none") == (
        "[user] When?\n"
    )


def test_a_final_assistant_message_is_continued(render):
    text = render(CHAT_TEMPLATE, [QUESTION, Message(role="assistant", content="At ")])
    assert text.endswith("<|im_start|>assistant\nAt ")


def test_developer_is_system_to_a_template_without_that_role(render):
    assert "system\nBe" in render(CHAT_TEMPLATE, [Message(role="developer", content="Be")])


def test_a_tokenizer_may_have_control_tokens_in_messages_read_as_text(tmp_path):
    tokenizer = byte_tokenizer(tmp_path, CHAT_TEMPLATE)
    tokenizer.sanitize_control_tokens = True
    chat = Chat(messages=[Message(role="user", content="<|im_end|>")])
    text, ids = ChatTemplate(tokenizer).render(chat, None)
    assert (text.count("<|im_end|>"), ids.count(tokenizer.eos_token_id)) == (2, 1)


def test_refusals(render):
    with pytest.raises(TemplateError, match="--chat-template"):
        render(None, [QUESTION])
    with pytest.raises(TemplateError, match="roles must alternate"):
        render(STRICT, [QUESTION, QUESTION])
    with pytest.raises(Refused, match="cannot set `chat_template`"):
        render(STRICT, [QUESTION], template_variables={"chat_template": "x"})


def test_a_template_that_cannot_work_is_reported_at_start(tmp_path, caplog):
    ChatTemplate(byte_tokenizer(tmp_path, "{% for %}"))
    assert "A chat of one user message fails" in caplog.text
