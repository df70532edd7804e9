"""`python -m benchmarks WORKLOAD`, from the root of the repository.

A workload is a module with `SIZE`, `PEERS`, `DEFAULT_PEERS`, `run` and `ratios`. It is imported
only when it is chosen.
"""

import argparse
import importlib
import json

WORKLOADS = (
    *("steps", "react", "react_http", "crowd", "durable", "imports", "idle", "soak"),
    *("backlog", "explore", "inspector", "remote", "sse", "temporal", "waiting", "rules", "audit"),
)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Measure clickpen.")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("size", type=int, nargs="?", help="how many steps, turns or runs")
    parser.add_argument("--peer", action="append", help="run this one, or none, and no others")
    parser.add_argument("--json", action="store_true", help="print one line, with all figures")
    asked = parser.parse_args()
    workload = importlib.import_module(f"benchmarks.{asked.workload}")
    size = workload.SIZE if asked.size is None else asked.size
    peers = [] if asked.peer == ["none"] else asked.peer or workload.DEFAULT_PEERS
    if size < 1:
        parser.error("the size is at least 1")
    if not set(peers) <= set(workload.PEERS):
        parser.error(f"the peers of {asked.workload} are {', '.join([*workload.PEERS, 'none'])}")
    figures = {each["peer"]: each for each in workload.run(size, peers)}
    if asked.json:
        print(json.dumps(figures))
        return
    for key in [key for key in figures["clickpen"] if key != "workload"]:
        print(f"{key:<24}", *(f"{each[key]:>18}" for each in figures.values()))
    if peers or not workload.PEERS:
        print("", *workload.ratios(figures), sep="\n")


if __name__ == "__main__":
    main()
