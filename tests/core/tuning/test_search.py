"""The search, on stages whose speed and damage are known, without any worker."""

import math
import random
from dataclasses import dataclass, field, replace
from itertools import combinations, product

import pytest

from bench_backends.backends.fused.backend import ANY_MODEL
from bench_backends.core.contract.specs import KINDS
from bench_backends.core.planning.stacks import Stack
from bench_backends.core.registry import Registry
from bench_backends.core.results.model import Choice
from bench_backends.core.tuning.search import EAGER, Search, Stage
from bench_backends.core.tuning.space import _clash
from support import pipeline_row


@dataclass
class Planted:
    kind: str
    effects: list[tuple[float, float]]
    """At each strength, its gain and the share of the allowed damage that it does."""
    conflicts: tuple[str, ...] = ()
    compile_s: float = 0
    gib: float = 0
    status: str = "ok"
    alternatives: list[float] = field(default_factory=list)
    shrunk: tuple[float, float] | None = None
    """The gain and the further GiB of its options that save memory."""


class World(dict):
    def search(self, most_gib=None):
        stages = [
            Stage(
                name=name,
                kind=each.kind,
                is_lossy=each.effects[0][1] > 0,
                compile_cost=each.compile_s,
                strengths=len(each.effects),
                alternatives=len(each.alternatives),
                can_shrink=bool(each.shrunk),
                conflicts=frozenset(other for other in self if self.clash(name, other)),
            )
            for name, each in self.items()
        ]
        search = Search(stages, most_gib)
        search.record(EAGER, self.row(EAGER))
        return self.finish(search)

    def finish(self, search):
        while proposals := search.proposals():
            assert not search.rows.keys() & proposals
            search.record(proposals[0], self.row(proposals[0]))
        return search

    def clash(self, a, b):
        return (
            self[a].kind in (self[b].kind, *self[b].conflicts) or self[b].kind in self[a].conflicts
        )

    def gain(self, stack):
        gains = [self[c.name].effects[c.strength][0] for c in stack]
        gains += [gain for c in stack for gain, _ in self.changes(c)]
        if not any(self[c.name].kind == "compiler" for c in stack):  # nothing fuses the casts
            gains += [0.5 for c in stack if self[c.name].kind == "weights"]
        return math.prod(gains)

    def changes(self, choice):
        stage = self[choice.name]
        known = [*((gain, 0) for gain in stage.alternatives), stage.shrunk]
        return [known[number] for number in choice.alternatives]

    def gib(self, stack):
        return 10 + sum(self[c.name].gib + sum(gib for _, gib in self.changes(c)) for c in stack)

    def damage(self, stack):
        return sum(self[c.name].effects[c.strength][1] for c in stack)

    def row(self, stack):
        compile_s = sum(self[c.name].compile_s for c in stack)
        row = pipeline_row(
            "+".join(c.name for c in stack) or "eager",
            1000 / self.gain(stack),
            status="inaccurate" if self.damage(stack) > 1 else "ok",
            compile_s=compile_s,
            phases_s={"all": 30 + compile_s},
            peak_memory_bytes=self.gib(stack),
        )
        for each in (self[c.name] for c in stack if self[c.name].status != "ok"):
            row.status, row.step, row.pipeline = each.status, None, None
        return row

    def grid(self):
        choices = [
            [None]
            + [
                Choice(k, n)
                for k, v in self.items()
                if v.kind == kind
                for n in range(len(v.effects))
            ]
            for kind in KINDS
        ]
        stacks = (frozenset(filter(None, point)) for point in product(*choices))
        return [s for s in stacks if not any(self.clash(a[0], b[0]) for a, b in combinations(s, 2))]


def random_world(seed):
    draw = random.Random(seed).uniform

    def dial(count):
        gain, damage, effects = 1, draw(0.02, 0.3), []
        for _ in range(count):
            gain, damage = gain * draw(1.05, 1.4), damage * draw(1.2, 2.2)
            effects.append((gain, damage))
        return effects

    own = ("weights", "attention")
    return World(
        {f"c{n}": Planted("compiler", [(draw(0.8, 1.6), 0)], (), 20 * 3**n) for n in range(3)},
        fused=Planted("compiler", [(draw(1, 1.9), 0)], own, 5),
        fused8=Planted("compiler", [(draw(1.5, 3), draw(0.1, 1.4))], own, 5),
        **{f"w{n}": Planted("weights", [(draw(0.9, 2), draw(0.05, 1.3))]) for n in range(2)},
        exact=Planted("attention", [(draw(0.9, 1.3), 0)]),
        rough=Planted("attention", [(draw(1, 1.6), draw(0.05, 1.3))]),
        **{f"k{n}": Planted("cache", dial(6)) for n in range(2)},
    )


def names(stack):
    return {each.name for each in stack}


@pytest.mark.parametrize("seed", range(40))
def test_it_finds_the_best_allowed_stack_in_a_third_of_the_grid(seed):
    world = random_world(seed)
    search, grid = world.search(), world.grid()

    def merit(stack):
        """A stage that gains less than the noise is not worth having."""
        return world.gain(stack) / 1.03 ** len(stack)

    assert search.best() == max((each for each in grid if world.damage(each) <= 1), key=merit)
    assert len(search.rows) <= len(grid) / 3


@pytest.mark.parametrize("seed", range(40))
def test_no_compile_is_paid_for_stages_that_miss_the_limit(seed):
    world = random_world(seed)
    compiled = [each for each in world.search().rows if names(each) & {"c0", "c1", "c2", "fused"}]
    assert max(map(world.damage, compiled)) <= 1


def test_eager_wins_when_nothing_is_better():
    world = World(
        slow=Planted("compiler", [(0.9, 0)]),
        same=Planted("compiler", [(1.02, 0)]),
        ruinous=Planted("cache", [(3, 1.1), (5, 2)]),
        broken=Planted("attention", [(4, 0)], status="failed"),
    )
    assert world.search().best() == EAGER


def test_a_model_with_no_family_gets_the_stack_that_the_refusal_names():
    registry = Registry()

    class OurStages(World):
        def clash(self, a, b):
            return _clash(Stack.named(a, registry), Stack.named(b, registry))

    effects = {"fast-pipeline": (1.1, 0), "inductor-regional": (1.3, 0), "inductor": (1.2, 0)}
    effects |= {"fp8-linear": (1.4, 0.3), "int8-linear": (1.2, 0.2), "fp8-attention": (1.1, 0.2)}
    effects |= {"fast-attention": (1.04, 0), "fused": (1.5, 0), "fused-fp8": (2.4, 0.5)}
    world = OurStages({k: Planted(registry.backends[k].kind, [v]) for k, v in effects.items()})
    world["fused"].status = world["fused-fp8"].status = "unavailable"
    assert names(world.search().best()) == set(ANY_MODEL.split("+"))


def test_a_cache_that_cannot_run_costs_one_row():
    world = World(k=Planted("cache", [(n, 0.1) for n in range(2, 9)], status="unavailable"))
    assert len(world.search().rows) == 2


@pytest.mark.parametrize("status", ["skipped", "interrupted", "failed", "timeout", "inaccurate"])
def test_no_other_rows_end_takes_the_win_from_a_stack_that_passed(status):
    world = World(a=Planted("compiler", [(2, 0)]), k=Planted("cache", [(1.5, 0.1), (2, 0.2)]))
    search, good = world.search(), frozenset({Choice("a"), Choice("k", 1)})
    for other in ({Choice("k", 2)}, {Choice("k", 1)}, {Choice("a")}):
        search.record(frozenset(other), pipeline_row("other", 1, status=status))
    assert search.best() == good


def test_a_search_that_ends_early_names_the_stack_that_was_next():
    world = World(a=Planted("compiler", [(2, 0)]), k=Planted("cache", [(1.5, 0.1)]))
    search = world.search()
    assert search.untried() == []
    row = search.rows.pop(best := search.best())
    assert search.untried() == ["k+a"]
    search.record(best, replace(row, status="skipped", step=None))
    assert search.untried() == ["k+a"]


def test_cheap_compilers_come_first():
    world = World({f"c{s}": Planted("compiler", [(1.5, 0)], (), s) for s in (900, 10, 90)})
    assert [each.backend for each in world.search().rows.values()] == [
        "eager",
        "c10",
        "c90",
        "c900",
    ]


def test_options_that_save_memory_are_tried_only_on_a_stack_that_is_too_large():
    world = World(
        greedy=Planted("compiler", [(3, 0)], gib=5, alternatives=[0.9], shrunk=(0.5, -9)),
        modest=Planted("compiler", [(1.2, 0)]),
    )
    shrunk = frozenset({Choice("greedy", 0, (1,))})
    assert shrunk not in world.search().rows
    assert [world.search(most).best() for most in (12, 7, 5)] == [shrunk, shrunk, None]


def test_a_memory_limit_takes_a_slower_stack_and_even_one_slower_than_eager():
    world = World(
        greedy=Planted("compiler", [(3, 0)], gib=5),
        modest=Planted("compiler", [(1.2, 0)]),
        small=Planted("weights", [(0.6, 0.1)], gib=-4),
    )
    winners = {most: world.search(most).best() for most in (None, 12, 10, 7, 5)}
    assert winners.pop(5) is None
    assert {most: names(each) for most, each in winners.items()} == {
        None: {"greedy"},
        12: {"greedy", "small"},
        10: {"modest"},
        7: {"modest", "small"},
    }


def test_only_the_best_compilers_alternatives_are_tried_and_only_gains_are_kept():
    world = World(
        best=Planted("compiler", [(2, 0)], alternatives=[1.2, 0.8, 1.01, 1.3]),
        other=Planted("compiler", [(1.2, 0)], alternatives=[1.1]),
    )
    search = world.search()
    assert search.best() == {Choice("best", 0, (0, 3))}
    assert len(search.rows) == 3 + 4


def test_a_failed_confirmation_rules_out_those_stages_under_every_compiler():
    world = World(
        a=Planted("compiler", [(2, 0)]),
        b=Planted("compiler", [(1.9, 0)]),
        k=Planted("cache", [(1.3, 0.2), (1.6, 0.5), (2, 0.9), (3, 2)]),
    )
    search = world.search()
    assert search.best() == {Choice("a"), Choice("k", 2)}
    search.reject(search.best(), pipeline_row("k+a", 1, status="inaccurate"))
    assert world.finish(search).best() == {Choice("a"), Choice("k", 1)}


def test_a_slow_machine_raises_the_expected_time_of_compilers_not_yet_tried():
    world = World(a=Planted("compiler", [(2, 0)], (), 60))
    stages = [Stage(name=k, kind="compiler", compile_cost=s) for k, s in (("a", 20), ("b", 100))]
    search = Search(stages)
    for stack in (EAGER, frozenset({Choice("a")})):
        search.record(stack, world.row(stack))
    assert search.expected_s(frozenset({Choice("b")})) == 30 + 300


def test_a_machine_that_speeds_up_earns_no_stage_its_place():
    search = Search([Stage(name="cache", kind="cache"), Stage(name="idle", kind="weights")])
    cache = frozenset({Choice("cache")})
    search.record(EAGER, pipeline_row("eager", 1000))
    search.record(cache, pipeline_row("cache", 600))
    search.record(cache | {Choice("idle")}, replace(pipeline_row("idle+cache", 300), drift=0.5))
    assert search.best() == cache
