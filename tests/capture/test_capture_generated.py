"""Seeded programs that hold a setting somewhere, read it somehow and change it sometime. Each gives the eager result.

`ORCHESTRATOR_PROGRAMS=5000 pytest tests/capture/test_capture_generated.py` runs more of them.
"""

import importlib
import os
import random
import sys
import textwrap
import warnings

import pytest
import torch

import orchestrator as orc

PROGRAMS = int(os.environ.get("ORCHESTRATOR_PROGRAMS", 160))
PRELUDE = """
import argparse, collections, contextlib, contextvars, copy, dataclasses, functools, io, multiprocessing, operator, os
import sys, threading, types, weakref
import numpy as np, torch
from torch import nn
NAME = "beta"
"""

# Each defines `holder`, whose attribute `beta` is the setting.
OBJECTS = {
    "Namespace": "holder = argparse.Namespace(beta=1.0)",
    "SimpleNamespace": "holder = types.SimpleNamespace(beta=1.0)",
    "dataclass": "holder = dataclasses.make_dataclass('Settings', ['beta'])(1.0)",
    "class": "class holder:\n    beta = 1.0",
    "subclass": "class Base:\n    beta = 1.0\nclass holder(Base):\n    pass",
    "default of a class": "class Settings:\n    beta = 1.0\nholder = Settings()",
    "slots": "class Settings:\n    __slots__ = ('beta',)\nholder = Settings()\nholder.beta = 1.0",
    "property": """
        class Settings:
            values = [1.0]
            beta = property(lambda self: self.values[0], lambda self, value: self.values.__setitem__(0, value))
        holder = Settings()
    """,
    "dict with attributes": """
        class Settings(dict):
            __getattr__, __setattr__ = dict.get, dict.__setitem__
        holder = Settings(beta=1.0)
    """,
    "shared __dict__": """
        class Borg:
            state = {'beta': 1.0}
            def __init__(self):
                self.__dict__ = self.state
        holder = Borg()
    """,
    "renaming __getattribute__": """
        class Settings:
            def __getattribute__(self, name):
                return super().__getattribute__({'beta': 'weight'}.get(name, name))
            def __setattr__(self, name, value):
                super().__setattr__({'beta': 'weight'}.get(name, name), value)
        holder = Settings()
        holder.beta = 1.0
    """,
    "list with attributes": "class History(list):\n    beta = 1.0\nholder = History()",
    "nn.Module": "holder = nn.Identity()\nholder.beta = 1.0",
    "Parameter": "holder = nn.Parameter(torch.ones(1))\nholder.beta = 1.0",
    "function": "def holder():\n    pass\nholder.beta = 1.0",
    "module": "holder = sys.modules[__name__]\nbeta = 1.0",
    "threading.local": "holder = threading.local()\nholder.beta = 1.0",
    "optimiser": "holder = torch.optim.SGD([torch.zeros(1)])\nholder.beta = 1.0",
}
ATTRIBUTE_READS = [
    "HOLDER.beta",
    "getattr(HOLDER, NAME)",
    "getattr(HOLDER, 'be' + NAME[2:], 7.0)",
    "operator.attrgetter(NAME)(HOLDER)",
    "float('{0.beta}'.format(HOLDER))",
]
DICT_READS = ["vars(HOLDER)[NAME]", "HOLDER.__dict__.get(NAME)", "copy.copy(HOLDER).beta", "dict(**vars(HOLDER))[NAME]"]
WITH_DICT = ("Namespace", "SimpleNamespace", "dataclass", "nn.Module")

# How `holder` is made, how the setting is read from it, and how `value` is put into it.
CONTAINERS = [
    ("holder = {'beta': 1.0}", "HOLDER[NAME]", "holder['beta'] = value"),
    ("holder = {}", "HOLDER.get(NAME, 1.0)", "holder['beta'] = value"),
    ("holder = {'loss': [{'beta': 1.0}]}", "HOLDER['loss'][0][NAME]", "holder['loss'][0]['beta'] = value"),
    ("holder = [1.0]", "HOLDER[-1]", "holder.append(value)"),
    ("holder = {1.0}", "max(HOLDER)", "holder.clear(); holder.add(value)"),
    ("holder = collections.deque([1.0], 2)", "sum(HOLDER)", "holder.append(value)"),
    ("holder = collections.OrderedDict(a=1.0, b=2.0)", "[*HOLDER.values()][0]", "holder.move_to_end([*holder][0])"),
    ("holder = collections.ChainMap({}, {'beta': 1.0})", "HOLDER[NAME]", "holder['beta'] = value"),
    ("table = {'beta': 1.0}\nholder = types.MappingProxyType(table)", "HOLDER[NAME]", "table['beta'] = value"),
    ("table = {'beta': 1.0}\nholder = table.get", "HOLDER(NAME)", "table['beta'] = value"),
    ("holder = np.ones(2)", "float(HOLDER[1])", "holder[1] = value"),
    ("holder = torch.ones(())", "HOLDER", "holder.fill_(value)"),
    ("holder = [torch.ones(())]", "HOLDER[0]", "holder[0] = torch.tensor(value)"),
    ("holder = contextvars.ContextVar('beta', default=1.0)", "HOLDER.get()", "holder.set(value)"),
    ("holder = functools.partial(dict, beta=1.0)", "HOLDER()[NAME]", "holder.keywords['beta'] = value"),
    ("def holder(beta=1.0):\n    return beta", "HOLDER()", "holder.__defaults__ = (value,)"),
    ("holder = lambda: 1.0", "HOLDER()", "holder.__code__ = eval(f'lambda: {value}').__code__"),
    ("holder = (lambda beta: lambda: beta)(1.0)", "HOLDER()", "holder.__closure__[0].cell_contents = value"),
    ("beta = 1.0\nholder = lambda: beta", "HOLDER()", "globals()['beta'] = value"),
    (
        "beta = 1.0\nholder = functools.lru_cache(2)(lambda: beta)",
        "HOLDER()",
        "globals()['beta'] = value; holder.cache_clear()",
    ),
    ("holder = os", "float(HOLDER.getenv(__name__, 1))", "os.environ[__name__] = str(value)"),
    ("holder = nn.LeakyReLU(1.0)", "HOLDER(-torch.ones(()))", "holder.negative_slope = value"),
    ("holder = torch.distributions.Normal(0.0, 1.0)", "HOLDER.variance", "holder.scale = torch.tensor(value)"),
    (
        "holder = torch.optim.SGD([torch.zeros(1)], 1)",
        "HOLDER.param_groups[0]['lr']",
        "holder.param_groups[0]['lr'] = value",
    ),
]
# No guard can see into these, so the step has to run eagerly.
OPAQUE = [
    ("holder = multiprocessing.RawValue('d', 1.0)", "HOLDER.value", "holder.value = value"),
    ("holder = bytearray([1])", "HOLDER[0]", "holder[0] = int(value)"),
    ("holder = io.StringIO('1')", "float(HOLDER.getvalue()[0])", "holder.seek(0); holder.write(str(value))"),
    ("beta = 1.0\nholder = lambda: globals()[NAME]", "HOLDER()", "globals()['beta'] = value"),
]
# How the code gets to `holder`: what to define beside it, and the expression.
ROUTES = [
    ("", "holder"),
    ("box = {'all': (holder,)}", "box['all'][0]"),
    ("box = argparse.Namespace(inner=holder)", "box.inner"),
    ("get = functools.cache(lambda: holder)", "get()"),
    ("box = argparse.Namespace(inner=holder)\nweak = weakref.ref(box)", "weak().inner"),
    ("box = argparse.Namespace(inner=holder)\nweak = weakref.proxy(box)", "weak.inner"),
    ("def get():\n    import MODULE as own\n    return own.holder", "get()"),
    ("def get():\n    from MODULE import holder as own\n    return own", "get()"),
    ("class Made:\n    def __init__(self):\n        self.inner = holder", "Made().inner"),
    ("def each():\n    yield holder", "next(each())"),
]
# Where the read stands. Each defines `step`.
STEPS = [
    "def step(x):\n    return x * READ",
    "step = torch.no_grad()(lambda x: sum(x * READ for _ in range(2)))",
    "class Net(nn.Module):\n    def forward(self, x):\n        return x * READ\nstep = nn.Sequential(Net())",
    "step = nn.Identity()\nstep.register_forward_hook(lambda _, args, y: y * READ)",
    """
    class Step:
        __call__ = lambda self, x: self * x
        def __mul__(self, x):
            return x * READ
    step = Step()
    """,
    """
    @contextlib.contextmanager
    def scale():
        yield READ
    def step(x):
        with scale() as factor:
            return x * factor
    """,
    """
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 0)
        backward = staticmethod(lambda ctx, grad: grad * READ)
    weight = torch.ones(2, requires_grad=True)
    def step(x):
        return torch.autograd.grad(Scale.apply(weight), weight, x)[0]
    """,
    """
    import orchestrator as orc
    class Member(nn.Linear):
        def forward(self, x):
            return super().forward(x) * READ
    members = orc.Ensemble([Member(2, 2) for _ in range(3)])
    step = torch.no_grad()(lambda x: members(x))
    """,
]
PLACES = ["script", "package", "installed", "PYTHONPATH"]
TIMES = {
    "while it warms up": lambda n: n == 2,
    "once it is replayed": lambda n: n == 7,
    "now and then": lambda n: n % 6 == 5,
    "at every call, for a while": lambda n: n < 8,
}


def program(rng, module):
    """Its text, and whether it can be replayed."""
    kind = rng.choices(["object", "container", "opaque"], [10, 10, 1])[0]
    if kind == "object":
        name = rng.choice(list(OBJECTS))
        reads = ATTRIBUTE_READS + DICT_READS * (name in WITH_DICT)
        make, read, change = OBJECTS[name], rng.choice(reads), "holder.beta = value"
    else:
        make, read, change = rng.choice(CONTAINERS if kind == "container" else OPAQUE)
    beside, route = rng.choice(ROUTES)
    parts = [PRELUDE, make, beside.replace("MODULE", module), rng.choice(STEPS), f"def change(value):\n    {change}"]
    text = "\n".join(map(textwrap.dedent, parts)).replace("READ", read.replace("HOLDER", route))
    return text, kind != "opaque"


def load(text, module, place, folder, monkeypatch):
    if place == "installed":
        folder = folder / "lib" / "site-packages"
        trust = importlib.import_module("orchestrator.watch.trust")
        monkeypatch.setattr(trust, "_INSTALLED", (*trust._INSTALLED, str(folder)))
    path = folder.joinpath(*module.split(".")).with_suffix(".py")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    if place == "script":
        sys.modules[module] = script = type(sys)(module)
        exec(compile(text, str(path), "exec"), vars(script))
        return script
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module(module)


@pytest.mark.parametrize("first", range(0, PROGRAMS, 20))
def test_a_setting_is_followed_however_it_is_held_and_read(first, tmp_path, monkeypatch):
    for seed in range(first, first + 20):
        rng = random.Random(seed)
        place, time = rng.choice(PLACES), rng.choice(list(TIMES))
        module = f"program_{seed}" + ".settings" * (place == "package")
        text, replayable = program(rng, module)
        made = load(text, module, place, tmp_path, monkeypatch)
        step, story = orc.capture(made.step), f"seed {seed}, {place}, changed {time}:\n{text}"
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            # A step that refills a cache at several calls in a row changes state, so recording rests for a while.
            for n in range(280 if "cache_clear" in text and time.startswith("at every") else 22):
                if n < 12 and TIMES[time](n):
                    made.change(float(n + 2))
                x = torch.full((2,), n + 1.0)
                assert torch.equal(step(x), made.step(x)), f"call {n} of {story}"
        assert step.recorded == replayable, f"{step.reason}; {story}"
        os.environ.pop(module, None)
