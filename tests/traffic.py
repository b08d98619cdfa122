"""Count the bytes that a budget passes to MPI. scripts/benchmark uses this too."""

from tests.cluster import on_nodes

PROGRAM = """
    passed = []

    class Counting(MPI.Intracomm):
        def __getattribute__(self, name):
            method = super().__getattribute__(name)

            def counted(*arguments, **options):
                assert name[0].isupper(), f"{name} sends pickles, which aren't counted"
                passed.extend(memoryview(a).nbytes for a in arguments if hasattr(a, "itemsize"))
                result = method(*arguments, **options)
                return Counting(result) if isinstance(result, MPI.Intracomm) else result

            return method if name.startswith("_") else counted

    rankmap.nbytes_avail_mapper(Counting(comm))
    report(sum(passed))
"""


def bytes_for_a_budget(cluster, nodes):
    """The most that any rank passes, with 2 ranks on each node."""
    return max(cluster.nvidia(2, nodes=nodes).job(2 * nodes, PROGRAM, launcher=on_nodes(nodes, 2)))
