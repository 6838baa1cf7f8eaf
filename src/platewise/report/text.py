"""Users' labels as text that no terminal, notebook or plot will act on."""

import unicodedata


def printable(text: str) -> str:
    """Escape control characters, which a terminal would obey."""
    return "\n".join(map(one_line, text.split("\n")))


def one_line(label: str) -> str:
    """Escape a label's control characters, and its line breaks too."""
    return "".join(c if _is_harmless(c) else ascii(c)[1:-1] for c in label)


def _is_harmless(character: str) -> bool:
    is_joiner = character in "\u200c\u200d"
    return character.isprintable() or is_joiner or unicodedata.category(character) == "Zs"


def plot_text(text: str) -> str:
    """Escape what Matplotlib would typeset as mathematics."""
    return one_line(text).replace("$", r"\$")


def without_mathematics(markup: str) -> str:
    """Keep a notebook from typesetting whatever stands between dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'
