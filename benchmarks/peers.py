"""Scores whynan and its peers on the test corpus: right line, false alarms and cost. Prints Markdown.

python benchmarks/peers.py [CASE...]

benchmarks/requirements.txt says how to install the peers. One that is absent is reported and left out.
"""

import argparse
import contextlib
import json
import statistics
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
import torch._dynamo  # every optimizer imports it, so it is paid once, here
from peer_runner import Runner
from peer_tools import BARE, TOOLS, Whynan

CASES = Path(__file__).resolve().parents[1] / "tests" / "corpus" / "cases"
EXPECTED = json.loads((CASES / "expected.json").read_text())
COLUMNS = ["Tool", "Alarm", "Right line", "Right line, forward faults", "False alarms", "Wall time", "CPU time"]


def measure(names):
    """Outcomes by tool and case, and the reason for each absent tool. The tools take turns, so load hits them alike."""
    with contextlib.ExitStack() as stack:
        runners = [stack.enter_context(contextlib.closing(Runner(tool))) for tool in [BARE, *TOOLS]]
        absent = {runner.tool: runner.absent for runner in runners if runner.absent}
        outcomes = {runner.tool: {} for runner in runners if not runner.absent}
        for number, name in enumerate(names, 1):
            print(f"{number}/{len(names)} {name}", file=sys.stderr)
            for runner in runners:
                needless = runner.tool is BARE if EXPECTED[name] else runner.tool.on_demand
                if not (runner.absent or needless):
                    outcomes[runner.tool][name] = runner.run(CASES / name)
    return outcomes, absent


def is_right(name, outcome):
    if EXPECTED[name] is None:
        return outcome.alarm is None and not outcome.crash
    return bool(set(outcome.alarm or []) & set(EXPECTED[name]["lines"]))


def share(flags):
    return f"{sum(flags)} of {len(flags)}"


def cost(healthy, bare, clock):
    """The median over the healthy scripts that ran to their end: one stopped by a false alarm would look cheap."""
    finished = [name for name, outcome in healthy.items() if is_right(name, outcome)]
    ratios = [getattr(healthy[name], clock) / getattr(bare[name], clock) for name in finished]
    return f"{statistics.median(ratios):.1f}x" if ratios else "none finished"


def scores(tool, outcomes, bare):
    failing = {name: outcome for name, outcome in outcomes.items() if EXPECTED[name]}
    healthy = {name: outcome for name, outcome in outcomes.items() if not EXPECTED[name]}
    right = {name: is_right(name, outcome) for name, outcome in failing.items()}
    cells = [
        share([outcome.alarm is not None for outcome in failing.values()]),
        share(right.values()),
        share([right[name] for name in failing if "forward" in EXPECTED[name]["phases"]]),
    ]
    if tool.on_demand:
        return cells + ["not applicable"] * 3
    alarms = share([outcome.alarm is not None for outcome in healthy.values()])
    return [*cells, alarms, cost(healthy, bare, "wall"), cost(healthy, bare, "cpu")]


def print_table(outcomes, absent):
    rows = [COLUMNS, ["---"] * len(COLUMNS)]
    for tool in TOOLS:
        if tool in absent:
            rows.append([f"`{tool.name}`", f"not run: {absent[tool]}", *[""] * (len(COLUMNS) - 2)])
        else:
            rows.append([f"`{tool.name}`", *scores(tool, outcomes[tool], outcomes[BARE])])
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print(
        "\nThe corpus is this project's own and model-labelled, and whynan was developed against it. *Alarm* and"
        " *right line* count failing scripts. Times are the median ratio to the bare script, over the healthy scripts"
        " that the tool let finish. They leave out importing torch and the tool, and include the tool's start-up and"
        " report. The scripts are tiny, so this is overhead at its worst."
    )


def losses(tool, outcomes):
    for name, outcome in outcomes[tool].items():
        if is_right(name, outcome):
            continue
        if outcome.alarm is None:
            answer = "no answer"
        elif EXPECTED[name]:
            answer = f"blamed {outcome.alarm or 'no line of the script'}, expected {EXPECTED[name]['lines']}"
        else:
            answer = "false alarm"
        peers = [peer for peer in TOOLS if not isinstance(peer, Whynan) and name in outcomes.get(peer, {})]
        winners = ", ".join(peer.name for peer in peers if is_right(name, outcomes[peer][name]))
        yield f"`{tool.name}` on `{name}`: {answer}. Peers that are right: {winners or 'none'}."


def print_list(title, items):
    print(f"\n{title}\n")
    print("\n".join(f"- {item}" for item in items) or "None.")


def versions():
    for package in ("whynan", "torch", "transformers", "sherlorch", "torchlens"):
        with contextlib.suppress(PackageNotFoundError):
            yield f"{package} {version(package)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="file names in the corpus; all by default")
    names = parser.parse_args().cases or list(EXPECTED)
    if unknown := set(names) - set(EXPECTED):
        parser.error(f"not in the corpus: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    outcomes, absent = measure(names)
    print_table(outcomes, absent)
    ours = [tool for tool in outcomes if isinstance(tool, Whynan)]
    print_list("Cases that whynan gets wrong:", [loss for tool in ours for loss in losses(tool, outcomes)])
    crashes = [
        f"`{tool.name}` on `{name}`: {outcome.crash}"
        for tool, cases in outcomes.items()
        for name, outcome in cases.items()
        if outcome.crash
    ]
    print_list("Runs that ended badly without an alarm:", crashes)
    print_list("How each tool is applied and read:", [f"`{tool.name}`: {tool.rule}" for tool in TOOLS])
    print(f"\nVersions: {', '.join(versions())}.")


if __name__ == "__main__":
    main()
