"""examples/transformer.py."""

import re

from tests.processes import run_python


def test_the_loss_falls():
    output = run_python("examples/transformer.py", "--steps", "60")
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert first > 2.7
    assert last < 0.2
