import json
import runpy
from pathlib import Path
from xml.etree import ElementTree

EXAMPLE = str(Path(__file__).parents[2] / "examples/stateless_pipeline.py")
RECORD = {"name": "Pens & Ink", "email": "sales@example.com", "domain": "example.com"}


def test_pipeline_runs_as_a_value_and_on_a_server(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    pending, as_json, first, error, paused, as_xml, *as_yaml, idle = (
        capsys.readouterr().out.splitlines()
    )
    assert pending == "pending: validate, transform, enrich, render"
    assert json.loads(as_json) == RECORD | {"source": "signup"}
    assert first.endswith("{'format': 'json', 'output': None}")
    assert error.startswith("validation error in Pipeline.validate")
    assert (paused, idle) == ("the server is paused", "the server is idle")
    served = RECORD | {"source": "import"}
    assert {node.tag: node.text for node in ElementTree.fromstring(as_xml)} == served
    assert as_yaml == [f'{key}: "{text}"' for key, text in served.items()]
