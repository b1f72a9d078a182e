"""`rowmill export`."""

import importlib.util
import sys
from pathlib import Path
from typing import Annotated

import typer

from rowmill.cli.data import Model, check_inputs, load_for_one_use
from rowmill.cli.output import JsonFlag, print_json, printable
from rowmill.cli.tune import check_target


def export(
    model: Model,
    file: Annotated[Path | None, typer.Argument(help="The same as --out.")] = None,
    out: Annotated[Path | None, typer.Option(help="The file to write.")] = None,
    vectors: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Write its vectors, in the format of the suffix."),
    ] = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Write the whole model as ONNX.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a column's learnt vectors with their tokens, or the whole model as an ONNX file."""
    if onnx == (vectors is not None):
        raise ValueError("pass either --vectors COLUMN or --onnx")
    if (target := out or file) is None or (out and file):
        raise ValueError("name one file to write, with --out")
    check_target(target, overwrite)
    check_inputs(model)
    from rowmill.io.vectors.write import files_written

    for path in [target] if onnx else files_written(target):
        check_target(path, overwrite)
    is_inside = target.exists() and target.resolve().is_relative_to(model.resolve())
    if is_inside and target.suffix in (".parquet", ".safetensors", ".json"):
        raise ValueError(f"--out {target} may be a part of the model; write elsewhere")
    if onnx and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ValueError("--onnx needs more packages: pip install 'rowmill[onnx]'")
    predictor = load_for_one_use(model, mmap=sys.platform != "win32")
    if vectors is None:
        from rowmill.recipes.serving.export.onnx_file import export_onnx
        from rowmill.recipes.tasks.supervised.label import row_label

        row_label(predictor.description.schema, "ONNX form")
        names = export_onnx(predictor, target)
        inputs, outputs = (", ".join(names[side]) for side in ("inputs", "outputs"))
        result, what = dict[str, object](names), f"which takes {inputs} and gives {outputs}"
    else:
        from rowmill.recipes.serving.export.vectors import export_vectors

        count = export_vectors(predictor, vectors, target)
        result, what = {"vectors": count}, f"with {count:,} vectors"
    if as_json:
        print_json({"out": str(target), **result})
    else:
        print(printable(f"Wrote {target}, {what}."))
