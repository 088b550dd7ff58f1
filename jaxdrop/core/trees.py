"""A tree's leaves by name, such as `layer_0/kernel`, and which of them are kernels."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp


def name_of(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def flatten(tree: Any) -> dict[str, Any]:
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def unflatten(like: Any, leaves: Mapping[str, Any]) -> Any:
    """The inverse of `flatten`, for a tree of the same structure as `like`."""
    return jax.tree.map_with_path(lambda path, _: leaves[name_of(path)], like)


def is_kernel(name: str, weight: Any) -> bool:
    """Any weight with two or more axes, but for a `bias` or a norm's `scale`."""
    return jnp.ndim(weight) > 1 and name.rpartition("/")[2] not in ("bias", "scale")


def kernels(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, w: is_kernel(name_of(path), w), params)


def nodes_of(kind: Any, tree: Any) -> list[Any]:
    """The outermost nodes of a type, such as one rule's state within a chain's."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def nbytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
