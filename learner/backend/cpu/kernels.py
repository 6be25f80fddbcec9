"""The two passes of a ReLU perceptron, for each member of an ensemble in turn.

`weights` and `biases` hold one array for each layer, [members, out, in] and [members, out]. The last layer is
computed in fp32. `hidden` is [members, depth, B, width].
"""

import numpy as np
from numba import njit

from volery.common.spec import Array
from volery.learner.backend.cpu.product import COLUMNS, pair_columns, pair_rows, product, transposed

Layers = tuple[Array, ...]
_ANY_ORDER = {"reassoc", "contract"}  # lets sums be vectorised, and still honours NaN


@njit(cache=True)
def forward(x: Array, weights: Layers, biases: Layers, hidden: Array, output: Array) -> None:
    """Fills `hidden` and `output`, [members, B, out], from x, [B, in]."""
    x_pairs = pair_columns(x)
    members, depth = hidden.shape[:2]
    for member in range(members):
        for layer in range(depth):
            inputs = pair_columns(hidden[member, layer - 1]) if layer else x_pairs
            weight = transposed(pair_columns(weights[layer][member]))
            product(inputs, weight, biases[layer][member], 0.0, hidden[member, layer])
        _output(hidden[member, depth - 1], weights[depth][member], biases[depth][member], output[member])


@njit(cache=True)
def backward(
    of_output: Array, x: Array, weights: Layers, hidden: Array, of_x: Array, of_weights: Layers, of_biases: Layers
) -> None:
    """Adds to the gradient `of_x`, and fills `of_weights` and `of_biases`. Pass empty arrays for those not wanted."""
    members, depth, count, width = hidden.shape
    learning = of_weights[0].size > 0
    padded = -(-x.shape[1] // COLUMNS) * COLUMNS
    zeros = np.zeros(max(width, padded), np.float32)
    gradient = np.empty((count, width), np.float32)
    for member in range(members):
        _through_output(of_output[member], weights[depth][member], gradient)
        if learning:
            _of_output(of_output[member], hidden[member, -1], of_weights[depth][member], of_biases[depth][member])
        for layer in range(depth - 1, -1, -1):
            _through_relu(gradient, hidden[member, layer])
            if learning:
                _sum_rows(gradient, of_biases[layer][member])
                result = of_weights[layer][member] if layer else np.empty((width, padded), np.float32)
                inputs = hidden[member, layer - 1] if layer else x
                product(pair_rows(gradient).T, pair_rows(inputs), zeros, -np.inf, result)
                if not layer:
                    of_weights[0][member].fill(0)
                    _add_columns(result, of_weights[0][member])
            if layer or of_x.size:
                result = gradient if layer else np.empty((count, padded), np.float32)
                product(pair_columns(gradient), pair_rows(weights[layer][member]), zeros, -np.inf, result)
                if not layer:
                    _add_columns(result, of_x)


@njit(cache=True, fastmath=_ANY_ORDER)
def _output(inputs: Array, weight: Array, bias: Array, output: Array) -> None:
    for i in range(len(inputs)):
        for unit in range(len(weight)):
            total = bias[unit]
            for j in range(inputs.shape[1]):
                total += inputs[i, j] * weight[unit, j]
            output[i, unit] = total


@njit(cache=True, fastmath=_ANY_ORDER)
def _through_output(of_output: Array, weight: Array, of_inputs: Array) -> None:
    for i in range(len(of_inputs)):
        of_inputs[i].fill(0)
        for unit in range(len(weight)):
            factor = of_output[i, unit]
            for j in range(weight.shape[1]):
                of_inputs[i, j] += factor * weight[unit, j]


@njit(cache=True, fastmath=_ANY_ORDER)
def _of_output(of_output: Array, inputs: Array, of_weight: Array, of_bias: Array) -> None:
    _sum_rows(of_output, of_bias)
    of_weight.fill(0)
    for i in range(len(inputs)):
        for unit in range(len(of_weight)):
            factor = of_output[i, unit]
            for j in range(inputs.shape[1]):
                of_weight[unit, j] += factor * inputs[i, j]


@njit(cache=True)
def _through_relu(gradient: Array, activations: Array) -> None:
    for i in range(len(gradient)):
        for j in range(gradient.shape[1]):
            gradient[i, j] *= np.float32(activations[i, j] > 0)


@njit(cache=True)
def _sum_rows(matrix: Array, total: Array) -> None:
    total.fill(0)
    for i in range(len(matrix)):
        for j in range(len(total)):
            total[j] += matrix[i, j]


@njit(cache=True)
def _add_columns(padded: Array, total: Array) -> None:
    for i in range(len(total)):
        for j in range(total.shape[1]):
            total[i, j] += padded[i, j]
