"""Which plan a model runs on: the user's own, the winner of a tuning, or the one asked for."""

import logging
from dataclasses import dataclass, replace

from amr_trt.engines.builder import build_recipe
from amr_trt.engines.own import OwnPlan
from amr_trt.engines.plans import BuildGuard, CachedPlan, PlanKey, unguarded
from amr_trt.engines.recipe import Recipe
from amr_trt.engines.winners import Subject, find_winner
from amr_trt.model.description import Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """What plans are built for."""

    tensorrt: str
    gpu: str
    architecture: str


def exact_plan(
    model: Model, recipe: Recipe, target: Target, guard: BuildGuard = unguarded
) -> CachedPlan:
    settings = recipe.precision, recipe.optimization_level
    key = PlanKey(model.graph_sha256, *settings, target.tensorrt, target.gpu, recipe.unusual())
    if model.engine_path:
        return OwnPlan(model.engine_path, key, recipe)
    recipe.check(model.input.shape, target.architecture)
    return CachedPlan(
        model.name,
        key,
        lambda is_hot: build_recipe(model.name, model.read_graph(), recipe, target.gpu, is_hot),
        recipe,
        guard,
    )


def subject_of(model: Model, plan: CachedPlan) -> Subject:
    return Subject(model.name, "x".join(map(str, model.input.shape[:-3:-1])), plan.key)


def choose_plan(
    model: Model, recipe: Recipe, target: Target, guard: BuildGuard = unguarded
) -> CachedPlan:
    """Only the very plan that was measured counts as the winner: a rebuild picks other kernels."""
    plan = exact_plan(model, recipe, target, guard)
    if model.engine_path or not recipe.tuned:
        return plan
    winner, stale = find_winner(subject_of(model, plan))
    if winner:
        tuned = exact_plan(model, recipe.changed(winner.changes), target, guard)
        if tuned.stored_sha256() == winner.plan_sha256:
            log.info("%s uses its tuned route: %s", model.name, winner.route)
            tuned.route, tuned.winner = winner.route, subject_of(model, plan).path()
            return tuned
        stale = f"the plan that was measured is no longer at {tuned.path}"
    if stale:
        plan.warning = (
            f"{model.name} runs without its tuned route, because {stale}. "
            "Run `amr-trt tune` again, or set `tuned: false`."
        )
        log.warning("%s", plan.warning)
    return plan


def fallbacks(
    model: Model, recipe: Recipe, target: Target, guard: BuildGuard = unguarded
) -> list[CachedPlan]:
    """The plans to try in turn, until one gives right answers. The last is plain FP32."""
    exact = replace(recipe, precision="fp32", fp32_layers=(), dla_core=-1, build_route="")
    plans = [choose_plan(model, recipe, target, guard)]
    for plan in (exact_plan(model, each, target, guard) for each in (recipe, exact)):
        if all(plan.key != earlier.key for earlier in plans):
            plans.append(plan)
    return plans
