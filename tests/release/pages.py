"""The manual's pages, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(p.relative_to(ROOT)) for p in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def shell_commands(page):
    """A page's shell commands, with continuation lines joined and comments removed."""
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    lines = re.findall(r"((?:[^\n'#]|'[^']*')*)(?:#.*)?", text)
    return [line.strip() for line in lines if line.strip()]
