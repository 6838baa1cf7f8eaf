"""From the text of an expression, in R's spelling or Python's, to a syntax tree.

Python's parser builds the tree, once each name and operator that it lacks has a stand-in.
"""

import ast
import keyword
import re
import unicodedata

from platewise.errors import FormulaError, excerpt
from platewise.mixed.formula import limits

QUOTED = re.compile(r"""`[^`]*`|'[^']*'|"[^"]*\"""")
RANGE = "_range_"
"""The call that stands for `1:3`."""

_STAND_INS = {"%in%": "@", "%%": "%", "%/%": "//", "&": " and ", "|": " or ", "!": " not "}
_OF_R = r"%in%|%%|%/%|[&|]|!(?!=)|\bna\.rm(?=\s*=[^=])|(?<![\w.])\d+\s*:\s*\d+(?![\w.])"
_TOKEN = re.compile(
    rf"(?P<quoted>{QUOTED.pattern})|(?P<r>{_OF_R})|(?P<foreign>[@%]|//)"
    r"|(?P<name>(?<![\w.])\.?[^\W\d][\w.]*)"
)
# Python warns of these as it parses: a number that runs into a keyword, and what a string with
# a prefix or an escaped quote may hide. No documented expression has one.
_WARNED_OF = re.compile(
    r"(?<!\w)\d\w*(\.\w*)?(and|else|for|i[fns]|not|or)|\b(?i:r?[bft]|[bft]r)'|\\"
)
_ESCAPE = re.compile(r"""\\([\\'"abfnrtvxNuU\n]|(?![4-7][0-7]{2})[0-7])?""")


def tree(text: str) -> tuple[ast.expr, dict[str, str]]:
    """Return a tree that is shallow enough to walk, and the name that each stand-in is for."""
    shown, aliases = excerpt(text.strip()), {}
    unreadable = FormulaError(
        f"Cannot read {shown}. Put a name with spaces or symbols in `back quotes`."
    )
    too_deep = FormulaError(
        f"{shown} is more than {limits.MAX_OPERATIONS} operations deep, which is the limit. "
        "Compute it as a column of the table."
    )

    def stand_in(found: re.Match[str]) -> str:
        word = found[0]
        if found["foreign"] or word == "``":
            raise unreadable
        if found["r"]:
            spelt = f"{RANGE}({word.replace(':', ',')})" if ":" in word else word.replace(".", "_")
            return _STAND_INS.get(word, spelt)
        if word[0] in "'\"":
            is_raw = re.search(r"\b[rR]$", text[max(found.start() - 2, 0) : found.start()])
            # A backslash that escapes nothing stands for itself, but Python would warn of it.
            return word if is_raw else _ESCAPE.sub(lambda x: x[0] if x[1] else r"\\", word)
        if found["name"] and _is_python_name(word):
            return word
        written = f"`{word}`" if found["name"] and re.search(r"\.\d", word) else word
        return aliases.setdefault(written, f"_quoted_{len(aliases)}_")

    plain = _TOKEN.sub(stand_in, text).strip()
    if _WARNED_OF.search(QUOTED.sub("''", plain)):
        raise unreadable
    try:
        root = ast.parse(plain, mode="eval").body
    except (RecursionError, MemoryError) as error:
        raise too_deep from error
    except (SyntaxError, ValueError) as error:
        raise unreadable from error
    level: list[ast.AST] = [root]
    for _ in range(limits.MAX_OPERATIONS + 2):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            break
    else:
        raise too_deep
    written = {alias: name for name, alias in aliases.items()}
    for node in reversed(list(ast.walk(root))):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            node.func.id = written.get(node.func.id, node.func.id)
        if isinstance(node, ast.Constant) and isinstance(node.value, int) and node.value > 1e308:
            raise FormulaError(f"A number in {shown} is too large.")
        _bind_as_in_r(node)
    return root, written


def _is_python_name(word: str) -> bool:
    """Tell whether Python reads a word as itself, if need be as attributes: `Sepal.Length`."""
    parts = word.split(".")
    is_plain = all(part.isidentifier() and not keyword.iskeyword(part) for part in parts)
    return word in ("True", "False") or (is_plain and unicodedata.is_normalized("NFKC", word))


def _bind_as_in_r(node: ast.AST) -> None:
    """Regroup `a * b %% c`, since R's operators between percent signs come before * and /."""
    match node:
        case ast.BinOp(
            ast.BinOp(first, ast.Mult() | ast.Div() as product, second) as left,
            ast.MatMult() | ast.Mod() | ast.FloorDiv() as special,
            third,
        ) if left.col_offset == node.col_offset and left.lineno == node.lineno:
            node.left, node.op, node.right = first, product, ast.BinOp(second, special, third)


def tidied(text: str) -> str:
    """Respace an expression as Python would, if it can, so that one variable has one name."""
    root, aliases = tree(text)
    if any(found["r"] for found in _TOKEN.finditer(text)):
        return text
    aliases |= {name[1:-1]: name for name in aliases.values() if name.startswith("`")}
    functions = {node.func for node in ast.walk(root) if isinstance(node, ast.Call)}
    for node in ast.walk(root):
        if isinstance(node, ast.Name) and node.id in aliases and node not in functions:
            node.id = aliases[node.id]
    return ast.unparse(root)


def dotted(node: ast.expr) -> str | None:
    """Return a name such as `Sepal.Length`, which Python takes for an attribute."""
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value)
        return None if owner is None else f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None
