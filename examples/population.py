"""Population-based training (Jaderberg et al., arXiv 1711.09846) of 24 classifiers of scikit-learn's digits.

After each generation the worst members take over the best ones' weights and optimiser state, and try their learning
rates a little higher or lower.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import orchestrator as orc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZE, REPLACED, GENERATIONS, STEPS = 24, 6, 12, 25


def step(net, optimizer, x, y):
    rows = torch.randint(len(x), (64,), device=DEVICE)
    optimizer.zero_grad()
    F.cross_entropy(net(x[rows]), y[rows]).backward()
    optimizer.step()


@torch.no_grad()
def evaluate(net, x, y):
    logits = net(x)
    return F.cross_entropy(logits, y), (logits.argmax(1) == y).float().mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    digits, order = load_digits(), torch.randperm(1797)
    x, y = torch.tensor(digits.data / 16).float()[order], torch.tensor(digits.target)[order]
    x, y = x.to(DEVICE), y.to(DEVICE)
    training, validation, test = zip(x.split([1197, 300, 300]), y.split([1197, 300, 300]))

    nets = orc.Split([nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)) for _ in range(SIZE)])
    nets.to(DEVICE)
    optimizer = orc.optimizer(nets, torch.optim.Adam, lr=orc.per_member(torch.logspace(-5, -3, SIZE)))
    groups = optimizer.param_groups  # one for each member
    step_all = orc.capture(orc.for_each(step, in_dims=(0, 0, None, None)))
    evaluate_all = orc.for_each(evaluate, in_dims=(0, None, None))

    for generation in range(GENERATIONS):
        for _ in range(STEPS):
            step_all(nets, optimizer, *training)
        losses, _ = evaluate_all(nets, *validation)
        ranking = losses.argsort().tolist()
        best, worst = ranking[:REPLACED], ranking[-REPLACED:]
        print(f"generation {generation:2}: loss {losses[best[0]]:.3f} at a rate of {groups[best[0]]['lr']:.4f}")
        orc.copy_members_(nets, worst, best, optimizer)
        for target, source in zip(worst, best):
            groups[target]["lr"] = groups[source]["lr"] * 2 ** torch.empty(()).uniform_(-1, 1).item()
    print("The steps were", "fused and recorded." if step_all.recorded else f"not recorded: {step_all.reason}.")
    print(f"The best member's test accuracy is {evaluate(nets[best[0]], *test)[1]:.3f}.")
