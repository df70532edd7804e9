import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from clickpen.mcp import MCPTools
from tests.ecosystem.conftest import told
from tests.ecosystem.depot import answer

pytestmark = pytest.mark.real_time

PAY, UNKNOWN = ("pay", {"amount": 1}), "may or may not"


class Site:
    """The depot over HTTP, with sessions. `fault` is a status or "drop", for the next call."""

    def __init__(self, folder):
        self.folder, self.port, self.fault, self.session = folder, 0, None, 0
        self.start()
        self.url = f"http://127.0.0.1:{self.port}/secret/mcp"

    def start(self):
        site = self
        self.session += 1

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                if self.headers["Authorization"] != "Bearer secret":
                    return self.send_error(401)
                if self.headers["Mcp-Session-Id"] not in (None, str(site.session)):
                    return self.send_error(404)
                fault, site.fault = site.fault, None
                if fault == 429:
                    return self.send_error(fault)
                reply = answer(request, site.folder)
                if fault:
                    return None if fault == "drop" else self.send_error(fault)
                self.send_response(200 if reply else 202)
                self.send_header("Content-Type", "text/event-stream")
                self.send_header("Mcp-Session-Id", str(site.session))
                self.end_headers()
                return reply and self.wfile.write(f"data: {json.dumps(reply)}\n\n".encode())

            def do_GET(self):
                self.send_error(405)

            do_DELETE = do_GET

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        self.port = self.server.server_port
        threading.Thread(target=self.server.serve_forever, args=[0.01]).start()

    def stop(self):
        self.server.shutdown()
        self.server.server_close()

    def tools(self):
        return MCPTools(self.url, headers={"Authorization": "Bearer secret\n"})


@pytest.fixture
def site(tmp_path):
    yield (site := Site(tmp_path))
    site.stop()


async def test_restart_between_calls_costs_no_call_and_an_outage_is_a_plain_error(site, depot):
    async with site.tools() as tools:
        site.stop()
        site.start()
        (renewed,) = await told(tools, PAY)
        site.stop()
        down = await told(tools, PAY, PAY)
        site.start()
        (up,) = await told(tools, PAY)
    assert not (renewed.error or up.error) and depot.calls == [PAY, PAY]
    for each in down:
        assert "cannot reach the MCP server 127.0.0.1:" in each.text and "secret" not in each.text


@pytest.mark.parametrize(("fault", "said"), [("drop", UNKNOWN), (502, UNKNOWN), (429, "HTTP 429")])
async def test_call_whose_answer_is_lost_is_unknown_and_never_sent_again(site, depot, fault, said):
    async with site.tools() as tools:
        site.fault = fault
        lost, after = await told(tools, PAY, ("pay", {"amount": 2}))
    assert said in lost.text and not after.error
    assert depot.calls.count(PAY) == (said == UNKNOWN)


async def test_result_of_several_megabytes_arrives(site):
    image = {"type": "image", "mimeType": "image/png", "data": "A" * 4_000_000}
    async with site.tools() as tools:
        (result,) = await told(tools, ("give", {"content": [image]}))
    assert result.attachments[0].data == bytes(3_000_000)


def test_refused_key_is_told_by_its_status(site):
    with pytest.raises(ConnectionError, match="HTTP 401") as caught:
        list(MCPTools(site.url))
    assert "secret" not in str(caught.value)
