"""The forward and backward pass of a ReLU MLP or an ensemble of them, with or without LayerNorm; and Adam's step."""

from typing import NamedTuple

import numpy as np
from numba import njit

from volery.common.spec import Array
from volery.learner.backend.cpu.product import (
    COLUMNS,
    as_left,
    as_right,
    product,
    transposed_as_left,
    transposed_as_right,
)

_ANY_ORDER = {"reassoc", "contract"}  # lets sums be vectorised, and still honours NaN
_EPSILON = 1e-5  # as in torch's LayerNorm


class MLPWeights(NamedTuple):
    """An MLP's parameters or their gradients, with an array for each layer. The last layer is computed in fp32."""

    weights: tuple[Array, ...]
    """[members, out, in]"""
    biases: tuple[Array, ...]
    """[members, out]. So are gains and shifts, which are empty for a layer without LayerNorm."""
    gains: tuple[Array, ...]
    shifts: tuple[Array, ...]


class SavedActivations(NamedTuple):
    """What the forward pass leaves for the backward pass. Without LayerNorm the last two have no rows."""

    hidden: Array
    """[members, depth, B, width]. So is `normalised`."""
    normalised: Array
    scales: Array
    """[members, depth, B]"""


@njit(cache=True)
def forward(x: Array, layers: MLPWeights, saved: SavedActivations, output: Array, precision: Array) -> None:
    """Fills `saved` and `output`, [members, B, out], from x, [B, in]."""
    weights, biases, gains, shifts = layers
    first = as_left(x, precision)
    members, depth = saved.hidden.shape[:2]
    for member in range(members):
        hidden, normalised = saved.hidden[member], saved.normalised[member]
        for layer in range(depth):
            inputs = as_left(hidden[layer - 1], precision) if layer else first
            floor, result = (-np.inf, normalised[layer]) if normalised.size else (0.0, hidden[layer])
            product(
                inputs, transposed_as_right(weights[layer][member], precision), biases[layer][member], floor, result
            )
            if normalised.size:
                scales = saved.scales[member, layer]
                _normalise(result, scales, gains[layer][member], shifts[layer][member], hidden[layer])
        _output(hidden[depth - 1], weights[depth][member], biases[depth][member], output[member])


@njit(cache=True)
def backward(
    grad_output: Array,
    x: Array,
    layers: MLPWeights,
    saved: SavedActivations,
    grad_x: Array,
    grads: MLPWeights,
    precision: Array,
) -> None:
    """Adds the input's gradient to `grad_x`, and writes the parameters' to `grads`. Pass empty arrays to skip
    either."""
    members, depth, count, width = saved.hidden.shape
    needs_weight_grads = grads.weights[0].size > 0
    padded = -(-x.shape[1] // COLUMNS) * COLUMNS
    zeros = np.zeros(max(width, padded), np.float32)
    gradient, spare = np.empty((count, width), np.float32), np.empty((count, width), np.float32)
    for member in range(members):
        hidden, normalised = saved.hidden[member], saved.normalised[member]
        _output_input_grad(grad_output[member], layers.weights[depth][member], gradient)
        if needs_weight_grads:
            _output_weight_grads(
                grad_output[member], hidden[-1], grads.weights[depth][member], grads.biases[depth][member]
            )
        for layer in range(depth - 1, -1, -1):
            _relu_input_grad(gradient, hidden[layer])
            if normalised.size:
                if needs_weight_grads:
                    _norm_weight_grads(
                        gradient, normalised[layer], grads.gains[layer][member], grads.shifts[layer][member]
                    )
                _norm_input_grad(gradient, normalised[layer], saved.scales[member, layer], layers.gains[layer][member])
            if needs_weight_grads:
                _sum_rows(gradient, grads.biases[layer][member])
                result = grads.weights[layer][member] if layer else np.empty((width, padded), np.float32)
                inputs = hidden[layer - 1] if layer else x
                product(transposed_as_left(gradient, precision), as_right(inputs, precision), zeros, -np.inf, result)
                if not layer:
                    grads.weights[0][member].fill(0)
                    _add_columns(result, grads.weights[0][member])
            if layer or grad_x.size:
                result = spare if layer else np.empty((count, padded), np.float32)
                product(
                    as_left(gradient, precision),
                    as_right(layers.weights[layer][member], precision),
                    zeros,
                    -np.inf,
                    result,
                )
                gradient, spare = spare, gradient
                if not layer:
                    _add_columns(result, grad_x)


@njit(cache=True, fastmath=_ANY_ORDER, error_model="numpy")
def _normalise(rows: Array, scales: Array, gain: Array, shift: Array, activations: Array) -> None:
    """Normalises `rows` in place, and writes the result of the gain, the shift and the ReLU to `activations`."""
    count = np.float32(len(gain))
    for i in range(len(rows)):
        row, target = rows[i], activations[i]
        mean = square = np.float32(0)
        for j in range(len(row)):
            mean += row[j]
        mean /= count
        for j in range(len(row)):
            square += (row[j] - mean) * (row[j] - mean)
        scales[i] = scale = np.float32(1) / np.sqrt(square / count + np.float32(_EPSILON))
        for j in range(len(row)):
            row[j] = (row[j] - mean) * scale
        for j in range(len(row)):
            value = row[j] * gain[j] + shift[j]
            target[j] = np.float32(0) if value < 0 else value  # keeps a NaN


@njit(cache=True, fastmath=_ANY_ORDER, error_model="numpy")
def _norm_input_grad(gradient: Array, normalised: Array, scales: Array, gain: Array) -> None:
    count = np.float32(len(gain))
    for i in range(len(gradient)):
        row, unit, scale = gradient[i], normalised[i], scales[i]
        mean = along = np.float32(0)
        for j in range(len(row)):
            mean += row[j] * gain[j]
            along += row[j] * gain[j] * unit[j]
        mean, along = mean / count, along / count
        for j in range(len(row)):
            row[j] = scale * (row[j] * gain[j] - mean - unit[j] * along)


@njit(cache=True, fastmath=_ANY_ORDER)
def _norm_weight_grads(gradient: Array, normalised: Array, grad_gain: Array, grad_shift: Array) -> None:
    _sum_rows(gradient, grad_shift)
    grad_gain.fill(0)
    for i in range(len(gradient)):
        for j in range(len(grad_gain)):
            grad_gain[j] += gradient[i, j] * normalised[i, j]


@njit(cache=True, fastmath=_ANY_ORDER)
def _output(inputs: Array, weight: Array, bias: Array, output: Array) -> None:
    for i in range(len(inputs)):
        for unit in range(len(weight)):
            total = bias[unit]
            for j in range(inputs.shape[1]):
                total += inputs[i, j] * weight[unit, j]
            output[i, unit] = total


@njit(cache=True, fastmath=_ANY_ORDER)
def _output_input_grad(grad_output: Array, weight: Array, grad_inputs: Array) -> None:
    for i in range(len(grad_inputs)):
        grad_inputs[i].fill(0)
        for unit in range(len(weight)):
            factor = grad_output[i, unit]
            for j in range(weight.shape[1]):
                grad_inputs[i, j] += factor * weight[unit, j]


@njit(cache=True, fastmath=_ANY_ORDER)
def _output_weight_grads(grad_output: Array, inputs: Array, grad_weight: Array, grad_bias: Array) -> None:
    _sum_rows(grad_output, grad_bias)
    grad_weight.fill(0)
    for i in range(len(inputs)):
        for unit in range(len(grad_weight)):
            factor = grad_output[i, unit]
            for j in range(inputs.shape[1]):
                grad_weight[unit, j] += factor * inputs[i, j]


@njit(cache=True)
def _relu_input_grad(gradient: Array, activations: Array) -> None:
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


@njit(cache=True, error_model="numpy")
def adam(master: Array, gradient: Array, mean: Array, square: Array, steps: Array, rate: Array, epsilon: float) -> None:
    """One Adam step, in place. `steps`, which includes this one, and the learning `rate` are 0-d arrays."""
    size = np.float32(rate.item() / (1 - 0.9 ** np.float64(steps.item())))
    correction = np.float32(1 / np.sqrt(1 - 0.999 ** np.float64(steps.item())))
    for i in range(len(master)):
        mean[i] = first = mean[i] + np.float32(0.1) * (gradient[i] - mean[i])
        square[i] = second = np.float32(0.999) * square[i] + np.float32(0.001) * gradient[i] * gradient[i]
        master[i] -= size * first / (np.sqrt(second) * correction + np.float32(epsilon))
