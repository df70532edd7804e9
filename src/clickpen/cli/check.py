"""`clickpen check`: explores a machine, and can show the findings in the inspector."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from clickpen.cli.loading import Modules, load_machine, load_rules, read_input
from clickpen.cli.output import CommandResult, WrongUsage
from clickpen.cli.serve import ListenOptions, show_inspector
from clickpen.cli.stores import with_store
from clickpen.flows.rule import Rule
from clickpen.testing import Scenario, explore


def check_machine(
    target: str,
    input: str | None,
    complete: bool,
    bounds: dict[str, int | None],
    port: int | None,
    rules: str | None = None,
) -> CommandResult:
    """Explore the target. With a `port`, serve any findings there before reporting them."""
    if port is not None:  # Import now, to fail on a missing extra before the search.
        from clickpen.serve.inspector.findings import store_findings
    modules: Modules = {}  # A file is loaded once, so that its rules are those of its guardrail.
    found, name = load_machine(target, modules, Scenario), target.rpartition(":")[2]
    options: dict[str, Any] = {key: value for key, value in bounds.items() if value is not None}
    machine = found.machine if isinstance(found, Scenario) else found
    if machine is found and name == type(machine).__name__:
        name += "()"
    if input is not None:
        options["input"] = read_input(machine, input)
    shown = {key: repr(value) for key, value in options.items()}
    if rules is not None:
        given, shown["rules"] = load_rules(rules, modules), rules.rpartition(":")[2]
        options["rules"] = [given] if isinstance(given, Rule) else given
        shown["rules"] = f"[{shown['rules']}]" if isinstance(given, Rule) else shown["rules"]
    try:
        scenario = Scenario(found, **options) if machine is found else replace(found, **options)
        report = explore(scenario)
    except (TypeError, LookupError, ValueError) as problem:
        raise WrongUsage(f"{problem}. For options, check a Scenario(machine, ...)") from None
    arguments = ", ".join([name, *(f"{key}={value}" for key, value in shown.items())])
    if report.findings and port is not None:
        with tempfile.TemporaryDirectory(prefix="clickpen-") as folder:
            path = str(Path(folder, "findings.db"))
            listen = ListenOptions("127.0.0.1", port, None, [], [])
            with_store(path, lambda db: store_findings(db, scenario, report.findings), create=True)
            show_inspector({type(machine).__name__: machine}, path, listen, traces=True)
    error = None
    if report.findings:
        error = f"{target} does not pass"
    elif complete and report.cut:
        error = f"the search is not complete: {report.cut} cut it"
    return CommandResult(report, report.text(arguments), "failed" if error else "done", error)
