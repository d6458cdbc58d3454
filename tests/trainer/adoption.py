"""Making ordinary scripts recoverable, by the edits that their owners would make."""

import difflib
import re
import textwrap
from typing import NamedTuple

_START = 'dist.init_process_group("gloo")\n'
_HEAD = "from nvl.trainer import recoverable\n@recoverable(every=1)\ndef main(run):\n"
#: The shared scripts' own saving and loading.
_CHECKPOINTS = r"(?ms)^def state\(.*?\n\n\n|^if latest :=.*?\n\n|^ +dcp\.save[^\n]*\n"
_LOOP = "for step in range(1, STEPS + 1):\n"
_NOTE = """        print(f"step {step} done", flush=True)\n"""


class Adoption(NamedTuple):
    #: What takes the place of each text.
    edits: dict[str, str]
    #: Where the function begins, if the script does not make its own group.
    start: str = ""

    def of(self, source):
        source = re.sub(_CHECKPOINTS, "", source)
        for old, new in self.edits.items():
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        before, body = source.split(self.start or _START)
        return f"{before}{_HEAD}{textwrap.indent(self.start + body, '    ')}main()\n"

    def changed_lines(self, source):
        """Apart from indenting, and from checkpoint code that goes."""
        texts = re.sub(_CHECKPOINTS, "", source), self.of(source)
        lines = ([line.strip() for line in text.splitlines() if line.strip()] for text in texts)
        changes = difflib.SequenceMatcher(None, *lines, autojunk=False).get_opcodes()
        return sum(max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal")


def _own(state):
    loop = f"for step in range(run.restore({state}) + 1, STEPS + 1):\n"
    return Adoption({_LOOP: loop, _NOTE: f"{_NOTE}    run.commit(step)\n"})


ADOPTIONS = {
    "experts.py": _own("router=router, expert=expert, optimisers=optimisers"),
    "pipeline.py": _own("layers=layers, optimiser=optimiser"),
    "ddp.py": Adoption(
        {
            "done = 0\n": "done = run.restore(model=model, optimiser=optimiser, rate=schedule)\n",
            "\n\naccuracy =": "\n    run.commit(step)\n\naccuracy =",
        }
    ),
    "fsdp2.py": Adoption(
        {
            "done = 0\n": "done = run.restore(model=model, optimiser=optimiser)\n",
            "    if step % args.every == 0:\n": "    run.commit(step)\n",
        }
    ),
    "hf_trainer.py": Adoption(
        {
            "import transformers\n": "import transformers\nfrom nvl.trainer import huggingface\n",
            "trainer.train(": "huggingface.train(run, trainer, ",
        },
        "transformers.set_seed(0)\n",
    ),
}
