"""The `nvl-controller` program."""

import argparse
import asyncio
import signal

from nvl.common import service
from nvl.common.logs import configure_logging
from nvl.controller.config.settings import Settings
from nvl.controller.server import serve


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="nvl-controller",
        description="Keep the topology of NVL72 racks, place jobs, and replace failed nodes.",
    )
    service.add_common_flags(parser, "/etc/nvlctl/controller.toml")
    arguments = parser.parse_args()
    with service.exit_on_error("nvl-controller"):
        # Until the loop takes it over, a reload must not end the process.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        settings = Settings(arguments.config)
        configure_logging(settings.config.log_level)
        service.raise_open_file_limit()
        service.favour_latency()
        asyncio.run(serve(settings))


if __name__ == "__main__":
    main()
