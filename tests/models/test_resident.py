"""A module that is loaded already isn't charged for its own weights again."""

import pytest

from tests.driver.hardware import GIB, MIB, Card, host_files

pytestmark = pytest.mark.torch

# A model with a layer of 1 GiB on each of some devices.
LAYERS = """
    import torch
    def model(*devices):
        sizes = 1 << 14, 1 << 14
        layers = [torch.nn.Linear(*sizes, False, "meta").to_empty(device=d) for d in devices]
        return torch.nn.Sequential(*layers)
    def homes(module, comm=None, **options):
        return list(rankmap.models.plan_placement(module, comm, **options).device_map.values())
"""


def test_a_module_stays_on_its_gpus_if_it_has_room_there(cluster):
    code = """
    module = model(*[0] * 4)
    room = rankmap.models.plan_placement(module, devices=0, cpu_fallback=True).max_memory
    seen = [list(room), homes(module), homes(module, overhead=2), homes(module, devices=1)]
    assert room[0] == rankmap.nbytes_avail_mapper()["device"] + 4 * GIB
    assert "doesn't fit" in failure(homes, module, devices=0, overhead=2)
    assert "doesn't fit" in failure(homes, model(*["meta"] * 4), devices=0)
    with torch._subclasses.FakeTensorMode():
        fake = torch.nn.Linear(1 << 16, 1 << 16, False, "cuda:1")
    assert "doesn't fit" in failure(homes, fake, devices=1)
    del module
    report([*seen, homes(model(0, 0, 1)), homes(model(0, 0, 0, "meta"), devices=0)])
    """
    cluster.nvidia(Card(8 * GIB), Card(16 * GIB)).with_runtime()
    assert cluster.python(LAYERS + code) == [[0], [0], [1], [1], [0, 0, 1], [0]]


def test_ranks_keep_their_modules_and_claim_them_once(cluster):
    code = """
    module = model(*[1 - rank] * 4)
    stays = homes(module, comm, claim=True)
    report([stays, homes(model("meta"), comm, devices=1 - rank, overhead=1, claim=True)])
    """
    assert cluster.nvidia(2).with_runtime().job(2, LAYERS + code) == [[[1], [1]], [[0], [0]]]


def test_a_module_stays_on_the_host(cluster):
    code = """
    loaded, empty = (torch.nn.Linear(1 << 13, 1 << 12, False, each) for each in ("cpu", "meta"))
    report([homes(loaded, devices="cpu"), failure(homes, empty, devices="cpu")[:15]])
    """
    cluster.nvidia(1).files(host_files(available=100 * MIB))
    assert cluster.python(LAYERS + code) == [["cpu"], "DoesNotFitError"]
