"""Keeping passwords and keys out of what Volery shows, logs and shares. A secret is recognised by its name."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import JsonValue

REDACTED = "***"

_ALWAYS_SECRET = re.compile(
    r"secret|passw(or)?d|passphrase|credential|(api|access|private|license|licence)_?key|(^|_)pwd?$"
)
_SECRET_IF_TEXT = re.compile(r"token$|(^|_)(auth|authorization|bearer|cookies?|jwt)(_|$)|(^|_)pass$")
_LOGIN_NAME = re.compile(r"^token$|(^|_)((access|api|auth|hf)_token|auth|authorization|bearer|cookies?|jwt)(_|$)")
_KEY_NAME = re.compile(r"(^|_)key$")
_DICT_KEY_NAME = re.compile(
    r"(^|_)(action|camera|cost|done|feature|goal|image|info|input|intervention|mask|obs|observation|output|per|pixels?"
    r"|render|reward|sensor|sort|state|success|task)_key$"
)
_PLAIN_WORD = re.compile(r"[a-z]{1,12}([_/.][a-z]{1,12}){0,3}")
_URL_LOGIN = re.compile(r"(?<=://)[^\s/]+(?=@)|(?<=://:)[^\s@]+(?=@)")
_NAME_VALUE_PAIR = re.compile(r"(?<![\w-])([\w-]+)=([^\s&;]+)")
_MIN_SECRET_LENGTH = 4  # a shorter one would be found in every number and word
_MAX_WHOLE_WORD_LENGTH = 7

_registered: set[str] = set()


def is_secret(name: str, value: JsonValue) -> bool:
    """`api_key`, `dbPassword` and `token` are secrets. `obs_key`, `max_tokens` and a `key` that is a word are not."""
    words = _snake_case(name)
    if value is None or isinstance(value, bool) or value == "":
        return False
    if _ALWAYS_SECRET.search(words):
        return True
    if isinstance(value, int | float) or (is_ambiguous(name) and _PLAIN_WORD.fullmatch(str(value))):
        return False
    return bool(_SECRET_IF_TEXT.search(words) or (_KEY_NAME.search(words) and not _DICT_KEY_NAME.search(words)))


def is_ambiguous(name: str) -> bool:
    """Whether a secret's name could as well be a setting's, as `door_key` or `start_token` could."""
    return not (_ALWAYS_SECRET.search(words := _snake_case(name)) or _LOGIN_NAME.search(words))


def redacted(
    value: JsonValue, name: str = "", mask: Callable[[str, JsonValue], str] = lambda *_: REDACTED
) -> JsonValue:
    """A copy without the values whose names mark a secret, and without the passwords in URLs."""
    if is_secret(name, value):
        return mask(name, value)
    if isinstance(value, dict):
        return {key: redacted(each, key, mask) for key, each in value.items()}
    if isinstance(value, list):
        return [redacted(each, flag, mask) for flag, each in _with_flags(value)]
    if not isinstance(value, str):
        return value
    if (table := _parse_json(value)) is not None:
        return value if redacted(table) == table else json.dumps(redacted(table))
    return _NAME_VALUE_PAIR.sub(_redact_pair, _URL_LOGIN.sub(REDACTED, value))


def redacted_argument(text: str) -> str:
    """Redacts one argument of a command, which may be JSON, a URL or `--flag=value`."""
    flag, equals, value = text.partition("=") if text.startswith("--") else ("", "", text)
    return flag + equals + str(redacted(value, flag))


def redacted_command(arguments: list[str]) -> list[str]:
    return [
        REDACTED if is_secret(flag, each) else redacted_argument(str(each)) for flag, each in _with_flags(arguments)
    ]


def register_secrets(settings: JsonValue) -> None:
    """From now on `redact_text` masks the secrets among these, wherever this process quotes them."""
    for secret in _find_secrets(settings):
        if len(secret) >= _MIN_SECRET_LENGTH:
            _registered.update({secret, repr(secret)[1:-1], json.dumps(secret)[1:-1]})


def redact_text(text: str) -> str:
    """Masks the registered secrets. Errors from an environment, and from Gymnasium, quote their arguments."""
    for secret in sorted(_registered, key=len, reverse=True):
        pattern = re.escape(secret)  # a short one may be part of any word
        text = re.sub(pattern if len(secret) > _MAX_WHOLE_WORD_LENGTH else rf"(?<!\w){pattern}(?!\w)", REDACTED, text)
    return text


class RedactingFormatter(logging.Formatter):
    """A log formatter that masks the registered secrets."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        return redact_text(super().format(record))


def _find_secrets(value: JsonValue, name: str = "", is_inside_secret: bool = False) -> Iterator[str]:
    is_inside_secret = is_inside_secret or is_secret(name, value)
    if isinstance(value, str) and (table := _parse_json(value)) is not None:
        value = table
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _find_secrets(each, key, is_inside_secret)
    elif isinstance(value, list):
        for flag, each in _with_flags(value):
            yield from _find_secrets(each, flag, is_inside_secret)
    elif is_inside_secret and value is not None and not isinstance(value, bool):
        yield str(value)
    elif isinstance(value, str):
        yield from (login.partition(":")[2] or login for login in _URL_LOGIN.findall(value))
        yield from (each for key, each in _NAME_VALUE_PAIR.findall(value) if is_secret(key, each))


def _with_flags(items: Sequence[JsonValue]) -> Iterator[tuple[str, JsonValue]]:
    """In a command's arguments, a value's name is the flag before it."""
    flag = ""
    for item in items:
        is_flag = isinstance(item, str) and item.startswith("--")
        yield "" if is_flag else flag, item
        flag = str(item) if is_flag and "=" not in str(item) else ""


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()


def _redact_pair(pair: re.Match[str]) -> str:
    return f"{pair[1]}={REDACTED}" if is_secret(pair[1], pair[2]) else pair[0]


def _parse_json(text: str) -> JsonValue:
    try:
        table: JsonValue = json.loads(text) if text.lstrip().startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None
    return table
