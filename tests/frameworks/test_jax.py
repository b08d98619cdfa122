"""Real JAX, with a stand-in for its GPU plugin."""

import shutil

import pytest

from tests.cluster import ROOT
from tests.driver.hardware import GIB, MIB, Card

BEFORE = """
import warnings
import jax
warnings.simplefilter("error", RuntimeWarning)

def started():
    jax.devices()
    return sys.modules["jax_plugins.xla_cuda13"].options

def warned(**options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        rankmap.bind(globals().get("comm"), **options)
    return " ".join(str(each.message) for each in caught)
"""


@pytest.fixture
def node(cluster):
    (cluster.folder / "site/jax_plugins").mkdir(parents=True)
    plugin = cluster.folder / "site/jax_plugins/xla_cuda13.py"
    shutil.copy(ROOT / "tests/driver/jax_plugin.py", plugin)
    cluster.env["PYTHONPATH"] += f":{cluster.folder / 'site'}"
    return cluster.files({"dev/nvidia0": ""})


def test_each_rank_gets_its_gpu_and_its_share(node):
    code = """
        device = rankmap.bind(comm, policy="block", limit_memory=True)
        options = started()
        assert device.to_jax().local_hardware_id == device.ordinal
        other = failure(rankmap.visible_devices()[1 - device.ordinal].to_jax)
        assert other.startswith("NoDeviceError: JAX doesn't have GPU"), other
        rankmap.bind(comm, limit_memory=True)
        share = rankmap.nbytes_avail_mapper(comm)["device"]
        assert 0 <= share - options["memory_fraction"] * rankmap.memory().total < MIB
        assert options["preallocate"] is False  # or cuBLAS would find no room beside the pool
        report([options["visible_devices"], device.physical_index, share // GIB])
    """
    env = {"CUDA_VISIBLE_DEVICES": "2,0"}
    results = node.nvidia(3).job(3, code, before=BEFORE, env=env)
    assert results == [[[0], 2, 3], [[0], 2, 3], [[1], 0, 7]]


def test_several_gpus_none_and_the_smaller_fraction(node):
    code = """
        rankmap.bind(comm, gpus=[2, 0][rank], limit_memory=True)
        options, platforms = started(), jax.config.jax_platforms
        report([*map(options.get, ["visible_devices", "memory_fraction"]), platforms])
    """
    node.nvidia(1, Card(16 * GIB, 12 * GIB))
    (visible, fraction, _), second = node.job(2, code, before=BEFORE)
    assert (visible, 0.2 < fraction < 0.25, second) == ([0, 1], True, [None, None, "cpu"])


def test_jaxs_own_start_of_a_cluster_keeps_to_the_bound_gpu(node):
    code = """
        import socket
        rankmap.bind(comm, policy="block")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = comm.bcast(f"127.0.0.1:{probe.getsockname()[1]}")
        jax.distributed.initialize(
            address, cluster_detection_method="mpi4py", coordinator_bind_address=address
        )
        report(jax.config.values["jax_cuda_visible_devices"])
    """
    assert node.nvidia(1).job(2, code, before=BEFORE) == ["0", "0"]


def test_a_cluster_that_started_first_on_another_gpu_gets_a_warning(node):
    code = """
        import socket
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = comm.bcast(f"127.0.0.1:{probe.getsockname()[1]}")
        jax.distributed.initialize(
            address, cluster_detection_method="mpi4py", coordinator_bind_address=address
        )
        report(warned()[:49])
    """
    results = node.nvidia(1).job(2, code, before=BEFORE)
    assert results == ["", "jax.distributed.initialize gave JAX the ordinal 1"]


def test_a_lone_process_with_several_gpus(node):
    code = """
        rankmap.bind(gpus=2)
        report([started()["visible_devices"], os.environ["JAX_LOCAL_DEVICE_IDS"]])
    """
    assert node.nvidia(3).job(1, code, before=BEFORE) == [[[0, 1], "0,1"]]


def test_a_module_that_only_has_its_name(cluster):
    code = """
        sys.modules["jax"] = type(sys)("jax")
        rankmap.bind()
        report([rankmap.memory().cached, rankmap.AutoBatch().map(list, [1])])
    """
    assert cluster.nvidia(1).python(code) == [0, [1]]


def test_the_users_choices_stand(node):
    code = """
        jax.config.update("jax_cuda_visible_devices", "1")
        rankmap.bind(comm)
        text = warned(limit_memory=True, device=rankmap.visible_devices()[1 - rank])
        options = started()
        report([options["visible_devices"], options.get("memory_fraction"), text[:32]])
    """
    results = node.nvidia(2).job(2, code, before=BEFORE, env={"XLA_CLIENT_MEM_FRACTION": ".10"})
    assert results == [[[1], 0.1, ""], [[1], 0.1, "limit_memory can't cap JAX: it w"]]


def test_a_lone_process_keeps_all_gpus_unless_it_chose_another(node):
    code = """
        visible = lambda: jax.config.values["jax_cuda_visible_devices"]
        seen = []
        for ordinal in 0, 1, 0:
            rankmap.bind(device=rankmap.visible_devices()[ordinal], limit_memory=bool(seen))
            seen.append([visible(), os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", "")[:3]])
        report(seen)
    """
    seen = node.nvidia(1, Card(used=4 * GIB)).job(1, code, before=BEFORE)[0]
    assert seen == [["all", ""], ["1", "0.4"], ["0", "0.9"]]


def test_a_back_end_that_has_started_gets_a_warning(node):
    code = """
        started()
        report([warned(limit_memory=True), jax.config.values["jax_cuda_visible_devices"]])
    """
    for text, visible in node.nvidia(2).job(2, code, before=BEFORE):
        assert ("JAX's back end has already started" in text, visible) == (True, "all")
        assert "limit_memory can't cap JAX" in text


def test_a_failed_bind_takes_its_settings_back(node):
    code = """
        os.environ["XLA_CLIENT_MEM_FRACTION"] = ["0.99", "half"][rank]
        before = dict(os.environ)
        error = failure(rankmap.bind, comm, limit_memory=True)
        report([error, os.environ == before, jax.config.values["jax_cuda_visible_devices"]])
    """
    for error, *rest in node.nvidia(2).job(2, code, before=BEFORE):
        assert ("XLA_CLIENT_MEM_FRACTION=half" in error, rest) == (True, [True, "all"]), error


@pytest.mark.parametrize("why", ["no plugin", "another vendor's", "JAX_PLATFORMS"])
def test_a_jax_that_will_not_use_the_gpu_is_left_alone(node, why):
    plugin = node.folder / "site/jax_plugins/xla_cuda13.py"
    if why != "JAX_PLATFORMS":
        plugin.unlink()
    if why == "another vendor's":
        plugin.with_name("xla_rocm7.py").write_text("def initialize(): pass")
    code = """
        jax.numpy.ones(1)
        before = dict(os.environ), dict(jax.config.values)
        device = rankmap.bind(comm)
        assert before == (os.environ, jax.config.values)
        assert rankmap.memory().cached == 0
        report([device.ordinal, failure(device.to_jax)[:13]])
    """
    env = {"JAX_PLATFORMS": "cpu"} if why == "JAX_PLATFORMS" else {}
    results = node.nvidia(2).job(2, code, before=BEFORE, env=env)
    assert results == [[0, "NoDeviceError"], [1, "NoDeviceError"]]


def test_its_unused_pool_counts_as_cached(node):
    code = """
        rankmap.bind()
        cached = [rankmap.memory().cached, jax._src.xla_bridge.backends_are_initialized()]
        started()
        cached.append(rankmap.memory().cached)
        client = jax.extend.backend.get_backend("cuda")
        client.stats.update(pool_bytes=6 * GIB, bytes_limit=6 * GIB, bytes_in_use=MIB)
        report([*cached, rankmap.memory().cached])
    """
    (cached,) = node.nvidia(1).job(1, code, before=f"{BEFORE}import jax.extend")
    assert cached == [0, False, 0, 6 * GIB - MIB]


def test_the_cpu_and_a_simulated_gpu_and_autobatch(cluster):
    code = """
        import jax
        with rankmap.testing.simulate("1x8GiB"):
            simulated = rankmap.bind().to_jax()
        doubled = rankmap.AutoBatch(2).map(lambda x: 2 * x, jax.numpy.arange(5))
        assert isinstance(doubled, jax.Array)
        report([simulated.platform, rankmap.physical_device().to_jax().platform, doubled.tolist()])
    """
    assert cluster.python(code) == ["cpu", "cpu", [0, 2, 4, 6, 8]]


@pytest.mark.parametrize("name", ["jax", "torch", "cupy"])
def test_a_missing_library_names_its_extra(cluster, name):
    code = f"""
        sys.modules[{name!r}] = None
        report(failure(rankmap.physical_device().to_{name}))
    """
    error = cluster.nvidia(1).python(code)
    assert error.startswith("ModuleNotFoundError") and f"with its {name} extra" in error
