"""Which names a request's `Host` and `Origin` headers may have.

A web page can point its own name at 127.0.0.1 (DNS rebinding), and then read the answers of a
server that was meant for this machine alone. Its requests still carry the page's name.
"""

import functools
import ipaddress
import re

_NAME = r"[\w.-]+|\[[0-9a-f:.]+\]"
_HEADER = re.compile(rf"(?:[a-z][a-z0-9+.-]*://)?({_NAME})(?::[0-9]*)?", re.ASCII)
ANY = "*"


def host_name(option: str) -> str:
    """Check a value of `--allow-host`, and return it in the form in which names are compared."""
    name = f"[{option}]" if option.count(":") > 1 and "[" not in option else option
    if name != ANY and not re.fullmatch(_NAME, name.lower(), re.ASCII):
        raise ValueError(
            f"--allow-host takes a name without a scheme or port, such as models.example.com, "
            f"or '*' for any; not {option!r}"
        )
    return name.lower().strip("[]").removesuffix(".")


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


@functools.lru_cache(maxsize=256)
def is_allowed(header: bytes, allowed: frozenset[str], own_address: str | None) -> bool:
    """Whether a header names this machine, the address that was called, or an allowed host."""
    if ANY in allowed:
        return True
    if not (match := _HEADER.fullmatch(header.decode("latin-1").lower())):
        return False
    name = match[1].strip("[]").removesuffix(".")
    return name in allowed or name == own_address or is_loopback(name)
