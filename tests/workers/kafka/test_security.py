"""Every role and command works with TLS, SASL and Redis ACLs, and a startup error is reported in one line."""

import json
import subprocess

import pytest

from pathrank.embedded.processes import RedisServer, find_free_port, is_listening
from tests.support.messages import get_related_ids, make_event, make_request
from tests.support.servers import ApacheKafka, get_kafka_classpath
from tests.support.stack import open_stack

KAFKA_PASSWORD = "kafka-s3cret"
REDIS_PASSWORD = "redis-s3cret"


@pytest.fixture(scope="module")
def tls_directory(tmp_path_factory):
    """A directory with a self-signed certificate in cert.pem, its key in key.pem, and the two together in both.pem."""
    directory = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1 "
        "-keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    (directory / "both.pem").write_text((directory / "key.pem").read_text() + (directory / "cert.pem").read_text())
    return directory


@pytest.fixture(scope="module")
def secure_kafka(tls_directory):
    """Apache Kafka, whose `settings_by_auth_method` attribute has the settings for each authentication method."""
    plaintext_port = find_free_port()
    sasl_port = find_free_port()
    mutual_tls_port = find_free_port()
    listeners = (
        f"PLAINTEXT://127.0.0.1:{plaintext_port},SASL_SSL://127.0.0.1:{sasl_port},SSL://127.0.0.1:{mutual_tls_port}"
    )
    package = "org.apache.kafka.common.security"
    properties = f"""
listeners={listeners},CONTROLLER://127.0.0.1:@CONTROLLER_PORT@
advertised.listeners={listeners}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL,CONTROLLER:PLAINTEXT
ssl.keystore.type=PEM
ssl.keystore.location={tls_directory}/both.pem
ssl.truststore.type=PEM
ssl.truststore.location={tls_directory}/cert.pem
listener.name.ssl.ssl.client.auth=required
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512
listener.name.sasl_ssl.plain.sasl.jaas.config={package}.plain.PlainLoginModule required user_ada="{KAFKA_PASSWORD}";
listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={package}.scram.ScramLoginModule required;
"""
    with ApacheKafka(tls_directory, properties, plaintext_port) as kafka:
        kafka.wait_until_ready()
        add_user_command = ["java", "-cp", get_kafka_classpath(), "org.apache.kafka.tools.ConfigCommand"]
        add_user_command += ["--bootstrap-server", kafka.servers, "--alter", "--user", "ada"]
        add_user_command += ["--add-config", f"SCRAM-SHA-512=[password={KAFKA_PASSWORD}]"]
        subprocess.run(add_user_command, check=True, capture_output=True)
        sasl_settings = {
            "KAFKA_SERVERS": f"127.0.0.1:{sasl_port}",
            "KAFKA_SECURITY_PROTOCOL": "SASL_SSL",
            "KAFKA_SASL_USERNAME": "ada",
            "KAFKA_SASL_PASSWORD": KAFKA_PASSWORD,
        }
        kafka.settings_by_auth_method = {
            "PLAIN": sasl_settings | {"KAFKA_SASL_MECHANISM": "PLAIN"},
            "SCRAM-SHA-512": sasl_settings | {"KAFKA_SASL_MECHANISM": "SCRAM-SHA-512"},
            "client certificate": {
                "KAFKA_SERVERS": f"127.0.0.1:{mutual_tls_port}",
                "KAFKA_SECURITY_PROTOCOL": "SSL",
                "KAFKA_SSL_CERTFILE": tls_directory / "cert.pem",
                "KAFKA_SSL_KEYFILE": tls_directory / "key.pem",
            },
        }
        yield kafka


@pytest.fixture(scope="module")
def secure_redis_url(tls_directory):
    """The URL of a Redis server with TLS, for a user who may not run administrative commands."""
    port = find_free_port()
    options = f"""--tls-port {port} --tls-cert-file {tls_directory}/cert.pem --tls-key-file {tls_directory}/key.pem
        --tls-auth-clients no --user default off
        --user ada on >{REDIS_PASSWORD} ~t* +@all -@dangerous -config -client +info"""
    with RedisServer(tls_directory, *options.split(), program="redis-server") as server:
        server.wait_until("Redis over TLS", lambda: is_listening(port))
        yield f"rediss://ada:{REDIS_PASSWORD}@127.0.0.1:{port}?ssl_ca_certs={tls_directory}/cert.pem"


def assert_one_line_error(stack, command, *expected_phrases):
    """Assert that `command` exits with status 1 and one line that contains the phrases and no password."""
    result = stack.run_command(*command.split(), check=False)
    assert result.returncode == 1, result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert all(phrase in result.stderr for phrase in expected_phrases), result.stderr
    assert "s3cret" not in result.stderr


@pytest.mark.apache_kafka
@pytest.mark.parametrize("auth_method", ["PLAIN", "SCRAM-SHA-512", "client certificate"])
def test_roles_and_commands_work_over_tls_and_log_no_secret(
    secure_kafka, secure_redis_url, tls_directory, tmp_path, auth_method
):
    settings = secure_kafka.settings_by_auth_method[auth_method] | {
        "KAFKA_SSL_CAFILE": tls_directory / "cert.pem",
        "REDIS_URL": secure_redis_url,
        "LOG_LEVEL": "DEBUG",
        "DASHBOARD_PORT": 0,
    }
    with open_stack(secure_kafka, tmp_path, **settings) as stack:
        workers = stack.start_workers("ingest", "rank", "evaluate")
        stack.run_command("send", "events", "-", stdin=json.dumps(make_event("ada", "dislike", features=["java"])))
        stack.wait_until_ingested()
        ranking = stack.rank(make_request("ada"))
        assert get_related_ids(ranking) == ["cargo", "policy"]
        assert stack.wait_for_response("shadow", ranking)["fallback"] is None
        assert list(json.loads(stack.run_command("profile", "ada").stdout)["muted"]) == ["java"]
        assert json.loads(stack.run_command("model", "list").stdout) == []
        assert not any("s3cret" in worker.log_path.read_text() for worker in workers)

        stack.configure(REDIS_URL=secure_redis_url.replace(REDIS_PASSWORD, "wrong-s3cret"))
        assert_one_line_error(stack, "worker ingest", "Redis", "password")
        if auth_method == "client certificate":
            stack.configure(KAFKA_SSL_CAFILE="", KAFKA_CONNECT_TIMEOUT_SECONDS=4)
            assert_one_line_error(stack, "tail events", "Kafka", "certificate verify failed")
        else:
            stack.configure(KAFKA_SASL_PASSWORD="wrong-s3cret", KAFKA_CONNECT_TIMEOUT_SECONDS=4)
            assert_one_line_error(stack, "worker ingest", "Kafka", "Authentication failed")
            stack.configure(KAFKA_SASL_MECHANISM="SCRAM-SHA-256")
            assert_one_line_error(stack, "tail events", "Kafka", "UnsupportedSaslMechanism")


def test_unreachable_service_or_invalid_setting_is_reported_in_one_line(stack):
    closed_address = f"127.0.0.1:{find_free_port()}"
    stack.configure(REDIS_URL=f"redis://:s3cret@{closed_address}")
    assert_one_line_error(stack, "worker rank", f"Redis at {closed_address}")
    stack.configure(KAFKA_SERVERS=closed_address, KAFKA_CONNECT_TIMEOUT_SECONDS=0.5)
    assert_one_line_error(stack, "worker rank", f"Kafka at {closed_address}", "connection refused")
    stack.environment |= {"PATHRANK_DECAY_FLOOR": "1", "PATHRANK_KAFKA_SASL_PASSWROD": "s3cret"}
    assert_one_line_error(stack, "worker rank", "decay.floor", "kafka.sasl_passwrod: no such setting")
