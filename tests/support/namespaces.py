"""Run by test_cluster.py, in a network namespace of its own: jobs submitted to a head and a node in a second one.

Nothing here can reach another host. The head has no CPU, and the node starts only when a job has asked for it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
from commands import ROOT, result_of, train, until, weights
from torch.testing import assert_close

HEAD, NODE = "10.231.0.1", "10.231.0.2"
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
JOB = ["train.epochs=1", "optimizer=sgd", "tracking.enabled=false"]
PREDICT = """
import os, ray, torch, orchestrator as orc, shipped
from orchestrator.cluster import runtime
model, batches = shipped.Net(), torch.randn(5, 3, 4).unbind()
predictions = orc.predict(model, batches)
torch.testing.assert_close(list(predictions), [model(x).detach() for x in batches])
print("predicted under", predictions.notes["placement"])
with runtime.session("local", cpus=1, dashboard=False):
    print("a private Ray gave", ray.get(ray.remote(lambda: 6 * 7).remote()), "on", len(ray.nodes()), "node")
"""
WHOLE_STEPS = """
import copy, torch, orchestrator as orc, shipped

def update(net, optimizer, x):
    optimizer.zero_grad()
    (loss := net(x + torch.randn_like(x)).square().mean()).backward()
    optimizer.step()
    return loss.detach()

def losses(nets):
    step, optimizer = orc.capture(orc.for_each(update, seeds=range(6))), orc.optimizer(nets, torch.optim.Adam)
    return [step(nets, optimizer, x) for x in batches]

nets, batches = orc.Split([shipped.Net() for _ in range(6)]), torch.randn(8, 6, 3, 4)
twin = copy.deepcopy(nets)
with orc.place(nets, "cpu_workers") as plan:
    found = losses(nets)
torch.testing.assert_close((found, nets.state_dict()), (losses(twin), twin.state_dict()))
print("whole steps by", *plan.transports)
"""
SWEEP = """
import os, pathlib, signal, sys, time, orchestrator as orc, shipped
shipped.SCALE = 3
os.environ["SET_HERE"] = "yes"

def train(n):
    import ray
    node = ray.util.get_node_ip_address()
    print("run", n, "on", node, flush=True)
    time.sleep(1)
    if node == "10.231.0.2" and n >= 8:
        pathlib.Path(sys.argv[1], "busy").touch()
        time.sleep(600)
    return shipped.SCALE * n, os.environ["SET_HERE"], node

results = orc.map(train, range(16), "cpu_workers", sys.argv[1], tracking=False)
assert [one[:2] for one in results] == [(3 * n, "yes") for n in range(16)], results
print("ran on", *sorted({one[2] for one in results}))
"""


def run(*command):
    subprocess.run(command, check=True, timeout=120)


def second_namespace():
    """The prefix that runs a command in it."""
    holder = subprocess.Popen(["unshare", "--net", "sleep", "900"])
    until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    there = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    run("ip", "link", "add", "head", "type", "veth", "peer", "name", "node", "netns", str(holder.pid))
    for prefix, name, address in (([], "head", HEAD), (there, "node", NODE)):
        run(*prefix, "ip", "address", "add", f"{address}/24", "dev", name)
        run(*prefix, "ip", "link", "set", name, "up")
        run(*prefix, "ip", "link", "set", "lo", "up")
    return there


def submit(name, *entrypoint):
    environment = f'{{"py_modules": ["{Path("shipped").resolve()}"]}}'
    command = [*RAY, "job", "submit", "--address=http://127.0.0.1:8265", "--working-dir=project"]
    with open(f"{name}.log", "w") as log:
        return subprocess.Popen(
            [*command, f"--runtime-env-json={environment}", "--", sys.executable, *entrypoint], stdout=log, stderr=log
        )


def ended(job, name):
    status, output = job.wait(300), Path(f"{name}.log").read_text()
    assert status == 0, output
    return output


home = Path("home").resolve()
home.mkdir()
(home / "ray_bootstrap_config.yaml").write_text("{}\n")
os.environ.update(XDG_CACHE_HOME=os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache")), HOME=str(home))
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="disabled", PYTHONUNBUFFERED="1")
del os.environ["PYTHONPATH"]  # the nodes must get the code from the job
for folder in ("orchestrator", "conf", "scripts"):
    shutil.copytree(ROOT / folder, Path("project", folder), ignore=shutil.ignore_patterns("__pycache__"))
Path("project/predict.py").write_text(PREDICT)
Path("project/steps.py").write_text(WHOLE_STEPS)
Path("project/sweep.py").write_text(SWEEP)
Path("shipped").mkdir()
Path("shipped/__init__.py").write_text(
    "import torch\nSCALE = 1\nclass Net(torch.nn.Linear):\n  def __init__(s): super().__init__(4, 2)"
)

there = second_namespace()
with tempfile.TemporaryDirectory(prefix="orc-test-", dir="/tmp", ignore_cleanup_errors=True) as temporary:
    start = [*RAY, "start", f"--object-store-memory={100 << 20}"]
    run(*start, "--head", f"--node-ip-address={HEAD}", "--num-cpus=0", f"--temp-dir={temporary}")
    job = submit("train", "scripts/train.py", "+placement=fractional", *JOB, f"output_dir={Path('out').resolve()}")
    train("loop", "placement=baseline", *JOB)
    until(lambda: "Asked for more nodes" in Path("train.log").read_text() or job.poll() is not None, 200)
    own_files = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs node {temporary} && exec "$@"', "sh"]
    run(*there, *own_files, *start, f"--address={HEAD}:6379", f"--node-ip-address={NODE}", "--num-cpus=1")
    output = ended(job, "train")
    assert "The plan needs 1 CPU(s) and the cluster has 0" in output and "by gloo" in output, output
    assert_close(weights("out"), weights("loop"), rtol=1e-3, atol=1e-4)
    assert result_of("out")["workers"] == 1
    output = ended(submit("predict", "predict.py"), "predict")
    assert "predicted under cpu_workers" in output and "a private Ray gave 42 on 1 node" in output, output
    assert "whole steps by gloo" in ended(submit("steps", "steps.py"), "steps")

    run(*start, f"--address={HEAD}:6379", f"--node-ip-address={HEAD}", "--num-cpus=1")
    job = submit("sweep", "sweep.py", str(Path("sweep").resolve()))
    until(lambda: Path("sweep/busy").exists() or job.poll() is not None, 200)
    far = os.readlink(there[1].removeprefix("--net="))
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.readlink(f"/proc/{process.pid}/ns/net") == far and process.name() != "sleep":
                process.kill()
    output = ended(job, "sweep")
    assert f"ran on {HEAD} {NODE}" in output and "is lost. Going on without" in output, output
