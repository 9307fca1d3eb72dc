"""`python -m benchmarks.search [race|scaling]`: one search by us, Optuna and Ray Tune. Exits non-zero under a floor.

Each contender is a process of its own that may use every core, timed from its start to its end, with tracking off. All
have the same rows, ranges, batches, schedule and rungs. The peers halve asynchronously, as they do for their users,
which trains a few more epochs; so the epochs are counted, and the ratio is also given for equal work.
"""

import argparse
import csv
import json
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
RATES, DECAYS, DROPOUTS, WIDTHS = (1e-4, 0.1), (1e-4, 0.1), (0.0, 0.1), (32, 64)
BATCH, HALVING, FLOOR, SCALING_LIMIT = 64, 3, 8, 11


def write_table(path, rows):
    """Friedman's first regression problem: ten columns, of which five matter."""
    from sklearn.datasets import make_friedman1

    x, y = make_friedman1(rows, noise=1.0, random_state=0)
    header = ",".join([*(f"x{n}" for n in range(x.shape[1])), "y"])
    np.savetxt(path, np.column_stack([x, y]), "%.6f", ",", header=header, comments="")


def rungs(epochs):
    return [epochs // HALVING**2, epochs // HALVING, epochs]


def load(folder):
    """The training and validation rows that `search` takes, standardised, and the target's scale."""
    import torch

    values = np.loadtxt(Path(folder, "table.csv"), delimiter=",", skiprows=1, dtype=np.float32)
    known = np.random.RandomState(0).permutation(len(values))[: round(0.8 * len(values))]
    train, validation = np.split(values[known], [len(known) - round(0.2 * len(known))])
    center, scale = train.mean(0), train.std(0)
    return *(torch.from_numpy((part - center) / scale) for part in (train, validation)), float(scale[-1])


def plain_trial(options, rows, epochs):
    """Plain PyTorch. Yields the epoch and the validation RMSE at each rung."""
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(0)
    train, validation, scale = rows
    x, y, width = train[:, :-1].contiguous(), train[:, -1:].contiguous(), options["width"]
    between = [nn.ReLU(), nn.Dropout(options["dropout"])] if options["dropout"] else [nn.ReLU()]
    layers = nn.Linear(x.shape[1], width), *between, nn.Linear(width, width), *between, nn.Linear(width, 1)
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), options["lr"], weight_decay=options["weight_decay"])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for epoch in range(1, epochs + 1):
        for batch in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x[batch]), y[batch]).backward()
            optimizer.step()
        schedule.step()
        if epoch in rungs(epochs):
            with torch.no_grad():
                error = nn.functional.mse_loss(model.eval()(validation[:, :-1]), validation[:, -1:]).item()
            model.train()
            yield epoch, math.sqrt(error) * scale if math.isfinite(error) else math.inf


def optuna_study(folder, epochs, seed):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna.create_study(
        storage=optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(f"{folder}/journal")),
        sampler=optuna.samplers.RandomSampler(seed),
        pruner=optuna.pruners.SuccessiveHalvingPruner(rungs(epochs)[0], HALVING),
        study_name="race",
        load_if_exists=True,
    )


def optuna_process(folder, epochs, seed, left):
    import optuna

    rows, study = load(folder), optuna_study(folder, epochs, seed)

    def objective(trial):
        options = {
            "lr": trial.suggest_float("lr", *RATES, log=True),
            "weight_decay": trial.suggest_float("weight_decay", *DECAYS, log=True),
            "dropout": trial.suggest_categorical("dropout", DROPOUTS),
            "width": trial.suggest_categorical("width", WIDTHS),
        }
        for epoch, error in plain_trial(options, rows, epochs):
            trial.report(error, epoch)
            if epoch < epochs and trial.should_prune():
                raise optuna.TrialPruned
        return error

    while left.acquire(block=False):
        study.optimize(objective, 1)


def run_optuna(folder, trials, epochs):
    """A process for each core, sharing one study."""
    study, left = optuna_study(folder, epochs, 0), multiprocessing.Semaphore(trials)
    cores = range(len(os.sched_getaffinity(0)))
    processes = [multiprocessing.Process(target=optuna_process, args=(folder, epochs, n, left)) for n in cores]
    for process in processes:
        process.start()
    for process in processes:
        process.join(3600)
    return [(trial.last_step, trial.intermediate_values[trial.last_step]) for trial in study.trials]


def run_tune(folder, trials, epochs):
    """An actor for each core, reused from trial to trial."""
    from orchestrator.cluster import runtime

    with runtime.session(None, cpus=len(os.sched_getaffinity(0)), dashboard=False):
        from ray import tune

        def trainable(options, rows):
            for epoch, error in plain_trial(options, rows, epochs):
                tune.report({"epoch": epoch, "rmse": error})

        space = {"lr": tune.loguniform(*RATES), "weight_decay": tune.loguniform(*DECAYS)}
        space |= {"dropout": tune.choice(DROPOUTS), "width": tune.choice(WIDTHS)}
        scheduler = tune.schedulers.ASHAScheduler("epoch", "rmse", "min", epochs, rungs(epochs)[0], HALVING)
        results = tune.Tuner(
            tune.with_parameters(trainable, rows=load(folder)),
            param_space=space,
            tune_config=tune.TuneConfig(num_samples=trials, scheduler=scheduler, reuse_actors=True),
            run_config=tune.RunConfig(storage_path=f"{folder}/tune", verbose=0),
        ).fit()
        return [(result.metrics["epoch"], result.metrics["rmse"]) for result in results]


PEERS = {"optuna": run_optuna, "tune": run_tune}


def timed(command, folder):
    """Seconds, and the peak memory of the largest process in MB."""
    began = time.perf_counter()
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(command)} failed.")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def ours(folder, trials, epochs, placement):
    output = tempfile.mkdtemp(dir=folder)
    arguments = [
        *("data.path=table.csv", "data.target=y", "data.validation_fraction=0.2", "data.scaling=standard"),
        *("optimizer=adamw", "model.bins=0", f"train.epochs={epochs}", f"train.batch_size={BATCH}"),
        *(f"optimizer.lr=tag(log,interval{RATES})", f"optimizer.weight_decay=tag(log,interval{DECAYS})"),
        f"model.dropout=choice{DROPOUTS}",
        "model.hidden=" + ",".join(f"[{width},{width}]" for width in WIDTHS),
        *(f"search.trials={trials}", f"search.halving={HALVING}", f"search.min_epochs={rungs(epochs)[0]}"),
        *(f"placement={placement}", "tracking.enabled=false", f"output_dir={output}"),
    ]
    seconds, memory = timed([sys.executable, "-m", "orchestrator", "search", *arguments], folder)
    with Path(output, "leaderboard.csv").open() as file:
        ends = [(int(row["epochs"]), float(row["validation_rmse"] or "inf")) for row in csv.DictReader(file)]
    return summary(seconds, ends, trials) | {"peak MB": memory}


def peer(name, folder, trials, epochs):
    sizes = [f"--trials={trials}", f"--epochs={epochs}"]
    seconds, _ = timed([sys.executable, "-m", "benchmarks.search", f"--as-peer={name}", *sizes], folder)
    return summary(seconds, json.loads(Path(folder, f"{name}.json").read_text()), trials)


def summary(seconds, ends, trials):
    """`ends` has each trial's last epoch and its score."""
    if len(ends) != trials:
        raise RuntimeError(f"{len(ends)} trials ran, not {trials}.")
    return {"seconds": seconds, "epochs": sum(epoch for epoch, _ in ends), "best RMSE": min(error for _, error in ends)}


def show(name, values):
    print(f"{name:<14}", ", ".join(f"{key} {value:,.5g}" for key, value in values.items()), flush=True)


def race(folder, given):
    us = ours(folder, given.trials, given.epochs, given.placement)
    show("search", us)
    ratios = []
    for name in given.peers:
        them = peer(name, folder, given.trials, given.epochs)
        ratios.append(them["seconds"] / us["seconds"])
        show(
            name, them | {"we are sooner by": ratios[-1], "for equal work": ratios[-1] * us["epochs"] / them["epochs"]}
        )
    return all(ratio >= FLOOR for ratio in ratios)


def scaling(folder, given):
    few, many = (ours(folder, trials, given.epochs, given.placement) for trials in (given.trials, 10 * given.trials))
    show(f"{given.trials} trials", few)
    show(f"{10 * given.trials} trials", many | {"times the time": many["seconds"] / few["seconds"]})
    return many["seconds"] <= SCALING_LIMIT * few["seconds"]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.search", description=__doc__)
    parser.add_argument("name", nargs="?", default="race", choices=["race", "scaling"])
    parser.add_argument("--trials", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=36, help="a multiple of 9")
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--placement", default="auto")
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--as-peer", choices=list(PEERS), help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.as_peer:
        ends = PEERS[given.as_peer](os.getcwd(), given.trials, given.epochs)
        Path(f"{given.as_peer}.json").write_text(json.dumps(ends))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        write_table(Path(folder, "table.csv"), given.rows)
        return 0 if {"race": race, "scaling": scaling}[given.name](folder, given) else 1


if __name__ == "__main__":
    sys.exit(main())
