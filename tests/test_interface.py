"""The names that the user docs show are a promise, and `interface.txt` pins their signatures.

A line may be changed or removed only with an upgrade step in the changelog. Names that the docs do
not show are free to change. To update the file, run
`python -m tests.test_interface > tests/interface.txt`.
"""

import importlib
import inspect
import re
from pathlib import Path

import typer

from rowmill.cli import app
from rowmill.optim import RowOptimizer

MODULES = ("rowmill", "rowmill.optim", "rowmill.recipes", "rowmill.recipes.models")
# Classes that users get as results, and do not import.
RESULTS = (
    "rowmill.recipes.serving.latency_report.LatencyReport",
    "rowmill.recipes.serving.predictor.Predictor",
)

ROOT = Path(__file__).parents[1]
FOR_CONTRIBUTORS = ("architecture.md", "benchmarks.md", "internals.md")
PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
CODE = " ".join(
    code
    for page in PAGES
    if page.name not in FOR_CONTRIBUTORS
    for code in re.findall(r"```.*?```|`.*?`", page.read_text(), re.DOTALL)
)
SHOWN = set(re.findall(r"--[\w-]+|\w+", CODE))


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def members(name, kind):
    if RowOptimizer in kind.__mro__[1:]:  # adds nothing but its constructor
        assert {a for a in dir(kind) if not a.startswith("_")} <= set(dir(RowOptimizer))
        return
    arguments = inspect.signature(kind).parameters
    for attribute in sorted(SHOWN.intersection(dir(kind)) - set(arguments)):
        owner = next(base for base in kind.__mro__ if attribute in vars(base))
        if owner.__module__.startswith("rowmill") and not attribute.startswith("_"):
            value = getattr(kind, attribute)
            yield f"{name}.{attribute}{signature(value) if callable(value) else ''}"


def python_names():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(SHOWN.intersection(module.__all__)):
            if callable(value := getattr(module, name)):
                yield f"{module.__name__}.{name}{signature(value)}"
            if inspect.isclass(value):
                yield from members(f"{module.__name__}.{name}", value)
    for module, _, name in (path.rpartition(".") for path in RESULTS):
        yield from members(name, getattr(importlib.import_module(module), name))


def flags():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        for option in command.params:
            if option.param_type_name == "option" and SHOWN.isdisjoint(option.opts):
                continue
            default = "required" if option.required else f"= {option.default}"
            yield f"rowmill {name} {'/'.join(option.opts + option.secondary_opts)} {default}"


def test_the_interface_is_the_pinned_one():
    pinned = Path(__file__).with_name("interface.txt").read_text().splitlines()
    assert [*python_names(), *flags()] == pinned


if __name__ == "__main__":
    print(*python_names(), *flags(), sep="\n")
