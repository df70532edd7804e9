"""`clickpen inspect` and `clickpen check --inspect`: the page, on a server that runs nothing."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clickpen.cli.loading import load_several
from clickpen.cli.options import Place
from clickpen.cli.report import Report
from clickpen.cli.serving import Where, listen
from clickpen.cli.stores import visit
from clickpen.core.machine import AnyMachine

if TYPE_CHECKING:
    from clickpen.testing import Finding, Scenario


def inspect(targets: list[str], store: Place, where: Where) -> Report:
    require_extra()
    _show(load_several(targets, {}), store, where)
    return Report()


def show_findings(scenario: "Scenario", findings: Sequence["Finding"], port: int) -> None:
    from clickpen.serve.inspector.findings import store_finding

    machines = {type(scenario.machine).__name__: scenario.machine}
    with tempfile.TemporaryDirectory(prefix="clickpen-") as folder:
        store = str(Path(folder, "findings.db"))
        visit(store, lambda opened: store_finding(opened, scenario, findings), create=True)
        _show(machines, store, Where("127.0.0.1", port, None, [], []), traces=True)


def require_extra() -> None:
    import clickpen.serve  # noqa: F401


def _show(machines: Mapping[str, AnyMachine], store: Place, where: Where, **options: Any) -> None:
    from clickpen.serve.inspector.routes import introduce

    listen({}, store, where, lambda app: introduce(app, machines, **options))
