"""The perceptron of Miyato et al. (2016). Unlike the built-in one, it normalises its logits too."""

import jax
from flax import linen as nn

import jaxdrop as jd


class Perceptron(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = x.reshape(len(x), -1)
        for i, width in enumerate(self.widths):
            x = nn.Dense(width, use_bias=False)(nn.relu(x) if i else x)
            x = nn.BatchNorm(use_running_average=not train)(x)
        return x


def net(data: jd.Dataset) -> nn.Module:
    return Perceptron((1200, 600, 300, 150, data.num_classes))
