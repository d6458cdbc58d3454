"""Printing a job's stacks for people."""

from nvl.cli.render.output import Data, Styled, heading, line, moment, table
from nvl.common.hostlist import compress


def draw(stacks: Data) -> None:
    if stacks["saved"]:
        when = moment(stacks["gathered_at"])
        line(f"Saved at a stall of generation {stacks['generation']}, at {when}.")
    for node in stacks["suspects"]:
        line(Styled(f"Suspect: {node}", "red", True), " ", stacks["evidence"][node])
    if not stacks["suspects"]:
        line("No node stands out", f": {stacks['remark']}" if stacks["remark"] else "", ".")
    for group in stacks["groups"]:
        processes = f"{group['processes']:,} process{'es' * (group['processes'] != 1)}"
        heading(f"{compress(group['nodes'])}: {processes}, {group['state']}")
        for frame in group["frames"]:
            line("  ", frame)
    for source, text in stacks["reports"].items():
        heading(source)
        for each in text.splitlines():
            line("  ", each)
    if stacks["problems"]:
        heading("Not read")
        table([], [(problem,) for problem in stacks["problems"]], "  ")
