"""The search: accuracy filters, latency ranks, and a last race confirms the winner."""

import logging
import math
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from amr_trt.core.child import ChildFailed, ChildTimedOut, run_child
from amr_trt.core.errors import UserError
from amr_trt.core.options import setting
from amr_trt.engines.recipe import Recipe
from amr_trt.engines.winners import Winner, save_winner
from amr_trt.optimize.tune import judge
from amr_trt.optimize.tune.journal import Journal, Record
from amr_trt.optimize.tune.report import route_row
from amr_trt.optimize.tune.routes import DEFAULT, BuildRoute, KnobSpace
from amr_trt.optimize.tune.trials import Trials

_FINALISTS = 3
_EXACT = {"precision": "fp32", "fp32_layers": (), "dla_core": -1, "build_route": ""}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rules:
    search: str = setting("each", "each knob alone, or the full product.", ("each", "full"))
    max_mismatch: float = setting(2.0, "Percent of detections that may differ.", between=(0, 99))
    budget_s: float = math.inf
    timeout_s: float = 3600.0
    resume: bool = False
    overwrite: bool = False


def tune(trials: Trials, base: Recipe, space: KnobSpace, rules: Rules) -> Record:
    """Its report. Unless `winner` is None, the nodes use that from their next start."""
    deadline = time.monotonic() + rules.budget_s
    routes = space.routes(rules.search)
    subject, facts = run_child("loading the model", trials.describe, rules.timeout_s)
    asked = {"routes": space.values, "search": rules.search, "max_mismatch": rules.max_mismatch}
    settings = {**subject.facts(), **facts, **asked}
    with Journal(subject.path("jsonl"), settings, rules.resume, rules.overwrite) as journal:
        log.info("Logging to %s, which has %d finished steps.", journal.path, len(journal.steps))
        search = _Search(trials, base, rules, journal, facts, deadline)
        for index, route in enumerate(routes):
            search.attempt(route, f"{index + 1} of {len(routes)}")
        if rules.search == "each" and (together := search.together(space)) not in routes:
            routes.append(together)
            search.attempt(together, "the best of each knob")
        winner, figures = search.final(routes)
        if winner:
            plan_sha256 = journal.steps[winner.name]["plan_sha256"]
            save_winner(subject, Winner(winner.name, winner.changes, plan_sha256))
        else:
            subject.path().unlink(missing_ok=True)
        complete = all(route.name in journal.steps for route in routes)
        if complete:
            search.discard_plans(routes, keep=(DEFAULT, winner))
    return {
        "format_version": 1,
        "model": subject.name,
        **subject.facts(),
        "log": str(journal.path),
        "complete": complete,
        "max_mismatch_percent": rules.max_mismatch,
        "routes": [route_row(route, journal.steps.get(route.name)) for route in routes],
        "winner": winner.name if winner else None,
        **figures,
    }


class _Search:
    def __init__(
        self,
        trials: Trials,
        base: Recipe,
        rules: Rules,
        journal: Journal,
        facts: Record,
        deadline: float,
    ) -> None:
        self._trials, self._rules, self._journal = trials, rules, journal
        self._score, self._iou = facts["score"], facts["iou"]
        self._deadline, self._steps = deadline, journal.steps
        self._exact = {key: value for key, value in _EXACT.items() if getattr(base, key) != value}
        if "reference" not in self._steps:
            log.info("Building the FP32 reference.")
            journal.add("reference", self._needed("the FP32 reference", self._exact))
        self._reference = self._steps["reference"]
        if None in self._reference["found"]:
            raise UserError("The model gives NaN even in FP32. Check the manifest's `preprocess`.")
        if (count := judge.count(self._reference["found"], self._score)) < judge.MIN_DETECTIONS:
            raise UserError(
                f"The FP32 model finds only {count} things in `--data`, too few to judge accuracy "
                f"by. Give pictures with at least {judge.MIN_DETECTIONS}, and add `--overwrite`."
            )

    def attempt(self, route: BuildRoute, place: str) -> None:
        """A route that the budget cuts short is not logged, so `--continue` tries it again."""
        left_s, timeout_s = self._deadline - time.monotonic(), self._rules.timeout_s
        if route.name in self._steps or (left_s <= 0 and route.changes):
            return
        log.info("Route %s: %s", place, route.name)
        try:
            if route.changes == self._exact:
                measured = self._reference
            elif not route.changes:
                measured = self._needed("the default route", {})
            else:
                call = partial(self._trials.measure, route.changes)
                measured = run_child(route.name, call, min(left_s, timeout_s))
        except ChildFailed as error:
            if isinstance(error, ChildTimedOut) and left_s < timeout_s:
                return
            record: Record = {"verdict": "failed", "reason": str(error)}
        else:
            record = dict(measured)
            expected, found = self._reference["found"], record.pop("found")
            off = judge.mismatch_percent(expected, found, self._score)
            labels = record.pop("labels", ())
            lost = judge.people_lost(expected, found, labels, self._score, self._iou)
            verdict = "accurate" if off <= self._rules.max_mismatch and not lost else "inaccurate"
            record |= {"verdict": verdict, "mismatch_percent": off, "reason": lost}
        self._journal.add(route.name, record)
        log.info("  %s. %s", record["verdict"].capitalize(), record.get("reason", ""))

    def together(self, space: KnobSpace) -> BuildRoute:
        """Each knob at its fastest value, of those that won by themselves."""
        anchor, choice = self._rounds(space.route(space.fixed)), dict(space.fixed)
        for name, values in space.values.items():
            timed = {v: self._rounds(space.route({**space.fixed, name: v})) for v in values}
            won = [v for v, ms in timed.items() if ms and (not anchor or judge.beats(ms, anchor))]
            if won:
                choice[name] = min(won, key=lambda value: judge.median(timed[value]))
        return space.route(choice)

    def final(self, routes: list[BuildRoute]) -> tuple[BuildRoute | None, Record]:
        """The fastest of many timings is partly luck, so the best few are timed afresh."""
        accurate = [route for route in routes[1:] if self._rounds(route)]
        accurate.sort(key=lambda route: judge.median(self._rounds(route)))
        field = [DEFAULT, *accurate[:_FINALISTS]]
        default, *others = self._race(field) if accurate else [self._steps["default"]["rounds_ms"]]
        figures: Record = {"default_ms": judge.median(default), "noise_ms": judge.noise_ms(default)}
        winner, rounds = (DEFAULT if self._rounds(DEFAULT) else None), default
        ranked = sorted(zip(field[1:], others, strict=True), key=lambda run: judge.median(run[1]))
        for route, timed in ranked:
            if winner is None or judge.beats(timed, default):
                winner, rounds = route, timed
                figures["noise_ms"] = judge.noise_ms(timed, default)
                break
        return winner, {**figures, "winner_ms": judge.median(rounds) if winner else None}

    def discard_plans(self, routes: list[BuildRoute], keep: tuple[BuildRoute | None, ...]) -> None:
        for record in (self._steps[route.name] for route in routes if route not in keep):
            if record.get("built") and record["plan"] != self._reference["plan"]:
                Path(record["plan"]).unlink(missing_ok=True)

    def _race(self, field: list[BuildRoute]) -> list[list[float]]:
        step = "final: " + " | ".join(route.name for route in field)
        if step not in self._steps:
            log.info("Timing the default beside the %d fastest.", len(field) - 1)
            call = partial(self._trials.race, [route.changes for route in field])
            try:
                results = run_child("the last timing", call, self._rules.timeout_s)
            except ChildFailed as error:
                raise UserError(f"The last timing failed. {error} Add `--continue`.") from None
            for route, result in zip(field, results, strict=True):
                if result["plan_sha256"] != self._steps[route.name]["plan_sha256"]:
                    raise UserError(
                        f"The plan for `{route.name}` was replaced after it was judged. "
                        "Start again with `--overwrite`."
                    )
            self._journal.add(step, {"rounds_ms": [result["rounds_ms"] for result in results]})
        return list(self._steps[step]["rounds_ms"])

    def _needed(self, what: str, changes: Record) -> Record:
        """Nothing can be judged without it, so no budget applies."""
        try:
            return run_child(what, partial(self._trials.measure, changes), self._rules.timeout_s)
        except ChildFailed as error:
            raise UserError(f"Tuning needs {what}, which failed. {error}") from None

    def _rounds(self, route: BuildRoute) -> list[float]:
        """Empty unless it is accurate."""
        record = self._steps.get(route.name, {})
        return list(record["rounds_ms"]) if record.get("verdict") == "accurate" else []
