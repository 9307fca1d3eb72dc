import os
import sys
from pathlib import Path

import nullcuda
import pytest
import torch

from orchestrator import fallbacks

# The tests run several processes at once, and idle OpenMP threads spin on the cores that the others need.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: needs Ray, a browser, a compiler or a server, or takes over 2 s")
    config.addinivalue_line("markers", "gpu: needs a GPU, or the null device")
    config.addinivalue_line("markers", "null_device: needs what only the null device can show")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "ray_session" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU was found"))
        if item.get_closest_marker("null_device") and not nullcuda.ACTIVE:
            item.add_marker(pytest.mark.skip(reason="only the null device can show this"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _as_in_a_new_process():
    """`explain` lists the fallbacks of the whole process, and torch.compile turns validation off for good."""
    fallbacks._taken.clear()
    torch.distributions.Distribution.set_default_validate_args(True)
    yield
    if "orchestrator.cluster.runtime" in sys.modules:
        sys.modules["orchestrator.cluster.runtime"].release()


@pytest.fixture(autouse=nullcuda.ACTIVE)
def no_race():
    """On the null device every test also fails on a race in a graph, or on an error that nothing has waited for."""
    with nullcuda.counting() as counts:
        yield counts
        for index in range(torch.cuda.device_count()):
            torch.cuda.synchronize(index)
    assert not counts["races"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def no_compiler(monkeypatch):
    """Chains run as they do on a GPU, when large, or on a machine with no compiler."""
    monkeypatch.setattr("orchestrator.kernels.native.kernel", lambda dtype: None)


@pytest.fixture(params=["compiled", "products"])
def kernel(request):
    """Run the test with each kernel for chains."""
    if request.param == "products":
        request.getfixturevalue("no_compiler")


@pytest.fixture(scope="session")
def child_env():
    """The environment for a child process that imports the package and the test helpers."""
    tests = Path(__file__).parent
    # `mlflow.set_tracking_uri` in an earlier test has set this one.
    inherited = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
    paths = tests.parent, tests, tests / "support", *filter(None, [os.environ.get("PYTHONPATH")])
    return inherited | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


@pytest.fixture(scope="session")
def ray_session():
    """One private Ray for all the tests that need one."""
    from orchestrator.cluster import runtime

    with runtime.session(None, cpus=8, gpus=torch.cuda.device_count(), dashboard=False) as session:
        yield session


@pytest.fixture(scope="session")
def shared_actors(ray_session):
    import helpers

    import orchestrator as orc
    from orchestrator.placement import launch, survey
    from orchestrator.placement.options import Placement

    work = survey.workload(orc.Ensemble([helpers.mlp(), helpers.mlp()]))
    with launch.launch(Placement("cpu_workers", workers=2), work) as actors:
        yield actors


@pytest.fixture
def placed(shared_actors):
    """`with placed(model)` is `orc.place` on two real workers that the tests share, to save their start-up."""
    from orchestrator.placement import planner, settings, survey

    first_plan = shared_actors.plan

    def place(model, example=None):
        plan = planner.assign(first_plan, survey.workload(model, example).loads)
        return settings.on_workers(model, shared_actors.workers, plan, 60)

    yield place
    shared_actors.plan = first_plan


@pytest.fixture
def work(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return tmp_path
