"""Hash Python source by what it does. Comments, docstrings, layout and the version of Python make no difference."""

from __future__ import annotations

import ast
import hashlib
import re
import warnings

_TYPE_COMMENT = re.compile(rb"# *type: *(\(.*?) *\r?$", re.MULTILINE)  # TorchScript compiles these
_READS_DOCSTRINGS = re.compile(rb"__doc__|getdoc")


def hash_source(source: bytes) -> str:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
    except (SyntaxError, ValueError):  # it may be a template, which nothing imports
        return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()
    digest, keeps_text = (
        hashlib.sha256(b"\n".join(_TYPE_COMMENT.findall(source))),
        bool(_READS_DOCSTRINGS.search(source)),
    )
    # Unlike ast.dump, this leaves out empty fields, as each version of Python adds some. It needs no recursion either.
    left: list[object] = [tree]
    while left:
        if not isinstance(item := left.pop(), ast.AST):
            digest.update(f"{item!a},".encode())
            continue
        digest.update(f"{type(item).__name__}(".encode())
        left.append(())
        for name, value in sorted(ast.iter_fields(item), key=lambda field: field[0]):
            children = (
                [part for part in value if not _does_nothing(part, item, keeps_text)]
                if isinstance(value, list)
                else value
            )
            if name != "kind" and children is not None and children != []:
                left += [*children, len(children), name] if isinstance(value, list) else [value, name]
    return digest.hexdigest()


def _does_nothing(node: object, parent: ast.AST, keeps_text: bool) -> bool:
    if isinstance(parent, ast.JoinedStr):  # some versions put empty strings between the parts of an f-string
        return isinstance(node, ast.Constant) and node.value == ""
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
    return isinstance(node, ast.Pass) or (is_text and not keeps_text)
