import json

import pytest

from rankmap._cli import main
from rankmap.testing import simulate
from tests.models.examples import GPT2


def test_the_table(capsys):
    assert main(["fit", GPT2, "--simulate", "4x1GiB"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    title, scope, _, *table = lines
    assert scope == "The 1.5 covers loading and short prompts only, not a long context or training."
    assert (
        title
        == f"{GPT2}: 474.7 MiB in float32, 712.1 MiB with overhead 1.5, on a simulated machine"
    )
    assert table == [
        "GPU as model weights budget full",
        "0 cuda:0 Simulated 1GiB 231.4 MiB 384.0 MiB 60%",
        "1 cuda:1 Simulated 1GiB 243.3 MiB 384.0 MiB 63%",
    ]


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ([], 2),
        (["--dtype", "bf16"], 1),
        (["--bits", "4"], 1),
        (["--overhead", "3"], 4),
        (["--overhead", "4"], 0),
    ],
)
def test_json_and_the_exit_status(capsys, options, gpus):
    status = main(["fit", GPT2, "--simulate", "4x1GiB", "--json", *options])
    document = json.loads(capsys.readouterr().out)
    assert (status, document["fits"], len(document["devices"])) == (not gpus, bool(gpus), gpus)
    assert sum(device["weights"] for device in document["devices"]) == (gpus and document["size"])
    assert document["estimate"] == ("--bits" in options)


def test_gpus_that_cannot_be_used_are_not_a_wrong_call(capsys):
    with simulate("1x8GiB", mask="7"):
        assert main(["fit", GPT2]) == 1
    assert "hides every GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required: MODEL"),
        (["/no/such"], "neither a folder"),
        ([GPT2, "--overhead", "0.5"], "overhead is 0.5"),
        ([GPT2, "--dtype", "x"], "dtype is 'x'"),
        ([GPT2, "--simulate", "x"], "'x' is not a shorthand"),
    ],
)
def test_wrong_calls(capsys, arguments, cause):
    assert main(["fit", *arguments]) == 2
    assert cause in capsys.readouterr().err
