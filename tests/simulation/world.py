"""A virtual clock, a network that misbehaves, and a controller around the real core."""

import heapq
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from nvl.controller.agents import assignments
from nvl.controller.agents.intake import read_report
from nvl.controller.store import codec
from nvl.controller.store.restore import restored
from nvl.core.state import inputs
from nvl.core.state.cluster import Cluster
from nvl.core.state.hardware import Hardware
from nvl.core.state.policy import Mode, Policy
from nvl.core.step import step
from nvl.proto.v1 import control_pb2 as pb
from tests.simulation.rules import Rule, Rules, require
from tests.simulation.tray import Tray

_START = 1_800_000_000.0
#: The shipped proportions, in less time.
POLICY = Policy(
    mode=Mode.ENFORCE,
    silence_seconds=6,
    replace_after_seconds=12,
    inquiry_seconds=5,
    probation_seconds=2,
    keep_slices_seconds=10,
    stop_grace_seconds=2,
    warning_seconds=3,
    coincidence_seconds=10,
    aftershock_seconds=5,
)
TICK_SECONDS = 1


class Link:
    """One stream. Like TCP it keeps order, and loses only what is on its way when it breaks."""

    def __init__(self, world, tray):
        self._world, self.tray, self.controller = world, tray, world.controller
        self._clear_at = {"up": 0, "down": 0}
        self._hello, self._hardware = None, Hardware()

    def up(self, report):
        self._carry("up", self._arrive, report)

    def down(self, assignment):
        self._carry("down", self.tray.take, assignment)
        self._world.rules.assignments.append((self.tray, assignment))

    def _carry(self, way, deliver, message):
        world = self._world
        delay = world.rng.choice([0, 0, 0, 0.01, 0.3]) + world.lag * world.rng.random()
        self._clear_at[way] = max(self._clear_at[way], world.now + delay)
        for _ in range(1 + (world.rng.random() < 0.05)):
            world.after(self._clear_at[way] - world.now, self._if_open, deliver, message)

    def _if_open(self, deliver, message):
        if self.tray.link is self and not self.tray.is_cut_off:
            deliver(message)

    def _arrive(self, report):
        is_first, self._hello = self._hello is None, self._hello or report.hello
        taken = read_report(report, self._hello, self._hardware)
        self._hardware = taken.hardware
        self.controller.links[self.tray.name] = self
        self.controller.put(taken, greets=self.tray.name if is_first else None)


class Controller:
    """One term. It does what the writer and the Control service do, and can die anywhere."""

    def __init__(self, world, term):
        self.world, self.term, self.revision, self._began = world, term, 0, world.now
        self.cluster = world.load(inputs.Instant(world.unix, 0))
        self.links, self._inbox, self._greeted = {}, [], []
        self._is_due = False
        #: "before" or "after" its next commit, or "refused" for a commit that fails.
        self.doom = None

    def put(self, item, on_answer=None, greets=None):
        self._inbox.append((item, on_answer))
        self._greeted += [greets] if greets else []
        self._step_in(self.world.rng.choice([0, 0, 0.02]))

    def _step_in(self, seconds):
        if not self._is_due:
            self._is_due = True
            self.world.after(seconds, self._step)

    def tick(self):
        for name, link in self.links.items():
            if link.tray.link is link and not link.tray.is_cut_off:
                self._inbox.append((inputs.Heartbeat(name), None))
        self._step_in(0)

    def decide(self, batch, now):
        return step(self.cluster, batch, now)

    def reload(self, now):
        self.cluster = self.world.load(now, self.cluster)

    def _step(self):
        world, self._is_due = self.world, False
        if world.controller is not self:
            return
        batch, self._inbox = self._inbox, []
        now = inputs.Instant(world.unix, world.now - self._began)
        changes, refusals = self.decide([item for item, _ in batch], now)
        doom = self.doom if changes.records else None
        if doom == "refused":
            self.doom = None
            self.reload(now)
            self._inbox = [each for each in batch if isinstance(each[0], inputs.Report)]
            return
        if doom == "before":
            world.lose_controller()
            return
        world.commit(codec.encode_changes(changes))
        self.revision += 1
        world.rules.check_step(self.cluster, changes)
        world.tell_events(changes.events)
        names, self._greeted = [*changes.reassigned, *self._greeted], []
        plans = {}
        for name in names[: world.rng.randint(0, len(names))] if doom else names:
            if (link := self.links.get(name)) and name in self.cluster.nodes:
                stamp = pb.Stamp(epoch=1, term=self.term, revision=self.revision)
                assignments.describe(sent := pb.Assignment(stamp=stamp), self.cluster, name, plans)
                link.down(sent)
        for (_, on_answer), refusal in zip(batch, refusals, strict=True):
            if on_answer and not refusal and not (doom and world.rng.random() < 0.5):
                on_answer()
        if doom:
            world.after(0.01, world.lose_controller, self)
            self.doom = "before"
        elif self.cluster.has_more_to_do:
            self._step_in(0)


@dataclass(frozen=True)
class Parts:
    """What a world is built from. A planted bug puts a faulty part in place of one of these."""

    controller: type[Controller] = Controller
    tray: type[Tray] = Tray
    restored: Callable = restored


class World:
    def __init__(self, seed, tell, parts):
        self._tell, self._parts = tell, parts
        self.rng, self.now = random.Random(seed), 0.0
        self._agenda, self._order = [], itertools.count()
        self._terms = itertools.count(1)
        self.stored, self.rules = {}, Rules(self)
        #: The most by which a message is late.
        self.lag = 0
        self.controller = None
        # With the shipped budget, which is larger than any of these fleets, or with a small one.
        self.policy = replace(POLICY, budget_nodes=self.rng.choice([5, Policy.budget_nodes]))
        sizes = [self.rng.randint(1, 5) for _ in range(self.rng.randint(1, 3))]
        self.trays = [parts.tray(self, r, n) for r, size in enumerate(sizes) for n in range(size)]
        self._elect()
        self._tick()

    @property
    def unix(self):
        return _START + self.now

    def after(self, seconds, action, *arguments):
        at = round(self.now + seconds, 6)
        heapq.heappush(self._agenda, (at, next(self._order), action, arguments))

    def run_for(self, seconds):
        until = self.now + seconds
        for count in itertools.count():
            if self._agenda[0][0] > until:
                break
            require(count < 50_000, Rule.COMES_TO_REST)
            self.now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
        self.now = until

    def load(self, now, earlier=None):
        kept = (earlier.contacts, earlier.start) if earlier else ()
        return Cluster(self.policy, now, codec.decode_core(self.stored), *kept)

    def restore(self, backup):
        self.replace_store(self._parts.restored(backup, self.stored, "root", self.unix)[0])

    def replace_store(self, records):
        self.stored = dict(records)
        self.lose_controller()

    def tell_events(self, events):
        for event in events:
            self._tell(f"{self.now:7.2f}     {event.message}")

    def commit(self, records):
        for key, value in records.items():
            if value is None:
                self.stored.pop(key, None)
            else:
                self.stored[key] = value

    def hang_up(self, tray):
        """The controller notices at once, or not before the agent calls again."""
        link, tray.link = tray.link, None
        if link and link.controller.links.get(tray.name) is link and self.rng.random() < 0.7:
            del link.controller.links[tray.name]
            link.controller.put(inputs.Disconnected(tray.name))

    def lose_controller(self, which=None):
        if self.controller is None or which not in (None, self.controller):
            return
        self._tell(f"{self.now:7.2f}     the controller is gone")
        self.controller = None
        for tray in self.trays:
            tray.link = None
        self.after(self.rng.choice([0, 1, 4, 30]), self._elect)

    def _elect(self):
        self.controller = self._parts.controller(self, next(self._terms))
        self.rules.check_store(self.controller.cluster)

    def _tick(self):
        if self.controller:
            self.controller.tick()
            for tray in self.trays:
                if tray.link is None:
                    self.after(self.rng.uniform(0, 2), self._call, tray)
        self.after(TICK_SECONDS, self._tick)

    def _call(self, tray):
        if self.controller and tray.is_on and not (tray.link or tray.is_cut_off):
            tray.link = Link(self, tray)
            tray.link.up(tray.greeting())
