"""`python -m benchmarks.search_errors FILE:TARGET[:IGNORED,...] ...`: test errors of a default search and of two peers.

All have the same 80/20 split and the same encoded columns. The error is the RMSE, or the share of wrong classes.
TabM needs `pip install --no-deps tabm rtdl_num_embeddings`.
"""

import argparse
import contextlib
import copy
import io
import math
import tempfile
import time
import warnings

import torch
import torch.nn.functional as F

from orchestrator.cli import compose, ranges
from orchestrator.jobs import build
from orchestrator.jobs.search.command import search

TABM_PATIENCE, TABM_BATCH = 16, 256


def error(prediction, data):
    """`prediction` has the test rows' classes, or their standardised values."""
    target = data.test.tensors[-1]
    if data.facts.classes:
        return (prediction != target).double().mean().item()
    return (prediction - target).square().mean().sqrt().item() * data.facts.scale


def ours(arguments, _):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        test = search(ranges.load([*arguments, "tracking.enabled=false", f"output_dir={folder}"]))["test"]
    return test["rmse"] if "rmse" in test else 1 - test["accuracy"]


def boosting(arguments, _):
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    data = build.data(compose.load(arguments))
    kind = HistGradientBoostingClassifier if data.facts.classes else HistGradientBoostingRegressor
    model = kind(random_state=0).fit(*(tensor.numpy() for tensor in data.train.tensors))
    return error(torch.from_numpy(model.predict(data.test.tensors[0].numpy())), data)


def tabm(arguments, seconds):
    """The package's default model with piecewise-linear embeddings, stopped early on a fifth of the training rows."""
    from rtdl_num_embeddings import PiecewiseLinearEmbeddings, compute_bins
    from tabm import TabM

    data = build.data(compose.load([*arguments, "data.validation_fraction=0.2", "data.scaling=robust"]))
    (x, y), classes = data.train.tensors, bool(data.facts.classes)
    values = torch.tensor([len(column.unique()) for column in x.t()])
    numeric, binary = values > 2, values == 2
    highest = x[:, binary].amax(0)
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        embeddings = PiecewiseLinearEmbeddings(compute_bins(x[:, numeric]), 16, activation=False, version="B")
    model = TabM.make(
        n_num_features=int(numeric.sum()),
        cat_cardinalities=[2] * int(binary.sum()),
        num_embeddings=embeddings,
        d_out=data.facts.outputs,
    )
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=3e-4)

    def outputs(rows):
        return model(rows[:, numeric], (rows[:, binary] == highest).long() if binary.any() else None)

    @torch.no_grad()
    def mixture(rows):
        model.eval()
        members = torch.cat([outputs(part) for part in rows.split(TABM_BATCH)])
        return members.softmax(-1).mean(1).log() if classes else members.mean(1)[:, 0]

    loss = F.cross_entropy if classes else F.mse_loss
    best, weights, waited, deadline = math.inf, None, 0, time.process_time() + seconds
    while waited <= TABM_PATIENCE and time.process_time() < deadline:
        model.train()
        for batch in torch.randperm(len(x)).split(min(TABM_BATCH, max(32, len(x) // 16))):
            optimizer.zero_grad()
            loss(outputs(x[batch]).flatten(0, 1).squeeze(1), y[batch].repeat_interleave(model.k)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        score, waited = loss(mixture(data.validation.tensors[0]), data.validation.tensors[1]).item(), waited + 1
        if score < best:
            best, weights, waited = score, copy.deepcopy(model.state_dict()), 0
    model.load_state_dict(weights)
    prediction = mixture(data.test.tensors[0])
    return error(prediction.argmax(1) if classes else prediction, data)


METHODS = {"search": ours, "boosting": boosting, "tabm": tabm}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.search_errors", description=__doc__)
    parser.add_argument("tables", nargs="+", metavar="FILE:TARGET[:IGNORED,...]")
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS))
    parser.add_argument("--tabm-seconds", type=float, default=150, help="CPU seconds after which it starts no epoch")
    given = parser.parse_args()
    for table in given.tables:
        path, target, *ignored = table.split(":")
        arguments = [f"data.path={path}", f"data.target={target}", f"data.ignore=[{''.join(ignored)}]"]
        for name in given.methods:
            began = time.process_time()
            found = METHODS[name](arguments, given.tabm_seconds)
            print(f"{path}, {name}: error {found:.4g} in {time.process_time() - began:.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
