"""Who may use a server: the keys that it asks for, and the sites and host names that it trusts.

Any web page can make its visitor's browser send a request to the loopback. It can also point its
own DNS name there, and then read the answers. A page cannot know a key, so a key stops both. A
server without one has only the `Origin` and `Host` headers to go by, which a page cannot forge.
"""

import ipaddress
import secrets
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from lmcast.errors import UsageError

_ANY = "*"
_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Access:
    """The rules of one server. `read_access` makes them from what a user typed."""

    keys: tuple[bytes, ...] = ()
    origins: tuple[str, ...] = ()  # of other sites, as browsers spell them
    hosts: tuple[str, ...] = ()  # patterns of names, in lower case
    is_exposed: bool = False  # whether it listens beyond the loopback

    def knows_key(self, key: bytes) -> bool:
        """Every key is compared in full, so that the time taken tells nothing about any."""
        return sum(secrets.compare_digest(key, own) for own in self.keys) > 0

    def knows_host(self, header: str) -> bool:
        """Whether a `Host` header names this server, at any port, since one may be forwarded.

        DNS cannot rebind a numeric address, so an exposed server takes any, as NAT requires.
        """
        if (name := _name_in(header)) is None:
            return False
        if any(fnmatchcase(name, own) for own in ("localhost", "*.localhost", *self.hosts)):
            return True
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return False
        return self.is_exposed or address.is_loopback or address.is_unspecified

    def knows_origin(self, origin: str, host: str) -> bool:
        """Whether a page is the server's own, at the `Host` that it asks, or one that is let in."""
        own = f"http://{host.lower()}", f"https://{host.lower()}"
        return _ANY in self.origins or origin.lower() in (*own, *self.origins)


def read_access(
    keys: Iterable[bytes], origins: Iterable[str], hosts: Iterable[str], host: str, address: str
) -> Access:
    """The rules of a server that was told to listen on `host`, and is bound to `address`."""
    is_exposed = not ipaddress.ip_address(address).is_loopback
    own = [host, socket.gethostname()] if is_exposed else [host]
    names = [*(name.lower().removesuffix(".") for name in own), *map(_read_host, hosts)]
    return Access(tuple(keys), tuple(map(_read_origin, origins)), tuple(names), is_exposed)


def _read_host(text: str) -> str:
    is_bare_ipv6 = text.count(":") > 1 and not text.startswith("[")
    if name := _name_in(f"[{text}]" if is_bare_ipv6 else text):
        return name
    raise UsageError(
        f"--allow-host is {text!r}; give a name, such as llm.example.com or '*.example.com'"
    )


def _read_origin(text: str) -> str:
    """An origin as a browser sends it: in lower case, with no slash and no default port."""
    if text == _ANY:
        return text
    scheme, _, authority = text.lower().removesuffix("/").partition("://")
    if not (scheme and _name_in(authority)) or _ANY in text:
        raise UsageError(
            f"--cors is {text!r}; give a scheme, a host and any port, such as "
            "http://localhost:3000, or '*' for every site"
        )
    return f"{scheme}://{authority.removesuffix(f':{_DEFAULT_PORTS.get(scheme)}')}"


def _name_in(authority: str) -> str | None:
    """The host of `NAME[:PORT]`, in lower case and without brackets. None if that is malformed."""
    try:
        parts = urlsplit(f"//{authority}")
        name, _ = parts.hostname, parts.port  # reading the port checks it
    except ValueError:
        return None
    is_plain = parts.netloc == authority and "@" not in authority and " " not in authority
    return name.removesuffix(".") if name and is_plain else None
