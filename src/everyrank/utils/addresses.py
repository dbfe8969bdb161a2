"""Keeps the credentials in an address out of everything that is written or printed.

Settings hold a URL with stars in place of its secrets. The whole URL stays in the environment,
where a pipeline's jobs inherit it.
"""

import os
import re

from everyrank.utils.storage import digest_of

STARS = "***"
_ADDRESS = re.compile(r"([\w+.-]+::)*[A-Za-z][\w+.-]*://")
_QUOTED_ADDRESS = re.compile(r"\w+://[^\s'\"]+")
_USER = re.compile(r"(?<=://)[^/\s]+(?=@)")
# A password may hold a slash, as AWS's do. Digits before one are a port, which S3 never has.
_PASSWORD = re.compile(
    r"(?:(?<=s3://)|(?<=s3a://)|(?<=://)(?![^/:]*:\d+/))[^/:\s\[]*:(?!:)[^@\s]*(?=@)", re.IGNORECASE
)
# A secret may have any name, so only the parameters that are known to be none are shown.
_PARAMETER = re.compile(
    r"([?&](?!(?:download|dl|raw|export|format|version)=)(?:[^\s=&]+=)?)[^\s&]+"
)


def is_address(text: str) -> bool:
    return bool(_ADDRESS.match(text))


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def has_credentials(address: str) -> bool:
    """A name alone is none, as in `sftp://me@host`, except in a URL, where it may be a token."""
    links = [link for link in address.split("::") if not link.startswith(("github:", "git:"))]
    # Those two write a revision as others write a password: github://owner:repository@main.
    return bool(re.search(r"\?.*=", address)) or any(  # A lone ? is part of a pattern.
        _PASSWORD.search(link) or (is_url(link) and _USER.search(link)) for link in links
    )


def without_secrets(text: str) -> str:
    """For an address, or a library's message that may quote a part of one."""
    return _PARAMETER.sub(rf"\1{STARS}", _USER.sub(STARS, _PASSWORD.sub(STARS, text)))


def without_secrets_in_addresses(message: str) -> str:
    """For a message of our own, in which a question mark may end a question."""
    return _QUOTED_ADDRESS.sub(lambda found: without_secrets(found[0]), message)


def _variable(shown: str, checksum: str | None) -> str:
    """Two files' addresses may differ only in what is hidden."""
    return f"EVERYRANK_ADDRESS_{digest_of([shown, checksum])[:16]}"


def hide(address: str, checksum: str | None) -> str:
    shown = without_secrets(address)
    if shown != address:
        os.environ[_variable(shown, checksum)] = address
    return shown


def reveal(shown: str, checksum: str | None) -> str:
    """An address that comes from a record keeps its stars."""
    return os.environ.get(_variable(shown, checksum), shown)
