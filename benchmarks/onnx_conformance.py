"""Run the ONNX standard's own node tests through the importer and the executor.

A case takes part if its first input and first output hold floats; its other inputs become stored tensors.
Give op names to run only their cases, and see each outcome.
"""

import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from planner import SGD, Trainer, estimate, load_model


def takes_part(inputs, outputs):
    if not inputs or not all(isinstance(array, np.ndarray | np.generic) for array in (*inputs, *outputs)):
        return False
    floats = all(x.dtype == np.float32 and x.size for x in (inputs[0], outputs[0]))
    return (
        floats and inputs[0].ndim and all(np.isfinite(x).all() for x in (inputs[0], *outputs) if x.dtype == np.float32)
    )


def outcome(case, path):
    inputs, expected = case.data_sets[0]
    graph = case.model.graph
    graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), v.name) for x, v in zip(inputs[1:], graph.input[1:])
    )
    onnx.save(case.model, path)
    try:
        plan = estimate(load_model(path), "1x1xH100", global_batch=len(inputs[0]))
        found = Trainer(plan, SGD(lr=0.0)).forward([inputs[0]])
    except NotImplementedError:
        return "planned without a rule", ""
    except ValueError as error:
        return "refused" if type(error).__name__ == "InputError" else "different", str(error)
    if any(node.op == "dropout" for node in plan.graph.nodes):
        return "random", ""
    same = all(a.shape == b.shape and np.allclose(a, b, rtol=1e-3, atol=1e-5) for a, b in zip(found, expected))
    return "equal" if same else "different", ""


def main(ops):
    warnings.simplefilter("ignore")
    outcomes = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as folder:
        for case in collect_testcases(None):
            nodes = case.model.graph.node
            if len(nodes) == 1 and takes_part(*case.data_sets[0]) and (not ops or nodes[0].op_type in ops):
                result, reason = outcome(case, Path(folder, "case.onnx"))
                outcomes[result][nodes[0].op_type] += 1
                if ops or result == "different":
                    print(case.name, result, reason)
    for result, counts in sorted(outcomes.items()):
        print(f"{result}: {counts.total()} cases of {len(counts)} ops: {' '.join(sorted(counts))}")


if __name__ == "__main__":
    main(sys.argv[1:])
