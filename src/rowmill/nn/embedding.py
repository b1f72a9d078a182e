"""Drop-in subclasses of `torch.nn.Embedding` and `torch.nn.EmbeddingBag`."""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rowmill.nn import interception
from rowmill.nn.base import TableHolder, as_matrix, output_dtype_after
from rowmill.nn.packed_rows import plain, view_of
from rowmill.ops import backend, internals
from rowmill.ops.layout import Layout, Options, single_table
from rowmill.ops.lookup import inputs, packed
from rowmill.ops.lookup.dispatch import lookup
from rowmill.ops.lookup.eager import limit_norms
from rowmill.ops.state.table import state_of

_FEW_IDS = 4096


def _taking_arrays(original: Any) -> Any:
    """Wrap torch's `from_pretrained` so that it takes a tensor or a NumPy array."""

    @functools.wraps(original.__func__)
    def from_pretrained(
        cls: type, embeddings: Tensor | np.ndarray, *args: object, **kwargs: object
    ) -> torch.nn.Module:
        source = as_matrix(embeddings, "embeddings")
        module = original.__func__(cls, source, *args, **kwargs)
        state_of(module.weight).follow(source)
        backend.use_huge_pages(module.weight)
        return module

    return classmethod(from_pretrained)


class _OneTable(TableHolder):
    embedding_dim: int
    max_norm: float | None
    norm_type: float
    padding_idx: int | None
    scale_grad_by_freq: bool
    sparse: bool
    _remote: Any = None  # answers lookups once `rm.distribute` has spread the rows over ranks
    _bits = 0  # of quantised rows
    _output_dtype: torch.dtype | None = None  # of their lookups, unless that is float32

    def __getattr__(self, name: str) -> Any:
        value: Any = super().__getattr__(name)
        if name != "weight" or not self._bits:
            return value
        compiling = torch.compiler.is_compiling()
        return (torch.compiler.disable(view_of) if compiling else view_of)(value)

    def _table_weight(self) -> Tensor:
        weight = self._parameters.get("weight")
        return self.weight if weight is None else weight

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (weight := self._own_weight()) is not None and not keep_vars:
            state_of(weight).follow(destination[prefix + "weight"])

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *others: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, *others)
        weight, given = self._own_weight(), state_dict.get(prefix + "weight")
        if weight is not None and isinstance(given, Tensor):
            state_of(weight).follow(given)  # which `assign=True` has made the weight's memory

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self._bits:
            self._output_dtype = output_dtype_after(fn, self._output_dtype)
        return super()._apply(fn, recurse)

    def reset_parameters(self) -> None:
        if self._remote is not None:
            raise RuntimeError("reset the parameters before rm.distribute")
        backend.use_huge_pages(self.weight, populated=False)
        super().reset_parameters()  # type: ignore[misc]

    @classmethod
    def from_packed(
        cls, rows: Tensor | np.ndarray, bits: int, embedding_dim: int | None = None, **options: Any
    ) -> Self:
        """Return a module for inference on `rows` in torch's packed layout, whose memory it shares.

        Args:
            rows: the packed bytes. The `weight` of a quantised module is in the same layout.
            bits: 8, 4 or 2.
            embedding_dim: the width, which is needed only if the codes do not fill their last byte.
            options: other arguments of the module's constructor.
        """
        rows = plain(as_matrix(rows, "rows"))
        packed.check_bits(bits)
        width = packed.width_of(rows, bits) if embedding_dim is None else embedding_dim
        if rows.dtype != torch.uint8 or width < 1 or rows.shape[1] != packed.row_bytes(width, bits):
            raise ValueError(
                f"{rows.dtype} {list(rows.shape)} is not {bits}-bit rows of width {width}"
            )
        if options.get("max_norm") is not None:
            raise ValueError("max_norm cannot rewrite quantised rows")
        module = cls(len(rows), width, device="meta", **options)
        module.weight, module._bits = torch.nn.Parameter(rows, requires_grad=False), bits
        return module.eval()

    def _layout(self, weight: Tensor, mode: str | None, closed: bool) -> Layout:
        """`mode` is None for an `Embedding`."""
        if weight.dim() != 2:
            raise ValueError(f"the weight must be [rows, dim], not {list(weight.shape)}")
        rows, width = weight.shape
        if self._remote is not None:
            rows = self._remote.placement.tables[0].rows
        options = Options(self.sparse, closed, mode is None, self.scale_grad_by_freq, self._bits)
        return single_table(
            "EmbeddingBag" if mode else "Embedding",
            rows,
            self.embedding_dim if self._bits else width,
            mode or "sum",
            self.padding_idx,
            options,
        )

    def _lookup(
        self,
        mode: str | None,
        closed: bool,
        ids: Tensor,
        offsets: Tensor | None,
        sample_weights: Tensor | None,
    ) -> Tensor:
        weight = self._table_weight()
        layout = self._layout(weight, mode, closed)
        if self._remote is not None:
            return self._remote.lookup(
                layout, (weight,), ids, offsets, sample_weights, self.training
            )
        if self.max_norm is not None:
            limit: Callable[..., None] = limit_norms
            if torch.compiler.is_compiling():
                from rowmill.ops.lookup import tracing  # loads torch's compiler

                limit = tracing.norm_limiter(layout, weight, self.training)
            limit(layout, weight, ids, offsets, sample_weights, self.max_norm, self.norm_type)
        out = lookup(layout, (weight,), ids, offsets, sample_weights, self.training)
        return out if self._output_dtype is None else out.to(self._output_dtype)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", bits={self._bits}" if self._bits else "")


class Embedding(_OneTable, torch.nn.Embedding):
    """`torch.nn.Embedding` on compiled kernels, with the same arguments and `state_dict`.

    With `sparse=True` the gradient is deferred if a rowmill optimizer owns the weight, and a
    coalesced COO tensor otherwise. `sparse` combines with `scale_grad_by_freq`.
    """

    from_pretrained = _taking_arrays(torch.nn.Embedding.from_pretrained)

    def forward(self, input: Tensor) -> Tensor:
        if interception.is_active():
            return interception.look_up(self, input)
        if not torch.compiler.is_compiling() and self._is_quicker_in_torch(input):
            try:
                return torch.embedding(self._table_weight(), input)
            except (IndexError, RuntimeError):
                pass  # the lookup below says what is wrong, and where
        try:
            ids = input.reshape(-1, 1)
        except (AttributeError, RuntimeError):
            ids = None
        if ids is None:
            return self._forward_nested(input)
        try:
            rows = self._lookup(None, True, ids, None, None)
        except IndexError:
            layout = self._layout(self._table_weight(), None, True)
            inputs.check_values(layout, ids, None, len(ids), input.shape)
            raise
        return rows.view(*input.shape, rows.shape[1])

    def _is_quicker_in_torch(self, ids: Tensor) -> bool:
        """Return whether the call only copies a few plain rows, which is not worth a launch."""
        weight = self._parameters.get("weight")
        return (
            type(weight) is torch.nn.Parameter  # and so no decay is pending
            and not (weight.requires_grad and torch.is_grad_enabled())
            and type(ids) is Tensor
            and not (self._bits or self._remote or internals.is_tracing())
            and self.max_norm is None
            and ids.numel() <= _FEW_IDS
        )

    def _forward_nested(self, ids: Any) -> Tensor:
        inputs.check_integers("ids", ids)
        if not ids.is_nested:
            raise TypeError(f"ids must be a dense or a nested tensor, not {ids.layout}")
        if ids.layout is torch.jagged:
            rows = Embedding.forward(self, ids.values())
            return torch.nested.nested_tensor_from_jagged(
                rows, ids.offsets(), ids.lengths(), ids._ragged_idx
            )
        parts = ids.unbind()
        rows = Embedding.forward(self, torch.cat([part.flatten() for part in parts]))
        pieces = zip(parts, rows.split([part.numel() for part in parts]), strict=True)
        return torch.nested.as_nested_tensor([r.view(*p.shape, rows.shape[1]) for p, r in pieces])


def _unnest(
    ids: Any, offsets: Tensor | None, sample_weights: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    if offsets is not None:
        raise ValueError("nested ids carry their own offsets")
    if ids.layout is not torch.jagged or not ids.is_contiguous():
        raise TypeError("nested ids must be contiguous and have the jagged layout")
    if getattr(sample_weights, "layout", None) is torch.jagged:
        if sample_weights.shape != ids.shape:
            raise ValueError("nested sample weights must share the offsets of the ids")
        sample_weights = sample_weights.values()
    return ids.values(), ids.offsets(), sample_weights


class EmbeddingBag(_OneTable, torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` on compiled kernels, with the same arguments and `state_dict`.

    Gradients are as in `Embedding`. Every mode combines with `sparse`, `scale_grad_by_freq` and
    sample weights; a weighted mean is the weighted sum over the bag's length.
    """

    from_pretrained = _taking_arrays(torch.nn.EmbeddingBag.from_pretrained)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if interception.is_active():
            return interception.look_up(self, input, offsets, per_sample_weights)
        closed = self.include_last_offset
        if isinstance(input, Tensor) and input.is_nested:
            input, offsets, per_sample_weights = _unnest(input, offsets, per_sample_weights)
            closed = True
        return self._lookup(self.mode, closed, input, offsets, per_sample_weights)
