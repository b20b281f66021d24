import argparse
import subprocess
import sys

SUITES = [
    "peers",
    "every_call",
    "whole_runs",
    "infos",
    "wrapped",
    "heavy",
    "rollouts",
    "neighbour",
    "generators",
    "checkpoints",
    "scaling",
    "growth",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run benchmarks, each in a fresh process.")
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)} (default: all)")
    for suite in parser.parse_args().suites or SUITES:
        if suite not in SUITES:
            parser.error(f"there is no suite {suite!r}")
        subprocess.run([sys.executable, "-m", f"benchmarks.{suite}"], check=True)
