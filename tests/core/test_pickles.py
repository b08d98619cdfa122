"""Results and errors end up in checkpoints, so every release opens those of the earlier ones.

data/pickles-0.1 has pickles with private names, and data/pickles-public those with public names.
The release that wrote each also wrote its values.json, through `values_of`. Never edit them.
"""

import copy
import io
import json
import pickle
import sys

import pytest

import rankmap
from rankmap.testing import simulate
from tests.cluster import ROOT, clean_environment, run
from tests.stored import values_of

FOLDER = ROOT / "tests/data/pickles-0.1"
VALUES = json.loads((FOLDER / "values.json").read_text())


def released(protocol=5):
    return pickle.loads((FOLDER / f"protocol-{protocol}.pickle").read_bytes())


def all_values(stored):
    return {name: values_of(value) for name, value in stored.items()}


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_released_pickles_open_with_the_same_values(protocol):
    assert all_values(released(protocol)) == VALUES


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_pickles_with_public_names_open_with_the_same_values(protocol):
    folder = ROOT / "tests/data/pickles-public"
    stored = pickle.loads((folder / f"protocol-{protocol}.pickle").read_bytes())
    for each in stored, through_a_pickle(stored, protocol):
        values = all_values(each)
        for name in "budget_beside_a_claim", "budget_of_several":
            values[name]["devices"] = [[values_of(d), n] for d, n in each[name].devices.items()]
        assert values == json.loads((folder / "values.json").read_text())
        assert each["DoesNotFitError"].results == [[1, 2], [3]]


@pytest.mark.parametrize(
    "name",
    [
        "_errors.BindError",
        "_autobatch.AutoBatch",
        "_records.Gpu",
        "_rules.shares.Term",
        "_rules.search.Bracket",
        "_device.Device",
        "_memory.Memory",
        "_budget.Budget",
    ],
)
def test_an_old_name_may_be_the_first_that_a_process_asks_for(name):
    module, _, kind = f"rankmap.{name}".rpartition(".")
    code = f"import pickle; print(isinstance(pickle.loads(b'c{module}\\n{kind}\\n.'), type))"
    done = run([sys.executable, "-c", code], clean_environment(), cwd=ROOT)
    assert done.stdout == "True\n", done.stderr


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("rankmap"):
            assert module in ("rankmap", "rankmap.models")
            assert name in sys.modules[module].__all__
        return super().find_class(module, name)


def through_a_pickle(value, protocol):
    return PublicOnly(io.BytesIO(pickle.dumps(value, protocol))).load()


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_new_pickles_name_only_public_paths(protocol):
    with simulate("2x8GiB", mask="1,0"):
        with pytest.raises(ValueError, match="no cuda:7") as caught:
            rankmap.models.parse_devices(7)
        fresh = {
            "device": rankmap.bind(policy="block", pin_cpus=True),
            "memory": rankmap.memory(),
            "budget": rankmap.nbytes_avail_mapper(reserve={"host": 1}),
            "batch": rankmap.AutoBatch(7),
            "error": caught.value,
        }
    for stored in (fresh, released()):
        assert all_values(through_a_pickle(stored, protocol)) == all_values(stored)
        assert all_values(copy.deepcopy(stored)) == all_values(stored)


def test_what_was_stored_still_works():
    stored = released()
    assert stored["device"] == stored["device_by_hand"]
    (batch,) = (value for value in stored.values() if isinstance(value, rankmap.AutoBatch))
    for each in (batch, through_a_pickle(batch, 2)):
        assert each.map(list, list(range(3000))) == list(range(3000))


def test_a_stored_device_keeps_its_place_among_the_sharers(monkeypatch):
    for name, value in {"MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 4}.items():
        monkeypatch.setenv(name, str(value))
    with simulate("2x8GiB"):
        device = through_a_pickle(rankmap.physical_device(), 2)
        assert rankmap.nbytes_avail_mapper(device=device).sharers["device"] == 2


def test_torchs_safe_loader_takes_an_old_checkpoint_under_the_old_name(tmp_path, monkeypatch):
    import torch

    memory = released()["memory"]
    with monkeypatch.context() as patch:
        patch.setattr(rankmap.Memory, "__module__", "rankmap._memory")
        torch.save(memory, tmp_path / "old.pt")
    with torch.serialization.safe_globals([(rankmap.Memory, "rankmap._memory.Memory")]):
        assert torch.load(tmp_path / "old.pt") == memory
