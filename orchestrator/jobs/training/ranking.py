"""Members that were trained with different options, ranked by their validation scores."""

import math
from typing import Any

from orchestrator.tracking import console

_SHOWN = 20


def ranked(result: dict[str, Any]) -> list[dict[str, Any]]:
    """The members that have a validation score, best first."""
    name, sign = result["selected_by"]["name"], -1 if result["selected_by"]["mode"] == "max" else 1
    scored = [member for member in result["members"] if math.isfinite(member["validation"].get(name, math.nan))]
    return sorted(scored, key=lambda member: sign * member["validation"][name])


def best_member(result: dict[str, Any]) -> int | None:
    return next((member["member"] for member in ranked(result)), None)


def say_ranking(result: dict[str, Any]) -> None:
    """A table of the members, if they have options of their own. Test scores play no part in it."""
    members = result.get("members", [])
    if not members or not members[0]["options"]:
        return
    best_first = ranked(result)
    if not best_first:
        console.say(
            "The members have different options. To rank them, add data.validation_fraction=0.2 or data.folds=5."
        )
        return
    options, scores = list(members[0]["options"]), list(best_first[0]["validation"])
    scored = {member["member"] for member in best_first}
    listed = best_first + [member for member in members if member["member"] not in scored]
    rows = [
        [str(member["member"])]
        + [f"{member['options'][name]:g}" for name in options]
        + [f"{member['validation'][name]:.4f}" if member["validation"] else "diverged" for name in scores]
        for member in listed[:_SHOWN]
    ]
    more = f" (the first {_SHOWN}; result.json has all)" if len(listed) > _SHOWN else ""
    console.say(f"Members by validation {result['selected_by']['name']}{more}:")
    console.table(["member", *options, *scores], rows)
    console.say("The run's own scores and predictions are those of all members together. `search` keeps the best.")
