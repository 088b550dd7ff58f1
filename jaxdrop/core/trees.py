"""A tree's leaves by name, such as `layer_0/kernel`, and which of them are kernels."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

# What attention's projections into heads are called: query, k_proj, wv, qkv and the like.
_INTO_HEADS = re.compile(r"(w_?|to_)?(q|k|v|kv|qkv|query|key|value)(_?(proj\w*|linear|dense))?")


def name_of(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def flatten(tree: Any) -> dict[str, Any]:
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def unflatten(like: Any, leaves: Mapping[str, Any]) -> Any:
    """The inverse of `flatten`, for a tree of the same structure as `like`."""
    return jax.tree.map_with_path(lambda path, _: leaves[name_of(path)], like)


def layer_and_leaf(name: str) -> tuple[str, str]:
    """A weight that Flax has boxed with its partitioning lies one level down, at `value`."""
    unboxed = re.sub(r"\b(kernel|bias|scale)/value$", r"\1", name)
    layer, _, leaf = unboxed.rpartition("/")
    return layer, leaf


def is_kernel(name: str, weight: Any) -> bool:
    """Any weight with two or more axes, but for a `bias` or a norm's `scale`."""
    return jnp.ndim(weight) > 1 and layer_and_leaf(name)[1] not in ("bias", "scale")


def incoming_axes(params: Any) -> dict[str, tuple[int, ...]]:
    """For each kernel, the axes along which one unit's incoming weights lie.

    A kernel is `[*stacked, *incoming, *units]`, and its bias `[*stacked, *units]`. Without a bias,
    the last axis holds the units, or the last two in a projection into attention's heads.

    >>> incoming_axes({"kernel": jnp.ones((16, 8, 4)), "bias": jnp.ones((8, 4))})
    {'kernel': (0,)}
    >>> incoming_axes({"kernel": jnp.ones((16, 8, 4)), "bias": jnp.ones(4)})
    {'kernel': (0, 1)}
    """
    weights = flatten(params)
    shapes = {layer_and_leaf(name): jnp.shape(weight) for name, weight in weights.items()}
    found = {}
    for name in (name for name, weight in weights.items() if is_kernel(name, weight)):
        layer, leaf = layer_and_leaf(name)
        kernel, bias = shapes[layer, leaf], shapes.get((layer, "bias"), ())
        heads = leaf == "kernel" and _projects_into_heads(layer, shapes)
        # Equal sizes can make a bias fit in two ways, and then the layer's name decides.
        likeliest = 2 if heads else 1
        stacked, units = 0, likeliest
        if leaf == "kernel" and len(kernel) > len(bias):
            for count in sorted(range(1, len(bias) + 1), key=lambda count: count != likeliest):
                if kernel[: len(bias) - count] + kernel[-count:] == bias:
                    stacked, units = len(bias) - count, count
                    break
        found[name] = tuple(range(stacked, len(kernel) - units))
    return found


def _projects_into_heads(layer: str, shapes: Mapping[tuple[str, str], tuple[int, ...]]) -> bool:
    """Convolutions are called query too, but they end in channels, not in `[heads, depth]`."""
    parent, _, name = layer.rpartition("/")
    kernel = shapes[layer, "kernel"]
    if len(kernel) < 3 or not _INTO_HEADS.fullmatch(name.lower()):
        return False
    beside = [
        shape
        for (other, leaf), shape in shapes.items()
        if leaf == "kernel" and other != layer and other.rpartition("/")[0] == parent
    ]
    if any(shape[-3:-1] == kernel[-2:] and shape != kernel for shape in beside):
        return True  # The output projection takes those two axes.
    # A first axis that is shorter than the heads' is a convolution's window, or a scan's stack.
    return len(kernel) == 3 and kernel[0] >= kernel[1] and kernel[0] > 1


def kernels(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, w: is_kernel(name_of(path), w), params)


def nodes_of(kind: Any, tree: Any) -> list[Any]:
    """The outermost nodes of a type, such as one rule's state within a chain's."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def nbytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
