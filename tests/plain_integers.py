"""An interpreter on Python integers, written from docs/integers.md. NumPy only holds and moves them, as objects."""

import itertools
import math
import operator

import numpy as np

RELATIONS = dict(
    zip(("<", "<=", ">", ">=", "==", "!="), map(vars(operator).get, ["lt", "le", "gt", "ge", "eq", "ne"]), strict=True)
)


def whole(array):
    assert np.asarray(array).dtype.kind in "iub"
    return np.asarray(array).astype(np.int64).astype(object)


def rounded(total, divisor):
    quotient, rest = divmod(total, divisor)
    return quotient + (2 * rest > divisor or (2 * rest == divisor and quotient % 2 == 1))


def narrowed(total, shift, zero_point, low, high, divisor=1, binary=False):
    def one(total, shift, divisor):
        assert type(total) is int
        assert abs(total) < 2**63
        if binary:
            return 1 if total >= 0 else -1
        return min(max(rounded(total, divisor << shift) + zero_point, low), high)

    return np.frompyfunc(one, 3, 1)(total, shift, divisor)


def padded(x, widths, fill):
    result = np.full([size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)], fill, object)
    result[tuple(slice(before, before + size) for size, (before, _) in zip(x.shape, widths, strict=True))] = x
    return result


def taps(x, size, attrs, fill):
    """For each position in the window, the values that it meets."""
    stride, dilation = attrs["stride"], attrs.get("dilation", (1, 1))
    extents = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    padding = [(0, 0)] * len(size) if attrs["padding"] == "valid" else attrs["padding"]
    if padding == "same":
        triples = zip(x.shape[1:-1], stride, extents, strict=True)
        missing = [max((-(-n // s) - 1) * s + extent - n, 0) for n, s, extent in triples]
        padding = [(total // 2, total - total // 2) for total in missing]
    x = padded(x, [(0, 0), *padding, (0, 0)], fill)
    for position in itertools.product(*map(range, size)):
        axes = zip(position, dilation, x.shape[1:-1], extents, stride, strict=True)
        yield position, x[(slice(None), *(slice(p * d, p * d + n - e + 1, s) for p, d, n, e, s in axes))]


def convolved(x, weight, attrs):
    groups, total = attrs["groups"], 0
    for position, tap in taps(x, weight.shape[:-2], attrs, 0):
        pairs = zip(np.split(tap, groups, -1), np.split(weight[position], groups, -1), strict=True)
        total = total + np.concatenate([np.dot(part, kernel) for part, kernel in pairs], -1)
    return total


def interpolation_weights(n, m, coordinates):
    """A matrix (m, n) of whole numbers, and what each of its rows adds up to."""
    step, start, divisor = {
        "half_pixel": (2 * n, n - m, 2 * m),
        "align_corners": (n - 1, 0, max(m - 1, 1)),
        "asymmetric": (n, 0, m),
    }[coordinates]
    positions = [min(max(step * i + start, 0), (n - 1) * divisor) for i in range(m)]
    return whole([[max(divisor - abs(p - j * divisor), 0) for j in range(n)] for p in positions]), divisor


def lstm(attrs, arrays, x, h=None, c=None):
    def narrow(place, total):
        return narrowed(total, arrays[f"{place}_shift"], *attrs[place]) - attrs[place][0]

    def look_up(table, x, source, result):
        return arrays[table][(x + attrs[source][0] - attrs[source][1]).astype(int)] - attrs[result][0]

    weight, recurrent = (arrays[name] - arrays[f"{name}_zero_point"] for name in ("weight", "recurrent"))
    if h is None:
        h = c = np.full((len(x), len(recurrent)), 0, object)
    to_gates, to_cell, outputs = arrays["gates_multiplier"], arrays["cell_multiplier"], []
    for time in range(x.shape[1]):
        row = 1 if time else 2
        from_x = np.dot(x[:, time], weight) + arrays["bias"]
        gates = narrow("gates", from_x * to_gates[0] + np.dot(h, recurrent) * to_gates[row])
        i, f, _, o = np.split(look_up("sigmoid_table", gates, "gates", "sigmoid"), 4, -1)
        g = np.split(look_up("tanh_table", gates, "gates", "tanh"), 4, -1)[2]
        c = narrow("cell", i * g * to_cell[0] + f * c * to_cell[row])
        h = narrow("output", o * look_up("cell_table", c, "cell", "tanh") * arrays["output_multiplier"][0])
        outputs.append(h)
    return np.stack(outputs, 1) + attrs["output"][0], c + attrs["cell"][0]


def gru(attrs, arrays, x, h=None):
    def narrow(place, total):
        return narrowed(total, arrays[f"{place}_shift"], *attrs[place]) - attrs[place][0]

    def look_up(name, x, source):
        return arrays[f"{name}_table"][(x + attrs[source][0] - attrs[source][1]).astype(int)] - attrs[name][0]

    weight, recurrent = (arrays[name] - arrays[f"{name}_zero_point"] for name in ("weight", "recurrent"))
    h, cut, outputs = np.full((len(x), len(recurrent)), 0, object) if h is None else h, 2 * len(recurrent), []
    to_gates, to_new, to_output = (arrays[f"{place}_multiplier"] for place in ("gates", "candidate", "output"))
    for time in range(x.shape[1]):
        k, a, b = 1 if time else 2, np.dot(x[:, time], weight) + arrays["bias"], np.dot(h, recurrent)
        gates = narrow("gates", a[:, :cut] * to_gates[0] + b[:, :cut] * to_gates[k] + arrays["gates_offset"])
        r, z = np.split(look_up("sigmoid", gates, "gates"), 2, -1)[:: -1 if attrs["update_first"] else 1]
        candidate = narrow("candidate", a[:, cut:] * to_new[0] + r * b[:, cut:] * to_new[k] + r * to_new[3])
        n = look_up("tanh", candidate, "candidate")
        outputs.append(h := narrow("output", n * to_output[0] + z * h * to_output[k] - z * n * to_output[3]))
    return [np.stack(outputs, 1) + attrs["output"][0]]


def logarithm(total):
    result = total.bit_length() - 1
    m = total * 2**30 >> result
    for _ in range(20):
        m, result = m * m >> 30, 2 * result
        if m >= 2**31:
            m, result = m // 2, result + 1
    return result


def over_root(deviation, variance):
    p = (62 - variance.bit_length()) // 2
    return min(max(rounded(deviation * (2**51 // math.isqrt(variance * 4**p)), 2 ** (31 - p)), -(2**31)), 2**31)


def group_normalized(x, attrs):
    groups = x.reshape(len(x), -1, attrs["groups"], x.shape[-1] // attrs["groups"])
    n, total = groups.shape[1] * groups.shape[3], groups.sum((1, 3), keepdims=True)
    c = each(rounded, total, n)
    f = each(rounded, (total - n * c) * 2**14, n)
    variance = np.maximum(((groups - c) ** 2).sum((1, 3), keepdims=True) * 2**28 // n - f**2, 0) + attrs["eps"]
    return each(over_root, (groups - c) * 2**14 - f, variance).reshape(x.shape)


def attention_weights(attrs, arrays, q, k, v, *others):
    terms = np.matmul(q, np.swapaxes(k, -1, -2)), *others
    scores = sum(term * m for term, m in zip(terms, arrays["score_multiplier"], strict=False))
    seen = np.broadcast_to(others[-1] != 0 if attrs["has_mask"] else True, scores.shape)
    seen = seen & np.tri(*scores.shape[-2:], dtype=bool) if attrs["causal"] else seen
    weights, table = np.zeros(scores.shape, object), arrays["table"]
    for row in np.ndindex(scores.shape[:-1]):
        keys = np.flatnonzero(seen[row] | (attrs["unseen"] == "unmasked" and not seen[row].any()))
        for key in keys:
            d = rounded(scores[row][keys].max() - scores[row][key], 2 ** int(arrays["score_shift"]))
            weight = table[min(d // 512 if "fine_table" in arrays else d, len(table) - 1)]
            weights[(*row, key)] = (
                rounded(weight * arrays["fine_table"][d % 512], 2**24) if "fine_table" in arrays else weight
            )
        if not len(keys) and attrs["unseen"] == "even":
            weights[row] = table[0]
    return weights


def new_size(attrs, inputs, axis):
    if len(inputs) > 1:
        return inputs[1].shape[axis]
    return attrs["size"][axis - 1] if attrs["size"] else attrs["factor"][axis - 1] * inputs[0].shape[axis]


def nearest(n, m, coordinates):
    i, f = np.arange(m, dtype=np.float32), np.float32
    if coordinates == "align_corners":
        return np.minimum(np.float64(i * (f(n - 1) / f(max(m - 1, 1)))) + 0.5, n - 1).astype(int)
    return np.minimum((i + f(coordinates == "half_pixel") / 2) * (f(n) / f(m)), n - 1).astype(int)


def block_places(coarse, attrs):
    """For each value of the fine tensor, its index in the coarse one."""
    block, area = attrs["block"], math.prod(attrs["block"])
    depth = coarse[-1] // area
    batch, *pixel, k = np.indices((coarse[0], *np.multiply(coarse[1:-1], block), depth))
    inner = np.ravel_multi_index([i % size for i, size in zip(pixel, block, strict=True)], block)
    channel = k * area + inner if attrs["order"] == "CRD" else inner * depth + k
    return (batch, *(i // size for i, size in zip(pixel, block, strict=True)), channel)


def moved(op, attrs, codes):
    x = codes[0]
    match op:
        case "reshape":
            terms = [(axis, 1, 1) if size is None else size for axis, size in enumerate(attrs["shape"])]
            return x.reshape([x.shape[t[0]] * t[1] // t[2] if np.ndim(t) else t for t in terms])
        case "flip":
            return np.flip(x, attrs["axis"])
        case "depth_to_space":
            return x[block_places(x.shape, attrs)]
        case "space_to_depth":
            sizes = np.floor_divide(x.shape[1:-1], attrs["block"])
            y = np.empty((len(x), *sizes, x.shape[-1] * math.prod(attrs["block"])), object)
            y[block_places(y.shape, attrs)] = x
            return y
        case "channel_shuffle":
            return x[..., np.arange(x.shape[-1]).reshape(attrs["groups"], -1).T.ravel()]
        case "resize_nearest":
            for axis in (1, 2):
                x = x.take(nearest(x.shape[axis], new_size(attrs, codes, axis), attrs["coordinates"]), axis)
            return x
        case "take" | "take_along":
            return (np.take if op == "take" else np.take_along_axis)(x, codes[1].astype(int), attrs["axis"])
        case "argmax":
            return whole(x.argmax(attrs["axis"], keepdims=attrs["keepdims"]))
        case "logical_and" | "logical_or" | "logical_not":
            return whole(getattr(np, op)(*(item.astype(bool) for item in codes)))
        case "where":
            return np.where(x.astype(bool), *codes[1:])
        case "flatten":
            return x.reshape(len(x), -1)
        case "transpose":
            return x.transpose(attrs["axes"])
        case "slice":
            return x[tuple(slice(*item) if isinstance(item, (tuple, list)) else item for item in attrs["index"])]
        case "pad":
            return padded(x, attrs["pad_width"], attrs["code"])
        case "roll":
            return np.roll(x, attrs["shift"], attrs["axis"])
        case "upsample":
            for axis, factor in enumerate(attrs["factor"], 1):
                x = x.repeat(factor, axis)
            return x
        case "max_pool2d":
            return np.max([tap for _, tap in taps(x, attrs["size"], attrs, attrs["min"])], 0)
        case "min" | "max":
            return getattr(x, op)(tuple(attrs["axis"]), keepdims=attrs["keepdims"])
        case "concat":
            return np.concatenate(codes, attrs["axis"])
        case "maximum" | "minimum":
            return getattr(np, op)(*codes)
        case "clamp":
            return np.minimum(np.maximum(x, attrs["min"]), attrs["max"])
    raise AssertionError(f"the docs define no {op}")


def away(total, divisor):
    return (2 * abs(total) + divisor) // (2 * divisor) * (1 if total >= 0 else -1)


def up(total, multiplier, shift):
    return (2 * total * multiplier + (1 << shift)) >> (shift + 1)


def twice(total, multiplier, shift):
    return away(up(total << max(31 - shift, 0), multiplier, 31), 1 << max(shift - 31, 0))


def in_float32(total, factor, zero):
    return round(float(np.float32(total) * np.float32(factor) + np.float32(zero))) - zero


def each(function, *arrays):
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def fused_sum(a, b, first, second, offset):
    return round(float(np.float32(a * float(first) + float(np.float32(b * float(second) + float(offset))))))


def resizing_weights(n, m, attrs):
    """A matrix (m, n) of whole numbers, and what each of its rows adds up to."""
    corner, half = attrs["coordinates"] == "align_corners" and m > 1, attrs["coordinates"] == "half_pixel"
    if attrs["rounding"] == "away":
        step, unit = (1024 * (n - corner) + (m - corner) // 2) // (m - corner), 1024
        positions = [min(max(i * step + half * (step // 2 - 512), 0), unit * (n - 1)) for i in range(m)]
    else:
        step, unit = np.float32(n - corner) / np.float32(m - corner), 2048
        positions = [
            round(unit * float(min(max(np.float32(i) * step + half * (step - 1) / 2, 0), n - 1))) for i in range(m)
        ]
    return whole([[max(unit - abs(p - j * unit), 0) for j in range(n)] for p in positions]), unit


def probability(power, total, rounding, reciprocals):
    lead = 1 << (total.bit_length() - 1)
    if rounding == "up":
        place = min(up(total, 2**16, total.bit_length() - 1), 2**17 - 1) - 2**16
        return up(power, reciprocals[place], total.bit_length() - 1)
    half = total * 2**30 // lead
    y = round(48 / 17 * 2**29) + up(half, round(-32 / 17 * 2**29), 31)
    for _ in range(3):
        y += 4 * up(y, 2**29 - up(half, y, 31), 31)
    return away(up(power, min(2 * y, 2**31 - 1), 31), 16 * lead)


def on_a_target(op, attrs, arrays, centred, weight):
    x, rounding, zero = centred[0], attrs["rounding"], attrs.get("stored_zero_point", 0)
    multiplier, shift, factor, y = arrays.get("multiplier"), arrays.get("shift"), arrays.get("factor"), None
    match op, rounding:
        case "linear" | "conv1d" | "conv2d", _:
            total = (np.dot(x, weight) if op == "linear" else convolved(x, weight, attrs)) + arrays["bias"]
        case "scale" | "convert", _:
            total = x * arrays.get("weight", 1) + arrays.get("bias", 0)
        case "prelu", _:
            total = np.where(x >= 0, x, x * weight)
            multiplier, shift = (np.where(x >= 0, *pair).astype(object) for pair in (multiplier, shift))
        case "multiply", _:
            total = x * centred[1]
        case "matmul", _:
            total = np.matmul(x, np.swapaxes(centred[1], -1, -2) if attrs.get("is_swapped") else centred[1])
        case "squares", _:
            total = (x * x).sum(-1, keepdims=True)
        case "add", "twice":
            terms = zip(centred, arrays["input_multiplier"], arrays["input_shift"], strict=True)
            a, b = (each(twice, term * 2 ** attrs["headroom"], *pair) for term, *pair in terms)
            total = a + attrs["sign"] * b
        case "add", "up":
            total, multiplier = x * multiplier[0] + attrs["sign"] * centred[1] * multiplier[1], 1
        case "add", "float32":
            first, second, zero = attrs["stored_zero_points"]
            total, y = None, each(fused_sum, x + first, centred[1] + second, *factor, arrays["offset"]) - zero
        case "mean" | "sum", _:
            total = x.sum(tuple(attrs["axis"]), keepdims=attrs["keepdims"])
            n = x.size // np.size(total) if op == "mean" else 1
            if rounding == "float32":
                factor = factor / (arrays["divisor"] * np.float32(n))
            else:
                more = min(n.bit_length() - 1, 32, 62 - int(shift))
                multiplier, shift = (int(multiplier) << more) // n, shift + more
        case "avg_pool2d", _:
            total, n = sum(tap for _, tap in taps(x, attrs["size"], attrs, 0)), math.prod(attrs["size"])
            if attrs["padding"] == "same":
                n = sum(tap for _, tap in taps(x * 0 + 1, attrs["size"], attrs, 0))
            y = each(away, total + n * zero, n) - zero if rounding == "away" else None
        case "resize", _:
            total = x
            for axis in (1, 2):
                m = new_size(attrs, centred, axis)
                weights, unit = resizing_weights(x.shape[axis], m, attrs)
                total = np.moveaxis(np.tensordot(weights, total, (1, axis)), 0, axis)
            y = each(away, total + zero * unit**2, unit**2) - zero if rounding == "away" else each(up, total, 1, 22)
        case "softmax", _:
            total = arrays["table"][(x.max(attrs["axis"], keepdims=True) - x).astype(int)]
            sums = (total if rounding == "up" else each(away, total, 2**12)).sum(attrs["axis"], keepdims=True)
            y = each(lambda power, total: probability(power, total, rounding, arrays.get("reciprocals")), total, sums)
    if y is None and rounding == "float32":
        y = each(in_float32, total, factor, zero)
    elif y is None:
        y = each({"twice": twice, "up": up}[rounding], total, multiplier, shift)
    return [np.minimum(np.maximum(y + attrs["zero_point"], attrs["min"]), attrs["max"])], total


def run_step(op, attrs, arrays, codes):
    """The output codes, and the accumulator if there is one."""
    if op == "constant":
        return [np.broadcast_to(whole(arrays.get("codes", attrs.get("code"))), attrs["shape"])], None
    arrays = {name: array if array.dtype == np.float32 else whole(array) for name, array in arrays.items()}
    centred = [x - zero for x, zero in zip(codes, attrs["input_zero_points"], strict=True)]
    x, divisor, multiplier = centred[0], 1, arrays.get("multiplier")
    weight = arrays["weight"] - arrays["weight_zero_point"] if "weight_zero_point" in arrays else None
    if "rounding" in attrs:
        return on_a_target(op, attrs, arrays, centred, weight)
    match op:
        case "lstm":
            return lstm(attrs, arrays, *centred), None
        case "gru":
            return gru(attrs, arrays, *centred), None
        case "compare":
            sides = [term * m for term, m in zip(centred, multiplier, strict=True)]
            return [whole(RELATIONS[attrs["relation"]](*[*sides, arrays.get("threshold")][:2]))], None
        case "whole":
            total = sum(term * m for term, m in zip(centred, multiplier, strict=True)) + arrays["offset"]
            return [total], None
        case "divide":
            divisor = abs(centred[1])
            limits = attrs["zero_point"], attrs["min"], attrs["max"]
            y = narrowed(x * np.sign(centred[1]) * multiplier, arrays["shift"], *limits, np.maximum(divisor, 1))
            return [
                np.where(divisor, y, np.choose(np.sign(x).astype(int) % 3, (limits[0], limits[2], limits[1])))
            ], None
        case "prelu":
            total, multiplier = np.maximum(x, 0) * multiplier[0] + np.minimum(x, 0) * multiplier[1], 1
        case "cumsum":
            total = x.cumsum(attrs["axis"])
        case "log_softmax":
            distances, table = x.max(attrs["axis"], keepdims=True) - x, arrays["table"]
            logs = each(logarithm, table[distances.astype(int)].sum(attrs["axis"], keepdims=True)) - logarithm(table[0])
            total, multiplier = distances * multiplier[0] + logs * multiplier[1], 1
        case "group_norm":
            total, multiplier = group_normalized(x, attrs) * multiplier + arrays["offset"], 1
        case "layer_norm":
            rows = group_normalized(x.reshape(-1, 1, x.shape[-1]), attrs | {"groups": 1})
            total, multiplier = rows.reshape(x.shape) * multiplier + arrays["offset"], 1
        case "rms_norm":
            variance = (x * x).sum(-1, keepdims=True) * 2**28 // x.shape[-1] + attrs["eps"]
            total, multiplier = each(over_root, x * 2**14, variance) * multiplier + arrays["offset"], 1
        case "matmul":
            total = np.matmul(x, centred[1])
        case "attention":
            weights = attention_weights(attrs, arrays, *centred)
            total = each(
                rounded,
                2 ** attrs["mean_bits"] * np.matmul(weights, centred[2]),
                np.maximum(weights.sum(-1, keepdims=True), 1),
            )
        case "masked_softmax":
            axis, seen = attrs["axis"], np.broadcast_to(centred[1] != 0, x.shape)
            blind = ~seen.any(axis, keepdims=True)
            x, seen = np.where(blind & (attrs["unseen"] == "even"), 0, x), seen | (blind & (attrs["unseen"] != "zeros"))
            distances = np.where(seen, np.where(seen, x, x.min()).max(axis, keepdims=True) - x, 0)
            total = np.where(seen, arrays["table"][distances.astype(int)], 0)
            divisor = np.maximum(total.sum(axis, keepdims=True), 1)
        case "positions":
            places = whole(np.arange(x.shape[attrs["axis"]]))
            return [places - places[:, None] + attrs["most"] - 1 if attrs["pairs"] else places], None
        case "causal":
            return [whole(np.tri(x.shape[-2], codes[1].shape[-2], dtype=int))], None
        case "reshape_along":
            lengths = map(len, codes[1:])
            return [codes[0].reshape([next(lengths) if size is None else size for size in attrs["shape"]])], None
        case "whole_product":
            return [x * centred[1]], None
        case "whole_cumsum":
            return [x.cumsum(attrs["axis"])], None
        case "normalize":
            squares = np.maximum(((16 * x) ** 2).sum(tuple(attrs["axis"]), keepdims=True), attrs["eps"])
            total, multiplier = each(over_root, 16 * x, squares) * multiplier + arrays["offset"], 1
        case "table":
            return [arrays["table"][(codes[0] - attrs["first"]).astype(int)]], None
        case "linear" | "conv1d" | "conv2d":
            total = (np.dot(x, weight) if op == "linear" else convolved(x, weight, attrs)) + arrays["bias"]
            assert np.abs(total).max() < 2 ** (attrs["accumulator_bits"] - 1)
        case "embedding":
            total = weight[x.astype(int)]
        case "affine":
            total = sum(term * m for term, m in zip(centred, multiplier, strict=True)) + arrays["offset"]
            multiplier = 1
        case "multiply":
            total = x * centred[1]
        case "mean" | "sum":
            total = x.sum(tuple(attrs["axis"]), keepdims=attrs["keepdims"])
            divisor = x.size // np.size(total) if op == "mean" else 1
        case "avg_pool2d":
            total, divisor = sum(tap for _, tap in taps(x, attrs["size"], attrs, 0)), math.prod(attrs["size"])
            if attrs["padding"] == "same":
                divisor = sum(tap for _, tap in taps(x * 0 + 1, attrs["size"], attrs, 0))
        case "resize":
            total = x
            for axis in (1, 2):
                m = new_size(attrs, centred, axis)
                weights, row_sum = interpolation_weights(x.shape[axis], m, attrs["coordinates"])
                total, divisor = np.moveaxis(np.tensordot(weights, total, (1, axis)), 0, axis), divisor * row_sum
        case "softmax":
            total = arrays["table"][(x.max(attrs["axis"], keepdims=True) - x).astype(int)]
            divisor = total.sum(attrs["axis"], keepdims=True)
        case _:
            return [moved(op, attrs, codes)], None
    limits = attrs["zero_point"], attrs["min"], attrs["max"]
    return [narrowed(total * multiplier, arrays["shift"], *limits, divisor, attrs["binary"])], total


def loop(step, described, x, *state):
    attrs, outputs = step.attrs, []
    state = state or [np.full((len(x), described[name].shape[-1]), 0, object) for name in attrs["state"]]
    for time in range(x.shape[1]):
        given = dict(zip((attrs["frame"], *attrs["state"]), (x[:, time], *state), strict=True))
        values = run_steps(step.body, described, given)
        state = [values[name] for name in attrs["next_state"]]
        outputs.append(values[attrs["result"]])
    return np.stack(outputs, 1), *state[1:]


def run_steps(steps, described, values):
    for step in steps:
        codes = [values[name] for name in step.inputs]
        outputs = loop(step, described, *codes) if step.body else run_step(step.op, step.attrs, step.arrays, codes)[0]
        values |= zip(step.outputs, outputs, strict=True)
    return values


def run(model, *codes):
    """Every value of an IntegerModel, by name."""
    return run_steps(model.steps, model.values, {x.name: whole(y) for x, y in zip(model.inputs, codes, strict=True)})
