"""Prints the CPUs and GPUs of each machine of the Ray cluster that RAY_ADDRESS names."""

import json

import ray

if __name__ == "__main__":
    ray.init(include_dashboard=False, log_to_driver=False)
    machines = (node["Resources"] for node in ray.nodes())
    print(json.dumps([[machine.get("CPU", 0), machine.get("GPU", 0)] for machine in machines]))
