"""The parts of an exported graph that torch cannot write: text in, text out, and the user's own names."""

import json
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from orchestrator.data.cells import Categories
from orchestrator.errors import InputError

_INNER = "model/"
_ML = "ai.onnx.ml"


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []

    def add(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"{_INNER}text/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, *values: Any) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(values)))

    def codes(self, column: str, vocabulary: Categories, output: str) -> None:
        """Each cell's code in `vocabulary`, once it is folded as by `features.folded`. Any other is its first."""
        # The operators for text fail on zero rows, or on only empty cells, so they get one more row.
        longer = self.add("Concat", column, self.constant("x"), axis=0)
        words = self.add("StringSplit", longer, maxsplit=0)  # which only strips the spaces
        self.nodes[-1].output.append(f"{words}/counts")
        stripped = self.add("Squeeze", words, self.constant(1))
        lower = self.add("StringNormalizer", stripped, case_change_action="LOWER", is_case_sensitive=1, locale="C")
        table = {"keys_strings": list(vocabulary.written), "values_int64s": vocabulary.written.index.tolist()}
        codes = self.add("LabelEncoder", lower, domain=_ML, default_int64=0, **table)
        self.add("Slice", codes, self.constant(0), self.constant(-1), output=output)


def _declared(name: str, like: Any, kind: int | None = None) -> Any:
    tensor = like.type.tensor_type
    shape = ["rows", *(dim.dim_value or None for dim in tensor.shape.dim[1:])]
    return helper.make_tensor_value_info(name, kind or tensor.elem_type, shape)


def finished(
    model: Any, inputs: dict[str, Categories | None], outputs: list[str], classes: list[Any], notes: list[str]
) -> Any:
    """`model` is torch's export of a `Portable`, whose arguments are `inputs`."""
    if taken := [name for name in inputs if name in outputs or name.startswith(_INNER)]:
        raise InputError(f"The file needs the names of the columns {taken} for itself. Rename them, and train again.")
    model = onnx.compose.add_prefix(model, _INNER, rename_functions=False)
    graph, inner, takes, gives = _Graph(), model.graph, [], []
    for (name, vocabulary), argument in zip(inputs.items(), inner.input, strict=True):
        if vocabulary is None:
            graph.add("Identity", name, output=argument.name)
            takes.append(_declared(name, argument))
        else:
            graph.codes(name, vocabulary, argument.name)
            takes.append(_declared(name, argument, TensorProto.STRING))
    graph.nodes += inner.node
    for name, result in zip(outputs, inner.output, strict=True):
        if classes and name == "prediction":
            # A row with no member has the place -1, and gets a value that is no class.
            values = np.array([*classes, "" if isinstance(classes[0], str) else min(classes) - 1])
            graph.add("Gather", graph.constant(*values), result.name, output=name)
            gives.append(_declared(name, result, helper.np_dtype_to_tensor_dtype(values.dtype)))
        else:
            gives.append(_declared(graph.add("Identity", result.name, output=name), result))
    for node in graph.nodes:  # torch notes each one's source, with the paths of this machine
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    model.graph.CopyFrom(helper.make_graph(graph.nodes, "orchestrator", takes, gives, inner.initializer))
    model.opset_import.append(helper.make_opsetid(_ML, 2))
    model.doc_string = "\n".join(notes)
    helper.set_model_props(model, {"classes": json.dumps(classes)} if classes else {})
    return model
