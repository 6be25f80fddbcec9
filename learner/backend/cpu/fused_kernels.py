"""The forward and backward pass of one MLP on one block of rows, and Adam's step."""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from volery.common.spec import Array
from volery.learner.backend.cpu.product import (
    COLUMNS,
    TILE_ROWS,
    as_left,
    as_right,
    product,
    transposed_as_left,
    transposed_as_right,
)

_ANY_ORDER = {"reassoc", "contract"}  # lets sums be vectorised, and still honours NaN
_EPSILON = 1e-5  # as in torch's LayerNorm
ACTIVATIONS = "relu", "elu", "tanh"
"""The kernels take an activation's index. Only the first may follow a LayerNorm."""
_RELU, _ELU = 0, 1


class MLPWeights(NamedTuple):
    """An MLP's parameters or their gradients, with an array for each layer. The last layer is computed in fp32."""

    weights: tuple[Array, ...]
    """[out, in]"""
    biases: tuple[Array, ...]
    """[out]. So are gains and shifts, which are empty for a layer without LayerNorm."""
    gains: tuple[Array, ...]
    shifts: tuple[Array, ...]


class SavedActivations(NamedTuple):
    """What the forward pass leaves for the backward pass. Without LayerNorm the last two have no rows."""

    hidden: Array
    """[depth, B, width]. So is `normalised`."""
    normalised: Array
    scales: Array
    """[depth, B]"""


@njit(cache=True, nogil=True)
def forward(
    x: Array,
    layers: MLPWeights,
    activation: int,
    saved: SavedActivations,
    output: Array,
    precision: Array,
    starts: Array,
) -> None:
    """Fills `saved` and `output`, [B, out], from x, [B, in]. `starts` is explained by `threads.Kernel`."""
    starts[0] += 1
    weights, biases, gains, shifts = layers
    hidden, normalised, scales = saved
    floor = 0.0 if activation == _RELU and not normalised.size else -np.inf
    for layer in range(len(hidden)):
        inputs = as_left(hidden[layer - 1] if layer else x, precision)
        result = normalised[layer] if normalised.size else hidden[layer]
        product(inputs, transposed_as_right(weights[layer], precision), biases[layer], floor, result)
        if normalised.size:
            _normalise(result, scales[layer], gains[layer], shifts[layer], hidden[layer])
        elif activation != _RELU:
            _activate(result.reshape(-1), activation)
    _output(hidden[-1], weights[-1], biases[-1], output)


@njit(cache=True, nogil=True)
def backward(
    grad_output: Array,
    x: Array,
    layers: MLPWeights,
    activation: int,
    saved: SavedActivations,
    grad_x: Array,
    grads: MLPWeights,
    precision: Array,
    starts: Array,
) -> None:
    """Writes the input's gradient to `grad_x`, and the parameters' to `grads`. Pass empty arrays to skip either."""
    starts[0] += 1
    hidden, normalised, scales = saved
    depth, count, width = hidden.shape
    needs_weight_grads = grads.weights[0].size > 0
    padded = -(-x.shape[1] // COLUMNS) * COLUMNS
    zeros = np.zeros(max(width, padded), np.float32)
    gradient, spare = np.empty((count, width), np.float32), np.empty((count, width), np.float32)
    product(grad_output, layers.weights[-1], zeros, -np.inf, gradient)
    if needs_weight_grads:
        _output_weight_grads(grad_output, hidden[-1], grads.weights[-1], grads.biases[-1])
    for layer in range(depth - 1, -1, -1):
        _activation_input_grad(gradient.reshape(-1), hidden[layer].reshape(-1), activation)
        if normalised.size:
            if needs_weight_grads:
                _norm_weight_grads(gradient, normalised[layer], grads.gains[layer], grads.shifts[layer])
            _norm_input_grad(gradient, normalised[layer], scales[layer], layers.gains[layer])
        if needs_weight_grads:
            _sum_rows(gradient, grads.biases[layer])
            result = grads.weights[layer] if layer else np.empty((width, padded), np.float32)
            inputs = as_right(hidden[layer - 1] if layer else x, precision)
            product(transposed_as_left(gradient, precision), inputs, zeros, -np.inf, result)
            if not layer:
                _copy_columns(result, grads.weights[0])
        if layer or grad_x.size:
            result = spare if layer else np.empty((count, padded), np.float32)
            product(as_left(gradient, precision), as_right(layers.weights[layer], precision), zeros, -np.inf, result)
            gradient, spare = spare, gradient
            if not layer:
                _copy_columns(result, grad_x)


@njit(inline="always")
def _expm1(x: Any) -> Any:
    """exp(x) - 1 to float32's precision, for |x| up to 40. Unlike libm's, it can be vectorised."""
    whole = np.float32(12_582_912)  # adding it rounds to an integer, which is left in the lowest bits
    rounded = np.float32(x * np.float32(1.44269504) + whole)
    power = np.int32((rounded.view(np.int32) << 23) + 0x3F800000).view(np.float32)
    rest = x - (rounded - whole) * np.float32(0.693359375) + (rounded - whole) * np.float32(2.12194440e-4)
    series = np.float32(1 / 120) + rest * (np.float32(1 / 720) + rest * np.float32(1 / 5040))
    series = np.float32(1 / 2) + rest * (np.float32(1 / 6) + rest * (np.float32(1 / 24) + rest * series))
    return power * (rest + rest * rest * series) + (power - np.float32(1))


@njit(cache=True, fastmath={"contract"}, error_model="numpy")
def _activate(values: Array, activation: int) -> None:
    """ELU or tanh, in place. Both keep a NaN."""
    low, high = np.float32(-20), np.float32(20)
    if activation == _ELU:
        for i in range(len(values)):
            x = values[i]
            below_zero = _expm1(low if x < low else x)
            values[i] = x if x > 0 else below_zero
    else:
        for i in range(len(values)):
            x = values[i]
            grown = _expm1(np.float32(2) * (low if x < low else high if x > high else x))
            values[i] = grown / (grown + np.float32(2))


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
    """Four rows at a time, so that their sums do not wait for one another."""
    for i in range(0, len(inputs), 4):
        first, second, third, fourth = inputs[i], inputs[i + 1], inputs[i + 2], inputs[i + 3]
        for unit in range(len(weight)):
            a = b = c = d = np.float32(0)
            for j in range(len(first)):
                factor = weight[unit, j]
                a, b, c, d = (
                    a + first[j] * factor,
                    b + second[j] * factor,
                    c + third[j] * factor,
                    d + fourth[j] * factor,
                )
            for row, total in enumerate((a, b, c, d)):
                output[i + row, unit] = total + bias[unit]


@njit(cache=True, fastmath=_ANY_ORDER)
def _output_weight_grads(grad_output: Array, inputs: Array, grad_weight: Array, grad_bias: Array) -> None:
    _sum_rows(grad_output, grad_bias)
    tiled = len(grad_weight) - len(grad_weight) % TILE_ROWS
    product(grad_output.T, inputs, np.zeros(inputs.shape[1], np.float32), -np.inf, grad_weight[:tiled])
    grad_weight[tiled:].fill(0)
    for i in range(len(inputs)):
        for unit in range(tiled, len(grad_weight)):
            factor = grad_output[i, unit]
            for j in range(inputs.shape[1]):
                grad_weight[unit, j] += factor * inputs[i, j]


@njit(cache=True)
def _activation_input_grad(gradient: Array, outputs: Array, activation: int) -> None:
    one = np.float32(1)
    if activation == _RELU:
        for i in range(len(gradient)):
            gradient[i] *= np.float32(outputs[i] > 0)
    elif activation == _ELU:
        for i in range(len(gradient)):
            gradient[i] *= one if outputs[i] > 0 else outputs[i] + one
    else:
        for i in range(len(gradient)):
            gradient[i] *= one - outputs[i] * outputs[i]


@njit(cache=True)
def _sum_rows(matrix: Array, total: Array) -> None:
    total.fill(0)
    for i in range(len(matrix)):
        for j in range(len(total)):
            total[j] += matrix[i, j]


@njit(cache=True)
def _copy_columns(padded: Array, target: Array) -> None:
    for i in range(len(target)):
        for j in range(target.shape[1]):
            target[i, j] = padded[i, j]


@njit(cache=True, error_model="numpy")
def adam(master: Array, gradient: Array, mean: Array, square: Array, steps: Array, rate: Array, epsilon: float) -> None:
    """One Adam step, in place. `steps`, which includes this one, and the learning `rate` are 0-d arrays."""
    size = np.float32(rate.item() / (1 - 0.9 ** np.float64(steps.item())))
    correction = np.float32(1 / np.sqrt(1 - 0.999 ** np.float64(steps.item())))
    for i in range(len(master)):
        mean[i] = first = mean[i] + np.float32(0.1) * (gradient[i] - mean[i])
        square[i] = second = np.float32(0.999) * square[i] + np.float32(0.001) * gradient[i] * gradient[i]
        master[i] -= size * first / (np.sqrt(second) * correction + np.float32(epsilon))
