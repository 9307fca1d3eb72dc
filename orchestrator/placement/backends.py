"""Ways to run a frozen model, and the choice among them by measurement."""

import contextlib
import copy
import io
import logging
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.base.devices import device_of
from orchestrator.capture.function import capture
from orchestrator.compat.modules import GLOBAL_HOOKS, HOOKS
from orchestrator.containers.routed import Routed
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.fallbacks import first_line
from orchestrator.watch import compare

BACKENDS = ("auto", "eager", "compile", "onnx")
Runner = Callable[..., Any]
_SETUP_SECONDS = {"folded": 0.5, "onnx": 5.0, "compile": 60.0}  # typical
_HOPED_SAVING = 0.4  # of the time that is left; a backend is tried only if that would repay its set-up
_MARGIN = 0.95
_FEWEST_TO_RECORD, _RECORDING_CALLS = 10, 5  # batches
_ONNX_ON_GPU = "CUDAExecutionProvider"


def synchronise() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def onnx_packages(wanted_by: str) -> tuple[Any, Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports to its makers
    try:
        import onnx
        import onnxruntime
    except ImportError as error:
        raise InputError(f'{wanted_by} needs ONNX Runtime. Install this package with its "onnx" extra.') from error
    return onnx, onnxruntime


def write_onnx(model: nn.Module, example: Sequence[Tensor], path: Path) -> list[str]:
    """For any number of rows. Returns the names of its inputs."""
    names = [f"input{n}" for n in range(len(example))]
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)  # about torchvision
        # The tracing exporter is several times faster, but it would bake a branch on a value into the graph.
        rows = [{0: torch.export.Dim.AUTO} if x.dim() else None for x in example]
        program = torch.export.export(_Flat(model), tuple(example), dynamic_shapes=(tuple(rows),))
        torch.onnx.export(program, (), path, input_names=names, verbose=False)
    return names


def _onnx(model: nn.Module, example: Sequence[Any]) -> Runner:
    _, onnxruntime = onnx_packages('backend="onnx"')
    if not all(isinstance(argument, Tensor) for argument in example):
        raise InputError('backend="onnx" takes only tensors as arguments. Use backend="eager".')
    leaves, spec = trees.flatten(model(*example))
    settings, device = onnxruntime.SessionOptions(), example[0].device
    settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 3
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda" and _ONNX_ON_GPU in onnxruntime.get_available_providers():
        providers.insert(0, (_ONNX_ON_GPU, {"device_id": device.index}))
    with tempfile.TemporaryDirectory() as folder:
        names = write_onnx(model, example, Path(folder) / "model.onnx")
        session = onnxruntime.InferenceSession(Path(folder) / "model.onnx", settings, providers)
    _warn_if_moved(device, session.get_providers())  # a provider may be listed, and then fail to load
    expected = {entry.name: entry.shape for entry in session.get_inputs()}

    def run(*args: Tensor) -> Any:
        feed = {name: x for name, x in zip(names, args) if name in expected}
        for name, x in feed.items():
            fixed = [(size, given) for size, given in zip(expected[name], x.shape) if isinstance(size, int)]
            if x.dim() != len(expected[name]) or any(size != given for size, given in fixed) or not x.numel():
                return model(*args)  # a shape that the exported graph does not cover
        outputs = iter(session.run(None, {name: x.cpu().contiguous().numpy() for name, x in feed.items()}))
        return trees.unflatten(
            [torch.from_numpy(next(outputs)).to(device) if isinstance(leaf, Tensor) else leaf for leaf in leaves], spec
        )

    return run


def _warn_if_moved(device: torch.device, providers: Sequence[str]) -> None:
    if device.type != "cpu" and _ONNX_ON_GPU not in providers:
        warnings.warn(
            f'The model is on {device}, but this ONNX Runtime cannot use that device, so backend="onnx" runs it on the '
            'CPU. Install onnxruntime-gpu for your CUDA version, or use backend="eager".',
            stacklevel=2,
        )


class _Flat(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, *args: Tensor) -> list[Tensor]:
        return trees.tensors(self.model(*args))


def _folded(model: nn.Module, example: Sequence[Any]) -> Runner:
    """A copy with channels last, in which a BatchNorm that is given a convolution's output is part of its weights."""
    twin, outputs, pairs = copy.deepcopy(model), {}, {}
    with contextlib.ExitStack() as hooks:
        for layer in twin.modules():
            if type(layer) is nn.Conv2d:
                hooks.enter_context(layer.register_forward_hook(lambda conv, _, y: outputs.update({y: conv})))
            elif type(layer) is nn.BatchNorm2d and layer.track_running_stats:
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda norm, x: pairs.update({norm: outputs.get(x[0])}))
                )
        twin(*example)
    outputs.clear()
    for norm, conv in pairs.items():
        if conv is not None:
            fused = nn.utils.fuse_conv_bn_eval(conv, norm)
            conv.weight, conv.bias, norm.forward = fused.weight, fused.bias, lambda x: x
    twin.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    runner = capture(lambda *args: trees.map_tensors(Tensor.contiguous, twin(*args)))
    for _ in range(_RECORDING_CALLS - 2):  # the check makes one more
        runner(*example)
    return runner


def _checked(name: str, model: nn.Module, example: Sequence[Any]) -> Runner:
    try:
        runner = torch.compile(model) if name == "compile" else {"onnx": _onnx, "folded": _folded}[name](model, example)
        ours, eager = trees.tensors(runner(*example)), trees.tensors(model(*example))
    except OrchestratorError:
        raise
    except Exception as error:
        raise InputError(
            f'backend="{name}" cannot run this model ({first_line(error)}). Use backend="eager".'
        ) from error
    if len(ours) != len(eager) or not all(
        compare.agree(a, b, b.dtype, 10 * compare.largest([b])) for a, b in zip(ours, eager)
    ):
        raise InputError(f'backend="{name}" gives other outputs than the model itself. Use backend="eager".')
    return runner


def batch_seconds(runner: Runner, example: Sequence[Any]) -> float:
    times: list[float] = []
    while len(times) < 3 or (len(times) < 30 and sum(times) < 0.3):
        began = time.perf_counter()
        runner(*example)
        synchronise()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


class Backend:
    """Runs batches. "auto" starts eager, replaying batches of one shape, and tries another way once the work ahead
    could repay its set-up.

    If the number of batches is unknown, as much work is taken to lie ahead as has been done.
    """

    def __init__(self, model: nn.Module, name: str, batches: int | None, replay: bool = True) -> None:
        self._model, self._batches, self._asked = model, batches, name
        self.name = "eager"
        self._runner: Runner = model
        # A forward hook is there for its side effects, which a replay would skip.
        hooked = any(GLOBAL_HOOKS) or any(getattr(module, name) for module in model.modules() for name in HOOKS)
        if name == "auto" and replay and not hooked and (batches is None or batches >= _FEWEST_TO_RECORD):
            self._runner = capture(lambda *args: model(*args))
        self._untried = dict(_SETUP_SECONDS) if name == "auto" else {}
        routed = any(isinstance(module, Routed) for module in model.modules())  # exported, all run on every row
        if routed or (device_of(model).type != "cpu" and not any(metadata.distributions(name="onnxruntime-gpu"))):
            self._untried.pop("onnx", None)
        if hooked or not any(type(module) is nn.Conv2d for module in model.modules()):
            self._untried.pop("folded", None)
        self._done, self._fastest = 0, float("inf")
        self.notes: list[str] = []

    @property
    def recorded(self) -> bool:
        """Was the latest batch a replay?"""
        return getattr(self._runner, "recorded", False) is True

    @torch.no_grad()
    def __call__(self, *args: Any) -> Any:
        if self._asked in _SETUP_SECONDS and not self._done:
            self.name, self._runner = self._asked, _checked(self._asked, self._model, args)
        ahead = self._done if self._batches is None else self._batches - self._done
        settled = self._done > (1 if self._runner is self._model else _RECORDING_CALLS)
        while settled and self._untried and ahead * self._fastest * _HOPED_SAVING > min(self._untried.values()):
            self._try(min(self._untried, key=self._untried.__getitem__), args)
        began = time.perf_counter()
        output = self._runner(*args)
        if self.recorded:  # a bad label must raise before its batch's output is handed on
            self._runner.flush()  # type: ignore[attr-defined]
        if self._untried:
            synchronise()
            self._fastest = min(self._fastest, time.perf_counter() - began)
        self._done += 1
        return output

    def _try(self, name: str, example: Sequence[Any]) -> None:
        del self._untried[name]
        began = time.perf_counter()
        try:
            runner = _checked(name, self._model, example)
        except OrchestratorError as error:
            self.notes.append(str(error))
            return
        setup = time.perf_counter() - began
        current, theirs = batch_seconds(self._runner, example), batch_seconds(runner, example)
        self.notes.append(
            f"{name}: {theirs * 1000:.1f} ms a batch after {setup:.0f} s; {self.name}: {current * 1000:.1f} ms."
        )
        if theirs < _MARGIN * current:
            self.name, self._runner, self._fastest = name, runner, theirs
