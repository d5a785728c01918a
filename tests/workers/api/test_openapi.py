"""Checks the API against its OpenAPI document, with generated valid and invalid requests."""

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from pathrank.api.openapi import build_openapi_document
from tests.support.api_fixtures import start_api
from tests.support.stack import open_stack

SCHEMA = schemathesis.openapi.from_dict(build_openapi_document())
CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]


@pytest.fixture(scope="module")
def isolated_api(broker, tmp_path_factory):
    """An API with its own topics and Redis, because generated messages can have any agent id."""
    with open_stack(broker, tmp_path_factory.mktemp("openapi")) as stack:
        yield start_api(stack, MODEL_SHADOW=False)


def test_document_is_valid_and_served_without_token(isolated_api):
    SCHEMA.validate()
    response = isolated_api.call("GET", "/openapi.json", headers={"Authorization": None})
    assert response.json == build_openapi_document()


@pytest.mark.apache_kafka
@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize("operation", [result.ok() for result in SCHEMA.get_all_operations()], ids=lambda op: op.label)
def test_generated_requests_conform_and_need_token(isolated_api, operation, mode):
    @hypothesis.given(operation.as_strategy(generation_mode=mode))
    @hypothesis.settings(max_examples=25)
    def check_case(case):
        headers = {"Authorization": f"Bearer {isolated_api.token}"}
        case.call_and_validate(base_url=isolated_api.url, headers=headers, checks=CHECKS)
        response = case.call(base_url=isolated_api.url, headers={"Authorization": "Bearer wrong"})
        assert response.status_code in (401, 404)
        assert response.json().keys() == {"error"}

    check_case()
