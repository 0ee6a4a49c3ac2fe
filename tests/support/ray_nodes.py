"""Keeps a Ray cluster on loopback until its input ends. Each line of input adds a node."""

import json
import os
import sys

from ray._private.node import Node
from ray.cluster_utils import Cluster

# Even with the dashboard and usage statistics off, this process would ask the clouds' metadata
# addresses where it runs, and report to Ray's makers that statistics are off.
assert callable(Node.start_api_server)
Node.start_api_server = lambda *_, **__: None

SYSTEM = {
    # A dead node is noticed within seconds, where the default takes a minute.
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 6,
    # Even a toy's features then stay on their node, and are not handed to the driver.
    "max_direct_call_object_size": 5000,
}
EVERY_NODE = {
    "node_ip_address": "127.0.0.1",
    "object_store_memory": 80 << 20,
    "include_log_monitor": False,
}


def main():
    cluster = Cluster()
    try:
        for line in sys.stdin:
            options = json.loads(line) | EVERY_NODE
            if cluster.head_node is None:
                options |= {"include_dashboard": False, "no_monitor": True}
                options["_system_config"] = SYSTEM
            node = cluster.add_node(**options)
            raylet = node.all_processes["raylet"][0].process.pid
            os.write(int(sys.argv[1]), f"{cluster.address} {raylet}\n".encode())
    finally:
        for node in reversed(cluster.list_all_nodes()):
            node.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)


if __name__ == "__main__":
    main()
