"""A server whose engine is dead or stuck says so, answers signals, and ends with an error."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import FATAL, STUCK, serving

BODY = {"prompt": "a", "ignore_eos": True}
NO_WAIT_FOR_THE_STEP = {"frontend.watchdog.LAST_STEP_SECONDS": 0.1}


@pytest.mark.parametrize(("fields", "words"), [(STUCK, "--step-timeout"), (FATAL, "the engine")])
def test_a_failed_engine_ends_its_requests_and_the_server(folder, fields, words):
    constants = NO_WAIT_FOR_THE_STEP | {"server.app.FAILED_SECONDS": 2}
    with serving(folder, "--step-timeout=1", constants=constants, status=1) as server:
        long_but_moving = BODY | {"max_tokens": 60, "presence_penalty": 2}
        assert server.call("/v1/completions", long_but_moving)[0] == 200
        for status, _, reply in (server.call("/v1/completions", BODY | fields), server.call("/health")):
            assert status == 503
            assert words in reply["error"]["message"]
        assert server.process.wait(30) == 1


def test_a_signal_ends_a_server_in_a_step_that_does_not_end(folder):
    flags = ["--step-timeout=0", "--shutdown-timeout=0"]
    with serving(folder, *flags, constants=NO_WAIT_FOR_THE_STEP, status=1) as server, ThreadPoolExecutor() as pool:
        running = pool.submit(server.call, "/v1/completions", BODY | STUCK)
        server.wait_for(num_requests_running=1)
        assert server.call("/health")[0] == 200
        server.process.terminate()
        status, _, reply = running.result()
        assert status == 503
        assert "did not end its step" in reply["error"]["message"]
        assert server.process.wait(30) == 1
