"""A real two-node Ray cluster, started only where it cannot reach the network."""

import os

import psutil
import ray
from ray.cluster_utils import Cluster


def require_loopback_only():
    reachable = [name for name, link in psutil.net_if_stats().items() if link.isup and name != "lo"]
    if reachable:
        raise RuntimeError(
            f"Ray probes cloud metadata addresses through {reachable}: use `tox -e ray`."
        )


class TwoNodes:
    def __init__(self, cpus=2):
        self._cpus = cpus
        require_loopback_only()
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        self.cluster = Cluster()
        self.add_node(include_dashboard=False)
        self.second = self.add_node()
        ray.init(address=self.cluster.address, log_to_driver=False)

    def add_node(self, **options):
        return self.cluster.add_node(num_cpus=self._cpus, object_store_memory=100 << 20, **options)

    def live_actors(self):
        actors = ray._private.state.actors().values()
        return [actor["ActorID"] for actor in actors if actor["State"] != "DEAD"]

    def close(self):
        ray.shutdown()
        self.cluster.shutdown()
