"""`rowmill info`."""

from collections.abc import Mapping, Sequence
from typing import Any

from rowmill.cli.data import Model, describe, describe_choice
from rowmill.cli.output import JsonFlag, print_json, print_table, printable

_MOST_NAMES = 3  # of a version's files; --json lists them all


def info(model: Model, json: JsonFlag = False) -> None:
    """Show a model's columns, settings and versions, and what each learnt from."""
    from rowmill.recipes.training.updating import versions

    found = versions.info(model)
    if json:
        print_json(found)
        return
    bits = f", quantised to {found['bits']} bits" if found["bits"] else ""
    print(printable(f"{model} is a {found['model']} model for {found['task']}{bits}."))
    print(printable(f"Trained on: {_sources(found['trained_on'])}"))
    if found["validation"]:
        print(f"Validation: {describe(found['validation'])}")
    print(f"Updates: {found['updates']:,}, with {found['updated_rows']:,} rows\n")
    print_table(("column", "kind", ""), [list(column.values()) for column in found["columns"]])
    print()
    for table in found["side_tables"]:
        size, columns = f"{table['rows']:,} rows by {table['key']}", ", ".join(table["columns"])
        print(printable(f"Side table {table['name']}: {size}, with {columns}"), end="\n\n")
    settings = dict(found["settings"])
    if members := settings.pop("blend", ()):
        settings = {name: own for name, own in settings.items() if name not in ("model", "pairs")}
    print_table(("setting", "value"), [(name, _shown(value)) for name, value in settings.items()])
    for member in members:
        print(f"{member['share']:.2f} of the blend: {describe_choice(member)}")
    print()
    for age, version in enumerate(found["versions"]):
        made_by = f"update {version['update']}" if version["update"] else "training"
        saved_at = f", saved {version['saved_at']}" if version["saved_at"] else ""
        print(f"{'Earlier' if age else 'Current'} version {version['version']}{saved_at}")
        sources = version["learnt_from"]
        only_tables = version["update"] and found["side_tables"] and not sources
        print(
            printable(f"  {made_by}: {'side tables alone' if only_tables else _sources(sources)}")
        )


def _shown(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _sources(sources: Sequence[Mapping[str, Any]]) -> str:
    if not sources:
        return "rows whose source was not noted"
    names = ", ".join(source["name"] for source in sources[:_MOST_NAMES])
    more = f" and {len(sources) - _MOST_NAMES:,} more" if sources[_MOST_NAMES:] else ""
    return f"{sum(source['rows'] for source in sources):,} rows of {names}{more}"
