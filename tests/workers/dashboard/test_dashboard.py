"""The dashboard of a real evaluate worker, over HTTP and in Chromium.

The tests share one browser and one stack, and run in order: the first page test needs a stack without traffic, and the
last one kills Redis.
"""

import asyncio
import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from pathrank.dashboard.server import DashboardServer
from pathrank.embedded.processes import ChildProcess, find_free_port, is_listening
from pathrank.rollout.service import withdraw_model
from pathrank.settings import DashboardSettings
from pathrank_models.profile.entries import build_event_entry
from pathrank_schemas.decoding import ValidatedEvent
from pathrank_schemas.outbound import Parts
from tests.support.browser import assert_readable, find_layout_problems, launch_browser, open_page
from tests.support.experiment_messages import (
    build_feedback,
    build_ranking,
    build_rated_request,
    build_shadow_record,
    send_messages,
)
from tests.support.messages import get_related_ids, make_event, make_request
from tests.support.models import make_model_variant, publish_decision, publish_model
from tests.support.stack import open_stack

pytestmark = pytest.mark.apache_kafka

TOKEN = "set-by-the-operator"
# User-supplied text that the page must display literally.
HTML_AGENT_ID = '<img src=x onerror="alert(1)">&id=#/🦀'
HTML_NODE_ID = "</bdi><script>alert(2)</script>"
HTML_RELATION = "\u202e<svg onload=alert(3)>"
HTML_ROLLOUT_ID = "<b>r</b>"
LONG_ID = "W" * 1000
HAPROXY_CONFIG = """
defaults
  mode http
  timeout connect 5s
  timeout client 30s
  timeout server 30s
listen dashboard
  bind 127.0.0.1:{proxy_port} ssl crt {certificate_path}
  http-request deny unless {{ path_beg /pathrank/ }}
  http-request replace-path /pathrank(/.*) \\1
  http-request set-header X-Forwarded-Proto https
  server evaluate 127.0.0.1:{dashboard_port}
"""
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def stack(broker, tmp_path_factory):
    settings = {"DASHBOARD_PORT": find_free_port(), "DASHBOARD_TOKEN": TOKEN, "EVALUATE_LOOK_SECONDS": 0.1}
    with open_stack(broker, tmp_path_factory.mktemp("dashboard"), **settings) as stack:
        stack.start_workers("evaluate")
        yield stack


@pytest.fixture(scope="module")
def serving_stack(stack):
    """The stack, with an ingest and a rank worker."""
    stack.start_workers("ingest", "rank")
    run_in_thread(stack.wait_until_ingested)
    return stack


@pytest.fixture(scope="module")
def browser(request):
    with launch_browser(is_required=request.config.getoption("--kafka")) as browser:
        yield browser


@pytest.fixture
def anonymous_page(browser, stack):
    with open_page(browser, f"http://127.0.0.1:{stack.settings.dashboard.port}/", has_touch=True) as page:
        yield page


@pytest.fixture
def page(anonymous_page):
    """A page that is signed in, and has not loaded anything yet."""
    assert anonymous_page.request.post("api/session", headers={"Authorization": f"Bearer {TOKEN}"}).ok
    return anonymous_page


def open_view(page, view, **parameters):
    page.goto("#" + urlencode({"view": view, **parameters}))


def submit_field(page, label, value):
    page.get_by_label(label).fill(value)
    page.keyboard.press("Enter")


def run_in_thread(function, *arguments):
    """Call a function that runs its own event loop, which it cannot do in Playwright's thread."""
    with ThreadPoolExecutor() as executor:
        return executor.submit(function, *arguments).result()


def send_http_request(port, path, token=None, method="GET"):
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request(method, path, headers={"Authorization": f"Bearer {token}".encode()} if token else {})
    response = connection.getresponse()
    response.read()
    return response


def send_rated_sessions(stack, version):
    """Send one rated session for each arm, and one shadow record with a fallback, all with HTML in their ids."""
    model_order = [LONG_ID, "b", HTML_NODE_ID]
    for index, (arm, group) in enumerate([("static", "control"), ("blended", "interleaved")]):
        request_ids = (HTML_AGENT_ID, f"{HTML_NODE_ID}{index}")
        shadow_record = build_shadow_record(*request_ids, version, model_order, HTML_RELATION)
        ranking = build_ranking(*request_ids, model_order, arm=arm, group=group, rollout=HTML_ROLLOUT_ID, blend=0.1)
        feedback_messages = [
            ("feedback", build_feedback(*request_ids, node_id, relation=HTML_RELATION))
            for node_id in (LONG_ID, HTML_NODE_ID)
        ]
        for result in ranking["related"]:
            result |= {"score": 0.5, "static_score": 0.5, "parts": dict.fromkeys(Parts.__struct_fields__, 0.8)}
        send_messages(stack, feedback_messages)
        # Workers key these records by agent, and a request is looked up in that partition alone.
        for kind, message in [("shadow", shadow_record), ("rankings", ranking)]:
            stack.producer.send(stack.settings.kafka.topics[kind], json.dumps(message).encode(), HTML_AGENT_ID.encode())
    send_messages(stack, [("shadow", build_shadow_record(HTML_AGENT_ID, "failed", version, fallback=HTML_NODE_ID))])


def send_rated_requests(stack, version, request_ids):
    """Send sessions in which the model ranks the positively rated result first, and the static scorer last."""
    requests = [build_rated_request("bob", f"{version}-{request_id}", version) for request_id in request_ids]
    send_messages(stack, [message for messages in requests for message in messages])


def write_interactions(stack, agent_id, **features_by_type):
    """Write one event of each type directly to Redis, so that no ingest worker is needed."""
    now = time.time()
    events = [
        ValidatedEvent(agent_id=agent_id, type=name, item_id=name, timestamp=now, features=features, scales=None)
        for name, features in features_by_type.items()
    ]
    entries_by_agent = {agent_id: list(map(build_event_entry, events))}
    run_in_thread(stack.run_with_store, lambda store: store.write_entries(entries_by_agent, now))


def test_api_requires_the_token_and_never_logs_it(stack):
    port = stack.settings.dashboard.port
    for path in ("/api/overview", "/api/agent?id=ada", f"/api/overview?token={TOKEN}"):
        for invalid_token in (None, "wrong", TOKEN[:-1], "é"):
            assert send_http_request(port, path, invalid_token).status == 401
        assert send_http_request(port, path, TOKEN).status == 200
    assert send_http_request(port, "/api/overview", TOKEN, method="POST").status == 405
    assert send_http_request(port, "/api/overview?range=1y", TOKEN).status == 400
    assert send_http_request(port, "/api/agent", TOKEN).status == 400
    assert send_http_request(port, "/server.py", TOKEN).status == 404
    assert send_http_request(port, "/api/agent?id=%ED%A0%80%00", TOKEN).status == 200
    assert send_http_request(port, "/api/overview", f"{TOKEN}\x01").status == 400
    assert "default-src 'none'; script-src 'self';" in send_http_request(port, "/").headers["Content-Security-Policy"]
    assert TOKEN not in stack.workers[0].log_path.read_text()


def test_token_is_generated_and_logged_if_it_is_not_configured(caplog):
    async def get_status_codes():
        server = DashboardServer(DashboardSettings(port=0), views=None)
        await server.start()
        port, generated_token = re.search(r"127.0.0.1:(\d+)/#token=([\w-]{32})", caplog.text).groups()
        responses = [
            await asyncio.to_thread(send_http_request, int(port), "/api/agent", token)
            for token in (TOKEN, generated_token)
        ]
        await server.stop()
        return [response.status for response in responses]

    caplog.set_level("INFO", "pathrank")
    # The request with the generated token is authenticated, and then rejected because it has no `id`.
    assert run_in_thread(asyncio.run, get_status_codes()) == [401, 400]


def test_page_shows_empty_states_and_escaped_ids_then_clears_on_forget(stack, page):
    open_view(page, "health")
    expect(page.locator("#dead-letters")).to_contain_text("No message was rejected")
    assert_readable(page)
    agent_page = page.context.new_page()
    open_view(agent_page, "agent", agent=HTML_AGENT_ID)
    expect(agent_page.locator("#profile")).to_contain_text(f"No profile is stored for {HTML_AGENT_ID}")
    expect(agent_page.locator("#profile")).to_contain_text("may be incomplete: no ingest worker is running")
    page.get_by_role("link", name="Learning").click()
    expect(page.get_by_text("No model has been seen in shadow yet")).to_be_visible()
    expect(page.locator("#incumbent")).to_contain_text("The static scorer")
    assert_readable(page)

    artifact = make_model_variant("html ids", agents=[HTML_AGENT_ID], first_feedback_at={HTML_AGENT_ID: 0.0})
    version = publish_model(stack, artifact)
    expect(page.locator("#headline")).to_contain_text("In shadow")
    expect(page.locator("#gates")).to_contain_text("no shadow request in the last day")
    expect(page.locator("#candidate")).to_contain_text(f"in shadowModel{version}")
    assert_readable(page)

    publish_decision(stack, HTML_ROLLOUT_ID, "start", artifact, 0.1)
    send_rated_sessions(stack, version)
    write_interactions(stack, HTML_AGENT_ID, save=[LONG_ID], dislike=[HTML_NODE_ID])
    expect(page.locator("#tiles")).to_contain_text("Rated sessions2")
    expect(page.locator("#headline")).to_contain_text("Live at blend 0.1")
    expect(page.locator("#rollout")).to_contain_text(HTML_ROLLOUT_ID)
    expect(page.locator("#rollout")).to_contain_text(f"candidate {version} against static")
    expect(page.locator("#rollout .step-live")).to_contain_text(re.compile(r"control\d\.\d\d1test\d\.\d\d1won 0"))
    expect(page.locator("#gates")).to_contain_text("Scores correlate with feedback (substitute metric)")
    expect(page.locator("#gates li")).to_have_count(5)
    expect(page.locator("#charts .plot")).to_have_count(4)
    expect(page.locator("#charts")).to_contain_text(f"{HTML_NODE_ID} 1")
    expect(page.locator("#winning .relation").first).to_have_text(HTML_RELATION)
    expect(page.locator("#losing .relation").last).to_have_text(f"to_{HTML_NODE_ID}")
    expect(page.locator("#demoted .node").last).to_have_text(HTML_NODE_ID)
    expect(page.locator("#demoted .path .dominant").first).to_have_text(f"to_{HTML_NODE_ID}")
    assert_readable(page)
    expect(agent_page.locator("#mutes li")).to_contain_text(f"{HTML_NODE_ID}2 d 16 h left")
    assert_readable(agent_page)

    page.locator("#promoted").get_by_role("link", name="Explain").first.click()
    expect(page.get_by_label("Agent id")).to_have_value(HTML_AGENT_ID)
    expect(page.locator("#related .node.end")).to_contain_text([LONG_ID, "b", HTML_NODE_ID])
    assert_readable(page)

    stack.send("events", make_event(HTML_AGENT_ID, "forget", None))
    expect(agent_page.locator("#profile")).to_contain_text("No profile is stored")
    page.get_by_role("button", name="Look up").click()
    expect(page.locator("#explanation")).to_contain_text("This request was not found")
    page.get_by_role("link", name="Learning").click()
    expect(page.locator("#headline")).to_contain_text(f"Model {version}Not published")
    expect(page.locator("#tiles")).to_contain_text("Rated sessions0")
    assert not any(text in page.locator("body").text_content() for text in (HTML_NODE_ID, HTML_RELATION))


def test_layout_check_detects_low_contrast_clipped_text_and_sideways_scrolling(anonymous_page):
    anonymous_page.set_content("""
        <p style="color: #767676">enough</p>
        <p style="background: #0001"><b style="color: #767676">tinted</b></p>
        <p style="opacity: .4">faded</p>
        <p style="width: 3ch; overflow: hidden; text-overflow: ellipsis">topic:crypto</p>
        <hr style="width: 200vw">""")
    expected = ["the page scrolls sideways", "low contrast: tinted", "low contrast: faded", "cut off: topic:crypto"]
    assert find_layout_problems(anonymous_page) == expected


def test_sign_in_accepts_the_logged_link_and_covers_other_tabs_until_sign_out(stack, anonymous_page):
    page = anonymous_page
    open_view(page, "agent", agent="ada")
    submit_field(page, "Token or link", "wrong")
    expect(page.get_by_role("alert")).to_have_text("The token is invalid.")
    assert find_layout_problems(page) == []
    submit_field(page, "Token or link", f" http://127.0.0.1:{stack.settings.dashboard.port}/#token={TOKEN} ")
    expect(page.get_by_role("heading", name="Agent ada")).to_be_visible()

    second_tab = page.context.new_page()
    second_tab.goto(page.url)
    expect(second_tab.get_by_role("heading", name="Agent ada")).to_be_visible()
    assert TOKEN not in str(page.context.storage_state())
    second_tab.get_by_role("button", name="Sign out").click()
    expect(second_tab.get_by_role("heading", name="Sign in")).to_be_visible()
    page.reload()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()

    page.goto(f"#token={TOKEN}")
    expect(page.locator("#roles")).to_be_visible()
    assert TOKEN not in page.url


def test_sign_in_works_behind_a_tls_proxy_with_a_path_prefix(stack, browser, tmp_path):
    certificate_path = tmp_path / "proxy.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -out proxy.pem -keyout proxy.pem.key"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    proxy_port = find_free_port()
    ports = {"proxy_port": proxy_port, "dashboard_port": stack.settings.dashboard.port}
    config_path = tmp_path / "haproxy.cfg"
    config_path.write_text(HAPROXY_CONFIG.format(certificate_path=certificate_path, **ports))
    base_url = f"https://127.0.0.1:{proxy_port}/pathrank/"
    with (
        ChildProcess(["haproxy", "-db", "-f", str(config_path)], tmp_path / "haproxy.log") as proxy,
        open_page(browser, base_url, ignore_https_errors=True) as page,
    ):
        proxy.wait_until("HAProxy", lambda: is_listening(proxy_port))
        page.goto(f"#token={TOKEN}")
        expect(page.locator("#roles")).to_be_visible()
        assert page.url == base_url
        second_tab = page.context.new_page()
        second_tab.goto(base_url)
        expect(second_tab.locator("#roles")).to_be_visible()
        (cookie,) = page.context.cookies()
        assert cookie["httpOnly"]
        assert cookie["secure"]


def test_url_restores_the_model_range_and_agent(stack, page):
    version, newer_version = [publish_model(stack, make_model_variant(name)) for name in ("chosen", "not chosen")]
    open_view(page, "agent")
    submit_field(page, "Agent id", HTML_AGENT_ID)
    page.get_by_role("link", name="Learning").click()
    expect(page.locator("#headline")).to_contain_text(f"Model {newer_version}")
    page.get_by_label("Model", exact=True).select_option(version)
    page.get_by_role("link", name="24 h").click()

    other_tab = page.context.new_page()
    other_tab.goto(page.url)
    expect(other_tab.locator("#headline")).to_contain_text(f"Model {version}Idle: {newer_version} runs")
    expect(other_tab.get_by_role("link", name="24 h")).to_have_attribute("aria-current", "true")
    other_tab.get_by_role("link", name="Agents").click()
    expect(other_tab.get_by_label("Agent id")).to_have_value(HTML_AGENT_ID)


def test_rollback_and_its_reason_stay_visible_after_a_newer_model_is_published(stack, page):
    artifact = make_model_variant("watched")
    version = publish_model(stack, artifact)
    publish_decision(stack, "for-all", "start", artifact, 0.5)
    publish_decision(stack, "for-ada", "start", artifact, 0.1, agents=["ada"])
    open_view(page, "learning")
    expect(page.locator("#headline")).to_contain_text(f"Model {version}Live at blend 0.5, 0.1 for 1 agent")
    expect(page.locator("#rollout .card-header")).to_contain_text(["for-all", "for-ada"])

    newer_version = publish_model(stack, make_model_variant("newer"))
    publish_decision(stack, "for-ada", "stop", artifact, 0)
    publish_decision(stack, "for-all", "rollback", artifact, 0)
    expect(page.locator("#headline")).to_contain_text(f"Model {version}Rolled back")
    expect(page.locator("#rollout .reason")).to_have_text("Test")

    # An address without a model leads to the newer one, and the list of rollouts has the rollback.
    open_view(page, "learning")
    expect(page.locator("#headline")).to_contain_text(f"Model {newer_version}")
    expect(page.locator("#rollouts li").first).to_contain_text(re.compile(f"{version}.*Testrolled back"))
    withdraw_model(stack.settings, newer_version)
    send_messages(stack, [("shadow", build_shadow_record("bob", "withdrawn", newer_version))])
    expect(page.locator("#headline")).to_contain_text("Not published")


def test_gain_is_not_colored_until_the_sample_supports_it_and_charts_update_under_the_pointer(stack, page):
    other_version, version = [publish_model(stack, make_model_variant(name)) for name in ("no traffic", "charted")]
    send_rated_requests(stack, version, [0])
    open_view(page, "learning", model=version, range="14d")
    gain_tile = page.locator(".tile", has_text="MRR gain")
    expect(gain_tile).to_have_text("MRR gain over static\N{EN DASH}too few sessionsn = 1")
    expect(gain_tile.locator(".positive")).to_have_count(0)

    chart = page.locator(".chart", has_text="MRR against feedback")
    chart.get_by_role("slider").hover()
    expect(chart.locator(".readout")).to_contain_text(re.compile("static 0.33model 1.00.* 1 rated session"))
    send_rated_requests(stack, version, range(1, 60))
    expect(gain_tile).to_contain_text(re.compile(r"\+0.667better95% CI .* n = 60"))
    expect(chart.locator(".readout")).not_to_contain_text(" 1 rated session")
    page.get_by_label("Model", exact=True).select_option(other_version)
    expect(chart).to_contain_text("No feedback in this range")


def test_chart_values_can_be_read_by_tap_and_keyboard_and_panels_follow_the_range(stack, page):
    version = publish_model(stack, make_model_variant("two hours"))
    for hours_ago, positive_node in [(2, "a"), (0, "c")]:
        timestamp = time.time() - 3600 * hours_ago
        for kind, message in build_rated_request("bob", f"{hours_ago} h", version, positive_node=positive_node):
            time_field = {"timestamp": timestamp} if kind == "feedback" else {}
            stack.send(kind, message | time_field, timestamp_ms=int(1000 * timestamp))
    open_view(page, "learning", model=version, range="24h")
    expect(page.locator("#hops")).to_contain_text("From 2 rated sessions in this range")

    chart = page.locator(".chart", has_text="MRR against feedback")
    slider = chart.get_by_role("slider")
    older_values, newer_values = "static 1.00model 0.33", "static 0.33model 1.00"
    expect(chart.locator(".legend")).to_have_text(newer_values)
    slider.tap(position={"x": 2, "y": 20})
    expect(chart.locator(".legend")).to_have_text(older_values)
    for key, expected_values in [("ArrowRight", newer_values), ("ArrowLeft", older_values), ("End", newer_values)]:
        slider.press(key)
        expect(chart.locator(".legend")).to_have_text(expected_values)
    expect(slider).to_have_attribute("aria-valuetext", re.compile("1 rated session, static 0.33, model 1.00"))

    page.get_by_role("link", name="15 min").click()
    expect(page.locator("#hops")).to_contain_text("From 1 rated session in this range")
    expect(page.locator("#winning")).to_contain_text("From 1 rated session in this range")


def test_refresh_keeps_focus_selection_and_scroll_position(stack, page):
    artifact = make_model_variant("refreshed")
    version = publish_model(stack, artifact)
    for index in range(6):
        publish_decision(stack, f"retry-{index}", "start", artifact, 0.1)
        publish_decision(stack, f"retry-{index}", "stop", artifact, 0)
    send_rated_requests(stack, version, [0])
    open_view(page, "learning", model=version)
    expect(page.locator("#tiles")).to_contain_text("Rated sessions1")
    rollout_list = page.locator("#rollouts ul")
    rollout_list.evaluate("list => list.scrollTop = 50")
    page.locator("#promoted a").first.focus()
    page.keyboard.press("Tab")
    focused_url = page.locator("#promoted a:focus").get_attribute("href")
    page.locator("#gates b").first.evaluate("element => getSelection().selectAllChildren(element)")
    page_scroll = page.evaluate("scrollY")

    send_rated_requests(stack, version, range(1, 40))
    expect(page.locator("#tiles")).to_contain_text("Rated sessions40")
    expect(page.locator("#promoted")).to_contain_text("This list is paused")
    assert page.locator("#promoted a:focus").get_attribute("href") == focused_url
    assert page.evaluate("String(getSelection())") == "Multi-hop gain over static"
    assert rollout_list.evaluate("list => list.scrollTop") == 50
    assert page.evaluate("scrollY") > 0.8 * page_scroll > 0


def test_loop_shows_the_holdback_and_the_successors_live_test(stack, page):
    incumbent = make_model_variant("incumbent")
    incumbent_version = publish_model(stack, incumbent)
    publish_decision(stack, "first", "start", incumbent, 1)
    publish_decision(stack, "first", "complete", incumbent, 1)
    for request_id, (arm, group) in enumerate([("static", "holdback"), ("blended", "model"), ("blended", "model")]):
        ranking = build_ranking("bob", f"r{request_id}", arm=arm, group=group, rollout="first", blend=1)
        send_messages(stack, [("rankings", ranking)])
    open_view(page, "learning", model=incumbent_version)
    expect(page.locator("#headline")).to_contain_text("Rolled out")
    expect(page.locator("#rollout .step-positive")).to_contain_text("rewardnstatic0.001model0.002")
    expect(page.locator("#rollout")).to_contain_text("Model beats the holdback")
    expect(page.locator("#incumbent")).to_contain_text(re.compile(f"too few sessions.*{incumbent_version}"))
    expect(page.locator("#loop .chart")).to_contain_text("Too few sessions for an interval: 2 model, 1 holdback")

    candidate = make_model_variant("candidate")
    version = publish_model(stack, candidate)
    publish_decision(stack, "second", "start", candidate, 0.1)
    rollout_fields = {"arm": "blended", "group": "interleaved", "rollout": "second", "blend": 0.1}
    send_messages(stack, build_rated_request("bob", "won", version, **rollout_fields))
    expect(page.locator("#live-test")).to_contain_text(re.compile("blend 0.1.*too few sessions.*Won, lost1, 0"))
    page.locator("#candidate").get_by_role("link", name=version).click()
    expect(page.locator("#rollout")).to_contain_text(f"candidate {version} against incumbent {incumbent_version}")
    assert_readable(page)
    for rollout_id, artifact in [("second", candidate), ("first", incumbent)]:
        publish_decision(stack, rollout_id, "stop", artifact, 0)


def test_agent_view_shows_whitespace_offers_the_match_and_has_paging_and_search(stack, page):
    topics = [f"topic:{index:02}" for index in range(20)]
    write_interactions(stack, "ada", save=topics, dislike=["topic:cryptocurrency-exchanges"])
    open_view(page, "agent")
    submit_field(page, "Agent id", "ada ")
    expect(page.locator("#profile")).to_contain_text("Did you mean ada?")
    marker = page.locator("h1 .whitespace").evaluate("element => getComputedStyle(element, '::before').content")
    assert marker == '"␣"'
    page.get_by_role("link", name="ada", exact=True).click()
    expect(page.get_by_label("Agent id")).to_have_value("ada")
    expect(page.locator("#positive")).to_contain_text("1\N{EN DASH}15 of 20 features")
    expect(page.locator("#negative li")).to_have_text("topic:cryptocurrency-exchanges\N{MINUS SIGN}4.00")
    expect(page.locator("#mutes li .badge")).to_have_text("inferred")
    assert_readable(page)

    first_page = page.locator("#positive bdi").all_text_contents()
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#positive")).to_contain_text("16\N{EN DASH}20 of 20 features")
    assert sorted(first_page + page.locator("#positive bdi").all_text_contents()) == topics
    submit_field(page, "Features containing", ":07")
    expect(page.locator("#positive li bdi")).to_have_text(["topic:07"])
    expect(page.locator("#negative")).to_contain_text("No feature contains :07")


def test_request_view_explains_a_served_ranking(serving_stack, page):
    stack = serving_stack
    stack.send("events", make_event("mary"), make_event("mary", "mute", None, features=["ads"]))
    run_in_thread(stack.wait_until_ingested)
    request = make_request("mary", query="<i>build</i> tools", exclude=["maven"])
    ranking = stack.rank(request)
    shadow_record = stack.wait_for_response("shadow", request)
    stack.send("events", make_event("mary", item_id="cargo", request_id=request["request_id"]))

    open_view(page, "agent", agent="mary")
    expect(page.locator("#mutes li")).to_have_text("adsuntil it is unmutedexplicit")
    page.get_by_role("link", name="Recent requests").click()
    expect(page.locator("#recent-requests tbody tr")).to_have_count(1)
    assert_readable(page)
    page.get_by_role("link", name=request["request_id"]).click()
    expect(page.locator("#summary")).to_contain_text("<i>build</i> tools")
    expect(page.locator("#related .result .node.end")).to_have_text(get_related_ids(ranking))
    result = ranking["related"][0]
    row = page.locator("#related tbody tr").first
    assert result["id"] == "cargo"
    expect(row.locator("[data-label=Score]")).to_have_text(f"{result['score']:.3f}")
    expect(row.locator("[data-label=Affinity] .positive")).to_contain_text(f"{result['parts']['affinity']:.2f}")
    expect(row.locator(".model")).to_have_text(f"#{shadow_record['model_order'].index('cargo') + 1}")
    expect(row.locator(".edge.dominant")).to_have_text("uses")
    expect(row.locator("[data-label=Rating]")).to_have_text("+1.0")
    expect(page.locator("#model-order li bdi")).to_have_text(shadow_record["model_order"])
    expect(page.locator("#filtered")).to_contain_text("mavenin exclude")
    expect(page.locator("#feedback li")).to_contain_text(re.compile("cargo.*save"))
    assert_readable(page)

    submit_field(page, "Request id", request["request_id"] + " ")
    expect(page.locator("#explanation")).to_contain_text("This request was not found")
    page.get_by_role("link", name=request["request_id"]).click()
    expect(page.locator("#related")).to_be_visible()


def test_header_names_dead_letters_as_the_cause(serving_stack, page):
    open_view(page, "health")
    expect(page.get_by_role("status")).to_have_text("Healthy")
    serving_stack.send("events", *[{"type": "save", "item_id": "post"}] * 600)
    expect(page.get_by_role("status")).to_contain_text("Degraded: 600 dead letters")
    expect(page.locator("#dead-letters tbody tr")).to_contain_text(re.compile("events.*agent_id.*600"))
    expect(page.locator("#roles tbody tr").first).to_contain_text("ingest")
    assert_readable(page)


def test_stopped_worker_gives_an_error_and_not_the_previous_agents_data(stack, page):
    write_interactions(stack, "linus", save=["topic:kernels"])
    open_view(page, "agent", agent="linus")
    expect(page.locator("#profile")).to_contain_text(re.compile("Agent linus.*topic:kernels"))
    worker = stack.workers[0]
    worker.stop()
    try:
        expect(page.get_by_role("status")).to_have_text("Unreachable: the evaluate worker is not responding")
        expect(page.locator("header time")).to_have_text(re.compile(r"Updated \d\d:\d\d:\d\d"))
        expect(page.get_by_role("alert")).to_contain_text("The profile of linus has not been updated since")
        submit_field(page, "Agent id", "grace")
        expect(page.get_by_role("alert")).to_contain_text("The profile of grace could not be loaded")
        expect(page.locator("main")).not_to_contain_text("topic:kernels")
        assert_readable(page)
    finally:
        worker.start()
        worker.wait_until_ready()
    expect(page.locator("#profile")).to_contain_text("No profile is stored for grace")
    expect(page.get_by_role("status")).not_to_contain_text("Unreachable")


def test_page_reports_that_redis_is_unavailable(stack, page):
    stack.redis_server.kill()
    open_view(page, "learning")
    expect(page.get_by_role("alert").last).to_contain_text("could not be loaded: Redis is unavailable")
    expect(page.get_by_role("status")).to_contain_text(re.compile("Critical: .*Redis"))
    page.get_by_role("status").click()
    expect(page.locator("#causes")).to_contain_text("Redis")
    assert_readable(page)
