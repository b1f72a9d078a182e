"""`rowmill rollback`."""

from rowmill import recipes
from rowmill.cli.data import Model
from rowmill.cli.output import JsonFlag, print_json, printable


def rollback(model: Model, json: JsonFlag = False) -> None:
    """Undo a model's last update. A running server follows."""
    result = recipes.rollback(model)
    if json:
        return print_json(result)
    undone = result["updates"] + 1
    print(printable(f"Undid update {undone} of {model}, which is now version {result['version']}."))
    return print(f"Updates that can still be undone: {result['earlier_versions']}.")
