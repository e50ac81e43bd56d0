"""What a URI says, and how to show it without its secrets. No I/O."""

import os
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, quote_plus, unquote

from sparktrain.errors import StorageError

WEB_SCHEMES = ("webhdfs", "swebhdfs")
_WEB_OPTIONS = ("delegation", "doas", "user.name")

# Not urlsplit: as in Hadoop, "#" and "%" are ordinary characters of a name, and so is "?" unless
# `name=` follows it.
_URI = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]+):(?=/)(?://(?P<authority>[^/]*))?(?P<path>.*)", re.I | re.S)
_QUERY = re.compile(r"\?(?=[\w.-]+=)")
_MISTYPED = re.compile(r"(?:s?webhdfs|hdfs|file)(?::|//)|[^/]*://", re.I)
_HOST = re.compile(r"(?:[\w.-]+|\[[0-9a-f:.]+\])(?::(?P<port>\d{1,5}))?", re.I)


@dataclass(frozen=True)
class ParsedUri:
    """A parsed URI. `path` is absolute, and literal rather than percent-encoded."""

    scheme: str
    path: str
    hosts: tuple[str, ...] = ()
    user: str = ""
    password: str = field(default="", repr=False)
    options: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        if self.scheme == "file":
            return self.path
        user = f"{self.user}@" if self.user else ""
        return f"{self.scheme}://{user}{','.join(self.hosts)}{self.path}"

    def without_secrets(self, text: str) -> str:
        """Mask this address's password and delegation token in a message from a client library."""
        for secret in filter(None, (self.password, dict(self.options).get("delegation"))):
            text = text.replace(secret, "***").replace(quote_plus(secret), "***")
        return re.sub(r"delegation=[^&\s]+", "delegation=***", text)


def parse(uri: str | os.PathLike[str]) -> ParsedUri:
    """Raises `StorageError` if `uri` is empty or malformed."""
    text = os.fspath(uri) if isinstance(uri, os.PathLike) else uri
    if not isinstance(text, str):
        raise StorageError(f"A location must be a path or a URI, not {type(text).__name__}.")
    if not text.strip():
        raise StorageError("The location is empty. Give a path, or a URI such as hdfs:///models/shop.keras.")
    if "\0" in text:
        raise _malformed(text, "it holds a NUL character")

    match = _URI.fullmatch(text)
    if match is None:
        if _MISTYPED.match(text):
            raise _malformed(text, "a URI starts with its scheme and ://, as in hdfs:///models/shop.keras")
        return ParsedUri("file", str(Path(os.path.expanduser(text)).absolute()))
    if not isinstance(uri, str):
        raise _malformed(text, "pathlib turns a URI's // into /, so pass the URI as a string")

    scheme, authority, path = match["scheme"].lower(), match["authority"] or "", match["path"]
    if not authority and not path:
        raise _malformed(text, "it has no path")
    if scheme != "file":
        return _parse_remote(text, scheme, authority, path)
    if authority not in ("", "localhost") or not path:
        raise _malformed(text, "a file URI takes an absolute path after file://, as in file:///models")
    return parse(Path(unquote(path, errors="surrogateescape")))


def _parse_remote(text: str, scheme: str, authority: str, path: str) -> ParsedUri:
    is_web = scheme in WEB_SCHEMES
    login, _, host_list = authority.rpartition("@")
    user, _, password = login.partition(":")
    hosts = tuple(re.split("[,;]", host_list)) if host_list else ()
    path, *query = _QUERY.split(path, maxsplit=1)
    options = tuple(parse_qsl(query[0], keep_blank_values=True)) if query else ()

    for host in hosts:
        match = _HOST.fullmatch(host)
        if match is None or not 0 < int(match["port"] or 1) < 65536:
            raise _malformed(text, "the part after :// must be HOST or HOST:PORT")
    if is_web:
        if not hosts:
            raise _malformed(text, f"it names no name node, as {scheme}://HOST:PORT/PATH does")
        if password:
            raise _malformed(text, "WebHDFS takes no password; use ?delegation=TOKEN or Kerberos")
        if any(name not in _WEB_OPTIONS for name, _ in options):
            raise _malformed(text, f"the only options are {', '.join(_WEB_OPTIONS)}")
    elif len(hosts) > 1:
        raise _malformed(text, "only WebHDFS takes several hosts; give the name service's name instead")
    elif options:
        raise _malformed(text, "only WebHDFS takes options; set them as spark.hadoop.* properties instead")
    return ParsedUri(scheme, posixpath.normpath("/" + path.lstrip("/")), hosts, user, password, options)


def _malformed(text: str, reason: str) -> StorageError:
    # The text did not parse, so mask whatever could be a secret.
    shown = re.sub(r"(/[^/:@]*):.*@", r"\1:***@", _QUERY.split(text)[0], flags=re.S)
    return StorageError(f"{shown!r} is not a valid location: {reason}.")
