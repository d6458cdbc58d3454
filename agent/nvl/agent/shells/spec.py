"""What the agent tells a shell's supervisor, which imports this module only for type checking."""

from typing import TypedDict

from nvl.agent.runs.supervisor_spec import CommandSpec


class ShellSpec(TypedDict):
    #: The shell's own folder, whose mark its processes carry, and that of the run beside it.
    folder: str
    run_folder: str
    main: CommandSpec
    #: The user's login shell is to be added to the command, which holds any launch wrapper.
    is_login: bool
    has_terminal: bool
    #: If not 0, connections to this port are made in place of the command.
    port: int
