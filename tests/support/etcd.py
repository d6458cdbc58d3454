"""Real etcd members and real controllers, over simulated racks."""

import contextlib
import signal
import subprocess
import tomllib

import grpc
import tomli_w
from grpc_health.v1 import health_pb2, health_pb2_grpc

from nvl.common.errors import Unreachable
from nvl.common.identity import Identity, Role
from nvl.common.tls import CHANNEL_OPTIONS, LEADER_SERVICE
from nvl.pki.authority import Authority, tls_table
from nvl.sim import site
from tests.support import servers
from tests.support.free_ports import free_port
from tests.support.lab import BIN, Lab
from tests.support.waiting import until


class Loopback:
    """Stands for a `hosts.Host` where no link is to be cut."""

    address, prefix = "127.0.0.1", ()


class Program:
    def __init__(self, host, log, *command):
        self.host, self._log, self._command = host, log, [*host.prefix, *map(str, command)]
        self.process = None

    def start(self):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def etcd_cluster(folder, hosts, *flags, checks_clients=True):
    """Yields its members, and a controller's `[etcd]` table. Clients need a certificate."""
    program, home = servers.binary("etcd"), folder / "etcd"
    authority, addresses = Authority.create(home), [host.address for host in hosts]
    authority.issue(Identity(Role.CONTROLLER, "etcd"), home / "server", days=1, hosts=addresses)
    authority.issue(Identity(Role.USER, "nvlctl"), home / "client", days=1)
    clients, peers = ([f"{a}:{free_port()}" for a in addresses] for _ in range(2))
    members = [
        Program(
            host,
            home / f"m{n}.log",
            program,
            f"--name=m{n}",
            f"--data-dir={home}/m{n}",
            *(f"--{flag}-client-urls=https://{clients[n]}" for flag in ("listen", "advertise")),
            *(f"--{flag}-peer-urls=http://{peers[n]}" for flag in ("listen", "initial-advertise")),
            "--initial-cluster=" + ",".join(f"m{m}=http://{p}" for m, p in enumerate(peers)),
            f"--cert-file={home}/server/tls.crt",
            f"--key-file={home}/server/tls.key",
            *[f"--trusted-ca-file={home}/ca.crt", "--client-cert-auth"] * checks_clients,
            *flags,
            "--enable-grpc-gateway=false",
        )
        for n, host in enumerate(hosts)
    ]
    with contextlib.ExitStack() as stack:
        for member in members:
            stack.callback(member.kill)
            member.start()
        yield members, {"endpoints": clients, "tls": tls_table(f"{home}/client")}


def rewrite(path, **keys):
    path.write_text(tomli_w.dumps(tomllib.loads(path.read_text()) | keys))


class Quorum(Lab):
    def __init__(self, folder, hosts, etcd, racks=1, webhook=None):
        super().__init__(folder)
        files = self.cluster.folder
        site.write(files, racks, webhook, [])
        names = [host.address for host in hosts]
        identity = Identity(Role.CONTROLLER, "sim")
        Authority.load(files.pki).issue(identity, files.pki / "controller", days=1, hosts=names)
        self.controllers, base = {}, files.controller_config.read_text()
        for number, host in enumerate(hosts):
            address = f"{host.address}:{free_port()}"
            config = folder / f"controller{number}.toml"
            config.write_text(base)
            rewrite(config, listen=address, state_dir=f"controller{number}", etcd=etcd)
            command = BIN / "nvl-controller", "-c", config
            self.controllers[address] = Program(host, config.with_suffix(".log"), *command)
        for path in (self.config, *folder.glob("nodes/*/agent.toml")):
            rewrite(path, controller=[*self.controllers])
        self._nodes = racks * 18

    def __enter__(self):
        try:
            for controller in self.controllers.values():
                controller.start()
            self.cluster.agents.start()
            self.await_calm()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for controller in self.controllers.values():
            controller.kill()
        self.down()

    def await_calm(self):
        def is_calm():
            with contextlib.suppress(Unreachable):
                return sum(node["connected"] for node in self.nodes()) == self._nodes

        until(is_calm, 120)

    def leaders(self, seconds=1):
        """Those that say so, and can be heard in that time."""
        credentials, found = self.cluster.client_config.tls.channel_credentials(), []
        for address, controller in self.controllers.items():
            request = health_pb2.HealthCheckRequest(service=LEADER_SERVICE)
            with (
                grpc.secure_channel(address, credentials, CHANNEL_OPTIONS) as channel,
                contextlib.suppress(grpc.RpcError),
            ):
                answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=seconds)
                found += [controller] * (answer.status == answer.SERVING)
        return found
