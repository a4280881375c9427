"""Prints the table of docs/targets.md from the targets' own records. A test holds the page to it."""

from collections import defaultdict

from multiquant.ir.operations import OPERATIONS
from multiquant.targets.catalog import TARGETS
from multiquant.targets.runtimes import RUNTIMES


def floats(specs):
    return "; FP8" * bool(specs.float_formats)


def weights(specs):
    if specs.most_code is None:
        return "any integers, by tensor or by channel" if specs.is_static else "any integers" + floats(specs)
    return f"codes within ±{specs.most_code} of the zero point, by tensor or by channel"


def activations(specs):
    bits = f"up to {(specs.most_code or 2**15).bit_length()} bits"
    stored = f"{bits}, with one stored range" + ", not `binary`" * (not specs.takes_binary)
    return stored if specs.is_static else f"{bits}, stored or `dynamic`{floats(specs)}"


def packed(target):
    if target.format == "c":
        return "all layers, at any width"
    kinds = defaultdict(set)
    for op, granularity in target.packs:
        kinds[op].add(granularity)
    return ", ".join(f"`{op}`" + " (only with one scale)" * (kinds[op] == {"tensor"}) for op in sorted(kinds)) or "none"


def table():
    targets = list(TARGETS.values())
    facts = {
        "File": lambda x: f"`.{x.format}`",
        "Checked on": lambda x: " and ".join(RUNTIMES[name].label for name in (x.runtimes[0], x.compiler) if name),
        "Extra": lambda x: f"`{extra}`" if (extra := RUNTIMES[x.compiler or x.runtimes[0]].extra) else "none",
        "Weights": lambda x: weights(x.weights),
        "Activations": lambda x: activations(x.activations),
        "Float nodes": lambda x: "yes" if x.activations.takes_float else "no",
        "Free sizes": lambda x: "no" if x.has_fixed_sizes else "yes",
        "Weights of up to 4 bits are packed in": packed,
    }
    rows = [["", *(f"`{x.name}`" for x in targets)], ["---"] * (len(targets) + 1)]
    rows += [[title, *map(fact, targets)] for title, fact in facts.items()]
    alike = defaultdict(list)
    for name, op in OPERATIONS.items():
        cells = [
            x.ops[name].value + "; up to 8 bits" * (name in x.only_8_bits) if name in x.ops else "no" for x in targets
        ]
        if not op.is_identity and name not in ("input", "item"):
            alike[tuple(cells)].append(f"`{name}`")
    rows += [[", ".join(names), *cells] for cells, names in alike.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
