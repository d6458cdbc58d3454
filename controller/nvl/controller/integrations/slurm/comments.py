"""Writing a job's verdict into its AdminComment, beside whatever the site has put there."""

import re

from nvl.controller.integrations.slurm.commands import Commands
from nvl.controller.integrations.slurm.job_rows import PREFIX
from nvl.controller.integrations.slurm.orders import MARK, one_line
from nvl.controller.store.writer import Writer
from nvl.core.alerts import brakes
from nvl.core.outside.verdicts import Blame, verdict_of
from nvl.core.state.view import ClusterView

_OURS = re.compile(rf"(?:^|; )nvlctl: (?:{'|'.join(Blame)}): .* {re.escape(MARK)}")
_MAX_LENGTH = 400


class Comments:
    def __init__(self, commands: Commands, writer: Writer) -> None:
        self._commands, self._writer = commands, writer
        #: By id, what this controller has written.
        self._written: dict[str, str] = {}

    async def due(self) -> list[str]:
        async with self._writer.reading() as cluster:
            news = cluster.outside.with_news
            self._written = {key: text for key, text in self._written.items() if key in news}
            return [job_id for job_id in news if self._text(cluster, job_id) is not None]

    async def write(self, job_id: str) -> None:
        async with self._writer.reading() as cluster:
            if (text := self._text(cluster, job_id)) is None:
                return
            handle = cluster.outside_jobs[job_id].name.removeprefix(PREFIX)
        flags = "--noheader", "--all", "--states=all", "--Format=admin_comment:"
        old = await self._commands.run("squeue", *flags, f"--jobs={handle}")
        others = _OURS.sub("", old.removesuffix("\n").removesuffix("(null)")).removeprefix("; ")
        comment = "; ".join(filter(None, [others, text]))
        await self._commands.update(f"JobId={handle}", f"AdminComment={comment}")
        self._written[job_id] = text

    def _text(self, cluster: ClusterView, job_id: str) -> str | None:
        """None unless a change is due. Slurm takes no comment for a job that has ended."""
        job = cluster.outside.with_news.get(job_id)
        if job is None or brakes.why_stopped(cluster):
            return None
        blame, summary = verdict_of(cluster, job)
        text = f"nvlctl: {blame}: {one_line(summary)[:_MAX_LENGTH]} {MARK}"
        text = "" if blame is Blame.NONE else text
        return None if text == self._written.get(job_id, "") else text
