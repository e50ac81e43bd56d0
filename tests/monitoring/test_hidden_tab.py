"""A run ends while its page is in the background, in a Chromium that throttles and freezes such tabs."""

import pytest

from sparktrain.monitoring.progress import Progress
from sparktrain.monitoring.status_monitor import StatusMonitor
from sparktrain.protocol.endings import Ending
from sparktrain.state.plan import Background
from tests.support.browser import needs_chromium, plain_chromium
from tests.support.server import TOKEN, serving, wait_until

pytestmark = [pytest.mark.slow, needs_chromium]

PATIENCE = 30


class Tab:
    def __init__(self, send, url):
        self._send = send
        target = send("Target.createTarget", url=url)["targetId"]
        self._session = send("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]

    def read(self, expression):
        return self._send("Runtime.evaluate", self._session, expression=expression)["result"].get("value")

    def wait_for(self, condition):
        wait_until(lambda: self.read(condition), PATIENCE)

    def set_state(self, state):
        self._send("Page.setWebLifecycleState", self._session, state=state)


def test_a_hidden_tab_and_a_frozen_one_hear_the_ending_before_the_server_goes(tmp_path):
    with plain_chromium(tmp_path) as send:
        with serving(epochs=2) as http:
            hidden, frozen = tabs = [Tab(send, http.server.dashboard_url) for _ in range(2)]
            Tab(send, "about:blank")
            for tab in tabs:
                tab.wait_for("document.hidden && performance.getEntriesByType('resource').length >= 2")
            frozen.set_state("frozen")  # Its timers no longer fire at all.
            StatusMonitor(Background(), Progress(verbose=0), TOKEN).end(Ending("finished"), http.server.local)
        hidden.wait_for("document.title.startsWith('Finished')")
        assert hidden.read("document.hidden")
        frozen.set_state("active")
        frozen.wait_for("document.getElementById('phase').textContent === 'Finished'")
