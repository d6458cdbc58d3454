"""The steps of a story that back the store up, lose it and bring it back."""

from nvl.common.hostlist import expand
from nvl.core.state import inputs
from nvl.core.state.findings import Finding, Verdict


class StoreSteps:
    def do_backup(self):
        self._backup = self.fleet.back_up()

    def do_restore(self):
        self.fleet.restore(self._backup)
        self._reconnect()

    def do_lose_store(self):
        self._swap_store({})

    def do_put_back(self):
        """As a copy of the file, or a snapshot of etcd, would be."""
        self._swap_store(self._backup.records)

    def do_forget_runs(self, nodes):
        for node in map(self.fleet.nodes.get, expand(nodes)):
            node.records, node.complete_since = {}, self.fleet.unix

    def do_tell_again(self, name, line):
        node, finding = self.fleet.nodes[name], Finding("Xid 79", Verdict.FATAL, "Xid 79")
        node.logged = [inputs.Logged(f"boot-{node.boots}", int(line), finding)]
        self.fleet.report([name])

    def do_release(self, name):
        self.fleet.put(inputs.Release(name, "sam"))

    def do_jobs(self):
        for job in self.fleet.cluster.jobs.values():
            print(f"{job.name} {job.state}: {job.reason}")

    def _swap_store(self, records):
        self.fleet.stored = dict(records)
        self.fleet.restart(1)
        self._reconnect()

    def _reconnect(self):
        for node in self.fleet.nodes.values():
            node.logged, node.told = [*node.told, *node.logged], ()
        self.fleet.report(self.fleet.nodes)
        self.fleet.tick(6)
