"""The table that `net.explain()` returns."""

import textwrap

from ..devices import cuda
from ..plan.plan import Plan
from .tables import WIDTH, named_rows, printable, table


def explain(plan: Plan) -> str:
    """Automatic Splits are left out, unless there is something to say about one."""
    names, cells, remarks = [("layer", "type")], [("engine", "format")], [[""]]
    for node, (runner, kernel, fallback, fusion) in plan.choices().items():
        element = kernel.element if kernel else plan.graph.parameters.data.element
        format = element.name + (" channels-last" if kernel and kernel.channels_last else "")
        note = kernel.note if kernel else "outside the plan" if node.array_layer else "a user's layer, on the host"
        if fusion and node is not fusion.owner:
            format, note = f"fused with {printable(fusion.owner.name)}", ""
        if fallback or not plan.graph.is_automatic(node):
            names.append((node.name, node.layer.type))
            cells.append(("", "") if node.traits.role == "input" else (runner.name, format))
            remarks.append([note, fallback and f"fallback: {fallback}"])

    device = f"GPU ({cuda.chip().name})" if plan.gpu else "CPU"
    lines = [f"{printable(plan.graph.name) or 'net'}: {device}, {plan.graph.precision}"]
    for line, notes in zip(named_rows(names, table(cells)), remarks):
        lines.append(line)
        lines += [
            textwrap.fill(note, WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 6) for note in notes if note
        ]
    return "\n".join(lines)
