"""When the live cluster's waiting jobs should start, worked out in turns."""

from nvl.controller.store.paced_reads import in_turns, read_in_turns
from nvl.controller.store.writer import Writer
from nvl.core.scheduling import forecast


async def expected_starts(writer: Writer, until: str = "") -> dict[str, float]:
    async with writer.reading() as cluster:
        jobs, made = forecast.jobs_to_book(cluster, until), forecast.Forecast()
    if jobs:
        await read_in_turns(writer, lambda cluster: cluster.racks, made.add_rack)
        await in_turns(writer, jobs.values(), made.book)
    return made.starts
