"""One seed's story: what befalls a small cluster, and then the quiet in which all must settle."""

import hashlib

from nvl.core.state import inputs
from nvl.formats.backup_file import Backup
from nvl.options.spec import JobSpec, Recovery
from nvl.proto.v1 import hardware_pb2 as hw
from tests.simulation.world import Parts, World

_BLOWS = 24


class Story:
    def __init__(self, seed, tell=lambda _: None, parts=None):
        self._world, self._tell = World(seed, tell, parts or Parts()), tell
        self._rng, self._rules = self._world.rng, self._world.rules
        self._submissions, self._asked_last = [], {}
        #: Each with the submissions that had been answered.
        self._backups = []
        #: How many submissions a store that is gone has had. To repeat one would run it again.
        self._stale = 0

    def play(self):
        world, rng = self._world, self._rng
        control_plane = [self.crash, self.crash, self.break_stream, self.restart_agent, self.echo]
        control_plane += [self.back_up, self.back_up, self.restore, self.lose_store, self.put_back]
        people = [self.submit, self.submit, self.submit, self.resubmit, self.cancel, self.hold]
        nodes = [self.xid, self.xid, self.lose_links, self.exit, self.exit, self.partition]
        nodes += [self.reboot, self.power_off, self.evict, self.clear, self.brake, self.lag]
        nodes += [self.black_out, self.isolate, self.mark_down]
        world.run_for(4)
        # Each story leaves some kinds out, so that the rest meet more often.
        chosen = [blow for blow in control_plane + people + nodes if rng.random() < 0.7]
        calm_until = rng.choice([0, 0, _BLOWS // 2])
        for number in range(_BLOWS):
            calm = [blow for blow in chosen if blow not in nodes]
            blow = rng.choice([self.submit, *(calm if number < calm_until else chosen)])
            self._rules.is_calm &= blow not in nodes
            self._tell(f"{world.now:7.2f} {blow.__name__} {blow(rng.choice(world.trays)) or ''}")
            world.run_for(rng.choice([0, 0, 0.01, 0.3, 1, 3, 8]))
        self._settle()

    def _mend_all(self, *, reboots):
        world = self._world
        world.lag = 0
        while not world.controller or world.controller.doom:
            if world.controller:
                world.controller.doom = None
            world.run_for(1)
        self._tell(f"{world.now:7.2f} all is mended")
        for tray in world.trays:
            self._mend(tray)
            if (reboots and tray.name in self._rules.faulty) or not tray.is_on:
                tray.boot()
        world.run_for(8)
        while not world.controller:
            world.run_for(8)

    def _settle(self):
        world = self._world
        self._mend_all(reboots=True)
        world.run_for(8)
        names = tuple(tray.name for tray in world.trays)
        self._rules.held.clear()
        held = [job.id for job in world.controller.cluster.jobs.values() if job.is_held]
        self._rules.note_releases(held)
        releases = [inputs.Release(job_id, "sam") for job_id in held]
        undrain = inputs.Undrain(names, "sam", "sam", is_all=True)
        for command in (undrain, inputs.Resume("sam"), *releases):
            self._ask(command)
        world.run_for(1)
        self._ask(inputs.ClearNodes(tuple(sorted(self._rules.faulty)), "sam"))
        world.run_for(16)
        self._rules.check_settled(world.controller.cluster)

    def _ask(self, command, on_answer=None):
        if self._world.controller:
            self._world.controller.put(command, on_answer)
        return command

    # The control plane

    def crash(self, _):
        if controller := self._world.controller:
            controller.doom = self._rng.choice([None, "before", "after", "refused"])
            if controller.doom is None:
                self._world.lose_controller()
            return controller.doom
        return None

    def break_stream(self, tray):
        self._world.hang_up(tray)
        return tray.name

    def restart_agent(self, tray):
        tray.restart_agent()
        return tray.name

    def echo(self, _):
        """An old assignment arrives, as a deposed leader's may at an agent that it still has."""
        if self._rules.assignments:
            tray, assignment = self._rng.choice(self._rules.assignments)
            if tray.has_heard and not tray.is_cut_off:
                tray.take(assignment)

    def lag(self, _):
        self._world.lag = self._rng.choice([0, 1, 4])
        return self._world.lag

    def back_up(self, _):
        world = self._world
        if world.controller and len(world.controller.cluster.nodes) == len(world.trays):
            self._backups.append((Backup(world.unix, dict(world.stored)), {*self._rules.submitted}))

    def restore(self, _):
        """Over whatever the store has: all that came after the backup, or other things."""
        if not (self._backups and self._world.controller):
            return None
        backup, submitted = self._rng.choice(self._backups)
        self._rules.submitted |= submitted
        self._world.restore(backup)
        return f"as of {backup.made_at % 1000:.2f}"

    def lose_store(self, tray):
        if self._backups:
            self._replace_store({})
            self._world.run_for(self._rng.choice([1, 5, 31]))
            while not self._world.controller:
                self._world.run_for(1)
            return self.restore(tray)
        return None

    def put_back(self, _):
        """Only agents can show that a store has gone back in time, so they must be heard."""
        if not self._backups:
            return None
        self._mend_all(reboots=False)
        backup, submitted = self._rng.choice(self._backups)
        self._replace_store(backup.records)
        self._rules.submitted |= submitted
        self._world.run_for(40)
        return f"as of {backup.made_at % 1000:.2f}"

    def _replace_store(self, records):
        self._stale = len(self._submissions)
        self._asked_last = dict.fromkeys(self._asked_last)
        self._rules.note_store_lost()
        self._world.replace_store(records)

    # People

    def submit(self, _):
        rng, number = self._rng, len(self._submissions)
        size, allows = rng.randint(1, 3), rng.choice(["", "restartable", "preemptible"])
        spec = JobSpec(
            f"job{number}",
            "ana",
            size * rng.choice([1, 1, 2]),
            ("x",),
            size,
            spares=rng.randint(0, 2),
            priority=rng.randint(0, 1),
            recovery=rng.choice([*Recovery]),
            retries=rng.randint(0, 2),
            **({allows: True} if allows else {}),
        )
        job_id = hashlib.sha256(b"%d" % number).hexdigest()[:32]
        self._submissions.append(inputs.Submit(job_id, spec))
        self._rules.may_stop |= {job_id} if allows else set()
        return self._send(self._submissions[-1])

    def resubmit(self, _):
        recent = self._submissions[self._stale :]
        return recent and self._send(self._rng.choice(recent))

    def _send(self, submission):
        return self._ask(submission, lambda: self._rules.submitted.add(submission.job_id))

    def cancel(self, _):
        if self._submissions:
            job_id = self._rng.choice(self._submissions).job_id
            self._rules.may_stop.add(job_id)
            self._ask(inputs.Cancel(job_id, "ana"), lambda: self._rules.cancelled.add(job_id))

    def hold(self, tray, *, evict=False):
        # Without an answer, either outcome is allowed.
        is_held = not self._rules.held.pop(tray.name, False) or evict
        drain = inputs.Drain((tray.name,), "repair", "sam", evict)
        command = drain if is_held else inputs.Undrain((tray.name,), "sam", "sam")
        self._asked_last[tray.name] = command

        def answered():
            if self._asked_last[tray.name] is command:
                self._rules.held[tray.name] = is_held

        return self._ask(command, answered)

    def evict(self, tray):
        return self.hold(tray, evict=True)

    def clear(self, tray):
        return self._ask(inputs.ClearNodes((tray.name,), "sam"))

    def mark_down(self, tray):
        """Truthfully: it stays off until the word has been stored, or lost."""
        tray.power_off()
        self._ask(inputs.MarkDown((tray.name,), "no power", "sam"))
        self._world.run_for(0.1)
        return tray.name

    def brake(self, _):
        return self._ask(self._rng.choice([inputs.Pause("", "sam"), inputs.Resume("sam")]))

    # Nodes

    def xid(self, tray):
        verdict = self._rng.choice([hw.VERDICT_FATAL] * 3 + [hw.VERDICT_APP_FAULT])
        if tray.is_on and verdict == hw.VERDICT_FATAL:
            self._rules.faulty.add(tray.name)
            # The crash may be heard of first, but the line is in the log by then.
            for run in tray.live:
                self._world.after(self._rng.choice([0, 0.5, 99]), tray.end, run, 1)
        if tray.is_on:
            tray.log(verdict)
        return tray.name, verdict

    def lose_links(self, tray):
        rack = [t for t in self._world.trays if t.hardware.domain == tray.hardware.domain]
        for each in self._rng.choice([[tray], rack]):
            if each.is_on:
                self._rules.faulty.add(each.name)
                each.log(hw.VERDICT_FATAL, links=[0])
        return tray.name

    def exit(self, tray):
        """Its job ends well on every node, or crashes on this one."""
        for run in tray.live:
            job_id = run.record.job_id
            if self._rng.random() < 0.5:
                self._rules.crashed.add(job_id)
                tray.end(run, 1)
                return f"{tray.name} 1"
            for each in self._world.trays:
                for peer in (peer for peer in each.live if peer.record.job_id == job_id):
                    self._world.after(self._rng.choice([0, 0, 2]), each.end, peer, 0)
        return f"{tray.name} 0"

    def partition(self, tray):
        trays = self._world.trays
        cut = self._rng.sample(trays, min(len(trays), self._rng.randint(1, 2)))
        return self._cut(cut, self._rng.choice([2, 8, 20]))

    def black_out(self, tray):
        rack = [t for t in self._world.trays if t.hardware.domain == tray.hardware.domain]
        return self._cut(self._rng.choice([rack, self._world.trays]), self._rng.choice([14, 30]))

    def isolate(self, tray):
        """All of a job's nodes, for longer than the controller waits for a member."""
        jobs = {run.record.job_id for run in tray.live}
        cut = [t for t in self._world.trays if any(run.record.job_id in jobs for run in t.live)]
        told = self._cut(cut, 20)
        self._world.run_for(self._rng.choice([0, 14]) if cut else 0)
        return told

    def _cut(self, cut, seconds):
        for each in cut:
            each.cut_off_at = each.cut_off_at if each.is_cut_off else self._world.now
            each.is_cut_off = True
            self._world.after(seconds, self._mend, each)
        return [each.name for each in cut], seconds

    def _mend(self, tray):
        if tray.is_cut_off:
            tray.is_cut_off = False
            self._world.hang_up(tray)

    def reboot(self, tray):
        tray.boot()
        return tray.name

    def power_off(self, tray):
        tray.power_off()
        return tray.name
