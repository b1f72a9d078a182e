"""Parts of one tensor as tensors with storages of their own, and who else shares a tensor's memory.

Savers take tensors on one storage for ties, and keep only one. A slice of a storage is another
storage on the same memory, so they keep all of those.

A slice holds only an address, and `share_memory_` moves a storage's memory from under it. So a
tensor that is to have such parts is first put on a slice itself, of a *root* that nobody can reach.
"""

import collections
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from rowmill.ops import internals
from rowmill.ops.state.commit import Commit

_ROOT = "_rowmill_root"  # on a slice, a weak reference to the storage that it was cut from


def _has_memory(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.numel() > 0 and not isinstance(tensor, internals.FakeTensor)


def _root(storage: torch.UntypedStorage) -> torch.UntypedStorage | None:
    """A slice that has moved to shared memory has left its root."""
    reference = getattr(storage, _ROOT, None)
    return None if reference is None or storage.is_shared() else reference()


def _on_slice(like: Tensor, root: torch.UntypedStorage) -> Tensor:
    """Return the elements of `like`, which lie in `root`, on a storage that holds just them."""
    span = 1 + sum((size - 1) * by for size, by in zip(like.shape, like.stride(), strict=True))
    start = like.data_ptr() - root.data_ptr()
    storage = root[start : start + span * like.element_size()]
    setattr(storage, _ROOT, weakref.ref(root))
    blank = torch.empty(0, dtype=like.dtype, device="cpu")
    return blank.set_(storage, 0, like.shape, like.stride())


def hide_root(tensor: Tensor) -> torch.UntypedStorage | None:
    """Return the storage that parts of `tensor` can safely be cut from, or None.

    Before torch 2.13 there is one only if no other tensor is on its storage.
    """
    if not _has_memory(tensor):
        return None
    storage = tensor.untyped_storage()
    if storage.is_shared():  # which never moves again
        return storage
    if (root := _root(storage)) is not None:
        return root
    if internals.swap_memory is not None:
        # The memory goes to a new root, and the storage takes over a slice of all of it.
        root, commit = torch.UntypedStorage(device="cpu"), Commit()
        whole = map(internals.slice_storage, [root], [slice(None)])
        commit.call(internals.swap_memory, root, storage)
        commit.call(next, map(internals.swap_memory, [storage], whole))
        commit.call(setattr, storage, _ROOT, weakref.ref(root))
        commit.run()
        return root
    if internals.storage_users(storage) > 1:
        return None
    with internals.inference_mode(tensor.is_inference()):
        tensor.data = _on_slice(tensor, storage)
    return storage


def separate_rows(tensor: Tensor, first: int, end: int) -> Tensor:
    """Return rows of `tensor` on a storage of their own: live if that is safe, and otherwise a
    copy.
    """
    if (first, end) == (0, len(tensor)):
        return tensor.detach()
    root, rows = hide_root(tensor), tensor.detach()[first:end].detach()
    if root is None or first == end:
        return rows if rows.is_meta else rows.clone()
    with internals.inference_mode(rows.is_inference()):
        rows.data = _on_slice(rows, root)  # it goes on sharing the version counter
    return rows


def sharing(tensor: Tensor, candidates: Iterable[Tensor]) -> list[Tensor]:
    """Return those of the candidates that share the memory of `tensor`."""

    def family(member: Tensor) -> int:
        storage = member.untyped_storage()
        root = _root(storage)
        return internals.storage_id(storage if root is None else root)

    own = family(tensor)
    return [other for other in candidates if other.layout is torch.strided and family(other) == own]


def has_other_users(tensors: Iterable[Tensor]) -> bool:
    """Return whether any tensor beside these, which are distinct and share memory, uses that
    memory.
    """
    storages: dict[int, torch.UntypedStorage] = {}
    users = collections.Counter[int]()
    for tensor in tensors:
        storage: torch.UntypedStorage | None = tensor.untyped_storage()
        while storage is not None:
            users[number := internals.storage_id(storage)] += 1
            if number in storages:
                break
            storages[number], storage = storage, _root(storage)
    return any(internals.storage_users(storages[number]) > users[number] for number in storages)
