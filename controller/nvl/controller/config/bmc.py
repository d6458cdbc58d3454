"""The `[bmc]` table of the controller's config. docs/configuration.md is made from it."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from nvl.common.config import AnyCase, ReadableFile, Seconds
from nvl.common.sections import AfterValidator, Field, Section, model_validator
from nvl.common.urls import check_url
from nvl.controller.config.http import check_encrypted, read_login, verifying_context

NODE = "{node}"
#: The facility signal that a leak detector raises.
LEAK_SIGNAL = "tray_leak"


def _url(text: str) -> str:
    parts = urlsplit(check_encrypted(check_url(text.replace(NODE, "node"))))
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("write it as https://HOST[:PORT]; the login goes in credentials_file")
    return text.strip().rstrip("/").removesuffix("/redfish/v1")


def _template(url: str) -> str:
    if NODE not in url:
        raise ValueError(f"write {NODE} where a node's name belongs, as in https://{NODE}-bmc")
    return url


Url = Annotated[str, AfterValidator(_url)]


class BmcConfig(Section):
    #: The URL of each node's BMC. `{node}` stands for the node's name.
    url: Annotated[Url, AfterValidator(_template)] | None = None
    #: A table of URLs for the nodes that `url` does not fit. Each key is a node's name.
    urls: dict[str, Url] = Field(default_factory=dict)
    #: A file that contains `USER:PASSWORD` for Redfish.
    credentials_file: ReadableFile
    #: The certificate authorities to trust. By default, the system's are used. Verification cannot
    #: be turned off.
    ca_file: ReadableFile | None = None
    #: How often each BMC's leak detectors are read.
    poll_seconds: Annotated[Seconds, Field(ge=0.1)] = 60
    #: How long one request may take.
    timeout_seconds: Annotated[Seconds, Field(gt=0, le=30)] = 10
    #: What a leak does. `hold` keeps new work off the rack, and `evacuate` also moves running work
    #: off.
    leak_action: Annotated[Literal["hold", "evacuate"], AnyCase] = "hold"
    #: Whether a failed node that does not answer is [power-cycled](bmc.md#power-cycling).
    power_cycle: bool = False
    #: How long it must have been silent first. Allow for the time that a tray takes to boot.
    power_cycle_after_seconds: Seconds = 1200
    #: Whether a silent member is [switched off](bmc.md#switching-off-a-node-that-is-cut-off)
    #: before its job goes on elsewhere.
    switch_off: bool = False

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if not (self.url or self.urls):
            raise ValueError(f'say where the BMCs are, as in url = "https://{NODE}-bmc"')
        read_login(self.credentials_file)
        verifying_context(self.ca_file)
        return self

    def url_of(self, node: str) -> str | None:
        return self.urls.get(node) or (self.url and self.url.replace(NODE, node))
