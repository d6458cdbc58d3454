"""Real Mosquitto, Prometheus and Alertmanager, on loopback: in containers, else as binaries.

Both ways run the same command on the same files. NVL_SERVERS=binaries or =containers chooses one,
and makes a missing server a failure.
"""

import contextlib
import functools
import json
import os
import shlex
import shutil
import socket
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import yaml

from tests.support import depth, programs
from tests.support.free_ports import free_port
from tests.support.namespaces import need_namespaces
from tests.support.waiting import until

#: Where .ci/servers unpacks them.
UNPACKED = Path(__file__).parents[2] / ".venv/servers"
_MOSQUITTO, _PROMETHEUS = "eclipse-mosquitto:2.0.21", "prom/prometheus:v2.53.3"
#: By program, its image and its package, which is Debian's or conda-forge's.
_SOURCES = {
    "mosquitto": (_MOSQUITTO, "mosquitto"),
    "mosquitto_passwd": (_MOSQUITTO, "mosquitto"),
    "prometheus": (_PROMETHEUS, "prometheus"),
    "etcd": (None, "etcd-server"),
    "bwrap": (None, "bubblewrap"),
    "llama-server": (None, "llama.cpp-tools"),
    "ggml-rpc-server": (None, "llama.cpp-tools-extra"),
    "helm": (None, "kubernetes-helm"),
    **dict.fromkeys(
        ("kube-apiserver", "kube-controller-manager", "kube-scheduler"), (None, "kubernetes-server")
    ),
    "promtool": (_PROMETHEUS, "prometheus"),
    "alertmanager": ("prom/alertmanager:v0.28.1", "prometheus-alertmanager"),
}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def missing(what):
    programs.missing(f"{what}; on Debian, .ci/servers fetches every server")


def binary(program):
    depth.skip_if_fast()
    names = program, f"prometheus-{program}"
    unpacked = (shutil.which(name, path=UNPACKED / "bin") for name in names)
    found = next(filter(None, [*unpacked, *map(programs.find, names)]), None)
    if found == str(UNPACKED / "bin/prometheus-alertmanager"):
        need_namespaces()
    return found or missing(f"install the package {_SOURCES[program][1]}")


@functools.cache
def _in_containers():
    if programs.WAY:
        return {"containers": True, "binaries": False}[programs.WAY]
    if not (os.environ.get("DOCKER_HOST") or os.path.exists("/var/run/docker.sock")):
        return False
    import docker

    try:
        with contextlib.closing(docker.from_env(timeout=5)) as engine:
            return engine.ping()
    except (docker.errors.DockerException, OSError):
        return False


@contextlib.contextmanager
def _launched(folder, program, arguments, stdin=os.devnull):
    """Yields a function that gives its exit status, or None while it runs. Kills it afterwards."""
    path = program if _in_containers() else binary(program)
    log = shlex.quote(str(folder / f"{program}.log"))
    command = shlex.join(map(str, [path, *arguments]))
    script = f"exec {command} < {shlex.quote(str(stdin))} > {log} 2>&1"
    if not _in_containers():
        with subprocess.Popen(["sh", "-c", script], cwd=folder) as process:
            try:
                yield process.poll
            finally:
                process.kill()
        return
    from testcontainers.core.container import DockerContainer

    options = {"network_mode": "host", "user": os.getuid(), "working_dir": str(folder)}
    container = DockerContainer(_SOURCES[program][0], entrypoint=["sh", "-c"], **options)
    with container.with_command([script]).with_volume_mapping(folder, str(folder), "rw"):

        def status():
            (inner := container.get_wrapped_container()).reload()
            return inner.attrs["State"]["ExitCode"] if inner.status == "exited" else None

        yield status


def run_tool(folder, program, *arguments, stdin=os.devnull):
    """It sees only the files in `folder`, and must succeed. Returns what it printed."""
    with _launched(folder, program, arguments, stdin) as status:
        until(lambda: status() is not None)
        printed = (folder / f"{program}.log").read_text()
        assert status() == 0, printed
    return printed


def get(url):
    with _DIRECT.open(url, timeout=30) as answer:
        return answer.read().decode()


def is_listening(host, port):
    with socket.socket() as trial:
        return trial.connect_ex((host, port)) == 0


class Server:
    program: str

    def __init__(self, folder):
        depth.skip_if_fast()
        if not _in_containers():
            binary(self.program)
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._running = contextlib.ExitStack()

    def kill(self):
        self._running.close()

    def _start(self, *arguments):
        status = self._running.enter_context(_launched(self.folder, self.program, arguments))

        def is_ready():
            assert status() is None, (self.folder / f"{self.program}.log").read_text()
            with contextlib.suppress(OSError):
                return self._probe()

        until(is_ready)

    def _probe(self):
        return get(f"{self.url}/-/ready")

    def _start_with_yaml(self, config, *arguments):
        (self.folder / f"{self.program}.yml").write_text(yaml.safe_dump(config))
        listen = f"--web.listen-address=127.0.0.1:{self.port}"
        self._start(f"--config.file={self.program}.yml", listen, *arguments)


class Mosquitto(Server):
    """It keeps nothing on disk, so a restart forgets what was retained."""

    program = "mosquitto"

    def start(self, *settings):
        lines = ["user root", f"listener {self.port} 127.0.0.1"]
        lines += settings or ["allow_anonymous true"]
        (self.folder / "mosquitto.conf").write_text("\n".join(lines) + "\n")
        self._start("-c", "mosquitto.conf")

    def _probe(self):
        return is_listening("127.0.0.1", self.port)


class Prometheus(Server):
    program = "prometheus"

    def start(self, target, rules):
        job = {"job_name": "nvlctl", "static_configs": [{"targets": [target]}]}
        config = {
            "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
            "rule_files": [Path(shutil.copy(rules, self.folder)).name],
            "scrape_configs": [job],
        }
        self._start_with_yaml(config, "--storage.tsdb.path=series")

    def query(self, expression):
        question = urllib.parse.urlencode({"query": expression})
        return json.loads(get(f"{self.url}/api/v1/query?{question}"))["data"]["result"]


class Alertmanager(Server):
    program = "alertmanager"

    def start(self, webhook):
        """It passes each change on to `webhook`."""
        route = {"receiver": "test", "group_by": ["..."], "group_wait": "0s"}
        config = {
            "route": route | {"group_interval": "1s"},
            "receivers": [{"name": "test", "webhook_configs": [{"url": webhook}]}],
        }
        self._start_with_yaml(config, "--storage.path=alerts", "--cluster.listen-address=")

    def firing(self, name):
        alerts = json.loads(get(f"{self.url}/api/v2/alerts"))
        return [alert for alert in alerts if alert["labels"]["alertname"] == name]
