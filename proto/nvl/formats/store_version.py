"""The version of the store's format, which backups carry too."""

#: Rises when a release writes something that the one before it could not read.
FORMAT = 1


def describe_newer(what: object, version: int) -> str:
    return (
        f"{what} was written by a newer release of nvlctl (format {version}; this one reads up to "
        f"{FORMAT}). It is untouched: run the newer release"
    )
