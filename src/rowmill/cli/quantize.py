"""`rowmill quantize`: a copy of a saved model with smaller tables."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rowmill.cli.data import Model, check_inputs, load_for_one_use
from rowmill.cli.output import JsonFlag, print_json, printable


def quantize(
    model: Model,
    out: Annotated[Path, typer.Option(help="The folder for the copy.")],
    bits: Annotated[int, typer.Option(help="Bits a number: 8, 4 or 2.")] = 8,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a model in that folder.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a copy of a model whose tables have 8, 4 or 2 bits a number, for serving."""
    from rowmill.recipes.models.folder import commit, description

    if bits not in (8, 4, 2):
        raise ValueError(f"--bits must be 8, 4 or 2, not {bits}")
    if out.resolve() == model.resolve():
        raise ValueError(f"--out {out} would replace the original, which quantising cannot restore")
    if (out / description.UNFINISHED).exists():
        raise ValueError(f"--out {out} holds an unfinished training run; save elsewhere")
    commit.check_target(out, overwrite)
    check_inputs(model)
    original = load_for_one_use(
        model, mmap=sys.platform != "win32"
    )  # The tables may outgrow memory.
    copy = original.quantize(bits)
    copy.save(out, overwrite=overwrite)
    before, after = (sum(p.nbytes for p in m.module.parameters()) for m in (original, copy))
    if as_json:
        print_json({"out": str(out), "bits": bits, "bytes": after, "original_bytes": before})
    else:
        sizes = f"{after / 1e6:,.2f} MB of weights, from {before / 1e6:,.2f} MB"
        print(printable(f"Wrote {out} with {bits}-bit tables: {sizes}."))
