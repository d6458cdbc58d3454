"""The config of `nvl.client.Client` and `nvlctl`, and where it is found."""

import os
from pathlib import Path
from typing import Annotated

from nvl.common.config import Addresses, ConfigPath, Seconds, load_config
from nvl.common.errors import BadInput
from nvl.common.sections import Field, Section
from nvl.common.tls import TlsConfig

CONFIG_VARIABLE = "NVLCTL_CONFIG"


class SimConfig(Section):
    #: The simulated cluster's folder, which `sim inject` and `sim restart` act on.
    dir: ConfigPath


class ClientConfig(Section):
    #: The controller's address as `HOST:PORT`, or a list of them if there are standbys.
    controller: Addresses
    #: How long to wait for the answer to one call.
    timeout_seconds: Annotated[Seconds, Field(gt=0)] = 15
    #: Your certificate. The keys are those of the controller's `[tls]` table.
    tls: TlsConfig
    #: `nvlctl sim up` writes this table.
    sim: SimConfig | None = None


def _usual_paths() -> list[Path]:
    own = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    return [own / "nvlctl/nvlctl.toml", Path("/etc/nvlctl/nvlctl.toml")]


def config_path() -> Path | None:
    named = os.environ.get(CONFIG_VARIABLE)
    return Path(named) if named else next(filter(os.path.exists, _usual_paths()), None)


def find_config() -> ClientConfig:
    if path := config_path():
        return load_config(path, ClientConfig)
    own, shared = _usual_paths()
    raise BadInput(
        f"there is no config file; set {CONFIG_VARIABLE} to the path of one, or write {own} or "
        f"{shared}. `nvlctl sim up` writes one for a simulated cluster"
    )
