"""The `[switches]` table of the controller's config. docs/configuration.md is made from it."""

from typing import Annotated, Self

from nvl.common.config import ReadableFile, Seconds
from nvl.common.errors import BadInput
from nvl.common.hostlist import expand
from nvl.common.sections import AfterValidator, BeforeValidator, Field, Section, model_validator
from nvl.common.urls import check_url
from nvl.controller.config.http import check_encrypted, read_login, verifying_context

HOST = "{host}"
_MAX_TRAYS = 64


def _template(url: str) -> str:
    if HOST not in url:
        raise ValueError(f"write {HOST} where a tray's name belongs, as in https://{HOST}.example")
    check_url(url.replace(HOST, "host"))
    return url.strip().rstrip("/")


def hosts(hostlist: object) -> object:
    if isinstance(hostlist, list) and all(isinstance(host, str) for host in hostlist):
        hostlist = ",".join(hostlist)
    try:
        return expand(hostlist) if isinstance(hostlist, str) else hostlist
    except BadInput as error:
        raise ValueError(str(error)) from None


Template = Annotated[str, AfterValidator(_template)]
Trays = Annotated[tuple[str, ...], BeforeValidator(hosts), Field(max_length=_MAX_TRAYS)]


class SwitchesConfig(Section):
    #: A table that gives each rack's switch trays as a hostlist, in the order of their chips. Each
    #: key is a rack's name.
    racks: dict[str, Trays]
    #: A file that contains `USER:PASSWORD` for NVUE.
    credentials_file: ReadableFile
    #: The certificate authorities to trust. By default, the system's are used. Verification cannot
    #: be turned off.
    ca_file: ReadableFile | None = None
    #: The URL at which a tray serves NVUE. `{host}` stands for the tray's name.
    nvue_url: Annotated[Template, AfterValidator(check_encrypted)] = f"https://{HOST}"
    #: The URL at which a tray serves NMX-T. Without it, NMX-T is not read. Only one tray of each
    #: rack is asked.
    nmxt_url: Template | None = None
    #: How often to poll each rack.
    poll_seconds: Annotated[Seconds, Field(ge=0.1)] = 60
    #: How long one request may take.
    timeout_seconds: Annotated[Seconds, Field(gt=0)] = 30
    #: How many switch chips a tray has.
    chips_per_tray: Annotated[int, Field(gt=0, le=8)] = 2
    #: How many NVLink ports a switch chip has.
    ports_per_chip: Annotated[int, Field(gt=0, le=1024)] = 72

    @model_validator(mode="after")
    def _usable(self) -> Self:
        read_login(self.credentials_file)
        verifying_context(self.ca_file)
        return self
