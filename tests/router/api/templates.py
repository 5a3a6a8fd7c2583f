"""Tokenizers of one token a byte, with templates of the kinds that models ship."""

from transformers import AutoTokenizer

from tests.conftest import save_byte_tokenizer

# Knows tools, calls and results, and puts calls between tags.
TAGGED = """\
{% if tools %}
<|im_start|>system
Put calls between <tool_call></tool_call> tags. {{ tools | tojson }}<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }} {{ message.name }} {{ message.tool_call_id }}
{{ message.content }}
    {% for call in message.tool_calls %}
<tool_call>{{ call.id }} {{ call.function.name }} {{ call.function.arguments | tojson }}</tool_call>
    {% endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant{{ mood }}
{% endif %}"""

# Knows two roles, and insists that they alternate.
STRICT = """\
{% for message in messages %}
{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}
{{ raise_exception('roles must alternate') }}
{% endif %}
[{{ message.role }}] {{ message.content }}
{% endfor %}"""


def byte_tokenizer(folder, template):
    save_byte_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>"])
    tokenizer.chat_template = template
    return tokenizer
