"""Following docs/tutorial.md: save its programs, run its commands, and compare what it shows."""

import re

from tests.cluster import ROOT


def follow_the_tutorial(cluster):
    page = (ROOT / "docs/tutorial.md").read_text()
    exports, printed, said = "", "", ""
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page, re.M | re.S):
        if language == "python":
            (cluster.folder / re.match(r"# (\w+\.py)\n", text)[1]).write_text(text)
        elif language == "sh":
            done = cluster.command("bash", "-ec", exports + text)
            assert done.returncode == 0, f"{text}\n{done.stdout}\n{done.stderr}"
            exports += "".join(re.findall(r"^(?:export|unset) .*\n", text, re.M))
            printed, said = done.stdout, said + done.stdout
        else:
            assert printed == text
    assert "3 ranks on 1 node" in said
    assert said.count("1 passed") == 2
