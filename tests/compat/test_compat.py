"""What we rely on in torch's private interfaces. If one fails on a new torch, compat/ is the place to mend."""

import os
import platform
import subprocess
import sys
from functools import partial

import numpy as np
import private_names
import pytest
import torch
from torch import nn

import orchestrator as orc
from orchestrator.compat import autograd, dispatch, functions, heap, lookup, modules, settings, tensors


def test_every_private_name_is_there():
    values = [value for module in (autograd, dispatch, functions, modules, tensors) for value in vars(module).values()]
    values += [item for value in values if isinstance(value, list) for item in value]
    assert not [value.path for value in values if isinstance(value, lookup.Missing)]


def test_a_missing_name_gives_a_clear_error_when_it_is_used():
    with pytest.raises(orc.OrchestratorError, match=r"torch._C._gone.*2.11 to 2.14"):
        lookup.private("torch._C:_gone")()


def test_the_lint_finds_private_names_outside_compat(tmp_path):
    (tmp_path / "compat").mkdir()
    for path in ("compat/fine.py", "bad.py"):
        (tmp_path / path).write_text("from torch._C import x\nclass A:\n  def _own(self): return self._own, x._version")
    assert [line.split("/")[-1] for line in private_names.offences(tmp_path)] == [
        "bad.py:1: torch._C.x",
        "bad.py:3: _version",
    ]


def test_users_of_memory_are_counted():
    tensor = torch.ones(3)
    assert tensors.storage_users(tensor) == 1
    view, borrowed = tensor[1:], tensors.borrowed_storage(tensor.untyped_storage())
    assert tensors.storage_users(view) == 2 and borrowed.data_ptr() == tensor.data_ptr()
    parameter, before = nn.Parameter(torch.ones(3)), tensors.tensor_users(kept := [torch.ones(3)])
    tensors.set_grads([parameter], kept)
    attached = tensors.tensor_users(kept)
    grad = parameter.grad
    assert before < attached < tensors.tensor_users(kept)
    assert grad is kept[0]


def test_whose_memory_it_is():
    seen_by_numpy = torch.ones(3)
    seen_by_numpy.numpy()
    assert tensors.allocated_by_torch(seen_by_numpy) and not tensors.allocated_by_torch(torch.from_numpy(np.ones(3)))


@pytest.mark.skipif(not tensors.CAN_MOVE_STORAGE, reason="this torch cannot move a storage")
def test_views_follow_swapped_memory():
    one, other = torch.zeros(3), torch.ones(3)
    view = one[1:]
    tensors.swap_memory(one.untyped_storage(), other.untyped_storage())
    assert view.tolist() == [1, 1]


def test_what_a_tensor_is():
    tensor = torch.ones(2, requires_grad=True)
    assert tensors.is_plain_memory(tensor) and not tensors.is_plain_memory(dispatch.negated_view(tensor))
    assert not tensors.have_hooks([tensor]) and not tensors.is_symbolic_zero(tensor)
    tensor.register_post_accumulate_grad_hook(print)
    assert tensors.have_hooks([tensor]) and tensors.hooks_of(tensor) == [print]
    tensor.detach().add_(1)
    assert tensors.version(tensor) == 1


def test_the_state_of_a_backward():
    seen, x = [], torch.ones((), requires_grad=True)
    y = x * 2
    y.register_hook(lambda _: seen.append((autograd.accumulating(), autograd.keeps_graph(), autograd.backward_id())))
    torch.autograd.grad(y * 2, x, retain_graph=True)
    (y * 2).backward()
    assert [state[:2] for state in seen] == [(False, True), (True, False)]
    assert len({seen[0][2], seen[1][2], autograd.backward_id()}) == 3


def test_transforms_are_seen():
    seen = []
    torch.vmap(lambda x: seen.append((autograd.under_transform(), autograd.any_transformed([x]))) or x)(torch.ones(2))
    assert seen == [(True, True)] and not autograd.under_transform()
    level = autograd.enter_vmap(2, "error")
    batched = autograd.add_batch_dim(torch.ones(2, 3), 0, level)
    found = autograd.is_batched(batched), batched.shape, autograd.remove_batch_dim(batched, level, 2, 0).shape
    autograd.leave_vmap()
    assert found == (True, (3,), (2, 3))


@pytest.mark.parametrize("way", ["as found", "torch's versions", "no versions"])
def test_the_alarm_rings_for_every_kind_of_write(way, monkeypatch):
    if way != "as found":
        monkeypatch.setattr(heap, "_TORCH_HAS_VERSIONS", way != "no versions" and sys.version_info[:3] != (3, 13, 0))
        monkeypatch.setattr(heap, "_HAS_VERSIONS", False)
    module, empty = nn.ReLU(), {}
    dicts = [vars(module), empty]
    read = heap.alarm(dicts, [module])
    writes = [(0, partial(setattr, module, "scale", n + 0.5)) for n in range(100)]  # the interpreter specialises them
    writes += [(0, partial(delattr, module, "scale")), (1, partial(empty.update, {1: 2})), (1, empty.clear)]
    writes += [(2, partial(setattr, module, "__class__", nn.Tanh))]
    writes += [(3, partial(object.__setattr__, module, "__dict__", dict(vars(module))))]
    for position, write in writes:
        before = read()
        write()
        assert read()[position] != before[position]
    if heap._HAS_VERSIONS or heap._TORCH_HAS_VERSIONS:
        assert (read() == read()).all()


@pytest.mark.parametrize("readable", [True, False])
def test_a_tensor_that_gets_other_memory_is_noticed(readable, monkeypatch):
    assert len(heap._VIEW_WORDS) == 2
    if not readable:
        monkeypatch.setattr(heap, "_VIEW_WORDS", ())
    buffer, other = torch.zeros(2, 3), torch.zeros(2, 3)
    rows = buffer.unbind()
    read = heap.views(rows)
    before = read()
    rows[0].add_(1)
    assert read() == before
    for memory in (buffer[0], other[1]):
        rows[1].data = memory
        assert read() != before


def test_this_python_needs_no_scan():
    assert heap._HAS_VERSIONS or heap._TORCH_HAS_VERSIONS or sys.version_info[:3] == (3, 13, 0)


def test_functional_call_is_seen():
    seen, module = [], nn.Identity()
    module.register_forward_hook(lambda *_: seen.append(modules.inside_functional_call()))
    module(1), torch.func.functional_call(module, {}, (1,))
    assert seen == [False, True]


def test_operators_tell_what_they_edit():
    schema = dispatch.schema_of(torch.ops.aten.add_.Tensor)
    assert schema == ("aten", "add_", ("self", "other", "alpha"), {"self"}, False)
    assert dispatch.schema_of(torch.ops.aten.linear.default).composite
    assert dispatch.direct(torch.ops.aten.neg.default)(torch.ones(())) == -1


@pytest.mark.parametrize("position", range(len(settings.TABLE)), ids=[setting.name for setting in settings.TABLE])
def test_the_mark_of_torchs_settings_changes_with_each(position):
    saved, mark = settings.current(), settings.mark()
    other = {torch.float32: torch.float64, (False, False): (True, True), "highest": "high"}
    other |= {"none": "tf32", "tf32": "ieee", True: False, False: True}
    value = other[saved[position]] if saved[position] in other else saved[position][::-1]
    try:
        settings.apply([value if n == position else None for n in range(len(saved))])
        assert settings.changed_since(mark)
    finally:
        settings.apply(saved)
    assert (settings.current(), settings.mark()) == (saved, mark)


FAULTS = """
import resource, torch, orchestrator as orc
step, x = orc.capture(lambda x: torch.stack([(x + n).sin() for n in range(30)]).sum()), torch.ones(200_000)
for n in range(30):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt if n <= 20 else before
    step(x)
print((resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) // 10)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep memory")
def test_replays_fault_no_pages_in_unless_the_environment_tunes_malloc():
    def faults(**more):
        done = subprocess.run([sys.executable, "-c", FAULTS], env=os.environ | more, capture_output=True, timeout=120)
        return int(done.stdout)

    assert 5 * faults() < faults(MALLOC_TRIM_THRESHOLD_="100000")
