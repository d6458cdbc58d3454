"""The controller's `[enrolment]` and `[users]` tables."""

from typing import Annotated, Self

from nvl.common.config import ConfigPath, EnrolmentAddress, Number
from nvl.common.errors import BadInput
from nvl.common.sections import Field, Section, model_validator
from nvl.pki.authority import Authority


class EnrolmentConfig(Section):
    #: The folder that has the authority's `ca.crt` and `ca.key`.
    authority_dir: ConfigPath
    #: The address at which new nodes enrol. The default port is 7473. Without this setting, the
    #: controller only renews certificates.
    listen: EnrolmentAddress | None = None
    #: How long the certificates that the controller issues are valid.
    certificate_days: Annotated[Number, Field(gt=0, le=3650)] = 90

    @model_validator(mode="after")
    def _usable(self) -> Self:
        try:
            self.authority()
        except BadInput as error:
            raise ValueError(f"authority_dir: {error}") from None
        return self

    def authority(self) -> Authority:
        return Authority.load(self.authority_dir)


class UserConfig(Section):
    #: The most nodes that the user's running jobs may have. Further jobs wait. Spares get only what
    #: the members leave of this limit.
    nodes: Annotated[int, Field(ge=0)] | None = None
    #: The highest priority that the user may ask for. By default it is 0, and an operator has no
    #: limit.
    priority: int | None = None
