"""A server whose engine is dead or stuck says so, answers signals, and ends with an error."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import BREAKING, FAILING, FATAL, STUCK, serving

BODY = {"prompt": "a", "ignore_eos": True}
NO_WAIT_FOR_THE_STEP = {"frontend.watchdog.LAST_STEP_SECONDS": 0.1}


@pytest.mark.parametrize(("fields", "words"), [(STUCK, "--step-timeout"), (FATAL, "the engine")])
def test_a_failed_engine_ends_its_requests_and_the_server(folder, fields, words):
    constants = NO_WAIT_FOR_THE_STEP | {"server.app.FAILED_SECONDS": 2}
    with serving(folder, "--step-timeout=1", constants=constants, status=1) as server:
        if fields is STUCK:
            long_but_moving = BODY | {"max_tokens": 60, "presence_penalty": 2}
            assert server.call("/v1/completions", long_but_moving)[0] == 200
        for status, _, reply in (server.call("/v1/completions", BODY | fields), server.call("/health")):
            assert status == 503
            assert words in reply["error"]["message"]
        assert server.process.wait(30) == 1


def test_failed_steps_end_the_server_only_if_a_trivial_request_fails_too(folder):
    with serving(folder, constants={"server.app.FAILED_SECONDS": 1}, status=1) as server:
        for _ in range(5):
            assert server.call("/v1/completions", BODY | FAILING)[0] == 503
        assert server.call("/v1/completions", BODY)[0] == 200
        for _ in range(3):
            assert server.call("/health")[0] == 200
            assert server.call("/v1/completions", BODY | BREAKING)[0] == 503
        assert server.call("/health")[0] == 503
        assert server.process.wait(30) == 1
        assert server.line_with("even a trivial request has failed 3 times")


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
