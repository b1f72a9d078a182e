"""JSON with a limit on its nesting, so that code which recurses into it has stack enough."""

import json
from typing import Any

Json = Any  # whatever was parsed, until its reader has checked it
JsonObject = dict[str, Json]

MOST_LEVELS = 500  # of arrays and objects; Python's stack has room for 1,000 calls


def parse(data: bytes, name: object) -> Json:
    """Return the document in the file `name`. A fault in it is a ValueError with that name."""
    try:
        document = json.loads(data)
    except RecursionError:
        raise too_deep(name) from None
    except ValueError:
        raise ValueError(f"{name} is damaged: it is not valid JSON") from None
    check_nesting(document, name)
    return document


def check_nesting(document: object, name: object) -> None:
    level = [document]
    for _ in range(MOST_LEVELS + 1):
        if not (containers := [item for item in level if isinstance(item, list | dict)]):
            return
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    raise too_deep(name)


def too_deep(name: object) -> ValueError:
    return ValueError(f"{name} is nested too deeply; the limit is {MOST_LEVELS} levels of JSON")
