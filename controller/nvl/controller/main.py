"""The `nvl-controller` program."""

import argparse
import asyncio
import sys

from nvl.common import service
from nvl.common.config import load_config
from nvl.common.errors import NvlError
from nvl.common.logs import configure_logging
from nvl.controller.config import ControllerConfig
from nvl.controller.server import serve


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="nvl-controller",
        description="Keep the topology of NVL72 racks, place jobs, and replace failed nodes.",
    )
    service.add_common_flags(parser, "/etc/nvlctl/controller.toml")
    arguments = parser.parse_args()
    try:
        config = load_config(arguments.config, ControllerConfig)
        configure_logging(config.log_level)
        service.raise_open_file_limit()
        asyncio.run(serve(config))
    except NvlError as error:
        print(f"nvl-controller: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
