"""Keep a config's secrets out of all that a run writes or prints. docs/config.md lists them."""

import re
from collections.abc import Iterator
from typing import Any

WITHHELD = "<withheld>"

_ENDINGS = (
    "password|secret|apikey|(api|access|secret|account|private)_key"
    "|(hf|access|auth|session|api|sas|github)_token"
)
_KEY = re.compile(rf"token|authorization|.*({_ENDINGS})", re.IGNORECASE)
_SIGNING = rf"token|sig|x-(?:amz|goog)-[\w-]+|[\w-]*(?:signature|{_ENDINGS})"
_IN_URL = (
    re.compile(r"(?P<before>://[^\s/:@]*:)(?P<secret>[^\s/]+)(?=@)"),
    re.compile(rf"(?P<before>[?&](?:{_SIGNING})=)(?P<secret>[^\s&#'\"]+)", re.IGNORECASE),
)
_DISTINCT = 8  # characters. A shorter secret could be a part of any text

_known: set[str] = set()  # the secrets of this process's configs

Path = tuple[str, ...]


def remember(config: Any) -> None:
    """From now on `scrub` knows this config's secrets, wherever they stand."""
    _known.update(form for each in _secrets(config) for form in (each, repr(each)[1:-1]))


def withhold(config: Any) -> Any:
    """A copy of plain values, with WITHHELD in the place of each secret."""
    secrets = _secrets(config)

    def copy(value: Any, path: Path) -> Any:
        if isinstance(value, dict):
            return {key: copy(item, (*path, str(key))) for key, item in value.items()}
        if isinstance(value, list):
            return [copy(item, path) for item in value]
        if is_secret(path, value):
            return WITHHELD
        return scrub(value, secrets) if isinstance(value, str) else value

    return copy(config, ())


def withheld_keys(config: Any) -> list[str]:
    """The dotted keys of the values that say WITHHELD."""
    found = (path for path, value in leaves(config) if isinstance(value, str) and WITHHELD in value)
    return list(dict.fromkeys(map(".".join, found)))


def is_secret(path: Path, value: Any) -> bool:
    key = path[-1].lower().replace("-", "_") if path else ""
    if type(value) is int:  # as YAML reads a password of digits
        return key.endswith("password")
    is_named = _KEY.fullmatch(key) or (key == "key" and "storage_options" in map(str.lower, path))
    return isinstance(value, str) and bool(value and is_named)


def scrub(text: str, secrets: set[str] = _known) -> str:
    for pattern in _IN_URL:
        text = pattern.sub(rf"\g<before>{WITHHELD}", text)
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, WITHHELD) if len(secret) >= _DISTINCT else text
    return text


def command_line(arguments: list[str]) -> list[str]:
    """An argument with a secret in it keeps only its key, since YAML may spell that in any way."""

    def shown(argument: str, before: str) -> str:
        key, equals, value = argument.partition("=")
        name = (key if equals else before).lstrip("-")
        value = value if equals else argument
        has_secret = any(secret in value for secret in _known) or scrub(value) != value
        if has_secret or is_secret(tuple(name.split(".")), value):
            return f"{scrub(key)}={WITHHELD}" if equals else WITHHELD
        return argument

    return list(map(shown, arguments, ["", *arguments]))


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The items of a list have the list's own key."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, (*path, str(key)))
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, path)
    else:
        yield path, value


def _secrets(config: Any) -> set[str]:
    found = set()
    for path, value in leaves(config):
        if is_secret(path, value):
            found.add(str(value))
        elif isinstance(value, str):
            found.update(match["secret"] for match in _IN_URL[0].finditer(value))
    return found - {WITHHELD}
