"""A run as one ONNX file."""

import importlib.util
import json

import torch

from priorsam.flags import Location
from priorsam.model.run import Run
from priorsam.pipeline.basics.commands import command
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.outputs.output import Origin, Output


@command
def export_onnx(run: Location, out: Location, *, overwrite: bool = False) -> None:
    """From `image` (float32, in the file's units) and, if the run uses priors, `sgo` and `sgb` (int32) to `logits`."""
    opened = Run.open(run)
    if importlib.util.find_spec("onnxscript") is None:
        raise PriorsamError("Exporting needs two more packages: `pip install onnx onnxscript`.")
    record, weights = opened.record, opened.weights()
    output = Output(out, Origin([run], weights.identity, "onnx"), record.mapping_identity, overwrite=overwrite)
    if output.done:
        return

    size = record.architecture.size
    inputs = {"image": torch.zeros(2, record.architecture.bands, size, size)}
    if record.priors:
        inputs |= {name: torch.zeros(2, size, size, dtype=torch.int32) for name in ("sgo", "sgb")}
    program = torch.onnx.export(
        opened.network(weights),
        tuple(inputs.values()),
        input_names=list(inputs),
        output_names=["logits"],
        # The exporter finds that the other inputs share this axis, and warns if they name it too.
        dynamic_shapes=[{0: "batch" if name == "image" else torch.export.Dim.DYNAMIC} for name in inputs],
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    facts = {
        "classes": [land.name for land in record.classes],
        "imagery": record.imagery.model_dump(),
        "trust": record.trust,
    }
    program.model.metadata_props.update(
        priorsam=str(output.stamp), **{key: json.dumps(value) for key, value in facts.items()}
    )
    with output.writing() as partial:
        partial.write_bytes(program.model_proto.SerializeToString())
