"""Detection and masking of credentials, so that they are neither saved nor printed."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MASK = "***"

_CERTAIN = re.compile(
    r"pass_?(word|wd|phrase|code)|secrets?(_|$)|secretkey|credential"
    r"|(^|_)(pwd|creds?|jwt|bearer|cookies?)(_|$)"
    r"|(api|access|account|auth|private|licen[cs]e|session|refresh)_?(key|token)|auth_code"
    r"|^(token|pass)$|(db|user|admin)_?pass$|(^|_)(o?auth|authorization)$"
)
_LIKELY = re.compile(r"(^|_)(key|pass|pat|pw|sig|signature|licen[cs]e|webhook(_url)?)$|token$")
_HARMLESS = re.compile(
    r"_(file|path|dir|folder|name|env|var|type|mode|method|length|size|count|rate|url|uri)$"
    r"(?<!webhook_url)(?<!secret_url)|(^|_)(obs|observation|action|reward|goal|image|pixels?|state|info|mask|sort"
    r"|index|column|data|cache|done|cost|target|pad|eos|bos|unk|sep|start|stop|end)"
    r"_(key|token)$"
)
_PATTERNS = re.compile(
    r"(?:://|(?<![^\s=,;'\"(\[]))[\w.%+@-]{0,200}:(?!//|\d+/)(\S{1,2000})@(?=[\w\[])"
    r"|(?:https?|wss?)://([^\s/:@]+)@|://([^\s/:@]{16,})@|\bBearer\s+([\w.~+/=-]{6,})"
    r"|(?<![\w-])((?:sk-|gh[pos]_|github_pat_|hf_|xox[abp]-|AKIA)[\w-]{16,})"
    r"|(-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*)"
)
_NAME = re.compile(
    r"""(?<![\w.-])(--[\w.-]+(?= +[^\s-])|[\w.-]+(?=["']? *=|["'] *:|: ))["']? *[=: ] *"""
)
"""The name before a value in a query, a connection string, a header, JSON or a command."""
_VALUE = re.compile(r""""[^"]*"|'[^']*'|\{[^}]*\}|[^;\n]+(?=;)|(Basic |Bearer |Token )?[^\s&;]+""")
_MIN_LENGTH = 4
"""A shorter credential is not searched for in a message, where it would match by chance."""


def is_credential(name: Any, value: Any, *, certainly: bool = False) -> bool:
    """Return whether the name marks the value as a credential.

    An ambiguous name, such as `vendor_key`, counts only for text, and never with `certainly`.
    """
    if not isinstance(name, str) or value is None or isinstance(value, bool):
        return False
    if isinstance(value, str) and not value:
        return False
    words = "_".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    if _HARMLESS.search(words):
        return False
    likely = not certainly and isinstance(value, str | bytes) and _LIKELY.search(words)
    return bool(likely or _CERTAIN.search(words))


def _find_spans(text: str, certainly: bool = False) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each credential in the text."""
    for match in _PATTERNS.finditer(text):
        yield match.span(match.lastindex or 0)
    for name in _NAME.finditer(text):
        named = is_credential(name[1], MASK, certainly=certainly)
        if named and (value := _VALUE.match(text, name.end())):
            yield value.span()


def redact(text: str, arguments: Any = None, *, certainly: bool = False) -> str:
    """Mask the credentials in a text: those that match a pattern, and those in `arguments`."""
    for secret in sorted(set(_find_secrets(arguments)), key=len, reverse=True):
        if len(secret) >= _MIN_LENGTH:
            text = text.replace(secret, MASK)
    pieces, position = [], 0
    for start, end in sorted(_find_spans(text, certainly)):
        if start >= position:
            pieces += [text[position:start], MASK]
        position = max(position, end)
    return "".join(pieces) + text[position:]


def named_items(value: Any) -> list[tuple[Any, Any]]:
    """Return a container's items as `(name, item)` pairs, with None for a missing name.

    In a sequence, the first of a pair names the second, and an `--option` names the next item.
    """
    if isinstance(value, Mapping):
        return list(value.items())
    items = list(value)
    is_pair = len(items) == 2
    texts = (x if isinstance(x, str) and "=" not in x else None for x in items)
    names = [x if is_pair or (x and x.startswith("--")) else None for x in texts]
    return list(zip([None, *names], items, strict=False))


def _find_secrets(value: Any, named: bool = False, within: tuple[int, ...] = ()) -> Iterator[str]:
    """Yield the credentials in a nested value. `within` holds the ids of its containers."""
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        for name, x in named_items(value) if id(value) not in within else ():
            yield from _find_secrets(x, named or is_credential(name, x), (*within, id(value)))
    elif isinstance(value, str | bytes | os.PathLike):
        text = os.fsdecode(value)
        yield from [text] if named else (text[a:b].strip("\"'") for a, b in _find_spans(text))
    elif named:
        yield str(value)


def redact_command(words: Iterable[str]) -> str:
    """Join a command for the shell, with its credentials masked."""
    redacted = []
    for word in words:
        assignment = re.fullmatch(r"((?:--[\w-]+=)?([\w.-]+)=)(.*)", word, re.DOTALL)
        if assignment and is_credential(assignment[2], assignment[3]):
            word = assignment[1] + MASK
        redacted.append(redact(word))
    return shlex.join(redacted)


@contextlib.contextmanager
def redacting_errors(arguments: Any) -> Iterator[None]:
    """Mask the credentials of `arguments` in any error raised, and in its notes and causes."""
    try:
        yield
    except BaseException as error:
        if any(_find_secrets(arguments)):
            _redact_error(error, arguments, set())
        raise


def _redact_error(error: BaseException | None, arguments: Any, seen: set[int]) -> None:
    def mask(value: Any) -> Any:
        text = value if isinstance(value, str) else repr(value)
        redacted = redact(text, arguments)
        return value if redacted == text else redacted

    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    error.args = tuple(map(mask, error.args))
    for name in ("strerror", "filename", "url", "msg", "message", "cmd"):
        if (redacted := mask(value := getattr(error, name, None))) is not value:
            with contextlib.suppress(AttributeError):
                setattr(error, name, redacted)
    if hasattr(error, "__notes__"):
        error.__notes__ = list(map(mask, error.__notes__))
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for inner in (error.__cause__, error.__context__, *members):
        _redact_error(inner, arguments, seen)
