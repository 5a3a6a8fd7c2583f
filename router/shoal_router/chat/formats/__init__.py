"""The syntaxes that models write calls in. A new one is a file here, named in CHAT_FORMATS."""

from importlib import import_module

from shoal_router.chat.formats.base import Format
from shoal_router.config import CHAT_FORMATS

FORMATS: dict[str, type[Format]] = {
    name: import_module(f"{__name__}.{name.replace('-', '_')}").FORMAT for name in CHAT_FORMATS
}


def choose_format(sample: str, name: str | None) -> Format:
    """`sample` is what the template makes of a chat with a tool, a call and its result."""
    if name is not None:
        return FORMATS[name](sample)
    return next(each for each in FORMATS.values() if each.recognises(sample))(sample)
