"""The controller's `[enrolment]` and `[users]` tables."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from nvl.common.config import ConfigPath, EnrolmentAddress, Number, Section
from nvl.common.errors import BadInput
from nvl.pki.authority import Authority


class EnrolmentConfig(Section):
    #: Holds the authority's `ca.crt` and `ca.key`.
    authority_dir: ConfigPath
    #: Where nodes enrol, on port 7473 by default. Without it, certificates are only renewed.
    listen: EnrolmentAddress | None = None
    #: How long what it issues lasts.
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
    #: The most nodes in that user's running jobs. Further jobs wait, and spares fill what is left.
    nodes: Annotated[int, Field(ge=0)] | None = None
    #: The highest that the user may ask for. By default 0, and any for an operator.
    priority: int | None = None
