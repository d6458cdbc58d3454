"""A story's steps for pipelines, services and maintenance."""

import argparse

from nvl.cli.commands import maintenance
from nvl.cli.render import service_views
from nvl.cli.render.output import plain, table
from nvl.common.hostlist import compress, expand
from nvl.controller.api import maintenance as maintenance_api
from nvl.controller.api import services
from nvl.core.scheduling import forecast
from nvl.core.state import inputs, rollout, service
from nvl.core.state.node import Exit, Limit
from nvl.core.state.replica import Serving
from nvl.options.spec import JobSpec


class EverydaySteps:
    def do_forecast(self):
        cluster = self.fleet.cluster
        starts = forecast.expected_starts(cluster)
        for job in cluster.pending:
            when = f"in {starts[job.id] - self.fleet.unix:g} s" if job.id in starts else "unknown"
            print(f"{cluster.pending.position(job)}. {job.name}: {when}")

    def do_attend(self, name):
        self.fleet.put(inputs.Attended(self.fleet.cluster.job(name).id))

    def do_end_prompt(self, name, status):
        self.fleet.put(inputs.PromptEnded(self.fleet.cluster.job(name).id, int(status)))

    def do_exceed(self, name, limit):
        node = self.fleet.nodes[name]
        node.finish(Exit(*node.run, -9, self.fleet.unix + 1, exceeded=Limit(limit)))
        self.fleet.report([name])

    def do_drain_in(self, nodes, seconds, evict=None):
        at = self.fleet.unix + int(seconds)
        self.fleet.put(
            inputs.Drain((*expand(nodes),), "power", "sam", evict == "--evict", starts_at=at)
        )

    def do_serve(self, name, *flags):
        parser = argparse.ArgumentParser()
        for flag in ("--nodes", "--replicas", "--spares", "--ready"):
            parser.add_argument(flag, type=int)
        parser.add_argument("--restartable", action="store_true")
        given = parser.parse_args(flags)
        spec = JobSpec(
            name, "ana", given.nodes, ("x",), spares=given.spares, restartable=given.restartable
        )
        service_id = name.encode().hex().ljust(32, "0")
        self.fleet.put(service.SubmitService(service_id, spec, given.replicas, "", given.ready))

    def do_probe(self, names, result="ready"):
        """What the probes of these replicas find."""
        for job in map(self.fleet.cluster.job, expand(names)):
            seen = Serving(job.id, job.launches[0], result != "unready", result == "idle")
            self.fleet.nodes[job.ranks[0]].serving = seen
            self.fleet.report(job.ranks[:1])

    def do_crash(self, names, status="1"):
        for job in map(self.fleet.cluster.job, expand(names)):
            self.fleet.exit(job.ranks[:1], int(status))

    def do_revoke(self, user):
        self.fleet.put(inputs.Revoke("user", (user,), "sam"))

    def do_scale(self, name, count):
        self.fleet.put(service.ScaleService(name, int(count), "ana"))

    def do_update_service(self, name):
        self.fleet.put(service.UpdateService(name, ("y",)))

    def do_stop_service(self, name):
        self.fleet.put(service.StopService(name, "ana"))

    def do_service(self, name):
        cluster = self.fleet.cluster
        view = plain(services.in_full(cluster, cluster.service(name), is_shown_command=False))
        print(f"{view['state']}: {service_views.sentence(view)}")
        rows = [(r, "ready" if r["ready"] else "-") for r in view["replicas"]]
        rows += [(r, "leaving") for r in view["leaving"]]
        table(
            [],
            [
                (r["job"], word, r["revision"], compress(r["nodes"]), r["reason"])
                for r, word in rows
            ],
        )

    def do_roll(self, action, nodes, at_once="4", seconds="600"):
        command = rollout.StartRollout(
            action, "driver", "sam", (*expand(nodes),), (), int(at_once), int(seconds)
        )
        self.fleet.put(command)

    def do_stop_rollout(self):
        self.fleet.put(rollout.StopRollout("sam"))

    def do_resume_rollout(self, flag=None):
        self.fleet.put(rollout.ResumeRollout("sam", flag == "--retry"))

    def do_rollout(self):
        view = plain(maintenance_api.rollout_view(self.fleet.cluster))
        print(view["state"])
        maintenance.draw_groups(view)
