"""The parts of an exported graph that torch cannot write: text in, text out, and the user's own names."""

import json
import unicodedata
from typing import Any

import onnx
from onnx import TensorProto, helper

from orchestrator.data.cells import MISSING
from orchestrator.data.features import usual_spellings
from orchestrator.errors import InputError

UNKNOWN = "unknown_categories"
_INNER = "model/"
_ML = "ai.onnx.ml"


def _spellings(key: str, written: str) -> set[str]:
    """With ASCII letters in lower case. That is all that a runtime can do without the system's locales."""
    forms = {written, *usual_spellings(key)}
    forms |= {f"{key}.0"} if key.lstrip("+-").isdecimal() else set()
    forms |= {unicodedata.normalize("NFD", form) for form in forms}
    return {padded.encode().lower().decode() for form in forms for padded in (form, f" {form}", f"{form} ")}


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []

    def add(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"{_INNER}text/{len(self.nodes)}"
        domain = _ML if operator == "LabelEncoder" else None
        self.nodes.append(helper.make_node(operator, inputs, [output], domain=domain, **attributes))
        return output

    def places(self, column: str, vocabulary: dict[str, str], output: str) -> str:
        """As `TableInputs` takes them. Returns the name of a tensor with 1 for each unknown category."""
        missing, unknown = len(vocabulary), len(vocabulary) + 1
        place_of = {form: missing for word in sorted(MISSING) for form in sorted(_spellings(word, word))}
        place_of |= {form: n for n, pair in enumerate(vocabulary.items()) for form in sorted(_spellings(*pair))}
        place_of |= {written.encode().lower().decode(): n for n, written in enumerate(vocabulary.values())}
        lower = self.add("StringNormalizer", column, case_change_action="LOWER", is_case_sensitive=1, locale="C")
        table = {"keys_strings": list(place_of), "values_int64s": list(place_of.values()), "default_int64": unknown}
        self.add("LabelEncoder", lower, output=output, **table)
        return self.add("LabelEncoder", output, keys_int64s=[unknown], values_int64s=[1], default_int64=0)

    def best_class(self, probabilities: str, classes: list[str]) -> None:
        best = self.add("ArgMax", probabilities, axis=1, keepdims=0)
        has_none = self.add("IsNaN", self.add("Gather", probabilities, self.add("Constant", value_int=0), axis=1))
        best = self.add("Where", has_none, self.add("Constant", value_int=-1), best)
        table = {"keys_int64s": list(range(len(classes))), "values_strings": classes, "default_string": ""}
        self.add("LabelEncoder", best, output="prediction", **table)


def _declared(name: str, like: Any, kind: int | None = None) -> Any:
    tensor = like.type.tensor_type
    shape = ["rows", *(dim.dim_value or None for dim in tensor.shape.dim[1:])]
    return helper.make_tensor_value_info(name, kind or tensor.elem_type, shape)


def finished(
    model: Any,
    inputs: dict[str, dict[str, str] | None],
    outputs: list[str],
    classes: list[str] | None,
    notes: list[str],
) -> Any:
    """`model` is torch's export of a `Portable`, whose arguments are `inputs`."""
    if taken := [name for name in inputs if name in (*outputs, "prediction", UNKNOWN) or name.startswith(_INNER)]:
        raise InputError(f"The file needs the names of the columns {taken} for itself. Rename them, and train again.")
    model = onnx.compose.add_prefix(model, _INNER, rename_functions=False)
    graph, inner, takes, gives, unknown = _Graph(), model.graph, [], [], []
    for (name, vocabulary), argument in zip(inputs.items(), inner.input, strict=True):
        takes.append(_declared(name, argument, None if vocabulary is None else TensorProto.STRING))
        if vocabulary is None:
            graph.add("Identity", name, output=argument.name)
        else:
            unknown.append(graph.places(name, vocabulary, argument.name))
    graph.nodes += inner.node
    for name, result in zip(outputs, inner.output, strict=True):
        gives.append(_declared(graph.add("Identity", result.name, output=name), result))
    if classes:
        graph.best_class("probabilities", classes)
        gives.insert(0, helper.make_tensor_value_info("prediction", TensorProto.STRING, ["rows"]))
    if unknown:
        total = unknown[0]
        for more in unknown[1:]:
            total = graph.add("Add", total, more)
        gives.append(
            helper.make_tensor_value_info(graph.add("Identity", total, output=UNKNOWN), TensorProto.INT64, ["rows"])
        )
    for node in graph.nodes:  # torch notes each one's source, with the paths of this machine
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    model.graph.CopyFrom(helper.make_graph(graph.nodes, "orchestrator", takes, gives, inner.initializer))
    model.opset_import.append(helper.make_opsetid(_ML, 2))
    model.doc_string = "\n".join(notes)
    helper.set_model_props(model, {"classes": json.dumps(classes)} if classes else {})
    return model
