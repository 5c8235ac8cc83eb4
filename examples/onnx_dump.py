"""Dumps every tensor that ONNX Runtime computes for a prompt, for `ulpgate check DUMP.npz --match`.

python onnx_dump.py MODEL.onnx DUMP.npz TOKEN_ID...
"""

import sys

import numpy as np
import onnx
import onnxruntime


def dump_tensors(model_path: str, dump_path: str, tokens: list[int]) -> None:
    model = onnx.load(model_path)
    logits_name = model.graph.output[0].name
    # A result that no input reaches is a weight.
    computed = {value.name for value in model.graph.input}
    outputs = {value.name for value in model.graph.output}
    for node in model.graph.node:
        if computed.intersection(node.input):
            computed.update(filter(None, node.output))
            model.graph.output.extend(
                onnx.ValueInfoProto(name=name) for name in node.output if name and name not in outputs
            )
    session = onnxruntime.InferenceSession(model.SerializeToString())

    ids = np.array([tokens])
    inputs = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.arange(ids.size)[None],
    }
    results = session.run(None, {value.name: inputs[value.name] for value in session.get_inputs()})
    tensors = {
        "logits" if value.name == logits_name else value.name: result
        for value, result in zip(session.get_outputs(), results, strict=True)
        if isinstance(result, np.ndarray) and result.dtype.kind == "f"
    }
    np.savez(dump_path, input_ids=ids, allow_pickle=False, **tensors)


if __name__ == "__main__":
    dump_tensors(sys.argv[1], sys.argv[2], [int(token) for token in sys.argv[3:]])
