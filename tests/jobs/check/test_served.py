"""`check --served` against a server of plain transformers on loopback, with one thing wrong at a time."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import serving
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import keeptune
from keeptune import InputError, RunError
from keeptune.inputs.rows import Conversation
from keeptune.jobs.check import server as client
from keeptune.measure.rules import builtin_cases

pytestmark = pytest.mark.usefixtures("no_charts", "small_builtin")
KEY = "made-up-key-for-a-test"


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("keeptune.measure.behaviour.builtin_cases", lambda: builtin_cases()[::60])
    monkeypatch.setattr(client, "_RETRIES", client._RETRIES.new(backoff_factor=0))


@pytest.fixture
def server(sorter):
    """A test may change the model, the tokenizer and the stop tokens, or queue `statuses` to fail with."""
    model, tokenizer = (
        kind.from_pretrained(sorter / "model") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    state = SimpleNamespace(model=model, tokenizer=tokenizer, stop=[0, 3], names=["/home/vault/sorter"])
    state.statuses, state.requests, state.counts, lock = [], [], True, threading.Lock()

    def complete(body):
        options = body.get("chat_template_kwargs", {}) | {"add_generation_prompt": True}
        ids = tokenizer.apply_chat_template(body["messages"], **options)["input_ids"]
        new = []
        while len(new) < body["max_tokens"] and not {*new} & {*state.stop}:
            with torch.no_grad():
                new.append(int(model(torch.tensor([ids + new])).logits[0, -1].argmax()))
        stopped = new[-1] in state.stop
        message = {"content": tokenizer.decode(new[: len(new) - stopped])}
        usage = {"usage": {"prompt_tokens": len(ids)}} if state.counts else {}
        return {"choices": [{"message": message, "finish_reason": "stop" if stopped else "length"}]} | usage

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            with lock:
                state.requests.append((self.path, self.headers["Authorization"], body))
                status = state.statuses.pop(0) if state.statuses else 200
                reply = complete(body) if body else {"data": [{"id": name} for name in state.names]}
            if status is None:
                return self.rfile.read()  # silent, until the client hangs up
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            return self.wfile.write(json.dumps(reply if status == 200 else str(self.headers)).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{http.server_port}"
        yield state
        http.shutdown()


@pytest.fixture
def check(chat, sorter, server):
    def run(**options):
        options = {"eval_learn": serving.TEST_ROWS, "probe_tokens": 1000} | options
        return keeptune.check(chat, sorter, served=server.url, **options)

    return run


def test_a_faithful_server_passes_and_the_key_is_not_stored(server, check, tmp_path, monkeypatch):
    monkeypatch.setenv(client.KEY, KEY)
    result = check(out=tmp_path, system=serving.SYSTEM, served_model=server.names[0])
    found = result.served
    assert found.passed and found.cause is None and found.same == found.prompts > 16
    assert found.task.before == found.task.after == result.task.after > 0.9
    assert found.spillover.before == found.spillover.after == result.spillover.after
    assert all(share.before == share.after for share in found.behaviour.passed.values())
    assert {key for _, key, _ in server.requests} == {f"Bearer {KEY}"}
    assert all(len(body["messages"]) == 1 and "stop" not in body for _, _, body in server.requests)
    assert not any(
        word in file.read_bytes() for file in tmp_path.iterdir() for word in (KEY.encode(), b"vault")
    )
    assert "On the server" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match="a server can change"):
        check(out=tmp_path, system=serving.SYSTEM)


@pytest.mark.parametrize("cause", ["template", "stop token", "quantisation"])
def test_a_fault_fails_and_is_named(server, check, cause):
    if cause == "template":
        server.tokenizer.chat_template = "{{ messages[-1].content }}"
    elif cause == "stop token":
        server.stop = []
    else:
        for weight in server.model.parameters():
            weight.data = (weight.data / 0.6).round() * 0.6
    result = check(budget="9999%")
    assert (result.served.passed, result.served.cause) == (False, cause)
    assert result.served.task.after < result.served.task.before and result.served.examples
    assert cause in result.verdict.headline and "served model" in result.budget.reasons[0]


@pytest.mark.slow
def test_a_lost_system_prompt_is_told_from_a_lost_template(server, check):
    server.tokenizer.chat_template = tiny.TEMPLATE
    assert check().served.cause == "system prompt"


@pytest.mark.slow
def test_a_failure_exits_with_1_even_with_no_text_and_no_counts(server, chat, sorter, cli, tmp_path):
    server.tokenizer.chat_template, server.counts = "{{ messages[-1].content }}", False
    flags = [
        "--eval-learn",
        tiny.write_rows(tmp_path / "test.jsonl", serving.TEST_ROWS),
        "--probe-tokens=1000",
    ]
    code, printed, _ = cli(
        "check", chat, sorter, *flags, "--served", server.url + "/v1/", "--no-text", "--json"
    )
    assert code == 1 and json.loads(printed)["served"]["cause"] == "template" and "QQQQ" not in printed


@pytest.mark.slow
def test_earlier_turns_and_a_rows_own_system_prompt_are_sent(server, check):
    roles = "system", "user", "assistant", "user", "assistant"
    turns = [{"role": role, "content": f"w{number}"} for number, role in enumerate(roles)]
    assert check(eval_learn=[{"messages": turns}], config={"behaviour": False}).served.same == 1
    assert server.requests[-1][2]["messages"] == turns[:-1]


def test_retries_are_bounded(server):
    server.statuses = [503, 429, 500]
    opened = client.Server(server.url, None, 30)
    server.statuses, server.requests = [503] * 10, []
    with pytest.raises(RunError, match="answered 503"):
        opened.complete(Conversation.of("?", "!"), 1)
    assert len(server.requests) == 4


def test_a_silent_or_absent_server_ends_in_an_error(server):
    server.statuses = [None] * 4
    with pytest.raises(RunError, match="served_timeout"):
        client.Server(server.url, None, 0.05)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(RunError, match="Start the server"):
            client.Server(f"http://127.0.0.1:{closed.getsockname()[1]}", None, 5)


@pytest.mark.parametrize(("status", "cure"), [(401, client.KEY), (404, "--served-model"), (307, "--served")])
def test_a_refusal_is_not_retried_or_followed_and_does_not_show_the_key(server, monkeypatch, status, cure):
    monkeypatch.setenv(client.KEY, KEY)
    server.statuses = [status]
    with pytest.raises(InputError, match=cure) as caught:
        client.Server(server.url, None, 30)
    assert KEY not in str(caught.value) and len(server.requests) == 1


def test_several_models_need_a_name_and_an_address_holds_no_secret(server, chat):
    server.names = ["one", "two"]
    with pytest.raises(InputError, match="--served-model: one or two"):
        client.Server(server.url, None, 30)
    for url in server.url.replace("//", f"//me:{KEY}@"), f"{server.url}?key={KEY}", KEY, f"{server.url}99":
        with pytest.raises(InputError, match="--served") as caught:
            keeptune.check(chat, chat, served=url)
        assert KEY not in str(caught.value)
    with pytest.raises(InputError, match="need a server"):
        keeptune.check(chat, chat, served_model="one")


@pytest.mark.slow
@pytest.mark.parametrize("switch", ["enable_thinking is false", "false"])
def test_behaviour_is_compared_only_if_a_request_can_turn_reasoning_off(server, chat, switch):
    template = tiny.TEMPLATE + "{% if " + switch + " %}<think>\n\n</think>\n\n{% endif %}"
    server.tokenizer.chat_template = template
    model, words = AutoModelForCausalLM.from_pretrained(chat), tiny.tokenizer(template, adds_bos=True)
    options = {"eval_learn": serving.TEST_ROWS, "probe_tokens": 1000, "tokenizer": words}
    found = keeptune.check(model, server.model, served=server.url, **options).served
    silenced = [body for _, _, body in server.requests if body and "chat_template_kwargs" in body]
    assert found.passed and found.same == found.prompts
    assert bool(found.behaviour) == bool(silenced) == (switch != "false")
