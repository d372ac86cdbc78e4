"""The table that `net.explain()` returns."""

from ..devices import cuda
from ..devices.mode import gpu_mode
from ..tables import table
from .plan import Plan


def explain(name: str, plan: Plan) -> str:
    rows, remarks = [("layer", "type", "engine", "format")], [[""]]
    for node, (engine, kernel, fallback, fusion) in plan.choices().items():
        element = kernel.element if kernel else plan.graph.parameters.data.element
        layout = " channels-last" if kernel and kernel.channels_last else ""
        rows.append((node.name, node.layer.type, engine, element.name + layout))
        note = kernel.note if kernel else "outside the plan" if node.builtin else "a user's layer, on the host"
        fused = f"fused with {(fusion.last if node is fusion.first else fusion.first).name}" if fusion else ""
        if fusion and node is not fusion.parts.get("loss", fusion.first):
            note = ""
        remarks.append([note, fused, fallback and f"fallback: {fallback}"])

    device = f"GPU ({cuda.chip().name})" if gpu_mode() else "CPU"
    lines = [f"{name or 'net'}: {device}, {plan.selector.precision}"]
    for line, notes in zip(table(rows), remarks):
        lines.append(line)
        lines += [f"    {note}" for note in notes if note]
    return "\n".join(lines)
