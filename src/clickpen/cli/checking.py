"""`clickpen check`."""

from dataclasses import replace
from typing import Any

from clickpen.cli.inspecting import require_extra, show_findings
from clickpen.cli.loading import load_checked, read_value
from clickpen.cli.report import Report, WrongUsage
from clickpen.core.blueprint import blueprint
from clickpen.testing import Scenario, explore


def check(
    target: str, input: str | None, complete: bool, bounds: dict[str, int | None], port: int | None
) -> Report:
    """With a `port`, any findings are served there before they are reported."""
    if port is not None:
        require_extra()
    found, name = load_checked(target), target.rpartition(":")[2]
    given: dict[str, Any] = {key: value for key, value in bounds.items() if value is not None}
    machine = found.machine if isinstance(found, Scenario) else found
    name += "()" * (machine is found and name == type(machine).__name__)
    if input is not None:
        given["input"] = read_value(input, blueprint(machine).root.input_type, "the input")
    try:
        scenario = Scenario(found, **given) if machine is found else replace(found, **given)
        report = explore(scenario)
    except (TypeError, LookupError) as wrong:
        raise WrongUsage(f"{wrong}. For options, check a Scenario(machine, ...)") from None
    arguments = ", ".join([name, *(f"{key}={value!r}" for key, value in given.items())])
    if report.findings and port is not None:
        show_findings(scenario, report.findings, port)
    error = None
    if report.findings:
        error = f"{target} does not pass"
    elif complete and report.cut:
        error = f"the search is not complete: {report.cut} cut it"
    return Report(report, report.text(arguments), "failed" if error else "done", error)
