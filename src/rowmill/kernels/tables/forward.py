"""The forward kernel's arguments, which its two ways of working share."""

from rowmill.kernels.jit.code import Value
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.tables import gather, lookup


@kernel
def forward(
    variant: lookup.LookupVariant,
    single: bool,
    /,
    task: Task,
    # What is the same from call to call. Strides are in bytes, and feature f's id at position p is
    # at `ids + f * feature_shift + p * id_stride`.
    features: Value,
    feature_count: Value,
    width: Value,
    row_stride: Value,
    id_stride: Value,
    feature_shift: Value,
    offset_count: Value,  # without offsets: the length of a bag
    batch: Value,
    bags: Value,
    out_stride: Value,
    # The stack, the input and the output.
    weight: Value,
    stamps: Value,
    product: Value,
    ids: Value,
    id_count: Value,
    offsets: Value,
    sample_weights: Value,
    out: Value,
    # For the backward pass: each id's entry, where each feature's ids begin, 1 / length of mean
    # bags, and under max pooling the position of each column's winner.
    entries: Value,
    bounds: Value,
    factors: Value,
    winners: Value,
) -> None:
    """Pool all bags of one stack. Returns 1, with the output unfinished, if the input is bad.

    `single` needs as many ids as bags, and an offset, if any, for each bag. It also returns 1 if a
    bag does not hold just one id.
    """
    arguments = dict(locals())
    (gather.gather if single else lookup.pool)(variant, task, arguments)
